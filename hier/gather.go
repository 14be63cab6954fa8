package hier

import (
	"context"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Gather is [Allgather] with the result on root alone. The other ranks' dst is ignored.
func Gather[T Number](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.call(ctx, call.Gather, func() error {
		return c.checkAndDeal(call.Gather, typeOf[T](), Sum, root, raw.Bytes(dst), raw.Bytes(src))
	})
}

// Scatter gives each rank its block of root's src, which has Size blocks in rank order.
// The other ranks' src is ignored. Root's dst may be its own block of src.
func Scatter[T Number](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return c.call(ctx, call.Scatter, func() error {
		return c.checkAndDeal(call.Scatter, typeOf[T](), Sum, root, raw.Bytes(dst), raw.Bytes(src))
	})
}

// Alltoall copies block j of rank i's src to block i of rank j's dst. Both have
// Size blocks, and may be the same slice.
func Alltoall[T Number](ctx context.Context, c *Comm, dst, src []T) error {
	return c.call(ctx, call.Alltoall, func() error {
		return c.checkAndDeal(call.Alltoall, typeOf[T](), Sum, 0, raw.Bytes(dst), raw.Bytes(src))
	})
}

// Scan leaves in each rank's dst the combination of the src of ranks 0 to itself,
// folded in that order. The two have the same length, and may be the same slice.
func Scan[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.call(ctx, call.Scan, func() error { return c.checkAndDeal(call.Scan, typeOf[T](), op, 0, raw.Bytes(dst), raw.Bytes(src)) })
}

// Exscan is [Scan] without the rank's own src. Rank 0 gets zeros, whatever the op.
func Exscan[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.call(ctx, call.Exscan, func() error { return c.checkAndDeal(call.Exscan, typeOf[T](), op, 0, raw.Bytes(dst), raw.Bytes(src)) })
}

func (c *Comm) checkAndDeal(kind call.Kind, t kernel.Type, op Op, root int, dst, src []byte) error {
	if root < 0 || root >= c.Size() {
		return c.invalid("%w", call.BadRoot(root, c.Size()))
	}
	s := call.Signature{Kind: kind, Type: t, Op: kernel.Op(op), Root: int32(root), Count: int64(t.Count(len(src)))}
	err := s.Check(c.Size())
	switch { // the buffers are shaped like those of another collective
	case err != nil:
	case kind == call.Gather && c.rank == root:
		like := call.Signature{Kind: call.Allgather, Type: t, Count: s.Count}
		err = checkBuffers(&like, c.rank, c.Size(), dst, src)
	case kind == call.Scatter:
		if s.Count = int64(t.Count(len(dst))); c.rank == root {
			like := call.Signature{Kind: call.ReduceScatter, Type: t, Count: s.Count}
			err = checkBuffers(&like, c.rank, c.Size(), dst, src)
		}
	case kind == call.Alltoall && s.Count%int64(c.Size()) != 0:
		err = fmt.Errorf("src has %d elements: on %d ranks, it must have a multiple of %[2]d", s.Count, c.Size())
	case kind != call.Gather:
		err = checkBuffers(&call.Signature{Kind: call.Allreduce, Type: t}, c.rank, c.Size(), dst, src)
		s.Count /= int64(kind.Blocks(c.Size()))
	}
	if err != nil {
		return c.invalid("%w", err)
	}
	return c.dealer().run(s, dst, src)
}
