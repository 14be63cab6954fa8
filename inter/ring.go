package inter

import "github.com/hiercoll/hiercoll/internal/call"

// ring passes the nodes' parts round a ring. In N-1 rounds a part either visits
// every node and ends, reduced, at its owner, or spreads from its owner to all.
// Allreduce does both, so each node sends 2(N-1)/N of the buffer: the least possible.
func ring(s Steps, p Problem) Steps {
	if p.Kind.Reduces() {
		// Backwards round a leftward ring, data flows to the right here too.
		s = s.backwards(func(s Steps, p Problem) Steps { return circulate(s, p, -1) }, p)
	}
	if p.Kind.Receivers() == call.Everyone {
		s = circulate(s, p, +1)
	}
	return s
}

// circulate has each node pass on the part that it got last, starting with its own.
func circulate(s Steps, p Problem, direction int) Steps {
	for turn := range p.Nodes - 1 {
		s = s.exchange(p.wrap(p.Me+direction), p.part(p.wrap(p.Me-turn*direction)),
			p.wrap(p.Me-direction), p.part(p.wrap(p.Me-(turn+1)*direction)), Store)
	}
	return s
}
