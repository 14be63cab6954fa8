package p2p

import (
	"errors"
	"slices"
	"syscall"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A link is all that an Endpoint keeps about one rank, which may be its own.
type link struct {
	rank int
	pipe
	sends, receives pending

	saidHello, up           bool
	gone                    *fault.Fault
	readFailed, writeFailed bool
	quiet                   wait.Stopwatch // since it last moved, once the peer has gone
	ended                   bool

	// Writing.
	queue       []frame
	first       int // in queue
	begun       bool
	head, body  []byte // what is left of the first frame
	outbox      []byte
	relayFrames int // in queue

	reader
	sender
	receiver
}

// link returns the link to a rank, and begins it on first use. It is nil if the endpoint has failed.
func (e *Endpoint) link(rank int) *link {
	if l := e.links[rank]; l != nil || e.failure != nil {
		return l
	}
	l := &link{rank: rank}
	l.rest, l.matcher.anyone = raw.Bytes(l.header[:]), &e.anyone.matcher
	e.links[rank], e.all = l, append(e.all, l)
	e.connecting++
	e.news.Store(true) // it may be known to have gone
	if err := e.openPipe(l); err != nil {
		e.fail(fault.From(err, e.Rank))
		return nil
	}
	l.queue = append(l.queue, frame{header: header{kind: hello}})
	return l
}

// acceptConnect opens the link to a rank that has asked for one.
func (e *Endpoint) acceptConnect(request control.ConnectRequest) {
	e.provider = request.Provider
	l := e.link(request.Rank)
	if l == nil || !l.local {
		sys.CloseAll(request.FDs)
	} else if err := l.join(request.FDs); err != nil {
		e.fail(fault.From(err, e.Rank))
	}
}

// advance writes what a link takes and reads up to one frame, so that the next may find its receive begun.
func (e *Endpoint) advance(l *link) (moved bool) {
	if len(l.queue) > 0 {
		moved = e.flush(l)
	}
	if !l.readFailed && e.failure == nil {
		moved = e.readFrame(l) || moved
	}
	if moved {
		l.quiet = wait.Stopwatch{}
	}
	return moved
}

// push queues a frame, and writes it at once if nothing is before it.
func (e *Endpoint) push(l *link, f *frame) {
	if f.address != nil {
		f.address.unwritten++
	}
	if f.relay != nil {
		l.relayFrames++
	}
	if l.ended {
		e.drop(l, f)
		return
	}
	if works := e.reserveRing(l, len(f.body)); !works {
		return
	}
	if l.out != nil && l.up && len(l.queue) == 0 && len(f.body) <= EagerBytes {
		if isWritten := e.writeWhole(l, f); isWritten {
			e.written(l, f)
			return
		}
	}
	l.queue = append(l.queue, *f)
	if len(l.queue) == 1 {
		e.flush(l)
	}
}

// writeWhole spares most frames of a ring the queue. What it leaves unwritten, flush goes on with.
func (e *Endpoint) writeWhole(l *link, f *frame) bool {
	l.begin(f)
	l.wrote(l.out.Write(&e.Waiter, l.head, l.body))
	l.begun = len(l.head)+len(l.body) > 0
	if !l.begun {
		l.body = nil
	}
	return !l.begun
}

func (l *link) wrote(n int) (inHead int) {
	inHead = min(n, len(l.head))
	l.head, l.body = l.head[inHead:], l.body[n-inHead:]
	return inHead
}

// flush writes a link's queue. Only the hello goes before the peer's: until then, the
// peer may not have the ring, and whoever is told of a written frame could leave too soon.
func (e *Endpoint) flush(l *link) (moved bool) {
	for l.first < len(l.queue) && (l.up || !l.saidHello) && !l.writeFailed && e.failure == nil {
		if !l.begun {
			l.begin(&l.queue[l.first])
		}
		n, err := l.write(&e.Waiter, l.head, l.body)
		if err != nil {
			l.writeFailed = true // what the peer has sent is still read, up to the link's end
			e.linkFailed(l, err)
			return true
		}
		inHead := l.wrote(n)
		moved = moved || n > 0
		if len(l.head)+len(l.body) > 0 {
			if inHead == 0 || len(l.head) > 0 {
				break
			}
			continue
		}
		f := l.queue[l.first]
		l.queue[l.first], l.begun, l.body, l.saidHello = frame{}, false, nil, true
		l.first++
		if 2*l.first >= len(l.queue) {
			l.queue, l.first = slices.Delete(l.queue, 0, l.first), 0
		}
		e.written(l, &f)
	}
	return moved
}

func (l *link) begin(f *frame) {
	f.freed, f.targets = l.freed, uint16(len(f.list))
	l.outbox = append(l.outbox[:0], raw.Bytes([]header{f.header})...)
	l.outbox, l.body = append(l.outbox, raw.Bytes(f.list)...), f.body
	if len(l.outbox)+len(l.body) <= l.joinable { // one packet, not two
		l.outbox, l.body = append(l.outbox, l.body...), nil
	}
	l.head, l.begun = l.outbox, true
}

// written tells whatever waited for a frame.
func (e *Endpoint) written(l *link, f *frame) {
	if !l.local && (f.kind == eagerData || f.kind == rendezvousData) {
		e.bytesSent.Add(int64(f.bytes))
		if f.last {
			e.messages.Add(1)
		}
	}
	e.drop(l, f)
	if f.address != nil {
		f.address.unwritten--
		e.settle(f.address.transfer)
	}
}

// drop releases what a frame holds.
func (e *Endpoint) drop(l *link, f *frame) {
	if f.source != nil {
		f.source.readers--
	}
	if f.relay != nil {
		l.relayFrames--
		e.countRelayed(f.relay)
	}
	if f.route == inBounceBuffer && l.ended {
		e.releaseBuffer(l, f.buffer)
	}
}

func (e *Endpoint) linkFailed(l *link, err error) {
	if errors.Is(err, syscall.EFAULT) {
		e.fail(fault.New(fault.Invalid, e.Rank, "the buffer of a message to or from rank %d cannot be used: "+
			"memory from Share is read-only, and none may be used after Free", phrase.Rank(l.rank)))
	} else if errors.Is(err, wire.ErrTampered) { // no mere suspicion, which the sender's Close would explain away
		e.fail(e.Group.Unreachable(l.rank, err))
	} else if broken, ok := errors.AsType[*inter.LinkError](err); ok && !control.IsOwnFailure(broken.Err) {
		e.Group.Failures.Suspect(e.Group.Unreachable(l.rank, broken.Err))
	} else {
		e.fail(fault.From(err, e.Rank))
	}
}

// endLink forgets what a rank that has gone was owed, or had borrowed.
func (e *Endpoint) endLink(l *link) {
	e.troubled--
	if !l.up {
		e.connecting--
	}
	l.ended = true
	for i := range l.queue[l.first:] {
		e.drop(l, &l.queue[l.first+i])
	}
	for index := range uint8(bounceBuffers) {
		e.releaseBuffer(l, index)
	}
	if l.filling != nil {
		l.filling.readers--
	}
	l.queue, l.first = nil, 0
}
