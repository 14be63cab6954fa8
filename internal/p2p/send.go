package p2p

import (
	"cmp"
	"slices"
)

// pieceBytes lets other frames, such as the accept of the opposite message, pass between the pieces of a long one.
const pieceBytes = 1 << 20

// A transfer is a Part under way.
type transfer struct {
	Op
	request   *Request
	addresses []address // in order of node
	only      [1]address
	completed bool

	// Of a send.
	asked, sentRTS bool
	ctsCount       int
	queued         int  // bytes
	allQueued      bool // so is its last frame
	unsettled      int  // frames that are not yet written, or not yet passed on
	// Of a receive: its data has come, and it waits only for what this rank owes.
	arrived bool
}

// An address is a rank, and a message's number among those that it gets from this one.
type address struct {
	link *link
	seq  uint32
}

// sender is what a link keeps for sending.
type sender struct {
	nextSeq         uint32
	spent, refunded uint32 // credit; both counts wrap
	asking          bool
	// unanswered has the sends that wait for an accept, or for the word of a relay.
	unanswered map[uint32]*transfer
	borrowed   [bounceBuffers]bool
}

func creditFor(bytes int) uint32 { return uint32(bytes + envelopeBytes) }

func (l *link) expectAnswer(seq uint32, t *transfer) {
	if l.unanswered == nil {
		l.unanswered = map[uint32]*transfer{}
	}
	l.unanswered[seq] = t
}

func (l *link) answered(seq uint32) *transfer {
	defer delete(l.unanswered, seq)
	return l.unanswered[seq]
}

// address adds a rank to those of a transfer.
func (o *Endpoint) address(t *transfer, rank int) *link {
	l := o.link(rank)
	if t.addresses == nil {
		t.addresses = t.only[:0]
	}
	if l != nil {
		t.addresses = append(t.addresses, address{l, l.nextSeq})
		l.users++
	}
	return l
}

func (o *Endpoint) beginSend(t *transfer) {
	o.address(t, t.Peer)
	if len(t.Others) > 0 {
		for _, rank := range t.Others {
			o.address(t, rank)
		}
		slices.SortFunc(t.addresses, func(a, b address) int { return cmp.Compare(o.NodeOf[a.link.rank], o.NodeOf[b.link.rank]) })
	}
	for _, a := range t.addresses {
		if a.link.nextSeq++; a.link.ended {
			o.fail(o.peerGoneFault(a.link, t))
		}
	}
	// Later sends must not take the credit that earlier ones wait for.
	if o.failure == nil && (len(o.outgoing) > 0 || !o.step(t) || t.hasMore()) {
		o.outgoing = append(o.outgoing, t)
	}
}

// hasMore reports whether a send has frames to queue, and waits for no accept.
func (t *transfer) hasMore() bool {
	return !t.allQueued && (!t.sentRTS || t.ctsCount == len(t.addresses))
}

// dispatch takes each send a step further, if it can go one.
func (o *Endpoint) dispatch() (moved bool) {
	for _, t := range o.outgoing {
		moved = o.failure == nil && o.step(t) || moved
	}
	o.outgoing = slices.DeleteFunc(o.outgoing, func(t *transfer) bool { return !t.hasMore() })
	return moved
}

func (o *Endpoint) step(t *transfer) (moved bool) {
	if t.sentRTS {
		return o.sendPiece(t)
	}
	eager, cost := len(t.Data) <= EagerBytes, creditFor(len(t.Data))
	for _, a := range t.addresses {
		if l := a.link; !l.up || l.gone != nil || l.asking && t.asked {
			return false
		}
	}
	covered := eager
	for _, a := range t.addresses {
		if l := a.link; eager && l.spent+cost-l.refunded > WindowBytes {
			if covered = false; !t.asked && !l.asking {
				l.asking = true
				o.push(l, &frame{header: header{kind: creditRequest}})
			}
		}
	}
	switch {
	case covered:
		if !o.emit(t, eagerData, t.Data) {
			return false
		}
		for _, a := range t.addresses {
			a.link.spent += cost
		}
	case eager && !t.asked:
		t.asked = true
	default:
		t.sentRTS = true
		for _, a := range t.addresses {
			a.link.expectAnswer(a.seq, t)
		}
		o.emit(t, rts, nil)
	}
	return true
}

func (o *Endpoint) sendPiece(t *transfer) bool {
	if len(t.addresses) > 1 {
		return o.emit(t, rendezvousData, t.Data[t.queued:min(t.queued+EagerBytes, len(t.Data))])
	}
	return t.unsettled == 0 && o.emit(t, rendezvousData, t.Data[t.queued:min(t.queued+pieceBytes, len(t.Data))])
}

// emit queues the frames that take body to all of a send's ranks, unless they need a slot and none is free.
func (o *Endpoint) emit(t *transfer, k kind, body []byte) bool {
	f := frame{body: body, transfer: t, header: header{
		kind: k, length: int64(len(t.Data)), tag: t.Tag, typ: t.Type, origin: int32(o.Rank), seq: t.addresses[0].seq,
		bytes: uint32(len(body)), last: k != rts && t.queued+len(body) == len(t.Data),
	}}
	if len(t.addresses) > 1 && k != rts {
		if f.source = o.freeBuffer(ownBuffers); f.source == nil {
			return false
		}
		f.body = f.source.memory[:copy(f.source.memory, body)]
	}
	t.queued, t.allQueued = t.queued+len(body), f.last
	if t.unsettled++; len(t.addresses) == 1 {
		o.push(t.addresses[0].link, &f)
	} else {
		o.sendToAll(t, f)
		o.settle(t)
	}
	return true
}

// settle counts one thing that a send waited for.
func (o *Endpoint) settle(t *transfer) {
	t.request.moved = true
	if t.unsettled--; t.unsettled == 0 && t.allQueued {
		o.complete(t)
	}
}

func (o *Endpoint) countCTS(t *transfer) {
	if t.ctsCount, t.request.moved = t.ctsCount+1, true; t.hasMore() {
		o.outgoing = append(o.outgoing, t)
	}
}

// needs reports whether a transfer cannot end without a rank.
func (t *transfer) needs(l *link) bool {
	i := slices.IndexFunc(t.addresses, func(a address) bool { return a.link == l })
	if t.completed || t.arrived || i < 0 {
		return false
	}
	return !t.Sends || !t.allQueued || l.unanswered[t.addresses[i].seq] == t ||
		slices.ContainsFunc(l.queue, func(f frame) bool { return f.transfer == t })
}
