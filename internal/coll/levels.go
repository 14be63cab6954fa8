package coll

import (
	"fmt"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/transport"
	"github.com/hiercoll/hiercoll/shm"
)

// levels is a rank's place in a hierarchy: its node, and the lanes that it leads between nodes.
type levels struct {
	layout *plan.Layout
	rank   int
	node   *shm.Node
	lanes  []lane
	// exchange carries the signature exchange between nodes, on the first lane's transport.
	exchange *inter.Lane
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
			l.lanes = append(l.lanes, lane{levels: l, index: index})
			e.connect(&l.lanes[len(l.lanes)-1], nil)
		}
	}
	return l
}

// connect puts a lane on a transport.
func (e *Engine) connect(lane *lane, t inter.Transport) {
	open := func() *inter.Lane {
		opened := e.NewLane(t, lane.levels.layout.LeadersOf(lane.index))
		opened.SetInbox(transport.InboxOf(t))
		return opened
	}
	if lane.Lane = open(); lane.index == 0 {
		lane.levels.exchange = open()
	}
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
		channels = append(channels, transport.Channel{Name: fmt.Sprint("lane ", lane.index), Number: lane.index,
			Ranks: e.levels.layout.LeadersOf(lane.index), Memory: e.levels.node.LaneMemory(lane.index), Reduces: true})
	}
	if e.flat != nil && len(e.flat.lanes) > 0 { // its segment is Go's memory, which a device must not hold
		channels = append(channels, transport.Channel{Name: "linear", Number: e.levels.layout.Lanes, Ranks: e.flat.layout.LeadersOf(0), Reduces: true})
	}
	return channels
}

// SetTransports closes the lanes' transports, and takes over one for each of Channels, or none.
// All ranks call it at one point, even those that lead no lane. See Inputs for isRegistered.
func (e *Engine) SetTransports(transports []inter.Transport, isRegistered bool) {
	for _, t := range e.SwapTransports(transports, isRegistered) {
		t.Close()
	}
}

// CloseTransports ends the engine's use. It leaves the planner's inputs alone, which PlanOnGPU may still be reading.
func (e *Engine) CloseTransports() {
	for _, t := range e.transports {
		t.Close()
	}
	e.transports = nil
}

// SwapTransports is SetTransports, but returns the old ones open.
func (e *Engine) SwapTransports(transports []inter.Transport, isRegistered bool) (old []inter.Transport) {
	old, e.transports, e.inputs.Registered = e.transports, transports, isRegistered
	e.forgetPlans()
	for i, t := range transports {
		if i == len(e.levels.lanes) {
			e.connect(&e.flat.lanes[0], t)
		} else {
			e.connect(&e.levels.lanes[i], t)
			e.levels.lanes[i].LookAhead()
		}
	}
	return old
}

// SetLink has the plans suit a link, and gives each lane so many connections to a peer. All ranks call it at one point.
func (e *Engine) SetLink(link plan.Link, connections int) {
	e.inputs.Link = link
	e.forgetPlans()
	for _, t := range e.transports {
		transport.Spread(t, connections)
	}
}

func (e *Engine) forgetPlans() { e.kept, e.step = keptPlans{}, Plan{} }

// NewLane returns a lane that the caller drives itself. Its traffic counts in the engine's Cost.
func (e *Engine) NewLane(t inter.Transport, ranks []int) *inter.Lane {
	return inter.NewLane(t, ranks, &e.meter)
}
