package inter

import "github.com/hiercoll/hiercoll/internal/call"

// pairwise takes two rounds on any number of nodes. In the first, each part goes straight to its owner,
// who reduces all N copies in one pass. In the second, the owner sends it straight to all that want it.
//
// It sends the same bytes as ring, but no partial sums. So half floats are rounded
// only once, and the owner is free to choose the order of the sum.
func pairwise(s Steps, p Problem) Steps {
	if p.Kind.Senders() != call.Owner {
		s = s.withEveryNode(p,
			func(to int) Span { return p.toOwner(p.Me, to) },
			func(from int) Span { return p.toOwner(from, p.Me) }, p.Kind.Reduces())
	}
	if p.Kind.Receivers() != call.Owner {
		s = s.withEveryNode(p,
			func(to int) Span { return p.fromOwner(p.Me, to) },
			func(from int) Span { return p.fromOwner(from, p.Me) }, false)
	}
	return s
}

func (p Problem) toOwner(from, owner int) Span {
	if p.Kind.Senders() == call.Root && from != p.Root {
		return Span{}
	}
	return p.share(owner)
}

func (p Problem) fromOwner(owner, to int) Span {
	if !p.receives(to) {
		return Span{}
	}
	return p.share(owner)
}

// share is a node's part, except that a Bcast's root has none: it is busy enough sending all the others.
func (p Problem) share(node int) Span {
	if p.Kind != call.Bcast {
		return p.part(node)
	}
	place, others := p.wrap(node-p.Root), p.Nodes-1
	return Span{p.Count * max(0, place-1) / others, p.Count * place / others}
}

// receives reports whether a node gets anything from the others.
func (p Problem) receives(node int) bool {
	if p.Kind.Rooted() {
		return (node == p.Root) == (p.Kind.Receivers() == call.Root)
	}
	return true
}
