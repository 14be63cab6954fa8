package hier

import (
	"fmt"
	"strings"
	"text/tabwriter"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
)

// A Call describes a collective call, for [Comm.Explain] and [Predict].
type Call struct {
	// Collective is allreduce, reduce, bcast, allgather, reducescatter, barrier, gather,
	// scatter, alltoall, scan, exscan or allreducefunc, or one with varying counts such as gatherv.
	// Or it is a pattern of messages: pingpong between the two halves of the ranks,
	// sendrecv in a ring, or multicast from the root to all others.
	Collective string `json:"collective"`
	// Count is the number of elements; where there is a block for each rank, in one block.
	// Where the counts vary it is that of the longest block, and all are taken to be as long.
	Count int `json:"count"`
	// Counts, for allgatherv and reducescatterv, may list each rank's count in place of Count, as in "3,0,7".
	Counts string `json:"counts,omitempty"`
	// Type is the name of the element type, such as int64 or bfloat16. Empty means float32.
	// For allreducefunc it may also give only a size, as in [24]byte.
	Type string `json:"type"`
	Op   Op     `json:"op"`
	Root int    `json:"root"`
	// Alloc says that all ranks' buffers come from one call of [Alloc].
	Alloc bool `json:"alloc"`
}

// An Explanation says how a call runs, and why.
type Explanation struct {
	Call Call `json:"call"`

	Levels    Choice `json:"levels"`
	Method    Choice `json:"method"`    // inside a node: tiny, small, large, in-place or messages
	Algorithm Choice `json:"algorithm"` // between nodes, or none
	Transport Choice `json:"transport"` // tcp, verbs or none
	Leaders   Choice `json:"leaders"`
	Root      Choice `json:"root"`
	// Compression is bf16 or int8 if the call is rounded between nodes, and otherwise empty. See [WithCompression].
	Compression string `json:"compression,omitempty"`

	Nodes []NodeRoles `json:"nodes"`
	// Ranks has the cost of the call to each rank.
	Ranks []Cost `json:"ranks"`
}

// A Choice is one decision, and its reason in words.
type Choice struct {
	Name string `json:"name"`
	Why  string `json:"why"`
}

// NodeRoles says what the ranks of a node do.
type NodeRoles struct {
	Ranks []int `json:"ranks"`
	// Groups are ranks that sum among themselves first.
	Groups [][]int `json:"groups"`
	// Leaders has the rank that leads each lane between nodes.
	Leaders []int `json:"leaders"`
}

// A Cost is one rank's work.
type Cost struct {
	// BytesSent and Messages count what goes to other nodes, without packet headers.
	BytesSent int64 `json:"bytes_sent"`
	Messages  int64 `json:"messages"`
	// Operations counts the pairs of elements combined.
	Operations int64 `json:"operations"`
}

// Explain says how a call would run on this communicator. It involves no other rank.
func (c *Comm) Explain(what Call) (*Explanation, error) {
	if c.Size() == 0 {
		return explain("Explain", nil, what, comm.ErrNil)
	}
	return explain("Explain", c.core().Path().Cluster(), what, nil)
}

// Predict is [Comm.Explain] with no cluster, for ranks in a layout such as "4",
// "6x4" or "3,1,2" that each have a core. It reads the settings as Init does.
func Predict(layout string, what Call, opts ...Option) (*Explanation, error) {
	cluster, err := setup.PredictCluster(layout, config.Collect(opts))
	return explain("Predict", cluster, what, err)
}

func explain(name string, cluster *coll.Cluster, what Call, err error) (*Explanation, error) {
	if err != nil {
		return nil, front.Error(fault.BadArgument(name, err))
	}
	d, err := what.parse(len(cluster.Members))
	if err != nil {
		return nil, front.Error(fault.BadArgument(name, err))
	}
	found, err := cluster.Explain(d)
	if err != nil {
		return nil, front.Error(fault.BadArgument(name, err))
	}
	e := &Explanation{
		Call: callOf(&d), Levels: Choice(found.Levels), Method: Choice(found.Method), Algorithm: Choice(found.Algorithm),
		Transport: Choice(found.Transport), Leaders: Choice(found.Leaders), Root: Choice(found.Root), Compression: found.Compression,
	}
	for _, node := range found.Layout.Nodes {
		roles := NodeRoles{Ranks: node.Ranks, Leaders: []int{}}
		for _, group := range node.Groups {
			roles.Groups = append(roles.Groups, node.RanksAt(group))
		}
		if found.Layout.Distributed() {
			roles.Leaders = node.RanksAt(node.Leaders)
		}
		e.Nodes = append(e.Nodes, roles)
	}
	for _, cost := range found.Ranks {
		e.Ranks = append(e.Ranks, Cost(cost))
	}
	return e, nil
}

func callOf(d *call.Description) Call {
	c := Call{Counts: d.FormatCounts(), Op: Op(d.Op), Alloc: d.Alloc && d.Kind != call.Barrier}
	c.Collective, c.Count, c.Type, c.Root = d.Describe()
	return c
}

func (c Call) parse(size int) (d call.Description, err error) {
	d.Alloc = c.Alloc
	if d.Signature, err = call.Parse(c.Collective, c.Count, c.Type, kernel.Op(c.Op), c.Root, size); err != nil {
		return d, err
	}
	err = d.ParseCounts(c.Counts, size)
	return d, err
}

// String returns the explanation as a few tables.
func (e *Explanation) String() string {
	var text strings.Builder
	if d, err := e.Call.parse(len(e.Ranks)); err == nil {
		fmt.Fprintf(&text, "%v: %d bytes, %d rank(s)\n\n", d.Signature, d.Bytes(len(e.Ranks)), len(e.Ranks))
	}
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	row := func(format string, args ...any) { _, _ = fmt.Fprintf(table, format+"\n", args...) } // a Builder cannot fail
	for i, choice := range []Choice{e.Levels, e.Method, e.Algorithm, e.Transport, e.Leaders, e.Root} {
		row("%s\t%s\t%s", []string{"levels", "method", "algorithm", "transport", "leaders", "root"}[i], choice.Name, choice.Why)
	}
	row("\nnode\tranks\tgroups\tleaders")
	for i, node := range e.Nodes {
		groups := make([]string, len(node.Groups))
		for g, group := range node.Groups {
			groups[g] = cpulist.Format(group)
		}
		row("%d\t%s\t%s\t%s", i, cpulist.Format(node.Ranks), strings.Join(groups, " | "), strings.Trim(fmt.Sprint(node.Leaders), "[]"))
	}
	row("\nrank\tbytes sent\tmessages\toperations")
	var total coll.Cost
	for rank, cost := range e.Ranks {
		row("%d\t%d\t%d\t%d", rank, cost.BytesSent, cost.Messages, cost.Operations)
		total = total.Plus(coll.Cost(cost), 1)
	}
	row("all\t%d\t%d\t%d", total.BytesSent, total.Messages, total.Operations)
	_ = table.Flush()
	return text.String()
}
