package p2p

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// shortQueue is the length up to which a queue keeps its place in memory, and so allocates nothing.
const shortQueue = 64

// A envelope is a message that has arrived, or been offered.
type envelope struct {
	header
	from     *link
	receiver *transfer // nil until its receive has begun
	held     []byte    // its data, if that came first
	got      int
	complete bool
	relayed  bool // this rank passes it on too
}

// receiver is what a link keeps for receiving. Messages are matched in the order of their sending.
type receiver struct {
	posted     []*transfer // receives that have no letter yet
	unexpected []*envelope // letters that have no receive yet
	nextIn     uint32
	early      map[uint32]*envelope // letters that have overtaken a relayed one
	accepted   map[uint32]*envelope
	freed      uint32
}

// reader is where a link is in the frame that it reads.
type reader struct {
	header   [1]header
	stage    int
	rest     []byte // to be filled before the next stage
	list     []target
	envelope *envelope
	filling  *bounceBuffer
}

// What a reader reads.
const (
	itsHeader = iota
	itsList
	itsBody
)

// readFrame reads on until a frame is complete, and reports whether it got any further.
func (o *Endpoint) readFrame(l *link) (moved bool) {
	for h := &l.header[0]; o.failure == nil; l.stage++ {
		if len(l.rest) > 0 {
			n, err := l.read(&o.Waiter, l.rest)
			if err != nil {
				l.readFailed = true
				o.linkFailed(l, err)
				return true
			}
			if l.rest, moved = l.rest[n:], moved || n > 0; len(l.rest) > 0 {
				return moved
			}
		}
		switch {
		case l.stage == itsHeader:
			l.refunded, l.list = h.freed, slices.Grow(l.list[:0], int(h.targets))[:h.targets]
			l.rest = raw.Bytes(l.list)
		case l.stage == itsBody:
			o.handleFrame(l, h)
			l.stage, l.rest, l.envelope, l.filling = itsHeader, raw.Bytes(l.header[:]), nil, nil
			return true
		case h.route == toRelay && h.kind != rts:
			if l.filling = o.freeBuffer(relayBuffers); l.filling == nil {
				return moved
			}
			l.filling.readers++
			l.rest = l.filling.memory[:h.bytes]
		case h.route == inline && (h.kind == eagerData || h.kind == rendezvousData):
			l.envelope, l.rest = o.place(l, h)
		}
	}
	return true
}

// handleFrame does what a whole frame says.
func (o *Endpoint) handleFrame(l *link, h *header) {
	switch {
	case h.kind == hello:
		l.up = true
		o.connecting--
	case h.kind == cts:
		o.countCTS(l.answered(h.seq))
	case h.kind == relayed:
		o.settle(l.answered(h.seq))
	case h.kind == creditRequest:
		o.push(l, &frame{header: header{kind: creditGrant}})
	case h.kind == creditGrant:
		l.asking = false
	case h.kind == bufferFree:
		o.releaseBuffer(l, h.buffer)
	case h.route == toRelay:
		o.relayFrame(l, h)
	case h.route == inBounceBuffer:
		o.take(h, bufferIn(l.peerBlock, h.buffer), false)
		o.push(l, &frame{header: header{kind: bufferFree, buffer: h.buffer}})
	case h.kind == rts:
		o.take(h, nil, false)
	default:
		o.filled(l.envelope, h)
	}
}

// take receives a frame whose body is in memory already.
func (o *Endpoint) take(h *header, body []byte, relayed bool) {
	e, into := o.place(o.links[int(h.origin)], h)
	if e.relayed = relayed; h.kind != rts && o.failure == nil {
		copy(into, body)
		o.filled(e, h)
	}
}

// place returns the letter that a frame belongs to, and where its body goes.
func (o *Endpoint) place(from *link, h *header) (*envelope, []byte) {
	if h.kind == rendezvousData {
		e := from.accepted[h.seq]
		return e, e.receiver.Data[e.got:][:h.bytes]
	}
	e := o.spareEnvelope
	if o.spareEnvelope = nil; e == nil {
		e = new(envelope)
	}
	*e = envelope{header: *h, from: from}
	if o.admit(e); h.kind == rts {
		return e, nil
	} else if e.receiver != nil {
		return e, e.receiver.Data
	}
	e.held = make([]byte, h.bytes)
	return e, e.held
}

// admit gives a new letter, and those that it held up, to the first receive that wants it.
func (o *Endpoint) admit(e *envelope) {
	l := e.from
	if e.seq != l.nextIn {
		if l.early == nil {
			l.early = map[uint32]*envelope{}
		}
		l.early[e.seq] = e
		return
	}
	for e != nil {
		if i := slices.IndexFunc(l.posted, func(t *transfer) bool { return t.Tag == e.tag }); i < 0 {
			l.unexpected = append(l.unexpected, e)
		} else {
			t := l.posted[i]
			l.posted = without(l.posted, i)
			o.match(e, t)
		}
		if l.nextIn++; len(l.early) == 0 {
			return
		}
		e = l.early[l.nextIn]
		delete(l.early, l.nextIn)
	}
}

// without removes an element by moving the shorter side, so that a long queue drains in linear time.
func without[T any](queue []*T, i int) []*T {
	if len(queue) <= shortQueue || 2*i >= len(queue) {
		return slices.Delete(queue, i, i+1)
	}
	copy(queue[1:], queue[:i])
	queue[0] = nil
	return queue[1:]
}

func (o *Endpoint) beginReceive(t *transfer) {
	l := o.address(t, t.Peer)
	if l == nil {
		return
	}
	i := slices.IndexFunc(l.unexpected, func(e *envelope) bool { return e.tag == t.Tag })
	switch {
	case l.ended && (i < 0 || !l.unexpected[i].complete):
		o.fail(o.peerGoneFault(l, t))
	case i < 0:
		l.posted = append(l.posted, t)
	default:
		e := l.unexpected[i]
		l.unexpected = without(l.unexpected, i)
		o.match(e, t)
	}
}

func (o *Endpoint) match(e *envelope, t *transfer) {
	if e.typ != t.Type || e.length != int64(len(t.Data)) {
		o.fail(fault.New(fault.Mismatch, e.from.rank, "rank %d sent %d %v, but rank %d had %v; "+
			"a receive must have the length and the type of its message", e.from.rank, e.typ.Count(int(e.length)), e.typ, o.Rank, t))
	}
	if o.failure != nil {
		return
	}
	if e.receiver, t.request.moved = t, true; e.complete {
		o.deliver(e)
	} else if l := e.from; e.kind == rts {
		if l.accepted == nil {
			l.accepted = map[uint32]*envelope{}
		}
		l.accepted[e.seq] = e
		o.push(l, &frame{header: header{kind: cts, seq: e.seq}})
	}
}

// filled notes that a frame's body is in its place.
func (o *Endpoint) filled(e *envelope, h *header) {
	if e.got, e.complete = e.got+int(h.bytes), h.last; e.receiver == nil {
		return
	}
	if e.receiver.request.moved = true; e.complete {
		o.deliver(e)
	}
}

func (o *Endpoint) deliver(e *envelope) {
	t, l := e.receiver, e.from
	if copy(t.Data, e.held); e.kind == eagerData {
		l.freed += creditFor(e.got)
	} else {
		delete(l.accepted, e.seq)
	}
	// A relay must not leave before its neighbours have their copies.
	if t.arrived = true; e.relayed && o.owed > 0 {
		o.relayReceives = append(o.relayReceives, t)
	} else {
		o.complete(t)
	}
	e.receiver, e.held, o.spareEnvelope = nil, nil, e
}
