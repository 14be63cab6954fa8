package inter

// chain hands the buffer from the root to each next node in turn. Alone that
// takes N-1 rounds. But a message is cut into chunks that follow one another
// down the chain, so every link is busy and no node sends a byte twice.
func chain(s Steps, p Problem) Steps {
	if p.Me != p.Root {
		s = s.recv(p.wrap(p.Me-1), p.whole(), Store)
	}
	if next := p.wrap(p.Me + 1); next != p.Root {
		s = s.send(next, p.whole())
	}
	return s
}
