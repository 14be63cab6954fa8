package comm

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/wait"
)

var errGoexit = errors.New("the program's function ended its goroutine, as t.Fatal does")

// A Request is a nonblocking call, as an MPI_Request is. Like Comm, it must have no exported field.
type Request struct {
	done chan struct{}
	err  error
	comm *Comm

	// A point-to-point request uses these fields instead of done and err.
	message *p2p.Request
	kind    call.Kind
	status  *p2p.Status
	typ     kernel.Type
}

func endedRequest(err error) *Request {
	r := &Request{done: make(chan struct{}), err: err}
	close(r.done)
	return r
}

// Wait returns the call's error, once it has ended.
func (r *Request) Wait() error {
	if r.message != nil {
		return r.comm.messageError(r.kind, r.message.Wait())
	}
	r.noteBlocking()
	<-r.done
	return r.err
}

// A blocking records when the program began to block on a request. Blocking on a request also waits for all earlier requests.
type blocking struct {
	done  chan struct{}
	since time.Duration
}

func (r *Request) noteBlocking() {
	if !isClosed(r.done) && r.comm.observer.blockedFor() == 0 {
		r.comm.observer.blocking.Store(&blocking{r.done, wait.Now()})
	}
}

// blockedFor is how long the program has been waiting for one of the communicator's requests.
func (o *observer) blockedFor() time.Duration {
	if b := o.blocking.Load(); b != nil && !isClosed(b.done) {
		return wait.Now() - b.since
	}
	return 0
}

func isClosed(done chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}

// Test reports whether the call has ended, and if so its error.
func (r *Request) Test() (done bool, err error) {
	if r.message != nil && r.message.Test() {
		return true, r.Wait()
	}
	if isClosed(r.done) {
		return true, r.err
	}
	runtime.Gosched() // a loop of Tests must not keep the call from running
	return false, nil
}

// Received returns the source and element count of a successful receive that has a Status. For any other request it returns -1 and 0.
func (r *Request) Received() (source, count int) {
	if r.status == nil || !r.message.HasSucceeded() {
		return -1, 0
	}
	return r.status.Source, r.typ.Count(len(r.status.Data))
}

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} {
	if r.message != nil {
		return r.message.Done()
	}
	r.noteBlocking()
	return r.done
}

// Start is the nonblocking Run: a goroutine waits for the previous request, then makes the call. Start keeps a, but copies its counts.
func (c *Comm) Start(ctx context.Context, a *call.Args) *Request {
	makeRoomToOverlap(max(len(a.Dst), len(a.Src)))
	a.DstCounts, a.SrcCounts = slices.Clone(a.DstCounts), slices.Clone(a.SrcCounts)
	return c.start(ctx, a.Kind, func() (err error) {
		if a.UserOp != nil {
			defer c.recoverInto(&err)
		}
		return c.run(a)
	})
}

// StartRefused is the nonblocking Refuse.
func (c *Comm) StartRefused(ctx context.Context, kind call.Kind, cause error) *Request {
	return c.start(ctx, kind, func() error { return c.Invalid(cause) })
}

// recoverInto turns a panic in a user-defined operation into an error: the program cannot recover a panic on the request's goroutine.
func (c *Comm) recoverInto(err *error) {
	if value := recover(); value != nil {
		*err = fault.New(fault.Aborted, c.rank, "the program's function panicked: %v\n%s", value, debug.Stack())
	}
}

func (c *Comm) start(ctx context.Context, kind call.Kind, body func() error) *Request {
	if c.Size() == 0 {
		return endedRequest(fault.BadArgument(kind, ErrNil))
	}
	r := &Request{done: make(chan struct{}), comm: c}
	previous := c.newest.Swap(r)
	go func() {
		defer close(r.done)
		defer c.newest.CompareAndSwap(r, nil)
		c.awaitTurn(ctx, previous)
		r.err = fault.InCall(kind, errGoexit) // stays if body calls runtime.Goexit
		r.err = c.doNow(ctx, kind, func() error {
			c.waiter.Background = true
			defer func() { c.waiter.Background = false }()
			return body()
		})
	}()
	if runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched() // or the call would begin only when the caller is preempted
	}
	return r
}

// awaitTurn waits for the previous request. If ctx ends first, the waiting call has failed, so awaitTurn
// revokes the communicator, which also ends the previous request.
func (c *Comm) awaitTurn(ctx context.Context, previous *Request) {
	if previous == nil {
		return
	}
	if ctx != nil {
		select {
		case <-previous.done:
		case <-ctx.Done():
			c.Failures().Revoke(fault.FromContext(ctx, c.rank))
		}
	}
	<-previous.done
}
