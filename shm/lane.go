package shm

import "github.com/hiercoll/hiercoll/internal/config"

// This file has a leader's side of the pipeline. It completes its lane's chunks in order, and later releases them in order.

// LaneMemory is the part of the segment in which a lane's chunks cross the network, if their batches
// are of one. It holds no flag and no rank's input, so other nodes may write to it.
func (n *Node) LaneMemory(lane int) []byte { return n.results[lane][:ringBytes:ringBytes] }

// Outbound returns the buffers of an inter.Chunk for chunk k, which need not be ready.
func (n *Node) Outbound(k int) (buffer, dst, src []byte) {
	if n.pipeline.bypassed {
		from, to := n.ownPiece(k)
		own := n.runAt(k, from, to)
		if src = n.srcOf(n.me, k, own); n.plan.InSegment {
			dst = n.dstOf(n.me, own)
		}
	}
	return n.crossing(k), dst, src
}

// MayCross reports whether the node's part of chunk k is ready to cross the network.
func (n *Node) MayCross(k int) bool { return n.allPassed(summed, k) && n.resultIsFree(k) }

// crossing is the memory in which chunk k crosses the network.
func (n *Node) crossing(k int) []byte {
	p, whole := n.plan, run{length: n.chunkLength(k)}
	switch {
	case p.Strided:
		length := (n.pipeline.blocks-1)*int(p.Count) + n.pieceLength(k)
		return n.dst[k*p.Piece*p.Local.InSize:][:length*p.Local.InSize]
	case n.pipeline.bypassed && p.InSegment:
		return whole.in(n.laneSlot(k), p.Network.InSize)
	}
	return n.result(k, 0, whole)
}

func (n *Node) laneSlot(k int) []byte {
	f := &n.pipeline
	return f.result.slot(n.results[k%len(f.lanes)], k/len(f.lanes))
}

// CompleteOutbound announces that a lane's next chunk now holds the final result.
func (n *Node) CompleteOutbound(lane int) {
	n.passLane(&n.header.crossed[lane], &n.pipeline.lanes[lane])
}

// Unreleased returns the lane's first chunk that is complete and not released, if it has one.
// It is needed if the lane cannot go on without it: there is no next chunk, or that needs the same slot.
func (n *Node) Unreleased(lane int) (chunk []byte, isNeeded, exists bool) {
	f := &n.pipeline
	k, next := f.held[lane], f.lanes[lane]
	if k == next {
		return nil, false, false
	}
	return n.crossing(k), next >= f.chunks || next-k >= f.result.depth*len(f.lanes), true
}

// ReleaseOutbound announces that the network has finished with that chunk, whose slot may then be written again.
func (n *Node) ReleaseOutbound(lane int) {
	n.passLane(&n.header.released[lane], &n.pipeline.held[lane])
}

func (n *Node) passLane(count *flag, k *int) {
	n.raise(&count.Uint64, n.pipeline.base+uint64(*k)+1)
	*k += len(n.pipeline.lanes)
}

// lanePassed reports whether chunk k is counted in its lane's flag.
func (n *Node) lanePassed(counts *[config.MaxLeaders]flag, k int) bool {
	lane := k % len(n.pipeline.lanes)
	return n.reached(&counts[lane].Uint64, n.pipeline.base+uint64(k)+1, n.Leaders[lane])
}
