package inter

import "github.com/hiercoll/hiercoll/internal/call"

// pairwise has every node send each part straight to its owner, who reduces all
// N copies in one pass; the results then go round a ring, or to the root. It
// sends the same bytes as ring but makes no partial sums. So half floats are
// rounded only once, and the owner is free to choose the order of the sum.
func pairwise(s Steps, p Problem) Steps {
	for distance := 1; distance < p.Nodes; distance++ {
		to, use := p.wrap(p.Me+distance), Hold
		if distance == p.Nodes-1 {
			use = Combine
		}
		s = s.exchange(to, p.part(to), p.wrap(p.Me-distance), p.part(p.Me), use)
	}
	switch {
	case p.Kind == call.Allreduce:
		s = circulate(s, p, +1)
	case p.Kind == call.Reduce && p.Me != p.Root:
		s = s.send(p.Root, p.part(p.Me))
	case p.Kind == call.Reduce:
		for distance := 1; distance < p.Nodes; distance++ {
			s = s.recv(p.wrap(p.Me+distance), p.part(p.wrap(p.Me+distance)), Store)
		}
	}
	return s
}
