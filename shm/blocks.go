package shm

import "github.com/hiercoll/hiercoll/internal/call"

// This file has Gather, Scatter and Alltoall on one node. Each sender has a block in its
// src for each receiver, and each receiver one in its dst for each sender.
//
// A sender copies a piece of every block into a slot, and each receiver copies its own out. For small
// blocks the slot is the sender's envelope (prepare.go). Larger ones go through a pipeline of two phases: copying
// in counts as staged, and copying out as summed. Where the counts vary, a short block just ends early.

// A piece is the same bytes of every block.
type piece struct{ at, length int }

func (p piece) of(block []byte) []byte {
	return block[min(p.at, len(block)):min(p.at+p.length, len(block))]
}

func (n *Node) blockBytes() int { return int(n.plan.Count) * n.plan.Local.InSize }

// members returns the ranks, from..to, that are in party.
func (n *Node) members(party call.Party) (from, to int) {
	if party == call.Root {
		return n.root, n.root + 1
	}
	return 0, len(n.Ranks)
}

// toSend is a piece of the block that this rank has for a receiver.
func (n *Node) toSend(receiver int, p piece) []byte {
	if n.plan.Sends != nil {
		return p.of(n.plan.Sends[receiver])
	}
	first, _ := n.members(n.plan.Kind.Receivers())
	return p.of(n.src[(receiver-first)*n.blockBytes():])
}

// toReceive is a piece of the block that this rank gets from a sender.
func (n *Node) toReceive(sender int, p piece) []byte {
	if n.plan.Receives != nil {
		return p.of(n.plan.Receives[sender])
	}
	first, _ := n.members(n.plan.Kind.Senders())
	return p.of(n.dst[(sender-first)*n.blockBytes():])
}

func (n *Node) sendsBlocks() bool    { return n.plan.Kind.Senders() != call.Root || n.me == n.root }
func (n *Node) receivesBlocks() bool { return n.plan.Kind.Receivers() != call.Root || n.me == n.root }

// pieceFor is a receiver's piece in a sender's slot, which leaves no gap for the sender's own.
func (n *Node) pieceFor(slot []byte, sender, receiver int, p piece) []byte {
	first, _ := n.members(n.plan.Kind.Receivers())
	if first <= sender && sender < receiver {
		first++
	}
	return slot[(receiver-first)*p.length:][:p.length]
}

// copyIn copies a piece for every other receiver to slot.
func (n *Node) copyIn(slot []byte, p piece) {
	first, end := n.members(n.plan.Kind.Receivers())
	for receiver := first; receiver < end; receiver++ {
		if receiver != n.me {
			n.put(n.pieceFor(slot, n.me, receiver, p), n.toSend(receiver, p))
		}
	}
}

// copyOwn copies a piece of the block that this rank sends to itself.
func (n *Node) copyOwn(p piece) {
	if n.sendsBlocks() && n.receivesBlocks() {
		n.meter.Copy(n.toReceive(n.me, p), n.toSend(n.me, p))
	}
}

// copyOut copies this rank's piece from the slot of every other sender.
func (n *Node) copyOut(slotOf func(sender int) []byte, p piece) {
	first, end := n.members(n.plan.Kind.Senders())
	for sender := first; sender < end; sender++ {
		if sender != n.me {
			into := n.toReceive(sender, p)
			n.meter.Copy(into, n.pieceFor(slotOf(sender), sender, n.me, p)[:len(into)])
		}
	}
}

func (n *Node) blockSlot(sender, k int) []byte {
	if n.plan.Kind == call.Alltoall && n.isPair {
		return n.swapSlot(n.pipeline.stage, sender, k)
	}
	return n.pipeline.stage.slot(n.stages[sender], k)
}

// StartBlocks is StartPipeline for a Gather, Scatter or Alltoall.
func (n *Node) StartBlocks() {
	f, p := &n.pipeline, n.plan
	f.stage = newRing(p.Kind.Receivers().Blocks(len(n.Ranks))*p.Piece*p.Local.InSize, n.restartPipeline())
	f.next[taken] = f.chunks
	if !n.sendsBlocks() {
		n.pass(staged, f.chunks)
	}
	if !n.receivesBlocks() || p.Kind.Senders() == call.Root && n.me == n.root {
		n.pass(summed, f.chunks)
	}
}

// MoveBlocks copies the next chunk in and another out, and reports whether either moved.
func (n *Node) MoveBlocks() (moved bool) {
	f := &n.pipeline
	pieceOf := func(k int) piece {
		return piece{k * n.plan.Piece * n.plan.Local.InSize, n.pieceLength(k) * n.plan.Local.InSize}
	}
	if k := f.next[staged]; k < f.chunks && n.allPassed(summed, k-f.stage.depth) {
		n.copyIn(n.blockSlot(n.me, k), pieceOf(k))
		moved = n.pass(staged, k+1)
		n.copyOwn(pieceOf(k))
	}
	// This rank has copied chunk k in too, so its dst may be its src.
	if k := f.next[summed]; k < f.chunks && n.allPassed(staged, k) {
		n.copyOut(func(sender int) []byte { return n.blockSlot(sender, k) }, pieceOf(k))
		moved = n.pass(summed, k+1)
	}
	return moved
}
