package inter

import "slices"

// The bits of a sum of floats depend on its order. A node that holds every node's term can add them
// in the order of any algorithm. So the planner may save rounds on a slow link, and the bits stay the same.

// sumInOrder reduces one term from each node into dsts, as Task.Order would. It overwrites all terms but this node's.
func (l *Lane) sumInOrder(p *Problem, dsts, terms [][]byte) {
	if l.task.Order == nil {
		l.meter.Apply(l.task.Reducer, dsts, terms)
		return
	}
	left := p.Nodes - 1
	additions(l.task.Order, p, func(into, from int) {
		l.srcs = [2][]byte{terms[into], terms[from]}
		if into == p.Me {
			terms[into] = terms[from]
		}
		if left--; left > 0 {
			l.meter.Apply(l.task.Reducer, terms[into:into+1], l.srcs[:])
		} else {
			l.meter.Apply(l.task.Reducer, dsts, l.srcs[:])
		}
	})
}

// additions lists the N-1 times that an algorithm adds one node's partial sum to another's, for this node's part.
func additions(a *Algorithm, p *Problem, add func(into, from int)) {
	switch a {
	case Ring:
		for distance := 1; distance < p.Nodes; distance++ {
			add(p.wrap(p.Me+distance+1), p.wrap(p.Me+distance))
		}
	case Chain:
		for distance := p.Nodes - 1; distance > 0; distance-- {
			add(p.wrap(p.Root+distance-1), p.wrap(p.Root+distance))
		}
	case Binomial:
		for gap := 1; gap < p.Nodes; gap *= 2 {
			for node := 0; node+gap < p.Nodes; node += 2 * gap {
				add(p.wrap(p.Root+node), p.wrap(p.Root+node+gap))
			}
		}
	case RecursiveDoubling:
		c := foldedCube(p.Nodes, add)
		for width := 1; width < c.corners; width *= 2 {
			for corner := 0; corner < c.corners; corner += 2 * width {
				add(c.node(corner), c.node(corner+width))
			}
		}
	case Rabenseifner:
		c := foldedCube(p.Nodes, add)
		for width := c.corners / 2; width > 0; width /= 2 {
			for corner := range width {
				add(c.node(corner), c.node(corner+width))
			}
		}
	default:
		panic("inter: no order for " + a.Name)
	}
}

func foldedCube(nodes int, add func(into, from int)) cube {
	c := newCube(nodes)
	for corner := range c.folded {
		add(c.node(corner), c.node(corner)+1)
	}
	return c
}

// heldTerms lists, by node, what the round that ends with a step has received, and this node's own term.
func (l *Lane) heldTerms(f *flight, last int, own []byte) [][]byte {
	l.terms = slices.Grow(l.terms[:0], f.Nodes)[:f.Nodes]
	for i := f.moves[last].round; i <= last; i++ {
		l.terms[f.moves[i].From] = f.moves[i].payload
	}
	l.terms[f.Me] = own
	return l.terms
}
