package inter

import "github.com/hiercoll/hiercoll/internal/call"

// linear passes everything through one hub, which serves the others in turn. It
// is the simplest algorithm and the slowest: the hub moves N-1 buffers each way.
func linear(s Steps, p Problem) Steps {
	hub, use := 0, Store // node 0, so that reductions run in rank order
	if p.Kind == call.Bcast {
		hub = p.Root
	} else if p.Kind.Reduces() {
		use = Combine
	}
	if p.Me != hub {
		return s.send(hub, p.heldBy(p.Kind.Senders(), p.Me)).recv(hub, p.heldBy(p.Kind.Receivers(), p.Me), Store)
	}
	for node := range p.Nodes {
		if node != hub {
			s = s.recv(node, p.heldBy(p.Kind.Senders(), node), use)
		}
	}
	for node := range p.Nodes {
		if node != hub {
			s = s.send(node, p.heldBy(p.Kind.Receivers(), node))
		}
	}
	return s
}

// heldBy is the span that node sends or receives, where party is the collective's senders or receivers.
func (p Problem) heldBy(party call.Party, node int) Span {
	switch {
	case party == call.Owner:
		return p.part(node)
	case party == call.Everyone, party == call.Root && node == p.Root:
		return p.whole()
	}
	return Span{}
}
