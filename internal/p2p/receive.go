package p2p

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Status describes the message that a receive has got. It is valid once the receive has succeeded.
type Status struct {
	// Allocates is set beforehand, to have the endpoint allocate Data in place of using the Op's.
	Allocates bool
	Source    int
	Data      []byte
}

// An envelope is a message that has arrived, or whose RTS has.
type envelope struct {
	header
	node     node[envelope] // its place among the unexpected
	from     *link
	arrival  uint64    // its place among all that have come
	receiver *transfer // nil until its receive has begun
	held     []byte    // its data, if that came first
	got      int
	complete bool
	relayed  bool // this rank passes it on too
}

// receiver is what a link keeps for receiving.
type receiver struct {
	matcher  matcher
	accepted map[uint32]*envelope // messages whose CTS has been sent, by seq
	freed    uint32               // credit that the peer may use again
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
func (e *Endpoint) readFrame(l *link) (moved bool) {
	for h := &l.header[0]; e.failure == nil; l.stage++ {
		if len(l.rest) > 0 {
			n, err := l.read(&e.Waiter, l.rest)
			if err != nil {
				l.readFailed = true
				e.linkFailed(l, err)
				return true
			}
			l.rest, moved = l.rest[n:], moved || n > 0
			if len(l.rest) > 0 {
				return moved
			}
		}
		switch {
		case l.stage == itsHeader:
			l.refunded, l.list = h.freed, slices.Grow(l.list[:0], int(h.targets))[:h.targets]
			l.rest = raw.Bytes(l.list)
		case l.stage == itsBody:
			e.handleFrame(l, h)
			l.stage, l.rest, l.envelope, l.filling = itsHeader, raw.Bytes(l.header[:]), nil, nil
			return true
		case h.route == toRelay && h.kind != rts:
			l.filling = e.freeBuffer(relayBuffers)
			if l.filling == nil {
				return moved
			}
			l.filling.readers++
			l.rest = l.filling.memory[:h.bytes]
		case h.route == inline && (h.kind == eagerData || h.kind == rendezvousData):
			l.envelope, l.rest = e.place(l, h)
		}
	}
	return true
}

// handleFrame does what a whole frame says.
func (e *Endpoint) handleFrame(l *link, h *header) {
	switch {
	case h.kind == hello:
		l.up = true
		e.connecting--
		e.ready.pushAll(&l.blocked)
	case h.kind == cts:
		e.countCTS(l.answered(h.seq))
	case h.kind == relayed:
		e.settle(l.answered(h.seq))
	case h.kind == creditRequest:
		e.push(l, &frame{header: header{kind: creditGrant}})
	case h.kind == creditGrant:
		l.asking = false
		e.ready.pushAll(&l.blocked)
	case h.kind == bufferFree:
		e.releaseBuffer(l, h.buffer)
	case h.route == toRelay:
		e.relayFrame(l, h)
	case h.route == inBounceBuffer:
		e.take(h, bufferIn(l.peerBlock, h.buffer), false)
		e.push(l, &frame{header: header{kind: bufferFree, buffer: h.buffer}})
	case h.kind == rts:
		e.take(h, nil, false)
	default:
		e.filled(l.envelope, h)
	}
}

// take receives a frame whose body is in memory already.
func (e *Endpoint) take(h *header, body []byte, relayed bool) {
	m, into := e.place(e.links[int(h.origin)], h)
	m.relayed = relayed
	if h.kind != rts && e.failure == nil {
		copy(into, body)
		e.filled(m, h)
	}
}

// place returns the message that a frame belongs to, and where its body goes.
func (e *Endpoint) place(from *link, h *header) (*envelope, []byte) {
	if h.kind == rendezvousData {
		m := from.accepted[h.seq]
		return m, m.receiver.Data[m.got:][:h.bytes]
	}
	m := e.spareEnvelope
	e.spareEnvelope = nil
	if m == nil {
		m = new(envelope)
	}
	*m = envelope{header: *h, from: from, arrival: e.arrivals}
	e.arrivals++
	from.matcher.arrive(m, e.match)
	if h.kind == rts {
		return m, nil
	} else if m.receiver != nil {
		return m, m.receiver.Data
	}
	m.held = make([]byte, h.bytes)
	return m, m.held
}

func (e *Endpoint) beginReceive(t *transfer) {
	if works := e.address(t); !works {
		return
	}
	l := t.addresses[0].link
	switch m := l.matcher.post(t); {
	case l.ended && (m == nil || !m.complete):
		e.fail(e.peerGoneFault(l, t))
	case m != nil:
		e.match(m, t)
	}
}

// fit gives a receive's Data the length of its message, or says why the two do not go together.
func (e *Endpoint) fit(m *envelope, t *transfer) *fault.Fault {
	length, rule := int(m.length), "the length and the type of its message"
	if s := t.Status; s != nil {
		if s.Allocates && m.typ == t.Type {
			if length > pieceBytes { // asking the kernel takes longer than a short message does
				if err := host.CheckMemory(m.length); err != nil {
					return fault.New(fault.System, e.Rank, "the message from rank %d has %d MiB, and %w", phrase.Rank(m.from.rank), length>>20, err)
				}
			}
			t.Data = raw.Bytes(make([]uint64, (length+7)/8))
		}
		if rule = "the type of its message, and room for it"; m.typ == t.Type && length <= len(t.Data) {
			t.Data = t.Data[:length:length]
			s.Source, s.Data = m.from.rank, t.Data
		}
	}
	if m.typ != t.Type || length != len(t.Data) {
		return fault.MessageDiffers(m.from.rank, "rank %d sent %d %v, but rank %d had %v; a receive must have %s",
			phrase.Rank(m.from.rank), m.typ.Count(length), m.typ, phrase.Rank(e.Rank), t, rule)
	}
	return nil
}

func (e *Endpoint) match(m *envelope, t *transfer) {
	if t.Peer == AnySource {
		t.moveTo(m.from)
	}
	if f := e.fit(m, t); f != nil {
		e.fail(f)
	}
	if e.failure != nil {
		return
	}
	m.receiver = t
	t.moved()
	if m.complete {
		e.deliver(m)
	} else if l := m.from; m.kind == rts {
		if l.accepted == nil {
			l.accepted = map[uint32]*envelope{}
		}
		l.accepted[m.seq] = m
		e.push(l, &frame{header: header{kind: cts, seq: m.seq}})
	}
}

// filled notes that a frame's body is in its place.
func (e *Endpoint) filled(m *envelope, h *header) {
	m.got, m.complete = m.got+int(h.bytes), h.last
	if m.receiver == nil {
		return
	}
	m.receiver.moved()
	if m.complete {
		e.deliver(m)
	}
}

func (e *Endpoint) deliver(m *envelope) {
	t, l := m.receiver, m.from
	copy(t.Data, m.held)
	if m.kind == eagerData {
		l.freed += creditFor(m.got)
	} else {
		delete(l.accepted, m.seq)
	}
	// A relay must not leave before the other targets on its node have their copies.
	t.arrived = true
	if m.relayed && e.owed > 0 {
		e.relayReceives = append(e.relayReceives, t)
	} else {
		e.complete(t)
	}
	m.receiver, m.held, e.spareEnvelope = nil, nil, m
}
