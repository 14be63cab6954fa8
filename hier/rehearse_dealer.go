package hier

import (
	"errors"
	"fmt"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// maxRehearsedMessages keeps an explanation within a few seconds.
const maxRehearsedMessages = 40_000_000

var errTooManyMessages = errors.New("the call has more than 40 million messages, the limit for explaining: use fewer ranks or elements")

// rehearseDealt is rehearse for the calls that are built on rounds and messages. It fills in the plan of the round.
func (s *scene) rehearseDealt(signature call.Signature, p *plan.Plan, layout *plan.Layout) (costs []Cost, err error) {
	if layout.MostLocal > maxRehearsedLocal {
		return nil, fmt.Errorf("a node has %d ranks: the limit for explaining is %d", layout.MostLocal, maxRehearsedLocal)
	}
	r, size, nodeOf := &rehearsal{layout: layout}, layout.Size(), sharers(s.members, s.settings.SHM)
	if s.settings.UsesLinear() {
		r.flat = plan.Flat(s.members)
		r.flatSegment = privateSegment(r.flat, 0)
	}
	bytes := signature.Bytes(size)
	release, err := r.reserve(2*bytes, false)
	if err != nil {
		return nil, err
	}
	defer release()
	dstBytes, srcBytes := signature.Lengths(size)
	dst, src := r.buffer[:dstBytes], r.buffer[bytes:][:srcBytes]
	p.Choose(call.Signature{Kind: call.Barrier}, layout, &s.settings.Values)

	var e *engine
	d, messages := &dealer{layout: layout}, 0
	d.round = func(round call.Signature, dst, src []byte) error {
		if p.Choose(round, layout, &s.settings.Values); p.Staged { // it only copies, which no Cost counts
			return nil
		}
		return e.run(1, p, dst, src)
	}
	d.swap = func(parts []p2p.Op) error {
		for i := range parts {
			crossings := int64(parts[i].Crossings(d.rank, nodeOf))
			e.meter.Messages += crossings
			e.meter.BytesSent += crossings * int64(len(parts[i].Data))
		}
		if messages += len(parts); messages > 2*maxRehearsedMessages { // each is sent, and received
			return errTooManyMessages
		}
		return nil
	}
	for d.rank = range size {
		e = r.engineOf(d.rank)
		d.meter = &e.meter
		if !signature.Kind.IsMessage() {
			err = d.run(signature, dst, src)
		} else if _, to := signature.Neighbours(d.rank, size); len(to) > 0 {
			err = d.swap([]p2p.Op{{Sends: true, Peer: to[0], Others: to[1:], Data: src}})
		}
		if err != nil {
			return nil, err
		}
		costs = append(costs, costOf(&e.meter))
	}
	return costs, nil
}

// retell changes what an explanation says of a round into what is true of the call that is built on it.
func (e *Explanation) retell(s call.Signature, p *plan.Plan, layout *plan.Layout) {
	way := plan.WayOf(s, layout)
	if e.Root = rootChoice(&plan.Plan{Signature: s}, layout); p.Staged {
		return
	}
	if !s.Kind.IsMessage() && way == plan.Carried {
		e.Method.Why = fmt.Sprintf("all blocks are small enough to go in one %v, and each rank picks its own; %s", p.Kind, e.Method.Why)
		return
	}
	var between Choice
	leaders := Choice{"every rank", "each rank sends its own messages"}
	e.Method = Choice{"messages", "after the opening exchange, the data goes in messages, through rings inside a node"}
	switch {
	case s.Kind.IsMessage():
		e.Method = Choice{"eager", "the message is short enough to go before its receive has begun"}
		if s.Bytes(1) > p2p.EagerBytes {
			e.Method = Choice{"rendezvous", "the message is long, so it goes once its receive has begun"}
		}
		if between = (Choice{"direct", "each message goes straight to its rank"}); s.Kind == call.Multicast {
			between = Choice{"relayed", "the message goes to one target of each node, who passes it to the others"}
		}
	case s.Kind.Reduces():
		between = Choice{inter.Chain.Name, "the running result passes from rank to rank, in pieces"}
	case way == plan.Combined:
		between = Choice{"combined", "the blocks are small, so two nodes exchange them in one message"}
		leaders = Choice{"1 a node", "the root acts for its node, and the first leader for any other"}
	default:
		between = Choice{"direct", "each block goes straight to its rank"}
	}
	if layout.Distributed() {
		e.Algorithm, e.Leaders = between, leaders
	} else {
		e.Algorithm = Choice{"none", "all ranks share one node"}
	}
}
