package inter

// allPairs has every node send all that it has to every other, in one round. On links with
// delay it carries the signature exchange, where recursive doubling would wait log N times.
func allPairs(s Steps, p Problem) Steps {
	message := func(from, to int) Span {
		if !p.receives(to) {
			return Span{}
		}
		return p.heldBy(p.Kind.Senders(), from)
	}
	return s.withEveryNode(p,
		func(to int) Span { return message(p.Me, to) },
		func(from int) Span { return message(from, p.Me) }, p.Kind.Reduces())
}
