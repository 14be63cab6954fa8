package p2p

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Request is operations that are under way together.
type Request struct {
	endpoint  *Endpoint
	ctx       context.Context
	transfers []transfer
	left      int // transfers that have not ended
	index     int // in the endpoint's requests
	err       error

	done     chan struct{} // nil while only its own caller looks at it
	unwatch  func() bool   // stops its context from waking the endpoint
	awaited  bool          // a goroutine sleeps until it ends
	isPolled atomic.Bool   // Test or Done has been called
	moves    uint32        // counts its steps forward
}

// Do carries out operations, and returns when all are done. The provider is passed to Dial.
func (e *Endpoint) Do(ctx context.Context, provider string, ops ...Op) error {
	e.lock()
	if len(ops) == 1 && e.tryFastPath(ctx, &ops[0]) {
		e.unlock()
		return nil
	}
	r := e.spareRequest
	e.spareRequest = nil
	if r == nil {
		r = &Request{endpoint: e}
	}
	e.submit(ctx, r, provider, ops)
	if locked := e.await(r); !locked {
		return r.err
	}
	err := r.err
	if err == nil && r.done == nil {
		clear(r.transfers)
		*r = Request{endpoint: e, transfers: r.transfers[:0]}
		e.spareRequest = r
	}
	e.unlock()
	return err
}

// DoInBackground is Do for a caller that must leave its core to the program. The progress goroutine does the work.
func (e *Endpoint) DoInBackground(ctx context.Context, provider string, ops ...Op) error {
	r := e.start(ctx, provider, ops, true)
	if !r.hasEnded() {
		r.isPolled.Store(true)
		signal(e.kick)
	}
	<-r.done
	return r.err
}

// Start begins operations, and does not wait.
func (e *Endpoint) Start(ctx context.Context, provider string, ops ...Op) *Request {
	return e.start(ctx, provider, ops, false)
}

func (e *Endpoint) start(ctx context.Context, provider string, ops []Op, awaited bool) *Request {
	r := &Request{endpoint: e, done: make(chan struct{})}
	e.lock()
	e.submit(ctx, r, provider, ops)
	e.watchContext(r)
	if awaited {
		r.markAwaited()
	}
	// A short message loses less by waiting for the progress goroutine's next look than by waking it.
	urgent := r.left > 0 && (len(ops[0].Data) > EagerBytes || e.connecting > 0)
	e.unlock()
	if urgent {
		signal(e.kick)
	}
	return r
}

// Wait returns the error of a request from Start, once it has ended.
func (r *Request) Wait() error {
	if e := r.endpoint; !r.hasEnded() {
		e.lock()
		if locked := e.await(r); locked {
			e.unlock()
		}
	}
	return r.err
}

// Test does what can be done at once, and reports whether the request has ended.
func (r *Request) Test() bool {
	if e := r.endpoint; !r.hasEnded() {
		r.isPolled.Store(true)
		e.lock()
		for moved := true; moved && r.left > 0; {
			moved = e.progress(true)
		}
		e.checkTimeouts()
		e.unlock()
	}
	return r.hasEnded()
}

// Done is closed when the request has ended. A short message from a prompt peer arrives sooner
// than the progress goroutine would wake, so the first call of Done makes a little progress itself.
func (r *Request) Done() <-chan struct{} {
	const longestIdle, longestWork = 20 * time.Microsecond, 200 * time.Microsecond
	if e := r.endpoint; !r.hasEnded() && !r.isPolled.Swap(true) {
		e.lock()
		began := wait.Now()
		for now, lastMove := began, began; r.left > 0 && now-lastMove < longestIdle && now-began < longestWork; {
			moved := e.progress(false)
			if now = wait.Now(); moved {
				lastMove = now
			}
		}
		e.unlock()
	}
	if !r.hasEnded() {
		signal(r.endpoint.kick)
	}
	return r.done
}

// HasSucceeded reports whether the request has ended with no error. It makes no progress.
func (r *Request) HasSucceeded() bool { return r.hasEnded() && r.err == nil }

func (r *Request) hasEnded() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

func (e *Endpoint) submit(ctx context.Context, r *Request, provider string, ops []Op) {
	e.provider = provider
	e.readControlEvents()
	if ctx.Err() != nil {
		e.fail(fault.FromContext(ctx, e.Rank))
	}
	r.ctx, r.index, r.left = ctx, len(e.requests), len(ops)
	e.requests = append(e.requests, r)
	if e.failure != nil || len(ops) == 0 {
		e.finish(r, e.failure)
		return
	}
	r.transfers = slices.Grow(r.transfers, len(ops))[:len(ops)]
	for i := range ops {
		t := &r.transfers[i]
		t.Op, t.request, t.number = ops[i], r, e.transfers
		e.transfers++
	}
	for i := 0; i < len(ops) && e.failure == nil; i++ {
		if t := &r.transfers[i]; t.Sends {
			e.beginSend(t)
		} else {
			e.beginReceive(t)
		}
	}
}

// complete ends a transfer, and its request with the last.
func (e *Endpoint) complete(t *transfer) {
	if e.failure != nil {
		return
	}
	for i := range t.addresses {
		t.addresses[i].leavePending()
	}
	t.completed = true
	t.request.moves++
	t.request.left--
	if t.request.left == 0 {
		e.finish(t.request, nil)
	}
}

func (e *Endpoint) finish(r *Request, err error) {
	last := e.requests[len(e.requests)-1]
	e.requests[r.index], last.index = last, r.index
	e.requests[len(e.requests)-1], e.requests = nil, e.requests[:len(e.requests)-1]
	r.left, r.err = 0, err
	if r.unwatch != nil {
		r.unwatch()
	}
	if r == e.stalled || len(e.requests) == 0 {
		e.stalled = nil
		e.wait.End() // the next look at the timeouts shows any other wait again
	}
	if r.done != nil {
		close(r.done)
	}
}
