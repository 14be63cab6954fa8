package inter

// scatterAllgather broadcasts by scattering a part to each node down a binomial
// tree, and then passing the parts round a ring. No node receives a byte twice.
func scatterAllgather(s Steps, p Problem) Steps {
	s = descend(s, p, p.parts)

	// Nodes and parts are numbered from the root. A node kept its subtree's parts.
	lacking := func(node, part int) Span {
		if node <= part && part < p.subtreeEnd(node) {
			return Span{}
		}
		return p.part(part)
	}
	me := p.wrap(p.Me - p.Root)
	for turn := range p.Nodes - 1 {
		s = s.exchange(p.wrap(p.Me+1), lacking(p.wrap(me+1), p.wrap(me-turn)),
			p.wrap(p.Me-1), lacking(me, p.wrap(me-turn-1)), Store)
	}
	return s
}
