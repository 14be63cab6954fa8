package shm

import "github.com/hiercoll/hiercoll/internal/call"

// A deal is a Gather, Scatter or Alltoall on one node. Each giver has a block in its
// src for each getter, and each getter one in its dst for each giver.
//
// Givers lay a piece of every block out in a slot, and getters pick theirs up. For a
// small deal the slot is the giver's post. A larger one is a flow with two phases,
// in which a rank that has picked a chunk up counts as having summed it.

// A piece is the same bytes of every block.
type piece struct{ at, length int }

func (n *Node) blockBytes() int { return int(n.plan.Count) * n.plan.Local.InSize }

// members returns the ranks, from..to, that are in party.
func (n *Node) members(party call.Party) (from, to int) {
	if party == call.Root {
		return n.root, n.root + 1
	}
	return 0, len(n.Ranks)
}

// pieceIn is a piece of one block of a caller's buffer.
func (n *Node) pieceIn(buffer []byte, block int, p piece) []byte {
	return buffer[block*n.blockBytes()+p.at:][:p.length]
}

func (n *Node) sendsBlocks() bool    { return n.plan.Kind.Senders() != call.Root || n.me == n.root }
func (n *Node) receivesBlocks() bool { return n.plan.Kind.Receivers() != call.Root || n.me == n.root }

// pieceFor is a getter's piece in a giver's slot, which leaves no gap for the giver's own.
func (n *Node) pieceFor(slot []byte, sender, receiver int, p piece) []byte {
	first, _ := n.members(n.plan.Kind.Receivers())
	if first <= sender && sender < receiver {
		first++
	}
	return slot[(receiver-first)*p.length:][:p.length]
}

// copyIn copies a piece for every other getter to slot.
func (n *Node) copyIn(slot []byte, p piece) {
	first, end := n.members(n.plan.Kind.Receivers())
	for receiver := first; receiver < end; receiver++ {
		if receiver != n.me {
			n.meter.Copy(n.pieceFor(slot, n.me, receiver, p), n.pieceIn(n.src, receiver-first, p))
		}
	}
}

// copyOwn copies a piece of the block that this rank gives to itself.
func (n *Node) copyOwn(p piece) {
	firstSender, _ := n.members(n.plan.Kind.Senders())
	firstReceiver, _ := n.members(n.plan.Kind.Receivers())
	if n.sendsBlocks() && n.receivesBlocks() {
		n.meter.Copy(n.pieceIn(n.dst, n.me-firstSender, p), n.pieceIn(n.src, n.me-firstReceiver, p))
	}
}

// copyOut copies this rank's piece from the slot of every other giver.
func (n *Node) copyOut(slotOf func(sender int) []byte, p piece) {
	first, end := n.members(n.plan.Kind.Senders())
	for sender := first; sender < end; sender++ {
		if sender != n.me {
			n.meter.Copy(n.pieceIn(n.dst, sender-first, p), n.pieceFor(slotOf(sender), sender, n.me, p))
		}
	}
}

func (n *Node) publishedBlocks(sender int) []byte {
	return n.envelopeOf(sender).payload(n.plan.Kind.Receivers().Blocks(len(n.Ranks)) * n.blockBytes())
}

func (n *Node) publishBlocks() {
	if n.sendsBlocks() {
		n.copyIn(n.publishedBlocks(n.me), piece{0, n.blockBytes()})
	}
}

func (n *Node) collectBlocks() {
	if whole := (piece{0, n.blockBytes()}); n.receivesBlocks() {
		n.copyOwn(whole)
		n.copyOut(n.publishedBlocks, whole)
	}
}

func (n *Node) blockSlot(sender, k int) []byte {
	if n.plan.Kind == call.Alltoall && n.isPair() {
		return n.swapSlot(n.pipeline.stage, sender, k)
	}
	return n.pipeline.stage.slot(n.stages[sender], k)
}

// StartBlocks is StartFlow for a deal.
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

// MoveBlocks lays out the next chunk and picks up another, and reports whether either moved.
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
	// This rank has laid chunk k out too, so its dst may be its src.
	if k := f.next[summed]; k < f.chunks && n.allPassed(staged, k) {
		n.copyOut(func(sender int) []byte { return n.blockSlot(sender, k) }, pieceOf(k))
		moved = n.pass(summed, k+1)
	}
	return moved
}
