// Package untyped calls hier's collectives on bytes whose type is known only at run time.
package untyped

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Bind returns a function that makes the call of a signature, whose Count is ignored. Bcast works on dst.
func Bind(ctx context.Context, c *hier.Comm, s call.Signature, dst, src []byte) func() error {
	return byType[s.Type].bind(ctx, c, s, dst, src)
}

type caller interface {
	bind(ctx context.Context, c *hier.Comm, s call.Signature, dst, src []byte) func() error
	start(ctx context.Context, c *hier.Comm, s call.Signature, dst, src []byte) *hier.Request
	startMessage(ctx context.Context, c *hier.Comm, sends bool, buf []byte, peer, tag int) *hier.Request
	alltoallV(ctx context.Context, c *hier.Comm, dst []byte, dstCounts []int, src []byte, srcCounts []int) error
}

type typed[T hier.Number] struct{}

var byType = [kernel.NumTypes]caller{
	kernel.Int8: typed[int8]{}, kernel.Int16: typed[int16]{}, kernel.Int32: typed[int32]{}, kernel.Int64: typed[int64]{},
	kernel.Uint8: typed[uint8]{}, kernel.Uint16: typed[uint16]{}, kernel.Uint32: typed[uint32]{}, kernel.Uint64: typed[uint64]{},
	kernel.Float16: typed[hier.Float16]{}, kernel.BFloat16: typed[hier.BFloat16]{},
	kernel.Float32: typed[float32]{}, kernel.Float64: typed[float64]{},
	kernel.Complex64: typed[complex64]{}, kernel.Complex128: typed[complex128]{},
}

func (typed[T]) bind(ctx context.Context, c *hier.Comm, s call.Signature, dstBytes, srcBytes []byte) func() error {
	dst, src, op := raw.As[T](dstBytes), raw.As[T](srcBytes), hier.Op(s.Op)
	switch s.Kind {
	case call.Allreduce:
		return func() error { return hier.Allreduce(ctx, c, dst, src, op) }
	case call.Reduce:
		return func() error { return hier.Reduce(ctx, c, dst, src, op, int(s.Root)) }
	case call.Bcast:
		return func() error { return hier.Bcast(ctx, c, dst, int(s.Root)) }
	case call.Allgather:
		return func() error { return hier.Allgather(ctx, c, dst, src) }
	case call.ReduceScatter:
		return func() error { return hier.ReduceScatter(ctx, c, dst, src, op) }
	case call.Gather:
		return func() error { return hier.Gather(ctx, c, dst, src, int(s.Root)) }
	case call.Scatter:
		return func() error { return hier.Scatter(ctx, c, dst, src, int(s.Root)) }
	case call.Alltoall:
		return func() error { return hier.Alltoall(ctx, c, dst, src) }
	case call.Scan:
		return func() error { return hier.Scan(ctx, c, dst, src, op) }
	case call.Exscan:
		return func() error { return hier.Exscan(ctx, c, dst, src, op) }
	case call.PingPong, call.SendRecv, call.Multicast:
		return bindMessages(ctx, c, s, dst, src)
	}
	return func() error { return hier.Barrier(ctx, c) }
}

// bindMessages is a rank's part in a pattern of messages. Multicast works on dst, and the others need src apart from it.
func bindMessages[T hier.Number](ctx context.Context, c *hier.Comm, s call.Signature, dst, src []T) func() error {
	from, to := s.Neighbours(c.Rank(), c.Size())
	switch {
	case from < 0:
		return func() error { return hier.Multicast(ctx, c, dst, to, 0) }
	case to == nil:
		return func() error { return hier.Recv(ctx, c, dst, from, 0) }
	case s.Kind == call.SendRecv || from == c.Rank():
		return func() error { return hier.SendRecv(ctx, c, dst, from, src, to[0], 0) }
	}
	first, second := func() error { return hier.Send(ctx, c, src, from, 0) }, func() error { return hier.Recv(ctx, c, dst, from, 0) }
	if from < c.Rank() {
		first, second = second, first
	}
	return func() error {
		if err := first(); err != nil {
			return err
		}
		return second()
	}
}

// Start is Bind's call, started at once and not waited for. Its kind is Barrier or one before it.
func Start(ctx context.Context, c *hier.Comm, s call.Signature, dst, src []byte) *hier.Request {
	return byType[s.Type].start(ctx, c, s, dst, src)
}

func (typed[T]) start(ctx context.Context, c *hier.Comm, s call.Signature, dstBytes, srcBytes []byte) *hier.Request {
	dst, src, op := raw.As[T](dstBytes), raw.As[T](srcBytes), hier.Op(s.Op)
	switch s.Kind {
	case call.Allreduce:
		return hier.StartAllreduce(ctx, c, dst, src, op)
	case call.Reduce:
		return hier.StartReduce(ctx, c, dst, src, op, int(s.Root))
	case call.Bcast:
		return hier.StartBcast(ctx, c, dst, int(s.Root))
	case call.Allgather:
		return hier.StartAllgather(ctx, c, dst, src)
	case call.ReduceScatter:
		return hier.StartReduceScatter(ctx, c, dst, src, op)
	}
	return hier.StartBarrier(ctx, c)
}

// StartMessage starts a send or a receive.
func StartMessage(ctx context.Context, c *hier.Comm, sends bool, t kernel.Type, buf []byte, peer, tag int) *hier.Request {
	return byType[t].startMessage(ctx, c, sends, buf, peer, tag)
}

func (typed[T]) startMessage(ctx context.Context, c *hier.Comm, sends bool, buf []byte, peer, tag int) *hier.Request {
	if sends {
		return hier.StartSend(ctx, c, raw.As[T](buf), peer, tag)
	}
	return hier.StartRecv(ctx, c, raw.As[T](buf), peer, tag)
}

// AlltoallV is [hier.AlltoallV]. Its counts are elements of t.
func AlltoallV(ctx context.Context, c *hier.Comm, t kernel.Type, dst []byte, dstCounts []int, src []byte, srcCounts []int) error {
	return byType[t].alltoallV(ctx, c, dst, dstCounts, src, srcCounts)
}

func (typed[T]) alltoallV(ctx context.Context, c *hier.Comm, dst []byte, dstCounts []int, src []byte, srcCounts []int) error {
	return hier.AlltoallV(ctx, c, raw.As[T](dst), dstCounts, raw.As[T](src), srcCounts)
}

// InPlace returns the output and input of a rank's call that works in place on
// whole, which is the longer of the two.
func InPlace(s call.Signature, rank int, whole []byte) (dst, src []byte) {
	block := int(s.Count) * s.Type.Size()
	switch s.Kind {
	case call.Allgather, call.Gather:
		return whole, whole[rank*block:][:block]
	case call.ReduceScatter, call.Scatter:
		return whole[rank*block:][:block], whole
	}
	return whole, whole
}
