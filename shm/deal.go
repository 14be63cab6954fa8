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

// dealers returns the ranks, from..to, that are in party.
func (n *Node) dealers(party call.Party) (from, to int) {
	if party == call.Root {
		return n.root, n.root + 1
	}
	return 0, len(n.Ranks)
}

// pieceIn is a piece of one block of a caller's buffer.
func (n *Node) pieceIn(buffer []byte, block int, p piece) []byte {
	return buffer[block*n.blockBytes()+p.at:][:p.length]
}

func (n *Node) gives() bool { return n.plan.Kind.From() != call.Root || n.me == n.root }
func (n *Node) gets() bool  { return n.plan.Kind.To() != call.Root || n.me == n.root }

// pieceFor is a getter's piece in a giver's slot, which leaves no gap for the giver's own.
func (n *Node) pieceFor(slot []byte, giver, getter int, p piece) []byte {
	first, _ := n.dealers(n.plan.Kind.To())
	if first <= giver && giver < getter {
		first++
	}
	return slot[(getter-first)*p.length:][:p.length]
}

// layOut copies a piece for every other getter to slot.
func (n *Node) layOut(slot []byte, p piece) {
	first, end := n.dealers(n.plan.Kind.To())
	for getter := first; getter < end; getter++ {
		if getter != n.me {
			n.meter.Copy(n.pieceFor(slot, n.me, getter, p), n.pieceIn(n.src, getter-first, p))
		}
	}
}

// keep copies a piece of the block that this rank gives to itself.
func (n *Node) keep(p piece) {
	firstGiver, _ := n.dealers(n.plan.Kind.From())
	firstGetter, _ := n.dealers(n.plan.Kind.To())
	if n.gives() && n.gets() {
		n.meter.Copy(n.pieceIn(n.dst, n.me-firstGiver, p), n.pieceIn(n.src, n.me-firstGetter, p))
	}
}

// pickUp copies this rank's piece from the slot of every other giver.
func (n *Node) pickUp(slotOf func(giver int) []byte, p piece) {
	first, end := n.dealers(n.plan.Kind.From())
	for giver := first; giver < end; giver++ {
		if giver != n.me {
			n.meter.Copy(n.pieceIn(n.dst, giver-first, p), n.pieceFor(slotOf(giver), giver, n.me, p))
		}
	}
}

func (n *Node) postedBlocks(giver int) []byte {
	return n.postOf(giver).payload(n.plan.Kind.To().Count(len(n.Ranks)) * n.blockBytes())
}

func (n *Node) postDeal() {
	if n.gives() {
		n.layOut(n.postedBlocks(n.me), piece{0, n.blockBytes()})
	}
}

func (n *Node) collectDeal() {
	if whole := (piece{0, n.blockBytes()}); n.gets() {
		n.keep(whole)
		n.pickUp(n.postedBlocks, whole)
	}
}

func (n *Node) dealSlot(giver, k int) []byte {
	if n.plan.Kind == call.Alltoall && n.isPair() {
		return n.swapSlot(n.flow.stage, giver, k)
	}
	return n.flow.stage.slot(n.stages[giver], k)
}

// StartDeal is StartFlow for a deal.
func (n *Node) StartDeal() {
	f, p := &n.flow, n.plan
	f.stage = newRing(p.Kind.To().Count(len(n.Ranks))*p.Piece*p.Local.InSize, n.restartFlow())
	f.next[taken] = f.chunks
	if !n.gives() {
		n.pass(staged, f.chunks)
	}
	if !n.gets() || p.Kind.From() == call.Root && n.me == n.root {
		n.pass(summed, f.chunks)
	}
}

// Deal lays out the next chunk and picks up another, and reports whether either moved.
func (n *Node) Deal() (moved bool) {
	f := &n.flow
	pieceOf := func(k int) piece {
		return piece{k * n.plan.Piece * n.plan.Local.InSize, n.pieceLength(k) * n.plan.Local.InSize}
	}
	if k := f.next[staged]; k < f.chunks && n.allPassed(summed, k-f.stage.depth) {
		n.layOut(n.dealSlot(n.me, k), pieceOf(k))
		moved = n.pass(staged, k+1)
		n.keep(pieceOf(k))
	}
	// This rank has laid chunk k out too, so its dst may be its src.
	if k := f.next[summed]; k < f.chunks && n.allPassed(staged, k) {
		n.pickUp(func(giver int) []byte { return n.dealSlot(giver, k) }, pieceOf(k))
		moved = n.pass(summed, k+1)
	}
	return moved
}
