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
// belong to the library and its context must stay alive. A slice of counts is
// copied, and may be changed at once.
//
// In a process that is bound to one CPU, the first request of over 64 KiB raises GOMAXPROCS
// to 2, so that it can run beside the program. It does not if the variable GOMAXPROCS is set.
type Request comm.Request

// Wait returns the call's error, once it has ended.
func (r *Request) Wait() error { return front.Error((*comm.Request)(r).Wait()) }

// Test reports whether the call has ended, and if so its error.
func (r *Request) Test() (done bool, err error) {
	done, err = (*comm.Request)(r).Test()
	return done, front.Error(err)
}

// Done is closed when the call has ended.
func (r *Request) Done() <-chan struct{} { return (*comm.Request)(r).Done() }

// Status describes the message of a [StartRecvUpTo] that has succeeded. For any other request, its Source is -1.
func (r *Request) Status() Status {
	source, count := (*comm.Request)(r).Received()
	return Status{source, count}
}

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

// StartGather starts a [Gather].
func StartGather[T Number](ctx context.Context, c *Comm, dst, src []T, root int) *Request {
	return c.start(ctx, args(call.Gather, dst, src, Sum, root))
}

// StartScatter starts a [Scatter].
func StartScatter[T Number](ctx context.Context, c *Comm, dst, src []T, root int) *Request {
	return c.start(ctx, args(call.Scatter, dst, src, Sum, root))
}

// StartAlltoall starts an [Alltoall].
func StartAlltoall[T Number](ctx context.Context, c *Comm, dst, src []T) *Request {
	return c.start(ctx, args(call.Alltoall, dst, src, Sum, 0))
}

// StartScan starts a [Scan].
func StartScan[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.start(ctx, args(call.Scan, dst, src, op, 0))
}

// StartExscan starts an [Exscan].
func StartExscan[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) *Request {
	return c.start(ctx, args(call.Exscan, dst, src, op, 0))
}

// StartGatherV starts a [GatherV].
func StartGatherV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, root int) *Request {
	return c.start(ctx, varying(call.GatherV, dst, counts, src, nil, Sum, root))
}

// StartScatterV starts a [ScatterV].
func StartScatterV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, root int) *Request {
	return c.start(ctx, varying(call.ScatterV, dst, nil, src, counts, Sum, root))
}

// StartAllgatherV starts an [AllgatherV].
func StartAllgatherV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int) *Request {
	return c.start(ctx, varying(call.AllgatherV, dst, counts, src, nil, Sum, 0))
}

// StartReduceScatterV starts a [ReduceScatterV].
func StartReduceScatterV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, op Op) *Request {
	return c.start(ctx, varying(call.ReduceScatterV, dst, nil, src, counts, op, 0))
}

// StartAlltoallV starts an [AlltoallV].
func StartAlltoallV[T Number](ctx context.Context, c *Comm, dst []T, dstCounts []int, src []T, srcCounts []int) *Request {
	return c.start(ctx, varying(call.AlltoallV, dst, dstCounts, src, srcCounts, Sum, 0))
}

// StartAllreduceFunc starts an [AllreduceFunc]. Combine runs on another
// goroutine. If it panics, the call fails with an error that has the stack.
func StartAllreduceFunc[T any](ctx context.Context, c *Comm, dst, src []T, combine func(a, b T) T) *Request {
	a, err := foldArgs(dst, src, combine)
	if err != nil {
		return (*Request)(c.core().StartRefused(ctx, call.AllreduceFunc, err))
	}
	return c.start(ctx, a)
}

func (c *Comm) start(ctx context.Context, a *call.Args) *Request {
	return (*Request)(c.core().Start(ctx, a))
}

func args[T Number](kind call.Kind, dst, src []T, op Op, root int) *call.Args {
	return &call.Args{Kind: kind, Type: typeOf[T](), Op: kernel.Op(op), Root: root, Dst: raw.Bytes(dst), Src: raw.Bytes(src)}
}
