package p2p

import (
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// A message to many ranks is copied, piece by piece, to one of the sender's bounce buffers, which
// its whole node maps. Its targets on that node copy it from there. Each other node gets it once:
// the first target there, the relay, reads it into a bounce buffer of its own for the rest.
//
// A relay's buffers are freed by ranks of its node alone, which never refuse a frame.
// So two ranks that relay for each other cannot both be stuck for buffers.
const (
	ownBuffers    = 0
	relayBuffers  = bounceBuffers / 2
	bounceBuffers = 8
)

type bounceBuffer struct {
	index      uint8
	memory     []byte
	isReserved bool
	readers    int // frames, and ranks of the node
}

// A relay is the last frames of a message that this rank passes on.
type relay struct {
	from *link
	seq  uint32
	left int // frames to write; the last tells the sender
}

// freeBuffer returns one of the buffers for this rank's own messages, or for those that it relays, or nil.
func (e *Endpoint) freeBuffer(half int) *bounceBuffer {
	for i := range bounceBuffers / 2 {
		b := &e.block.buffers[half+i]
		if b.readers > 0 {
			continue
		}
		if !b.isReserved {
			if err := host.Reserve(context.Background(), b.memory); err != nil {
				e.fail(fault.From(err, e.Rank))
				return nil
			}
			b.isReserved = true
		}
		return b
	}
	return nil
}

// sendInNode sends a frame to a rank of this node, with its body left in its bounce buffer.
func (e *Endpoint) sendInNode(l *link, f frame) {
	f.route = inline
	if f.source != nil {
		f.source.readers++
		l.borrowed[f.source.index] = true
		f.route, f.buffer, f.body, f.source = inBounceBuffer, f.source.index, nil, nil
	}
	e.push(l, &f)
}

func (e *Endpoint) releaseBuffer(l *link, index uint8) {
	if l.borrowed[index] {
		l.borrowed[index] = false
		e.block.buffers[index].readers--
	}
}

// sendToAll sends a frame of this rank's to all of its targets.
func (e *Endpoint) sendToAll(t *transfer, f frame) {
	for rest := t.addresses; len(rest) > 0; {
		first, together := &rest[0], 1
		for !first.link.local && together < len(rest) && e.NodeOf[rest[together].link.rank] == e.NodeOf[first.link.rank] {
			together++
		}
		own := f
		own.seq, own.address = first.seq, first
		if together > 1 {
			own.route = toRelay
			for _, a := range rest[1:together] {
				own.list = append(own.list, target{rank: int32(a.link.rank), seq: a.seq})
			}
			if f.last { // or this rank could leave, and a target give up, before the relay is done
				first.link.expectAnswer(first.seq, t)
				t.unsettled++
			}
		}
		t.unsettled, rest = t.unsettled+1, rest[together:]
		if first.link.local {
			e.sendInNode(first.link, own)
			continue
		}
		if own.source != nil {
			own.source.readers++
		}
		e.push(first.link, &own)
	}
}

// relayFrame passes a frame from another node on to its targets on this one, and receives it here too.
func (e *Endpoint) relayFrame(from *link, h *header) {
	f := frame{header: *h, source: from.filling}
	if h.last {
		f.relay = &relay{from, h.seq, len(from.list) + 1}
		e.owed++
	}
	for _, to := range from.list {
		l := e.link(int(to.rank))
		if l == nil {
			return
		}
		f.seq = to.seq
		e.sendInNode(l, f)
	}
	if f.source == nil {
		e.take(h, nil, true)
		return
	}
	e.take(h, f.source.memory, true)
	f.source.readers--
}

// countRelayed counts one of a relay's frames.
func (e *Endpoint) countRelayed(r *relay) {
	r.left--
	switch r.left {
	case 1:
		e.push(r.from, &frame{header: header{kind: relayed, seq: r.seq}, relay: r})
	case 0:
		e.owed--
		if e.owed == 0 {
			for _, t := range e.relayReceives {
				e.complete(t)
			}
			e.relayReceives = nil
		}
	}
}

// borrowers lists the ranks that have yet to read one of a half of the bounce buffers, or to be sent one.
func (e *Endpoint) borrowers(half int) (ranks []int) {
	for _, l := range e.all {
		if slices.Contains(l.borrowed[half:][:bounceBuffers/2], true) || half == ownBuffers && !l.local && len(l.queue) > 0 {
			ranks = append(ranks, l.rank)
		}
	}
	return ranks
}

// holdingUpRelay lists the ranks of this node that keep this one from relaying more.
func (e *Endpoint) holdingUpRelay() (ranks []int) {
	if !slices.ContainsFunc(e.block.buffers[relayBuffers:], func(b bounceBuffer) bool { return b.readers == 0 }) {
		ranks = e.borrowers(relayBuffers)
	}
	for i := 0; i < len(e.all) && e.owed > 0; i++ {
		if l := e.all[i]; l.relayFrames > 0 {
			ranks = append(ranks, l.rank)
		}
	}
	return ranks
}
