package hier

import (
	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// An engine carries out one rank's part of each plan. With a dry meter it needs
// no peers, and only counts.
type engine struct {
	levels  *levels
	flat    *levels // for the linear algorithms; nil unless a setting asks for them
	network network
	waiter  wait.Waiter
	meter   kernel.Meter
	phases  *trace.Phases // nil unless calls are recorded

	plans [call.NumKinds]plan.Plan // the last of each kind
	last  *plan.Plan
	// inPlace says that the last round read the ranks' buffers where they lie.
	inPlace bool

	segment mmap.MMap // nil if no memory is shared
	events  map[int]sys.FD
}

// levels is a rank's place in a hierarchy: its node, and the lanes that it leads.
type levels struct {
	layout *plan.Layout
	rank   int
	node   *shm.Node
	lanes  []lane
}

type lane struct {
	*inter.Lane
	index int
}

// newLevels places rank in a layout. Memory is its node's segment.
func (e *engine) newLevels(layout *plan.Layout, rank int, memory []byte, transport func(lane int) inter.Transport) *levels {
	l := &levels{layout: layout, rank: rank, node: shm.NewNode(memory, layout, rank, e.events, &e.waiter, &e.meter)}
	for index := range layout.Lanes {
		if layout.Distributed() && l.node.Leads(index) {
			l.lanes = append(l.lanes, lane{inter.NewLane(transport(index), layout.LeadersOf(index), &e.meter), index})
		}
	}
	return l
}

func (e *engine) planFor(signature call.Signature, settings *config.Values) *plan.Plan {
	p := &e.plans[signature.Caller()]
	if p.Signature != signature || p.Why == "" {
		p.Choose(signature, e.levels.layout, settings)
	}
	return p
}

// run carries out one round.
func (e *engine) run(round uint64, p *plan.Plan, dst, src []byte) error {
	node := e.levels.node
	e.last = p
	node.Begin(round, p, dst, src)
	delivered, err := e.open(p)
	e.phases.Mark(trace.SignatureExchange, true)
	switch e.waiter.Pipelining = true; {
	case delivered || err != nil:
	case p.Staged:
		for node.StartBlocks(); node.Busy() && err == nil; {
			err = e.waiter.Turn(e.phases.Mark(trace.FanOut, node.MoveBlocks()))
		}
	case p.Algorithm == inter.Linear:
		e.flat.node.Begin(round, p, dst, src)
		err = e.flat.node.End(e.flow(e.flat, p))
	default:
		err = e.flow(e.levels, p)
	}
	e.waiter.Pipelining, e.inPlace = false, node.InPlace() && p.Algorithm != inter.Linear
	return node.End(err)
}

// open is the exchange that every call begins with. It ends only if all ranks
// make the same call, and reports whether it delivered the data too.
func (e *engine) open(p *plan.Plan) (delivered bool, err error) {
	l := e.levels
	if l.node.Publish(); !l.node.FansIn() {
		return l.node.ReadAll()
	}
	riding, err := l.node.FanIn()
	if err != nil {
		return false, err
	}
	if l.node.Leads(0) {
		if err := e.consultNodes(p, riding); err != nil {
			return false, err
		}
		l.node.Release()
	}
	return l.node.AwaitRelease()
}

// consultNodes is the first leaders' part of the opening.
func (e *engine) consultNodes(p *plan.Plan, riding []byte) error {
	if !e.levels.layout.Distributed() {
		return nil
	}
	first := e.levels.lanes[0]
	for first.Open(p.Signature, e.levels.problem(p, riding), riding, &p.Network); ; {
		moved, err := first.Advance(&e.waiter)
		if err != nil {
			return err
		}
		if !first.Busy() {
			e.waiter.Moved()
			return nil
		}
		if err := e.waiter.Turn(moved); err != nil {
			return err
		}
	}
}

// problem is what the nodes have to do with a buffer.
func (l *levels) problem(p *plan.Plan, buffer []byte) inter.Problem {
	problem := inter.Problem{Kind: call.Barrier, Nodes: len(l.layout.Nodes), Me: l.layout.NodeOf[l.rank]}
	if len(buffer) == 0 {
		return problem
	}
	problem.Kind, problem.Count = p.Kind, len(buffer)/p.Network.InSize
	if p.Kind.Rooted() {
		problem.Root = l.layout.NodeOf[p.Root]
	}
	if p.Kind.Blocks(l.layout.Size()) > 1 {
		problem.Starts = l.layout.Starts
	}
	if p.Strided {
		problem.Stride = int(p.Count)
	}
	return problem
}

func (e *engine) close() error {
	for _, l := range []*levels{e.levels, e.flat} {
		if l != nil {
			for _, lane := range l.lanes {
				lane.Close()
			}
			l.node, l.lanes = nil, nil
		}
	}
	for _, event := range e.events {
		event.Close()
	}
	if e.segment == nil {
		return nil
	}
	return e.segment.Unmap()
}
