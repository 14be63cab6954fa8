package inter

import "github.com/hiercoll/hiercoll/internal/call"

// recursiveDoubling has partners 1, 2, 4, ... corners apart swap all that they
// know. After log N rounds every node has heard from every other, which is why
// it also carries the signature exchange of every collective. The partners are the
// same whatever the collective; only the spans differ, and some are empty.
func recursiveDoubling(s Steps, p Problem) Steps {
	c, use := newCube(p.Nodes), Store
	if p.Kind.Reduces() {
		use = Combine
	}
	if c.isFolded(p.Me) {
		return s.send(p.Me-1, p.heldBy(p.Kind.Senders(), p.Me)).recv(p.Me-1, p.resultOf(p.Me), Store)
	}
	if c.hasFolded(p.Me) {
		s = s.recv(p.Me+1, p.heldBy(p.Kind.Senders(), p.Me+1), use)
	}
	me := c.corner(p.Me)
	for width := 1; width < c.corners; width *= 2 {
		partner := me ^ width
		s = s.exchange(c.node(partner), p.accumulated(c, me, width), c.node(partner), p.accumulated(c, partner, width), use)
	}
	if c.hasFolded(p.Me) {
		s = s.send(p.Me+1, p.resultOf(p.Me+1))
	}
	return s
}

// accumulated is the span that a corner has gathered so far, and sends to its partner width away.
func (p Problem) accumulated(c cube, corner, width int) Span {
	root, first := c.corner(p.Root), subcube(corner, width)
	switch {
	case p.Kind.Senders() == call.Root && subcube(root, width) != first:
		return Span{} // the root's data has not come this far
	case p.Kind.Receivers() == call.Root && (corner^width^root)&(2*width-1) != 0:
		return Span{} // the partner is not on the way to the root
	case p.Kind.Senders() == call.Owner:
		return p.parts(c.node(first), c.node(first+width))
	}
	return p.whole()
}

// resultOf is the span that a folded node receives at the end.
func (p Problem) resultOf(node int) Span {
	switch {
	case p.Kind.Senders() == call.Root && node == p.Root:
		return Span{}
	case p.Kind.Receivers() == call.Owner: // piggybacked blocks are in rank order, so a node's may lie anywhere
		return p.whole()
	}
	return p.heldBy(p.Kind.Receivers(), node)
}
