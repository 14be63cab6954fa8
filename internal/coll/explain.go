package coll

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// A Choice is one decision, and its reason in words.
type Choice struct{ Name, Why string }

// A Cost is one rank's work.
type Cost struct{ BytesSent, Messages, Operations int64 }

// Plus is c with other added so many times.
func (c Cost) Plus(other Cost, times int64) Cost {
	return Cost{c.BytesSent + times*other.BytesSent, c.Messages + times*other.Messages, c.Operations + times*other.Operations}
}

// Cost is the engine's work so far, apart from what it has sent as messages. Any goroutine may call it.
func (e *Engine) Cost() Cost {
	return Cost{raw.Peek(&e.meter.BytesSent), raw.Peek(&e.meter.Messages), raw.Peek(&e.meter.Operations)}
}

// BytesSaved is how many more bytes the engine would have sent without compression. Any goroutine may call it.
func (e *Engine) BytesSaved() int64 { return raw.Peek(&e.meter.BytesSaved) }

// An Explanation says how a call runs, and why. See hier.Explanation.
type Explanation struct {
	Levels, Method, Algorithm, Transport, Leaders, Root Choice
	Compression                                         string

	Layout *plan.Layout
	Ranks  []Cost
}

// A Cluster is the ranks that a call is explained for.
type Cluster struct {
	Members   []plan.Member
	Settings  *config.Values
	Transport Choice
	Link      plan.Link // see Inputs
	// Datagrams is what multicast sends, if a trial has shown that.
	Datagrams       string
	MulticastFailed bool // see Inputs
	// GPUs is set if the calls are on GPU memory.
	GPUs *plan.GPUs
	// Fallbacks say where the ranks take a slower path than their machines seem to offer.
	Fallbacks []string
}

var staysOnNode = Choice{"none", "nothing leaves the node"}

// Explain plans a call, and counts its cost in a dry run.
func (c *Cluster) Explain(what call.Description) (*Explanation, error) {
	d := &dryRun{Inputs: Inputs{plan.NewLayout(c.Members, c.Settings), c.Settings, transport.Registers(c.Settings, c.Transport.Name), c.Link, c.MulticastFailed, c.GPUs}, alloc: what.Alloc, nodeOf: plan.Sharers(c.Members, c.Settings)}
	if c.Link != (plan.Link{}) {
		d.MakeRoomForLinks()
	}
	if c.Settings.UsesLinear() {
		d.flat = plan.Flat(c.Members)
		d.flatSegment = PrivateSegment(d.flat, 0)
	}
	if what.OnGPU = c.GPUs != nil; what.OnGPU {
		if err := CheckOnGPU(what.Signature); err != nil {
			return nil, err
		}
	}
	var p Plan
	p.round.Offsets = offsetsOf(what.Counts, new([]int))
	p.Choose(what.Signature, what.Signature, &d.Inputs)
	costs, err := d.costs(&p)
	if err != nil {
		return nil, err
	}
	in := d.Inputs
	if p.round.algorithm == inter.Linear {
		in.Layout = d.flat
	}
	e := &Explanation{p.levels(&in, c.Fallbacks), p.method(&in), p.Algorithm(), c.Transport, p.leaders(&in), p.root(&in), "", in.Layout, costs}
	if p.OnGPU {
		p.explainOnGPU(e, &d.Inputs, c.Fallbacks)
	}
	if !in.Distributed() {
		e.Transport = staysOnNode
	}
	if p.round.algorithm == byMulticast {
		e.Algorithm.Why += "; the root's node sends each chunk once, in " + cmp.Or(c.Datagrams, "UDP") + " datagrams, and sends again over TCP only what a node has lost"
	}
	if p.round.Batch > 1 {
		e.Algorithm.Why += fmt.Sprintf("; each lane has %d chunks in flight", p.round.Batch)
	}
	if e.Compression = p.Compression(); e.Compression != "" {
		e.Algorithm.Why += fmt.Sprintf("; %s has the sums cross as %s", config.Compress, e.Compression)
	} else if p.round.Wide {
		e.Algorithm.Why += "; half floats cross as float32, so that no hop rounds them"
	}
	return e, nil
}

// DataBytes is the size of the longer of the call's two buffers, on size ranks.
// Where the counts vary and only some ranks know them, all blocks count as the longest.
func (p *Plan) DataBytes(size int) int {
	if p.round.Offsets != nil {
		return p.round.Bytes(size)
	}
	return p.Bytes(size)
}

// InPlace reports whether the plan, when it last ran, used the ranks' buffers where they lie.
func (p *Plan) InPlace() bool { return p.round.inPlace }

// MethodName names what happens inside a node, on a communicator of size ranks.
func (p *Plan) MethodName(size int) string {
	switch {
	case p.Windows != nil:
		return p.gpuMethodName()
	case p.route != nil:
		return p.route.method.Name
	case p.round.inPlace:
		return "in-place"
	case !p.round.Piggybacked:
		return "large"
	case p.round.Bytes(size) <= plan.TinyBytes:
		return "tiny"
	}
	return "small"
}

// Algorithm is what happens between nodes.
func (p *Plan) Algorithm() Choice {
	switch r := &p.round; {
	case p.route != nil && r.algorithm == nil:
		return Choice{"none", "all ranks share one node"}
	case p.route != nil:
		return p.route.algorithm
	case r.algorithm == nil:
		return Choice{"none", r.why}
	}
	return Choice{p.round.algorithm.Name, p.round.why}
}

func (p *Plan) method(in *Inputs) Choice {
	r, c := &p.round, Choice{Name: p.MethodName(in.Size())}
	switch {
	case p.Windows != nil:
		return p.gpuMethod()
	case p.route != nil:
		return p.route.method
	case c.Name == "tiny":
		c.Why = "the message fits beside its signature, in the cache line of its flag"
	case c.Name == "small":
		c.Why = "the message is piggybacked on the signature exchange, which saves a wait"
	case r.Strided:
		c.Why = fmt.Sprintf("the message follows the signature exchange, in %d chunk(s) of up to %d bytes from each block", r.Chunks(), r.Piece*r.Type.Size())
	default:
		c.Why = "the message follows the signature exchange"
		if r.inPlace {
			c.Why = "the buffers come from Alloc, so the ranks read them where they lie"
		}
		c.Why += fmt.Sprintf(", in %d chunk(s) of up to %d bytes", r.Chunks(), min(r.ChunkElements(in.Size()), r.Elements(in.Size()))*r.Type.Size())
	}
	if r.Kind != p.Kind.WithEqualCounts() && r.Count > 0 {
		c.Why = fmt.Sprintf("all blocks are small enough to go in one %v, and each rank keeps what it needs; %s", r.Kind, c.Why)
	}
	return c
}

func (p *Plan) levels(in *Inputs, fallbacks []string) Choice {
	var names, reasons []string
	if i := slices.IndexFunc(in.Nodes, func(n plan.Node) bool { return len(n.Groups) > 1 }); i >= 0 {
		names = append(names, in.Nodes[i].GroupedBy)
		reasons = append(reasons, "ranks that are bound to one "+in.Nodes[i].GroupedBy+" sum among themselves first")
	}
	switch {
	case p.round.algorithm == inter.Linear:
		return Choice{"network", "linear uses no hierarchy"}
	case in.Size() == 1:
		return Choice{"none", "there is one rank"}
	case in.MostLocal > 1:
		names, reasons = append(names, "node"), append(reasons, "the ranks of a node share memory")
	case !in.Settings.SHM:
		reasons = append(reasons, config.SHM+" is off, so each rank counts as a node")
	}
	if in.Settings.Reproducible && in.Settings.SHM && in.Distributed() {
		reasons = append(reasons, config.Reproducible+" is on, so each subtree of the sum that lies on one node counts as a node")
	}
	if in.Distributed() {
		names, reasons = append(names, "network"), append(reasons, fmt.Sprintf("there are %d nodes", len(in.Nodes)))
	}
	return Choice{strings.Join(names, ", "), strings.Join(slices.Concat(reasons, fallbacks), "; ")}
}

func (p *Plan) leaders(in *Inputs) Choice {
	switch r := &p.round; {
	case !in.Distributed():
		return staysOnNode
	case p.route != nil:
		return p.route.leaders
	case r.algorithm == inter.Linear:
		return Choice{"every rank", "linear uses no hierarchy"}
	case r.Piggybacked || r.Chunks() == 1:
		return Choice{"1 a node", "the message crosses in one piece, on the first lane"}
	}
	why := "the fullest node has ranks for so many lanes, up to the number that fills a fast link"
	if in.Settings.Leaders != config.Auto {
		why = config.Leaders + " sets the number of lanes"
	}
	return Choice{fmt.Sprintf("%d a node", min(in.Lanes, p.round.Chunks())), why + "; the lanes take the chunks in turn, and are led by the ranks nearest the NIC first"}
}

func (p *Plan) root(in *Inputs) Choice {
	switch {
	case p.Kind.Rooted():
		return Choice{fmt.Sprintf("rank %d", p.Root), fmt.Sprintf("the call names it; it is on node %d", in.NodeOf[p.Root])}
	case p.round.algorithm == inter.Linear:
		return Choice{"rank 0", "linear passes everything through it, in rank order"}
	case p.round.algorithm == inter.ReduceBcast:
		return Choice{"node 0", "the tree has its root at the leaders of rank 0's node"}
	}
	return Choice{"none", "all ranks play equal parts"}
}
