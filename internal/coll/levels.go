package coll

import (
	"fmt"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/shm"
)

// levels is a rank's place in a hierarchy: its node, and the lanes that it leads between nodes.
type levels struct {
	layout *plan.Layout
	rank   int
	node   *shm.Node
	lanes  []lane
}

type lane struct {
	*inter.Lane
	index      int
	looksAhead bool
	multicast  *multicast.Channel // nil unless a setting asks for it
}

// Place puts the engine's rank in its hierarchy. Segment is its node's, and events wake the ranks there that sleep on sockets.
func (e *Engine) Place(in Inputs, rank int, segment []byte, events map[int]sys.FD) {
	e.inputs, e.rank = in, rank
	e.levels = e.newLevels(in.Layout, segment, events)
}

// PlaceFlat adds the layout of the linear algorithms, in which the rank has a segment to itself.
func (e *Engine) PlaceFlat(flat *plan.Layout, segment []byte) {
	e.flat = e.newLevels(flat, segment, nil)
}

func (e *Engine) newLevels(layout *plan.Layout, segment []byte, events map[int]sys.FD) *levels {
	l := &levels{layout: layout, rank: e.rank, node: shm.NewNode(segment, layout, e.rank, events, e.waiter, &e.meter)}
	for index := range layout.Lanes {
		if layout.Distributed() && l.node.Leads(index) {
			l.lanes = append(l.lanes, lane{Lane: inter.NewLane(nil, layout.LeadersOf(index), &e.meter), index: index})
		}
	}
	return l
}

// PrivateSegment returns a segment for a rank's node, in Go's heap.
func PrivateSegment(layout *plan.Layout, rank int) []byte {
	size, _, _ := shm.Extent(layout, rank)
	return make([]byte, size)
}

// Node is the rank's side of its node's segment.
func (e *Engine) Node() *shm.Node { return e.levels.node }

// Channels describes the lanes that this rank leads. All ranks list theirs in the same order.
func (e *Engine) Channels() (channels []transport.Channel) {
	for _, lane := range e.levels.lanes {
		channels = append(channels, transport.Channel{Name: fmt.Sprint("lane ", lane.index),
			Ranks: e.levels.layout.LeadersOf(lane.index), Memory: e.levels.node.LaneMemory(lane.index), Reduces: true})
	}
	if e.flat != nil && len(e.flat.lanes) > 0 { // its segment is Go's memory, which a device must not hold
		channels = append(channels, transport.Channel{Name: "linear", Ranks: e.flat.layout.LeadersOf(0), Reduces: true})
	}
	return channels
}

// SetTransports closes the lanes' transports, and takes over one for each of Channels, or none.
func (e *Engine) SetTransports(transports []inter.Transport) {
	for _, t := range e.transports {
		t.Close()
	}
	e.transports = transports
	for i, t := range transports {
		l, index := e.levels, i
		if i == len(l.lanes) {
			l, index = e.flat, 0
		}
		lane := &l.lanes[index]
		lane.Lane = inter.NewLane(t, l.layout.LeadersOf(lane.index), &e.meter)
		lane.SetInbox(transport.InboxOf(t))
		if lane.looksAhead = l == e.levels && lane.LookAhead(); l == e.levels && lane.looksAhead != e.inputs.Registered {
			e.inputs.Registered, e.kept, e.step, e.last = lane.looksAhead, keptPlans{}, Plan{}, nil // the plans were for another transport
		}
	}
}

// NewLane returns a lane that the caller drives itself. Its traffic counts in the engine's Cost.
func (e *Engine) NewLane(t inter.Transport, ranks []int) *inter.Lane {
	return inter.NewLane(t, ranks, &e.meter)
}

// crossSmall is the first leaders' part of the signature exchange. It completes vector in place.
func (e *Engine) crossSmall(l *levels, r *round, vector []byte) error {
	if !l.layout.Distributed() {
		return nil
	}
	first := l.lanes[0]
	problem := l.problem(r, 0, vector)
	if r.gathersTo >= 0 && len(vector) > 0 {
		problem.Kind, problem.Root = call.Gather, l.layout.NodeOf[r.gathersTo]
	}
	first.Open(r.Call, problem, vector, &r.Network)
	return first.Finish(e.waiter)
}

// crossLarge advances the lanes that this rank leads, and reports whether any moved.
func (e *Engine) crossLarge(l *levels, r *round) (moved bool, err error) {
	if r.algorithm == byMulticast {
		return e.crossByMulticast(l, r)
	}
	for i := range l.lanes {
		advanced, err := e.advance(l, r, &l.lanes[i])
		if err != nil {
			return false, err
		}
		released, err := e.release(l, &l.lanes[i])
		if err != nil {
			return false, err
		}
		moved = moved || advanced || released
	}
	return e.phases.Mark(trace.Network, moved), nil
}

// advance takes a lane's chunk through its steps, as far as it can.
func (e *Engine) advance(l *levels, r *round, lane *lane) (moved bool, err error) {
	if !lane.Busy() {
		chunk, ready := l.node.Outbound(lane.index)
		if !ready {
			return false, nil
		}
		lane.Start(r.algorithm, l.problem(r, lane.index, chunk), chunk, &r.Network)
		lane.Bypass(l.node.Bypass(lane.index))
	}
	if lane.looksAhead {
		lane.Foresee(l.node.AfterOutbound(lane.index))
	}
	if moved, err = lane.Advance(e.waiter); err != nil || lane.Busy() {
		return moved, err
	}
	l.node.CompleteOutbound(lane.index)
	return true, nil
}

// release gives back the slots of the chunks whose sends have all arrived.
func (e *Engine) release(l *levels, lane *lane) (moved bool, err error) {
	for ; ; moved = true {
		chunk, isNeeded, exists := l.node.Unreleased(lane.index)
		if !exists {
			return moved, nil
		}
		if isHeld, err := lane.Holds(e.waiter, chunk, isNeeded); err != nil || isHeld {
			return moved, err
		}
		l.node.ReleaseOutbound(lane.index)
	}
}

// problem is what the nodes have to do with a lane's buffer.
func (l *levels) problem(r *round, lane int, buffer []byte) inter.Problem {
	problem := inter.Problem{Kind: call.Barrier, Nodes: len(l.layout.Nodes), Me: l.layout.NodeOf[l.rank]}
	if len(buffer) == 0 {
		return problem
	}
	problem.Kind, problem.Count = r.Kind, len(buffer)/r.Network.InSize
	if r.Kind.Rooted() {
		problem.Root = l.layout.NodeOf[r.Root]
	}
	if r.Kind.Blocks(l.layout.Size()) > 1 {
		problem.Starts = l.node.NodeStarts(lane)
	}
	if r.Strided {
		problem.Stride = int(r.Count)
	}
	return problem
}
