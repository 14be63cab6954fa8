package coll

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

// choosePattern describes a pattern of messages, so that it can be explained. Package p2p makes these choices when it runs.
func (p *Plan) choosePattern(in *Inputs) {
	words := &route{
		Choice{"eager", "the message is short enough to go before its receive has begun"},
		Choice{"direct", "each message goes straight to its rank"}, everyRank,
	}
	if p.BlockBytes() > p2p.EagerBytes && (p.BlockBytes() > p2p.EagerLimit(in.Link) || p.Kind == call.Multicast) {
		words.method = Choice{"rendezvous", "the message is long, so it goes once its receive has begun"}
	}
	if p.Kind == call.Multicast {
		words.algorithm = Choice{"relayed", "the message goes to one target of each node, who passes it to the others"}
	}
	p.useRoute(in, words, func(e *Engine, p *Plan, _, src []byte) error {
		if _, to := p.Neighbours(e.rank, in.Size()); len(to) > 0 { // only sending has a cost
			e.ops = append(e.ops, p2p.Op{Sends: true, Peer: to[0], Others: to[1:], Data: src})
		}
		return e.flush()
	})
}
