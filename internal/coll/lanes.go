package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// This file has a leader's work between nodes. Of L lanes, lane i takes the chunks i, i+L, i+2L, ...

// A lane is one that this rank leads. It is the inter.Source of its own chunks.
type lane struct {
	*inter.Lane
	levels    *levels
	index     int
	multicast *multicast.Channel // nil unless a setting asks for it

	round             *round
	chunks, completed int // of that round, on this lane
}

func (l *lane) chunkNumber(i int) int { return l.index + i*l.levels.layout.Lanes }

func (l *lane) Chunk(i int) (c inter.Chunk) {
	c.Buffer, c.Dst, c.Src = l.levels.node.Outbound(l.chunkNumber(i))
	c.Problem = l.levels.problem(l.round, l.chunkNumber(i), c.Buffer)
	return c
}

func (l *lane) IsReady(i int) bool { return l.levels.node.MayCross(l.chunkNumber(i)) }

// problem is what the nodes have to do with chunk k, or with the piggybacked data.
func (l *levels) problem(r *round, k int, buffer []byte) inter.Problem {
	problem := inter.Problem{Kind: r.Kind, Nodes: len(l.layout.Nodes), Me: l.layout.NodeOf[l.rank], Count: len(buffer) / r.Network.InSize}
	if r.Kind.Rooted() {
		problem.Root = l.layout.NodeOf[r.Root]
	}
	if r.Kind.Blocks(l.layout.Size()) > 1 {
		problem.Starts = l.node.NodeStarts(k)
	}
	if r.Strided {
		problem.Stride = int(r.Count)
	}
	return problem
}

// crossSmall is the first leaders' part of the signature exchange. It completes vector in place.
// In a round that sends early, it returns once its signatures are sent, and sendEarly awaits the answers.
func (e *Engine) crossSmall(l *levels, r *round, vector []byte) error {
	if !l.layout.Distributed() {
		return nil
	}
	problem := inter.Problem{Kind: call.Barrier, Nodes: len(l.layout.Nodes), Me: l.layout.NodeOf[l.rank]}
	if len(vector) > 0 {
		if problem = l.problem(r, 0, vector); r.gathersTo >= 0 {
			problem.Kind, problem.Root = call.Gather, l.layout.NodeOf[r.gathersTo]
		}
	}
	l.exchange.Open(r.Call, e.inputs.exchangeAlgorithm(), problem, vector, &r.Network)
	if r.sendsEarly {
		return l.exchange.Flush(e.waiter)
	}
	return l.exchange.Finish(e.waiter)
}

// startChunks readies the node's pipeline and this rank's lanes for a round's chunks.
func (l *levels) startChunks(r *round) {
	l.node.StartPipeline()
	task := inter.Task{Algorithm: r.algorithm, Order: r.order, Reducer: &r.Network, Codec: r.codec, Batch: r.Batch}
	for i := range l.lanes {
		lane := &l.lanes[i]
		lane.round, lane.completed, lane.chunks = r, 0, (r.Chunks()-lane.index+l.layout.Lanes-1)/l.layout.Lanes
		task.Source, task.Chunks = lane, lane.chunks
		lane.Begin(task)
	}
}

// sendEarly ends the signature exchange. Meanwhile the node sums its first chunks, and the lanes send them.
//
// Nobody reads those until all nodes agree: they wait in the sockets' buffers, behind the signatures.
// So no dst changes before then. After a mismatch they are never read, since the communicator is broken.
func (e *Engine) sendEarly(l *levels, r *round) error {
	l.startChunks(r)
	for {
		isAgreed, moved, err := e.checkAgreement(l)
		if isAgreed || err != nil {
			e.waiter.Moved()
			return err
		}
		if !l.node.ReducesIntoDst() {
			moved = e.phases.Mark(trace.Reduce, l.node.Reduce()) || moved
		}
		for i := range l.lanes {
			sent, err := l.lanes[i].Send(e.waiter)
			if err != nil {
				return err
			}
			moved = moved || sent
		}
		if err := e.waiter.Turn(moved); err != nil {
			return err
		}
	}
}

func (e *Engine) checkAgreement(l *levels) (isAgreed, moved bool, err error) {
	if !l.node.Leads(0) {
		return l.node.IsAgreed(), false, nil
	}
	if moved, err = l.exchange.Advance(e.waiter); err != nil || l.exchange.Busy() {
		return false, moved, err
	}
	l.node.Agree()
	return true, true, nil
}

// crossLarge advances the lanes that this rank leads, and reports whether any moved.
func (e *Engine) crossLarge(l *levels, r *round) (moved bool, err error) {
	for i := range l.lanes {
		lane, advance := &l.lanes[i], (*Engine).advance
		if r.algorithm == byMulticast {
			advance = (*Engine).advanceByMulticast
		}
		advanced, err := advance(e, lane)
		if err != nil {
			return false, err
		}
		released, err := e.release(lane)
		if err != nil {
			return false, err
		}
		moved = moved || advanced || released
	}
	return e.phases.Mark(trace.Network, moved), nil
}

// advance takes a lane's chunks through their steps, as far as it can.
func (e *Engine) advance(lane *lane) (moved bool, err error) {
	moved, err = lane.Advance(e.waiter)
	for ; lane.completed < lane.Done(); lane.completed++ {
		lane.levels.node.CompleteOutbound(lane.index)
	}
	return moved, err
}

// release gives back the slots of the chunks whose sends have all arrived.
func (e *Engine) release(lane *lane) (moved bool, err error) {
	for node := lane.levels.node; ; moved = true {
		chunk, isNeeded, exists := node.Unreleased(lane.index)
		if !exists {
			return moved, nil
		}
		if isHeld, err := lane.Holds(e.waiter, chunk, isNeeded); err != nil || isHeld {
			return moved, err
		}
		node.ReleaseOutbound(lane.index)
	}
}
