package inter

import "math/bits"

// binomialTree broadcasts in log N rounds: the nodes that hold the buffer double
// in each. Numbered from the root, node v gets it from v minus its lowest set bit.
func binomialTree(s Steps, p Problem) Steps {
	return descend(s, p, func(_, _ int) Span { return p.whole() })
}

// reduceBcast reduces up a binomial tree and broadcasts down it again.
func reduceBcast(s Steps, p Problem) Steps {
	return binomialTree(s.backwards(binomialTree, p), p)
}

// descend passes data down the tree. The subtree of the nodes first to end,
// numbered from the root, gets the span that share names.
func descend(s Steps, p Problem, share func(first, end int) Span) Steps {
	me := p.wrap(p.Me - p.Root)
	if me > 0 {
		parent := me & (me - 1)
		s = s.recv(p.wrap(parent+p.Root), share(me, p.subtreeEnd(me)), Store)
	}
	for gap := 1 << bits.Len(uint(p.Nodes)); gap > 0; gap /= 2 {
		if child := me + gap; child < p.subtreeEnd(me) {
			s = s.send(p.wrap(child+p.Root), share(child, p.subtreeEnd(child)))
		}
	}
	return s
}

func (p Problem) subtreeEnd(node int) int {
	if node == 0 {
		return p.Nodes
	}
	return min(p.Nodes, node+node&-node)
}
