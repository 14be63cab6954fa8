package gpucomm

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/setup"
)

// Explain says how a call would run on this communicator.
func (c *Comm) Explain(what hier.Call) (e *hier.Explanation, err error) {
	err = c.enter("Explain", func() error {
		var agreed []hier.Option
		for name, entry := range c.world.Path().Settings.Given.JobWide() {
			agreed = append(agreed, hier.WithSetting(name, entry.Text))
		}
		if e, err = c.explain(what, agreed); err != nil {
			return callError("Explain", err)
		}
		if e.Transport.Name != "none" {
			e.Transport = hier.Choice(c.world.Path().Cluster().Transport)
		}
		return nil
	})
	return e, err
}

// Predict is Explain for ranks in a layout, among which IPC works.
func Predict(layout string, what hier.Call, options *config.Options) (*hier.Explanation, error) {
	cluster, err := setup.PredictCluster(layout, options)
	if err != nil {
		return nil, callError("Predict", unexplainable(err))
	}
	var nodeOf []int
	ranks, whyNoIPC := map[int]int{}, map[int]string{}
	for _, member := range cluster.Members {
		nodeOf = append(nodeOf, member.Node)
		ranks[member.Node]++
		whyNoIPC[member.Node] = forbidden(ranks[member.Node], cluster.Settings)
	}
	var given []hier.Option
	for name, entry := range options.Given {
		given = append(given, hier.WithSetting(name, entry.Text))
	}
	l := newLayout(nodeOf, whyNoIPC, cluster.Settings)
	if l.whyNotDirect = l.forbidsDirect(cluster.Settings); cluster.Settings.GPUDirect != config.Force {
		l.whyNotDirect = cmp.Or(l.whyNotDirect, "no port is known to be near a GPU")
	}
	e, err := l.explain(what, given)
	return e, callError("Predict", err)
}

func unexplainable(cause error) error {
	return fault.New(fault.Invalid, fault.NoRank, "%w", cause)
}

func callOf(s call.Signature) hier.Call {
	return hier.Call{Collective: strings.ToLower(s.Kind.String()), Count: int(s.Count), Type: s.Type.String(), Op: hier.Op(s.Op), Root: int(s.Root)}
}

func (l *layout) explain(what hier.Call, opts []hier.Option) (*hier.Explanation, error) {
	s, err := call.Parse(what.Collective, what.Count, what.Type, kernel.Op(what.Op), what.Root, l.size())
	if err := cmp.Or(err, gpukernel.Check(s)); err != nil {
		return nil, unexplainable(err)
	}
	local := hier.Choice{Name: "none", Why: "nothing leaves the GPUs"}
	e := &hier.Explanation{
		Call: callOf(s), Levels: l.levels(s.Kind), Algorithm: local, Transport: local, Leaders: local,
		Root: hier.Choice{Name: "none", Why: "all ranks play equal parts"}, Nodes: l.roles(), Ranks: make([]hier.Cost, l.size()),
	}
	e.Call.Alloc = what.Alloc
	if s.Kind.Rooted() {
		e.Root = hier.Choice{Name: fmt.Sprint("rank ", s.Root), Why: fmt.Sprint("the call names it; it is on node ", l.nodeOf[s.Root])}
	}
	if !s.Kind.Is(call.Pipelined) {
		return e, l.explainMessages(e, s, what.Alloc, opts)
	}
	p := l.planFor(s)
	e.Method = l.method(&p, what.Alloc)
	if !l.distributed() {
		l.countLocal(e, &p, what.Alloc)
		return e, nil
	}
	e.Leaders = hier.Choice{Name: fmt.Sprintf("%d a group", l.lanes),
		Why: "chunks are dealt to lanes, each led by one rank of every group over its own GPU's link to the host"}
	if l.isDirect() {
		e.Leaders.Why = "chunks are dealt to lanes, each led by one rank of every group over the port nearest to its GPU"
		if err := l.countLaneCalls(e, &p, opts); err != nil {
			return nil, err
		}
	}
	whole := int(s.Count) / p.piece
	// The last chunk comes first, so that the choices shown are those of a whole one if there is any.
	err = l.countChunks(e, &p, int(s.Count)%p.piece, opts, func(lane int) int { return oneIf(lane == whole%l.lanes) })
	if err == nil && whole > 0 {
		err = l.countChunks(e, &p, p.piece, opts, func(lane int) int { return (whole - lane + l.lanes - 1) / l.lanes })
	}
	return e, err
}

func oneIf(condition bool) int {
	if condition {
		return 1
	}
	return 0
}

func (l *layout) levels(kind call.Kind) hier.Choice {
	var names, reasons []string
	if l.widest > 1 {
		names, reasons = append(names, "gpu"), append(reasons, "the ranks of a node map each other's GPU memory through CUDA IPC")
	}
	if l.isDirect() && kind.Is(call.Pipelined) {
		names, reasons = append(names, "gpudirect"), append(reasons, fmt.Sprintf("the GPUs of %d nodes meet through GPUDirect RDMA", len(l.domains)))
	} else if l.distributed() {
		names, reasons = append(names, "host"), append(reasons, fmt.Sprintf("%d groups of ranks meet through pinned host memory", len(l.domains)),
			"no GPUDirect RDMA: "+cmp.Or(l.whyNotDirect, "messages do not use it"))
	}
	for _, node := range slices.Sorted(maps.Keys(l.whyNoIPC)) {
		if why := l.whyNoIPC[node]; why != "" && !slices.Contains(reasons, "no IPC: "+why) {
			reasons = append(reasons, "no IPC: "+why)
		}
	}
	return hier.Choice{Name: cmp.Or(strings.Join(names, ", "), "none"), Why: cmp.Or(strings.Join(reasons, "; "), "there is one rank")}
}

func (l *layout) method(p *plan, mapped bool) hier.Choice {
	c := hier.Choice{Name: "ipc", Why: "each rank's kernel reads its share straight from the others' buffers, and writes the result into them"}
	switch {
	case l.size() == 1:
		return hier.Choice{Name: "copy", Why: "one rank only copies its input"}
	case l.hostOnly():
		c = hier.Choice{Name: "host", Why: "no two ranks share GPU memory, so each copies its whole buffer to the host"}
	case !mapped:
		c = hier.Choice{Name: "ipc-staged", Why: fmt.Sprintf("the buffers are not from Alloc or Register, so kernels work on "+
			"staging buffers on the GPUs, in %d window(s)", (int(p.Count)+p.window-1)/p.window)}
	}
	if l.distributed() {
		way := "pass through pinned memory, in a pipeline that overlaps kernel, copies and network"
		if l.isDirect() {
			way = "go from GPU to GPU with no copy on the host"
		}
		c.Why += fmt.Sprintf("; %d chunk(s) of up to %d bytes %s", (int(p.Count)+p.piece-1)/p.piece, l.laneCall(p, p.piece).Bytes(len(l.domains)), way)
	}
	return c
}

func (l *layout) roles() []hier.NodeRoles {
	nodes := make([]hier.NodeRoles, slices.Max(l.nodeOf)+1)
	for _, domain := range l.domains {
		node := &nodes[l.nodeOf[domain[0]]]
		node.Ranks, node.Groups = append(node.Ranks, domain...), append(node.Groups, slices.Clone(domain))
		node.Leaders = append(slices.Grow(node.Leaders, 1), domain[:l.lanes*oneIf(l.distributed())]...)
	}
	// A communicator from Split may have no rank on some of the job's nodes.
	return slices.DeleteFunc(nodes, func(node hier.NodeRoles) bool { return node.Ranks == nil })
}
