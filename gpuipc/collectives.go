package gpuipc

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// Allreduce combines all ranks' src, element by element, and leaves the result in
// every rank's dst. The two have the same length, and may be the same buffer.
func Allreduce[T Number](ctx context.Context, c *Comm, dst, src Buffer[T], op hier.Op, stream Stream) error {
	return c.run(ctx, call.Allreduce, op, 0, dst.span(), src.span(), stream)
}

// Reduce is [Allreduce] with the result on root alone. The other ranks' dst is ignored.
func Reduce[T Number](ctx context.Context, c *Comm, dst, src Buffer[T], op hier.Op, root int, stream Stream) error {
	return c.run(ctx, call.Reduce, op, root, dst.span(), src.span(), stream)
}

// Bcast copies root's buf to every other rank's.
func Bcast[T hier.Number](ctx context.Context, c *Comm, buf Buffer[T], root int, stream Stream) error {
	return c.run(ctx, call.Bcast, hier.Sum, root, buf.span(), buf.span(), stream)
}

// Allgather puts each rank's src into its block of every rank's dst, which has
// Size blocks in rank order. A rank's src may be its own block of dst.
func Allgather[T hier.Number](ctx context.Context, c *Comm, dst, src Buffer[T], stream Stream) error {
	return c.run(ctx, call.Allgather, hier.Sum, 0, dst.span(), src.span(), stream)
}

// ReduceScatter combines all ranks' src, which has Size blocks in rank order, and
// leaves each rank's block of the result in its dst. That may be its own block of src.
func ReduceScatter[T Number](ctx context.Context, c *Comm, dst, src Buffer[T], op hier.Op, stream Stream) error {
	return c.run(ctx, call.ReduceScatter, op, 0, dst.span(), src.span(), stream)
}

func (c *Comm) run(ctx context.Context, kind call.Kind, op hier.Op, root int, dst, src span, stream Stream) error {
	return c.collective(ctx, kind.String(), func() error {
		if root < 0 || root >= c.Size() {
			return c.invalid("%w", call.BadRoot(root, c.Size()))
		}
		s := call.Signature{Kind: kind, Type: src.of, Op: kernel.Op(op), Root: int32(root), Count: int64(src.count)}
		if kind == call.ReduceScatter {
			s.Count = int64(dst.count)
		}
		if kind == call.Reduce && root != c.rank {
			dst = src
		}
		if err := s.Check(c.Size()); err != nil {
			return c.invalid("%w", err)
		}
		dstPlace, dstErr := c.locate("dst", dst)
		srcPlace, srcErr := c.locate("src", src)
		if err := cmp.Or(srcErr, dstErr, c.checkShapes(kind, dst, src), c.checkStream(stream)); err != nil {
			return err
		}
		if err := c.open(ctx, opening{Signature: s}); err != nil || s.Count == 0 {
			return err
		}
		f := execution{Comm: c, plan: c.planFor(s), dst: dst.start, src: src.start}
		if err := f.findBuffers(ctx, places{dstPlace, srcPlace}); err != nil {
			return err
		}
		return f.run(ctx, cuda.Stream(stream))
	})
}

func (c *Comm) checkShapes(kind call.Kind, dst, src span) error {
	long, short, longName, blocks := dst, src, "dst", kind.Blocks(c.Size())
	if kind == call.ReduceScatter {
		long, short, longName = src, dst, "src"
	}
	switch {
	case long.count != blocks*short.count && blocks == 1:
		return c.invalid("dst has %d elements and src has %d: give them the same length", dst.count, src.count)
	case long.count != blocks*short.count:
		return c.invalid("dst has %d elements and src has %d: on %d ranks, %s must have %d", dst.count, src.count, blocks, longName, blocks*short.count)
	case blocks == 1 && long.overlaps(short) && short.start != long.start:
		return c.invalid("dst and src overlap: pass the same buffer twice, or two that are apart")
	case blocks > 1 && long.overlaps(short) && short.start != long.start.Plus(c.rank*short.bytes()):
		return c.invalid("dst and src overlap: the short buffer must be apart from the long one, or be its elements [%d:%d]",
			c.rank*short.count, (c.rank+1)*short.count)
	}
	return nil
}
