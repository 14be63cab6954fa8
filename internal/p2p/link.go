package p2p

import (
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A link is all that an office keeps about one rank, which may be its own.
type link struct {
	rank  int
	users int // transfers
	pipe

	saidHello, up           bool
	gone                    *fault.Fault
	cause                   error     // of its Transport's failure
	readFailed, writeFailed bool      // reading has failed; writing has
	quietSince              time.Time // zero unless there is trouble
	ended                   bool

	// Writing.
	queue      []frame
	first      int // in queue
	begun      bool
	head, body []byte // what is left of the first frame
	outbox     []byte

	reader
	sender
	receiver
}

// link returns the link to a rank, and begins it on first use. It is nil if the office has failed.
func (o *Endpoint) link(rank int) *link {
	if l := o.links[rank]; l != nil || o.failure != nil {
		return l
	}
	l := &link{rank: rank}
	l.rest = raw.Bytes(l.header[:])
	o.links[rank], o.all = l, append(o.all, l)
	o.connecting++
	o.news.Store(true) // it may be known to have gone
	if err := o.openPipe(l); err != nil {
		o.fail(fault.From(err, o.Rank))
		return nil
	}
	l.queue = append(l.queue, frame{header: header{kind: hello}})
	return l
}

// acceptConnect opens the link to a rank that has knocked.
func (o *Endpoint) acceptConnect(request control.ConnectRequest) {
	o.provider = request.Provider
	if l := o.link(request.Rank); l == nil || !l.local {
		sys.CloseAll(request.FDs)
	} else if err := l.join(request.FDs); err != nil {
		o.fail(fault.From(err, o.Rank))
	}
}

// advance writes what a link takes and reads up to one frame, so that the next may find its receive begun.
func (o *Endpoint) advance(l *link) (moved bool) {
	moved = len(l.queue) > 0 && o.flush(l)
	if !l.readFailed && o.failure == nil && o.readFrame(l) {
		moved = true
	}
	if moved && !l.quietSince.IsZero() {
		l.quietSince = time.Now()
	}
	return moved
}

// push queues a frame, and writes it at once if nothing is before it.
func (o *Endpoint) push(l *link, f *frame) {
	if l.ended {
		o.drop(l, f)
	} else if l.out != nil && l.up && len(l.queue) == 0 && len(f.body) <= EagerBytes && o.writeWhole(l, f) {
		o.written(l, f)
	} else if l.queue = append(l.queue, *f); len(l.queue) == 1 {
		o.flush(l)
	}
}

// writeWhole spares most frames of a ring the queue. What it leaves unwritten, flush goes on with.
func (o *Endpoint) writeWhole(l *link, f *frame) bool {
	l.begin(f)
	l.wrote(l.out.Write(&o.Waiter, l.head, l.body))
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
func (o *Endpoint) flush(l *link) (moved bool) {
	for l.first < len(l.queue) && (l.up || !l.saidHello) && !l.writeFailed && o.failure == nil {
		if !l.begun {
			l.begin(&l.queue[l.first])
		}
		n, err := l.write(&o.Waiter, l.head, l.body)
		if err != nil {
			l.writeFailed = true // what the peer has sent is still read, up to the link's end
			o.linkFailed(l, err)
			return true
		}
		inHead := l.wrote(n)
		if moved = moved || n > 0; len(l.head)+len(l.body) > 0 {
			if inHead == 0 || len(l.head) > 0 {
				break
			}
			continue
		}
		f := l.queue[l.first]
		l.queue[l.first], l.begun, l.body, l.saidHello = frame{}, false, nil, true
		if l.first++; 2*l.first >= len(l.queue) {
			l.queue, l.first = slices.Delete(l.queue, 0, l.first), 0
		}
		o.written(l, &f)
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
func (o *Endpoint) written(l *link, f *frame) {
	if !l.local && (f.kind == eagerData || f.kind == rendezvousData) {
		if o.bytesSent.Add(int64(f.bytes)); f.last {
			o.messages.Add(1)
		}
	}
	if o.drop(l, f); f.transfer != nil {
		o.settle(f.transfer)
	}
}

// drop releases what a frame holds.
func (o *Endpoint) drop(l *link, f *frame) {
	if f.source != nil {
		f.source.readers--
	}
	if f.relay != nil {
		o.countRelayed(f.relay)
	}
	if f.route == inBounceBuffer && l.ended {
		o.releaseBuffer(l, f.buffer)
	}
}

func (o *Endpoint) linkFailed(l *link, err error) {
	if errors.Is(err, syscall.EFAULT) {
		o.fail(fault.New(fault.Invalid, o.Rank, "the buffer of a message to or from rank %d cannot be used: "+
			"memory from Share is read-only, and none may be used after Free", l.rank))
	} else if broken, ok := errors.AsType[*inter.LinkError](err); ok && !control.IsOwnFailure(broken.Err) {
		o.suspect(l)
		if l.cause == nil {
			l.cause = broken.Err
		}
	} else {
		o.fail(fault.From(err, o.Rank))
	}
}

// endLink forgets what a rank that has gone was owed, or had borrowed.
func (o *Endpoint) endLink(l *link) {
	if o.troubled--; !l.up {
		o.connecting--
	}
	l.ended = true
	for i := range l.queue[l.first:] {
		o.drop(l, &l.queue[l.first+i])
	}
	for slot := range uint8(bounceBuffers) {
		o.releaseBuffer(l, slot)
	}
	if l.filling != nil {
		l.filling.readers--
	}
	l.queue, l.first = nil, 0
}
