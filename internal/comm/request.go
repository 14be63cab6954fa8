package comm

import (
	"context"
	"runtime"
	"slices"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

// A Request is a call that runs while its caller goes on. Like Comm, it must have no exported field.
type Request struct {
	comm *Comm
	kind call.Kind

	// A collective has these. Err is set before hasEnded.
	hasEnded atomic.Bool
	err      error
	done     chan struct{} // nil until a goroutine needs it; under the queue's lock

	// A message has these instead.
	message *p2p.Request
	status  *p2p.Status
	typ     kernel.Type
}

func endedRequest(err error) *Request {
	r := &Request{err: err}
	r.hasEnded.Store(true)
	return r
}

// Start is Run without the wait. It copies a, and its counts.
func (c *Comm) Start(ctx context.Context, a *call.Args) *Request {
	e := &entry{ctx: ctx, args: *a}
	e.args.DstCounts, e.args.SrcCounts = slices.Clone(a.DstCounts), slices.Clone(a.SrcCounts)
	return c.start(e)
}

// StartProxy starts the host's half of a call on GPU memory. If that fails, or never begins, its gate is abandoned.
func (c *Comm) StartProxy(k *coll.GPUCall) *Request {
	allowSecondThread()
	return c.start(&entry{ctx: context.Background(), args: call.Args{Kind: k.Kind}, onGPU: k})
}

// StartRefused is Refuse without the wait.
func (c *Comm) StartRefused(ctx context.Context, kind call.Kind, cause error) *Request {
	return c.start(&entry{ctx: ctx, args: call.Args{Kind: kind}, refusal: cause})
}

func (c *Comm) start(e *entry) *Request {
	if c.Size() == 0 {
		return endedRequest(fault.BadArgument(e.args.Kind, ErrNil))
	}
	e.comm, e.kind = c, e.args.Kind
	makeRoomToOverlap(e.bytes())
	c.queue.add(e)
	return &e.Request
}

// Wait returns the call's error, once it has ended.
func (r *Request) Wait() error {
	if r.message != nil {
		return r.comm.messageError(r.kind, r.message.Wait())
	}
	if r.comm != nil {
		r.comm.queue.await(r)
	}
	return r.err
}

// Test reports whether the call has ended, and if so its error.
func (r *Request) Test() (done bool, err error) {
	switch {
	case r.hasEnded.Load():
		return true, r.err
	case r.message == nil:
		r.comm.queue.hurry()
	case r.message.Test():
		return true, r.Wait()
	}
	runtime.Gosched() // a loop of Tests must not keep the call from running
	return false, nil
}

var closedChannel = func() chan struct{} { c := make(chan struct{}); close(c); return c }()

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} {
	if r.message != nil {
		return r.message.Done()
	} else if r.hasEnded.Load() {
		return closedChannel
	}
	r.comm.queue.hurry()
	return r.comm.queue.channelOf(r)
}

// Received returns the sender of a receive that has a Status, and the elements in its message. Until it has succeeded, the results are -1 and 0.
func (r *Request) Received() (source, count int) {
	if r.status == nil || !r.message.HasSucceeded() {
		return -1, 0
	}
	return r.status.Source, r.typ.Count(len(r.status.Data))
}
