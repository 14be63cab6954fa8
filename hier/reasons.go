package hier

import (
	"fmt"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
)

// A scene is all that a plan depends on, apart from the call.
type scene struct {
	members   []plan.Member
	settings  *config.Config
	transport Choice
	fallbacks []string
}

func (s *scene) explain(what Call) (*Explanation, error) {
	signature, err := what.signature(len(s.members))
	if err != nil {
		return nil, err
	}
	layout := plan.NewLayout(s.members, &s.settings.Values)
	var p plan.Plan
	var costs []Cost
	var inPlace bool
	if signature.Kind.IsDealt() {
		costs, err = s.rehearseDealt(signature, &p, layout)
	} else {
		p.Choose(signature, layout, &s.settings.Values)
		costs, inPlace, err = rehearse(&p, s.members, layout, what.Alloc)
	}
	if err != nil {
		return nil, err
	}
	if p.Algorithm == inter.Linear {
		layout = plan.Flat(s.members)
	}
	e := &Explanation{
		Call: callOf(signature, what.Alloc), Ranks: costs, Transport: s.transport,
		Levels: s.levels(&p, layout), Method: methodChoice(&p, layout, inPlace), Algorithm: Choice{algorithmName(&p), p.Why},
		Leaders: s.leaders(&p, layout), Root: rootChoice(&p, layout),
	}
	if signature.Kind.IsDealt() {
		e.retell(signature, &p, layout)
	}
	if !layout.Distributed() {
		e.Transport = Choice{"none", "nothing leaves the node"}
	}
	if p.Wide {
		e.Algorithm.Why += "; half floats cross as float32, so that no hop rounds them"
	}
	for _, node := range layout.Nodes {
		e.Nodes = append(e.Nodes, roles(&node, layout))
	}
	return e, nil
}

func roles(node *plan.Node, layout *plan.Layout) NodeRoles {
	ranksOf := func(indexes []int) []int {
		ranks := make([]int, len(indexes))
		for i, index := range indexes {
			ranks[i] = node.Ranks[index]
		}
		return ranks
	}
	r := NodeRoles{Ranks: node.Ranks, Leaders: []int{}}
	for _, group := range node.Groups {
		r.Groups = append(r.Groups, ranksOf(group))
	}
	if layout.Distributed() {
		r.Leaders = ranksOf(node.Leaders)
	}
	return r
}

func (s *scene) levels(p *plan.Plan, layout *plan.Layout) Choice {
	var names, reasons []string
	if i := slices.IndexFunc(layout.Nodes, func(n plan.Node) bool { return len(n.Groups) > 1 }); i >= 0 {
		names = append(names, layout.Nodes[i].GroupedBy)
		reasons = append(reasons, "ranks that are bound to one "+layout.Nodes[i].GroupedBy+" sum among themselves first")
	}
	switch {
	case p.Algorithm == inter.Linear:
		return Choice{"network", "linear uses no hierarchy"}
	case layout.Size() == 1:
		return Choice{"none", "there is one rank"}
	case layout.MostLocal > 1:
		names, reasons = append(names, "node"), append(reasons, "the ranks of a node share memory")
	case !s.settings.SHM:
		reasons = append(reasons, config.SHM+" is off, so each rank counts as a node")
	}
	if s.settings.Reproducible && s.settings.SHM && layout.Distributed() {
		reasons = append(reasons, config.Reproducible+" is on, so each subtree of the sum that lies on one node counts as a node")
	}
	if layout.Distributed() {
		names, reasons = append(names, "network"), append(reasons, fmt.Sprintf("there are %d nodes", len(layout.Nodes)))
	}
	return Choice{strings.Join(names, ", "), strings.Join(slices.Concat(reasons, s.fallbacks), "; ")}
}

func methodName(p *plan.Plan, size int, inPlace bool) string {
	switch {
	case inPlace:
		return "in-place"
	case !p.Piggybacked:
		return "large"
	case p.Kind >= call.NumDataKinds && !p.Staged || p.Bytes(size) <= plan.TinyBytes:
		return "tiny"
	}
	return "small"
}

func (c *Comm) method(p *plan.Plan) string { return methodName(p, c.Size(), c.inPlace) }

func methodChoice(p *plan.Plan, layout *plan.Layout, inPlace bool) Choice {
	name := methodName(p, layout.Size(), inPlace)
	switch name {
	case "tiny":
		return Choice{name, "the message fits beside its signature in the opening exchange's flag"}
	case "small":
		return Choice{name, "the message rides in the opening exchange, which saves a wait"}
	}
	chunks := fmt.Sprintf("%d chunk(s) of up to %d bytes", p.Chunks(), p.Piece*p.Kind.Blocks(layout.Size())*p.Type.Size())
	if p.Strided {
		chunks = fmt.Sprintf("%d chunk(s) of up to %d bytes from each block", p.Chunks(), p.Piece*p.Type.Size())
	}
	if inPlace {
		return Choice{name, "the buffers come from Alloc, so the ranks read them where they lie, in " + chunks}
	}
	return Choice{name, "the message follows the opening exchange, in " + chunks}
}

func algorithmName(p *plan.Plan) string {
	if p.Algorithm == nil {
		return "none"
	}
	return p.Algorithm.Name
}

func (s *scene) leaders(p *plan.Plan, layout *plan.Layout) Choice {
	switch {
	case !layout.Distributed():
		return Choice{"none", "nothing leaves the node"}
	case p.Algorithm == inter.Linear:
		return Choice{"every rank", "linear uses no hierarchy"}
	case p.Piggybacked || p.Chunks() == 1:
		return Choice{"1 a node", "the message crosses in one piece, on the first lane"}
	}
	why := "the fullest node has ranks for so many lanes, up to the number that fills a fast link"
	if s.settings.Leaders != config.Auto {
		why = config.Leaders + " sets the number of lanes"
	}
	return Choice{fmt.Sprintf("%d a node", min(layout.Lanes, p.Chunks())), why + "; chunks are dealt to lanes, led by the ranks nearest the NIC first"}
}

func rootChoice(p *plan.Plan, layout *plan.Layout) Choice {
	switch {
	case p.Kind.Rooted():
		return Choice{fmt.Sprintf("rank %d", p.Root), fmt.Sprintf("the call names it; it is on node %d", layout.NodeOf[p.Root])}
	case p.Algorithm == inter.Linear:
		return Choice{"rank 0", "linear passes everything through it, in rank order"}
	case p.Algorithm == inter.ReduceBcast:
		return Choice{"node 0", "the tree has its root at the leaders of rank 0's node"}
	}
	return Choice{"none", "all ranks play equal parts"}
}

// String returns the explanation as a few tables.
func (e *Explanation) String() string {
	var text strings.Builder
	if signature, err := e.Call.signature(len(e.Ranks)); err == nil {
		fmt.Fprintf(&text, "%v: %d bytes, %d rank(s)\n\n", signature, signature.Bytes(len(e.Ranks)), len(e.Ranks))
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
	var total Cost
	for rank, cost := range e.Ranks {
		row("%d\t%d\t%d\t%d", rank, cost.BytesSent, cost.Messages, cost.Operations)
		total = total.plus(cost, 1)
	}
	row("all\t%d\t%d\t%d", total.BytesSent, total.Messages, total.Operations)
	_ = table.Flush()
	return text.String()
}
