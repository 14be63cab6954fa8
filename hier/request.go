package hier

import (
	"context"
	"runtime"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Request is a call that runs while its caller goes on.
//
// A communicator's collectives run in the order in which they were started, blocking
// ones included: a blocking call first waits for the requests before it. Other
// ranks may make the same call either way. Until a request is done, its buffers
// belong to the library and its context must stay alive.
type Request struct {
	done chan struct{}
	err  error

	// A message has these instead.
	message *p2p.Request
	kind    call.Kind
}

func endedRequest(err error) *Request {
	r := &Request{done: make(chan struct{}), err: err}
	close(r.done)
	return r
}

// Wait returns the call's error, once it has ended.
func (r *Request) Wait() error {
	if r.message != nil {
		return messageError(r.kind, r.message.Wait())
	}
	<-r.done
	return r.err
}

// Test reports whether the call has ended, and if so its error.
func (r *Request) Test() (done bool, err error) {
	if r.message != nil && r.message.Test() {
		return true, r.Wait()
	}
	select {
	case <-r.done:
		return true, r.err
	default:
		runtime.Gosched() // a loop of Tests must not keep the call from running
		return false, nil
	}
}

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} {
	if r.message != nil {
		return r.message.Done()
	}
	return r.done
}

// StartAllreduce starts an [Allreduce].
func StartAllreduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.startCollective(ctx, call.Allreduce, typeOf[T](), op, 0, raw.Bytes(dst), raw.Bytes(src))
}

// StartReduce starts a [Reduce].
func StartReduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op, root int) *Request {
	return c.startCollective(ctx, call.Reduce, typeOf[T](), op, root, raw.Bytes(dst), raw.Bytes(src))
}

// StartBcast starts a [Bcast].
func StartBcast[T Number](ctx context.Context, c *Comm, buf []T, root int) *Request {
	return c.startCollective(ctx, call.Bcast, typeOf[T](), Sum, root, raw.Bytes(buf), raw.Bytes(buf))
}

// StartAllgather starts an [Allgather].
func StartAllgather[T Number](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.startCollective(ctx, call.Allgather, typeOf[T](), Sum, 0, raw.Bytes(dst), raw.Bytes(src))
}

// StartReduceScatter starts a [ReduceScatter].
func StartReduceScatter[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.startCollective(ctx, call.ReduceScatter, typeOf[T](), op, 0, raw.Bytes(dst), raw.Bytes(src))
}

// StartBarrier starts a [Barrier].
func StartBarrier(ctx context.Context, c *Comm) *Request {
	return c.start(ctx, call.Barrier, c.barrier)
}

func (c *Comm) startCollective(ctx context.Context, kind call.Kind, t kernel.Type, op Op, root int, dst, src []byte) *Request {
	return c.start(ctx, kind, func() error { return c.checkAndRun(kind, t, op, root, dst, src) })
}

// start runs body as a call, in a goroutine that first waits for the request before it.
func (c *Comm) start(ctx context.Context, kind call.Kind, body func() error) *Request {
	if c.Size() == 0 {
		return endedRequest(nilError(kind))
	}
	r := &Request{done: make(chan struct{})}
	previous := c.newest.Swap(r)
	go func() {
		defer close(r.done)
		defer c.newest.CompareAndSwap(r, nil)
		c.awaitTurn(ctx, previous)
		if r.err = c.admit(ctx, kind); r.err == nil {
			c.waiter.Background = true
			err := body()
			c.waiter.Background = false
			r.err = c.leave(kind, err)
		}
	}()
	if runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched() // or the call would begin only when the caller is preempted
	}
	return r
}

// awaitTurn waits for an earlier request. If ctx ends first, the later call has
// failed, and that breaks the communicator and ends the earlier one too.
func (c *Comm) awaitTurn(ctx context.Context, previous *Request) {
	if previous == nil {
		return
	}
	if ctx != nil {
		select {
		case <-previous.done:
		case <-ctx.Done():
			c.group.PublishOwn(fault.FromContext(ctx, c.rank))
		}
	}
	<-previous.done
}
