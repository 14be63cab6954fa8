package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Request is a call that runs while its caller goes on.
//
// A communicator's collectives run in the order in which they were started, blocking
// ones included: a blocking call first waits for the requests before it. Other
// ranks may make the same call either way. Until a request is done, its buffers
// belong to the library and its context must stay alive.
type Request comm.Request

// Wait returns the call's error, once it has ended.
func (r *Request) Wait() error { return (*comm.Request)(r).Wait() }

// Test reports whether the call has ended, and if so its error.
func (r *Request) Test() (done bool, err error) { return (*comm.Request)(r).Test() }

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} { return (*comm.Request)(r).Done() }

// StartAllreduce starts an [Allreduce].
func StartAllreduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.start(ctx, args(call.Allreduce, dst, src, op, 0))
}

// StartReduce starts a [Reduce].
func StartReduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op, root int) *Request {
	return c.start(ctx, args(call.Reduce, dst, src, op, root))
}

// StartBcast starts a [Bcast].
func StartBcast[T Number](ctx context.Context, c *Comm, buf []T, root int) *Request {
	return c.start(ctx, args(call.Bcast, buf, buf, Sum, root))
}

// StartAllgather starts an [Allgather].
func StartAllgather[T Number](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.start(ctx, args(call.Allgather, dst, src, Sum, 0))
}

// StartReduceScatter starts a [ReduceScatter].
func StartReduceScatter[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.start(ctx, args(call.ReduceScatter, dst, src, op, 0))
}

// StartBarrier starts a [Barrier].
func StartBarrier(ctx context.Context, c *Comm) *Request {
	return c.start(ctx, &call.Args{Kind: call.Barrier})
}

func (c *Comm) start(ctx context.Context, a *call.Args) *Request {
	return (*Request)(c.core().Start(ctx, a))
}

func args[T Number](kind call.Kind, dst, src []T, op Op, root int) *call.Args {
	return &call.Args{Kind: kind, Type: typeOf[T](), Op: kernel.Op(op), Root: root, Dst: raw.Bytes(dst), Src: raw.Bytes(src)}
}
