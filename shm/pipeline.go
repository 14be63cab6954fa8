package shm

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// localDepth is the chunks in flight where every rank has a core and no network
// intervenes. More would only push each other out of the cache, except where data
// flows one way: there a deep ring lets the senders leave early.
const localDepth = 3

// A pipeline takes a message through the node in chunks. Each rank owns a slice of
// every chunk, and each chunk passes these phases, every rank at its own pace:
//
//	stage   copy the input to the segment, except the slice that this rank sums
//	group   sum this rank's slice of its group's inputs (only if there are groups)
//	sum     sum this rank's slice of the node's inputs, or of the groups' sums
//	cross   the lane's leader completes the chunk with the other nodes (if any)
//	take    copy the result out
//
// A collective that reduces nothing skips the first two, and in place of summing
// its senders put their data where the result goes. This file says when a phase
// may run, and chunk.go what it does.
//
// Slots are reused in rings, so a phase waits for two things: its input, and the
// last readers of the slot that it writes. All rings are free when a pipeline starts,
// since the signature exchange was a barrier.
type pipeline struct {
	base   uint64 // chunks in all earlier calls
	chunks int
	next   [numPhases]int
	known  [numPhases]uint64 // the whole node was last seen to have come this far
	lanes  []int             // the first chunk that each lane has not completed
	held   []int             // and the first that it has not released

	blocks                  int
	stage, groupSum, result ring
	overlaid, inCallersDst  bool // where results lie; see Node.result
	bypassed                bool // the lane takes the input from src; see Node.Outbound
}

// A ring is the geometry of the slots in one area.
type ring struct{ stride, depth int }

// SlotBytes is the room that a chunk takes in a ring.
func SlotBytes(chunkBytes int) int { return roundUp(chunkBytes, lineBytes) }

func newRing(chunkBytes, maxDepth int) ring {
	stride := SlotBytes(chunkBytes)
	// A strided chunk may outgrow the ring, which it does not use.
	return ring{stride, max(1, min(maxDepth, ringBytes/stride))}
}

func (r ring) slot(area []byte, chunk int) []byte { return area[chunk%r.depth*r.stride:] }

// swapSlot is where one of a pair puts chunk k for the other. They trade rings on every lap,
// from one call to the next too, so each writes the lines that it last read and still has in its cache.
func (n *Node) swapSlot(r ring, sender, k int) []byte {
	turn := int((n.pipeline.base + uint64(k)) % uint64(2*r.depth))
	return r.slot(n.stages[sender^(turn/r.depth)], turn)
}

// restartPipeline forgets the last pipeline, and returns how many chunks of the next may be in flight.
func (n *Node) restartPipeline() (depth int) {
	f, p := &n.pipeline, n.plan
	f.base += uint64(f.chunks)
	f.chunks, f.blocks, f.next = p.Chunks(), p.Kind.Blocks(n.layout.Size()), [numPhases]int{}
	f.lanes = f.lanes[:0]
	for lane := range n.Leaders {
		f.lanes = append(f.lanes, lane)
	}
	f.held = append(f.held[:0], f.lanes...)
	if !n.Oversubscribed && !n.layout.Distributed() && !p.Kind.Rooted() {
		return min(f.chunks, localDepth)
	}
	return f.chunks
}

// StartPipeline begins moving the data of a call whose signature exchange did not deliver it.
func (n *Node) StartPipeline() {
	f, p, depth := &n.pipeline, n.plan, n.restartPipeline()
	elements, alone := p.ChunkElements(n.layout.Size()), len(n.Ranks) == 1
	f.stage = newRing(elements*p.Local.InSize, depth)
	f.groupSum = newRing(elements*p.Partial.OutSize, depth)
	f.result = n.resultRing(p, depth)
	f.overlaid = p.Kind.Reduces() && n.layout.IsOneGroup()
	f.bypassed = alone && p.Kind == call.Allreduce && !p.Wide || p.Strided
	f.inCallersDst = f.bypassed || n.worksInDst(p, n.dst != nil)

	if !p.Kind.Reduces() || alone || n.shared.srcs {
		f.next[staged] = f.chunks
	}
	if !p.Kind.Reduces() || len(n.Groups) == 1 {
		f.next[grouped] = f.chunks
	}
	// A rank whose buffers are used in place stays to the end, as a closing barrier.
	if inPlace := n.shared.srcs || n.shared.dsts; !inPlace {
		if n.src == nil {
			n.pass(summed, f.chunks)
		}
		if !n.receives() {
			n.pass(taken, f.chunks)
		}
	}
}

// worksInDst reports whether a round's chunks cross the network in the caller's dst, and need no slots.
func (n *Node) worksInDst(p *plan.Round, hasDst bool) bool {
	return len(n.Ranks) == 1 && p.Kind.Blocks(n.layout.Size()) == 1 && hasDst && !p.Wide && !p.InSegment || p.Strided
}

// resultRing has room for two batches if it can, so that the node fills one while the other crosses the network.
func (n *Node) resultRing(p *plan.Round, maxDepth int) ring {
	r := newRing(p.ChunkElements(n.layout.Size())*p.Network.InSize, maxDepth)
	if p.Batch > 1 {
		r.depth = max(p.Batch, min(maxDepth, 2*p.Batch, n.layout.LaneBytes/r.stride))
	}
	return r
}

// ReducesIntoDst reports whether Reduce writes to the caller's dst, and so must wait until all nodes agree on the call.
func (n *Node) ReducesIntoDst() bool { return n.pipeline.inCallersDst && n.plan.Kind == call.Reduce }

// Reduce takes the next chunks a phase towards the node's sum, and reports whether any moved.
func (n *Node) Reduce() (moved bool) {
	f := &n.pipeline
	if k := f.next[staged]; k < f.chunks && n.stageIsFree(k) {
		n.stageChunk(k)
		moved = n.pass(staged, k+1)
	}
	if k := f.next[grouped]; k < f.chunks && n.inputsAreReady(k) && n.allPassed(summed, k-f.groupSum.depth) {
		moved = n.access(grouped, k, (*Node).sumGroup) || moved
	}
	if k := f.next[summed]; k < f.chunks && n.addendsAreReady(k) && n.resultIsFree(k) {
		moved = n.access(summed, k, (*Node).sumNode) || moved
	}
	return moved
}

// FanOut copies the next chunk out if its result is ready, and reports whether it was.
func (n *Node) FanOut() (moved bool) {
	k := n.pipeline.next[taken]
	if k == n.pipeline.chunks {
		return false
	}
	if n.layout.Distributed() && !n.lanePassed(&n.header.crossed, k) || !n.layout.Distributed() && !n.allPassed(summed, k) {
		return false
	}
	n.takeChunk(k)
	return n.pass(taken, k+1)
}

// Busy reports whether this rank has more to do.
func (n *Node) Busy() bool {
	f := &n.pipeline
	for lane, k := range f.held {
		if k < f.chunks && n.Leads(lane) && n.layout.Distributed() {
			return true
		}
	}
	return min(f.next[staged], f.next[summed], f.next[taken]) < f.chunks
}

func (n *Node) stageIsFree(k int) bool {
	previous := k - n.pipeline.stage.depth
	return n.allPassed(summed, previous) && (!n.pipeline.overlaid || n.allPassed(taken, previous))
}

func (n *Node) inputsAreReady(k int) bool {
	if len(n.Ranks) == 1 || n.shared.srcs {
		return true
	}
	if len(n.Groups) == 1 {
		return n.allPassed(staged, k)
	}
	return n.passed(n.Groups[n.group], staged, k)
}

func (n *Node) addendsAreReady(k int) bool {
	switch {
	case !n.plan.Kind.Reduces():
		return true
	case len(n.Groups) > 1:
		return n.allPassed(grouped, k)
	}
	return n.inputsAreReady(k)
}

func (n *Node) resultIsFree(k int) bool {
	f := &n.pipeline
	if n.shared.dsts {
		return true
	}
	previous := k - f.result.depth*len(f.lanes)
	return n.allPassed(taken, previous) && (previous < 0 || !n.layout.Distributed() || n.lanePassed(&n.header.released, previous))
}

// allPassed reports whether the whole node has taken chunk k through a phase. There is none before 0.
func (n *Node) allPassed(ph phase, k int) bool {
	f := &n.pipeline
	if k < 0 || f.known[ph] > f.base+uint64(k) {
		return true
	}
	if !n.passed(n.everyone, ph, k) {
		return false
	}
	f.known[ph] = f.base + uint64(k) + 1
	return true
}

func (n *Node) passed(ranks []int, ph phase, k int) bool {
	if n.pipeline.next[ph] <= k {
		return false
	}
	for _, rank := range ranks {
		if rank != n.me && !n.reached(&n.flags[rank].chunks[ph].Uint64, n.pipeline.base+uint64(k)+1, rank) {
			return false
		}
	}
	return true
}

// pass announces that this rank has taken so many chunks through a phase.
func (n *Node) pass(ph phase, chunks int) bool {
	n.pipeline.next[ph] = chunks
	n.raise(&n.flags[n.me].chunks[ph].Uint64, n.pipeline.base+uint64(chunks))
	return true
}
