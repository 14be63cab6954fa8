package inter

// pairwise has every node send each part straight to its owner, who reduces all
// N copies in one pass; the results then go round a ring. It sends the same bytes
// as ring but makes no partial sums, so half floats are rounded only once.
func pairwise(s Steps, p Problem) Steps {
	for distance := 1; distance < p.Nodes; distance++ {
		to, use := p.wrap(p.Me+distance), Hold
		if distance == p.Nodes-1 {
			use = Combine
		}
		s = s.exchange(to, p.part(to), p.wrap(p.Me-distance), p.part(p.Me), use)
	}
	return circulate(s, p, +1)
}
