package p2p

import "slices"

// A message to many ranks is copied, piece by piece, to a slot of the sender's
// board. Its targets on that node copy it from there. Each other node gets it once:
// the first target there, the relay, reads it into its own board for the rest.
//
// A relay's slots are freed by ranks of its node alone, which never refuse a frame.
// So two ranks that relay for each other cannot both be stuck for slots.
const (
	ownBuffers    = 0
	relayBuffers  = bounceBuffers / 2
	bounceBuffers = 8
)

type bounceBuffer struct {
	index   uint8
	memory  []byte
	readers int // frames, and ranks of the node
}

// A relay is the last frames of a message that this rank passes on.
type relay struct {
	from *link
	seq  uint32
	left int // frames to write; the last tells the sender
}

// freeBuffer returns a slot from one half of the board, or nil.
func (o *Endpoint) freeBuffer(half int) *bounceBuffer {
	for i := range bounceBuffers / 2 {
		if s := &o.block.buffers[half+i]; s.readers == 0 {
			return s
		}
	}
	return nil
}

// sendInNode sends a frame to a rank of this node, with its body left on the board.
func (o *Endpoint) sendInNode(l *link, f frame) {
	if f.route = inline; f.source != nil {
		f.source.readers++
		l.borrowed[f.source.index] = true
		f.route, f.buffer, f.body, f.source = inBounceBuffer, f.source.index, nil, nil
	}
	o.push(l, &f)
}

func (o *Endpoint) releaseBuffer(l *link, index uint8) {
	if l.borrowed[index] {
		l.borrowed[index] = false
		o.block.buffers[index].readers--
	}
}

// sendToAll sends a frame of this rank's to all of its targets.
func (o *Endpoint) sendToAll(t *transfer, f frame) {
	for rest := t.addresses; len(rest) > 0; {
		first, together := rest[0], 1
		for !first.link.local && together < len(rest) && o.NodeOf[rest[together].link.rank] == o.NodeOf[first.link.rank] {
			together++
		}
		own := f
		if own.seq = first.seq; together > 1 {
			own.route = toRelay
			for _, a := range rest[1:together] {
				own.list = append(own.list, target{rank: int32(a.link.rank), seq: a.seq})
			}
			if f.last { // or this rank could leave, and a target give up, before the relay is done
				first.link.expectAnswer(first.seq, t)
				t.unsettled++
			}
		}
		if t.unsettled, rest = t.unsettled+1, rest[together:]; first.link.local {
			o.sendInNode(first.link, own)
			continue
		}
		if own.source != nil {
			own.source.readers++
		}
		o.push(first.link, &own)
	}
}

// relayFrame is the relay's part.
func (o *Endpoint) relayFrame(from *link, h *header) {
	f := frame{header: *h, source: from.filling}
	if h.last {
		f.relay = &relay{from, h.seq, len(from.list) + 1}
		o.owed++
	}
	for _, to := range from.list {
		l := o.link(int(to.rank))
		if l == nil {
			return
		}
		f.seq = to.seq
		o.sendInNode(l, f)
	}
	if f.source == nil {
		o.take(h, nil, true)
		return
	}
	o.take(h, f.source.memory, true)
	f.source.readers--
}

// countRelayed counts one of a relay's frames.
func (o *Endpoint) countRelayed(r *relay) {
	switch r.left--; r.left {
	case 1:
		o.push(r.from, &frame{header: header{kind: relayed, seq: r.seq}, relay: r})
	case 0:
		if o.owed--; o.owed == 0 {
			for _, t := range o.relayReceives {
				o.complete(t)
			}
			o.relayReceives = nil
		}
	}
}

// owedTo lists the ranks that have yet to take what this one relays.
func (o *Endpoint) owedTo() (ranks []int) {
	for _, l := range o.all {
		if slices.ContainsFunc(l.queue, func(f frame) bool { return f.relay != nil }) {
			ranks = append(ranks, l.rank)
		}
	}
	return ranks
}
