package inter

// rabenseifner reduces by recursive halving, which leaves each corner of a
// hypercube with one finished slice, and gathers the slices by recursive
// doubling. On a power of two it sends as few bytes as ring, in 2 log N rounds.
func rabenseifner(s Steps, p Problem) Steps {
	return gatherSlices(s.backwards(gatherSlices, p), p)
}

func gatherSlices(s Steps, p Problem) Steps {
	c := newCube(p.Nodes)
	if c.isFolded(p.Me) {
		return s.recv(p.Me-1, p.whole(), Store)
	}
	slices := func(corner, width int) Span {
		first := subcube(corner, width)
		return Span{p.Count * first / c.corners, p.Count * (first + width) / c.corners}
	}
	me := c.corner(p.Me)
	for width := 1; width < c.corners; width *= 2 {
		partner := me ^ width
		s = s.exchange(c.node(partner), slices(me, width), c.node(partner), slices(partner, width), Store)
	}
	if c.hasFolded(p.Me) {
		s = s.send(p.Me+1, p.whole())
	}
	return s
}
