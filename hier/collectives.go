package hier

import (
	"context"
	"errors"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Reduce is [Allreduce] with the result on root alone. The other ranks' dst is ignored.
func Reduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op, root int) error {
	return c.collective(ctx, call.Reduce, typeOf[T](), op, root, raw.Bytes(dst), raw.Bytes(src))
}

// Bcast copies root's buf to every other rank's.
func Bcast[T Number](ctx context.Context, c *Comm, buf []T, root int) error {
	return c.collective(ctx, call.Bcast, typeOf[T](), Sum, root, raw.Bytes(buf), raw.Bytes(buf))
}

// Allgather puts each rank's src into its block of every rank's dst, which has
// Size blocks in rank order. A rank's src may be its own block of dst.
func Allgather[T Number](ctx context.Context, c *Comm, dst, src []T) error {
	return c.collective(ctx, call.Allgather, typeOf[T](), Sum, 0, raw.Bytes(dst), raw.Bytes(src))
}

// ReduceScatter combines all ranks' src, which has Size blocks in rank order, and
// leaves each rank's block of the result in its dst. That may be its own block of src.
func ReduceScatter[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return c.collective(ctx, call.ReduceScatter, typeOf[T](), op, 0, raw.Bytes(dst), raw.Bytes(src))
}

// Barrier returns once every rank has called it.
func Barrier(ctx context.Context, c *Comm) error {
	return c.call(ctx, call.Barrier, c.barrier)
}

func (c *Comm) barrier() error { return c.exchange(call.Signature{Kind: call.Barrier}, nil, nil) }

func (c *Comm) collective(ctx context.Context, kind call.Kind, t kernel.Type, op Op, root int, dst, src []byte) error {
	return c.call(ctx, kind, func() error { return c.checkAndRun(kind, t, op, root, dst, src) })
}

func (c *Comm) checkAndRun(kind call.Kind, t kernel.Type, op Op, root int, dst, src []byte) error {
	block := len(src)
	if kind == call.ReduceScatter {
		block = len(dst)
	}
	// A call like the last of its kind is known to be good, and has its plan.
	p, count := &c.plans[kind], int64(t.Count(block))
	if p.Why == "" || p.Count != count || p.Type != t || p.Op != kernel.Op(op) || int(p.Root) != root {
		s := call.Signature{Kind: kind, Type: t, Op: kernel.Op(op), Root: int32(root), Count: count}
		if root < 0 || root >= c.Size() {
			return c.invalid("%w", call.BadRoot(root, c.Size()))
		}
		if err := s.Check(c.Size()); err != nil {
			return c.invalid("%w", err)
		}
		p = c.planFor(s, &c.settings.Values)
	}
	if kind != call.Reduce || root == c.rank {
		if err := checkBuffers(&p.Signature, c.rank, c.Size(), dst, src); err != nil {
			return c.invalid("%w", err)
		}
	}
	dst, src = inUse(&p.Signature, c.rank, dst, src)
	return c.runRound(p, dst, src)
}

// inUse returns a rank's buffers, with nil for one that the call does not use there.
func inUse(s *call.Signature, rank int, dst, src []byte) ([]byte, []byte) {
	switch {
	case s.Count == 0:
		return nil, nil
	case s.Kind == call.Reduce && rank != int(s.Root):
		return nil, src
	case s.Kind == call.Bcast && rank != int(s.Root):
		return dst, nil
	}
	return dst, src
}

func checkBuffers(s *call.Signature, rank, size int, dst, src []byte) error {
	long, short, blocks := dst, src, s.Kind.Blocks(size)
	if s.Kind == call.ReduceScatter {
		long, short = src, dst
	}
	if len(long) != blocks*len(short) {
		return lengthError(s, size, s.Type.Count(len(dst)), s.Type.Count(len(src)))
	}
	offset := int(raw.Address(short) - raw.Address(long))
	switch {
	case offset >= len(long) || offset <= -len(short):
		return nil
	case blocks == 1 && offset != 0:
		return errors.New("dst and src overlap: pass the same slice twice, or two that are apart")
	case blocks > 1 && offset != rank*len(short):
		return fmt.Errorf("dst and src overlap: the short slice must be apart from the long one, or be its elements [%d:%d]",
			int64(rank)*s.Count, int64(rank+1)*s.Count)
	}
	return nil
}

func lengthError(s *call.Signature, size, dst, src int) error {
	mend := "give them the same length"
	switch s.Kind {
	case call.Allgather:
		mend = fmt.Sprintf("on %d ranks, dst must have %d", size, size*src)
	case call.ReduceScatter:
		mend = fmt.Sprintf("on %d ranks, src must have %d", size, size*dst)
	}
	return fmt.Errorf("dst has %d elements and src has %d: %s", dst, src, mend)
}
