package shm

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// This file has what each phase of the pipeline does to one chunk.

// srcOf is a run of a rank's input, wherever this rank can read it.
func (n *Node) srcOf(rank, k int, r run) []byte {
	switch {
	case rank == n.me:
		return n.inBuffer(n.src, n.plan.Kind.Senders(), r)
	case n.shared.srcs:
		return n.inBuffer(n.shared.src.mapping[n.shared.places[rank].src.offset:], n.plan.Kind.Senders(), r)
	}
	return r.in(n.pipeline.stage.slot(n.stages[rank], k), n.plan.Local.InSize)
}

// dstOf is a run of this rank's output, or of a peer's that is shared.
func (n *Node) dstOf(rank int, r run) []byte {
	buffer := n.dst
	if rank != n.me {
		buffer = n.shared.dst.mapping[n.shared.places[rank].dst.offset:]
	}
	return n.inBuffer(buffer, n.plan.Kind.Receivers(), r)
}

// result is where a run of the node's result lies, in the slice of the rank reducer.
func (n *Node) result(k, reducer int, r run) []byte {
	f := &n.pipeline
	switch {
	case f.inCallersDst: // nobody else needs to see it
		return n.dstOf(n.me, n.runAt(k, r.at, r.at+r.length))
	case f.overlaid: // on top of an input, whose lines the reducer has just fetched
		return r.in(f.stage.slot(n.stages[(reducer+1)%len(n.Ranks)], k), n.plan.Network.InSize)
	case n.plan.Kind == call.Allgather && n.isPair:
		r.at -= n.pieceStart(k, r.block)
		return r.in(n.swapSlot(f.result, r.block, k), n.plan.Network.InSize)
	}
	return r.in(n.laneSlot(k), n.plan.Network.InSize)
}

// among returns the ranks of this node, from..to, that are in party for a run.
func (n *Node) among(party call.Party, r run) (from, to int) {
	rank := n.root
	switch party {
	case call.Everyone:
		return 0, len(n.Ranks)
	case call.Owner:
		rank = r.block - n.first
	}
	if rank < 0 || rank >= len(n.Ranks) {
		return 0, 0
	}
	return rank, rank + 1
}

func (n *Node) stageChunk(k int) {
	from, to := n.slice(k, n.index, len(n.Groups[n.group]))
	slot := n.pipeline.stage.slot(n.stages[n.me], k)
	for _, span := range [2][2]int{{0, from}, {to, n.chunkLength(k)}} {
		for at := span[0]; at < span[1]; {
			r := n.runAt(k, at, span[1])
			n.meter.Copy(r.in(slot, n.plan.Local.InSize), n.srcOf(n.me, k, r))
			at += r.length
		}
	}
}

func (n *Node) srcsOf(ranks []int, k int, r run) [][]byte {
	srcs := n.srcs[:0]
	for _, rank := range ranks {
		srcs = append(srcs, n.srcOf(rank, k, r))
	}
	return srcs
}

func (n *Node) groupSum(group, k int, r run) []byte {
	return r.in(n.pipeline.groupSum.slot(n.groupSums[group], k), n.plan.Partial.OutSize)
}

func (n *Node) sumGroup(k int) {
	group := n.Groups[n.group]
	for at, end := n.slice(k, n.index, len(group)); at < end; {
		r := n.runAt(k, at, end)
		n.meter.Apply(&n.plan.Partial, append(n.dsts[:0], n.groupSum(n.group, k, r)), n.srcsOf(group, k, r))
		at += r.length
	}
}

func (n *Node) sumNode(k int) {
	if n.pipeline.bypassed {
		return
	}
	if !n.plan.Kind.Reduces() && !n.shared.dsts {
		n.putChunk(k)
		return
	}
	for at, end := n.slice(k, n.me, len(n.Ranks)); at < end; {
		r := n.runAt(k, at, end)
		reducer, addends := n.addends(k, r)
		n.meter.Apply(reducer, n.outputs(k, r), addends)
		at += r.length
	}
}

// putChunk copies what this rank sends to where the result goes.
func (n *Node) putChunk(k int) {
	if from, to := n.ownPiece(k); from < to {
		r := n.runAt(k, from, to)
		n.put(n.result(k, n.me, r), n.srcOf(n.me, k, r))
	}
}

func (n *Node) addends(k int, r run) (*kernel.Reducer, [][]byte) {
	if !n.plan.Kind.Reduces() || len(n.Groups) == 1 {
		from, to := n.among(n.plan.Kind.Senders(), r)
		return &n.plan.Local, n.srcsOf(n.everyone[from:to], k, r)
	}
	srcs := n.srcs[:0]
	for group := range n.Groups {
		srcs = append(srcs, n.groupSum(group, k, r))
	}
	return &n.plan.Merge, srcs
}

// outputs lists where a run that this rank sums goes: straight to every buffer
// that wants it and is within reach, and to the segment for the rest.
func (n *Node) outputs(k int, r run) [][]byte {
	dsts := n.dsts[:0]
	if n.layout.Distributed() {
		return append(dsts, n.result(k, n.me, r))
	}
	from, to := n.among(n.plan.Kind.Receivers(), r)
	if n.shared.dsts {
		for rank := from; rank < to; rank++ {
			dsts = append(dsts, n.dstOf(rank, r))
		}
		return dsts
	}
	if from <= n.me && n.me < to {
		dsts = append(dsts, n.dstOf(n.me, r))
	}
	if len(dsts) < to-from {
		dsts = append(dsts, n.result(k, n.me, r))
	}
	return dsts
}

func (n *Node) takeChunk(k int) {
	switch {
	case !n.receives() || n.shared.dsts:
	case n.plan.Strided: // the others' pieces have arrived where they belong
		from, to := n.ownPiece(k)
		n.take(k, 0, from, to)
	case n.layout.Distributed() || !n.plan.Kind.Reduces():
		n.take(k, 0, 0, n.chunkLength(k))
	default:
		// Starting after its own slice, each rank reads from a different one.
		for i := 1; i < len(n.Ranks); i++ {
			reducer := (n.me + i) % len(n.Ranks)
			from, to := n.slice(k, reducer, len(n.Ranks))
			n.take(k, reducer, from, to)
		}
	}
}

// take copies out what this rank receives of the elements at..end.
func (n *Node) take(k, reducer, at, end int) {
	if n.plan.Kind.Receivers() == call.Owner {
		from, to := n.ownPiece(k)
		at, end = max(at, from), min(end, to)
	}
	for at < end {
		r := n.runAt(k, at, end)
		if n.plan.Kind.Senders() == call.Owner && r.block == n.first+n.me {
			n.finish(n.dstOf(n.me, r), n.srcOf(n.me, k, r)) // nothing to do, if in place
		} else {
			n.finish(n.dstOf(n.me, r), n.result(k, reducer, r))
		}
		at += r.length
	}
}

func (n *Node) finish(dst, result []byte) {
	n.meter.Apply(&n.plan.Finish, append(n.dsts[:0], dst), append(n.srcs[:0], result))
}
