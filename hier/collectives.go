package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Allreduce combines all ranks' src, element by element, and leaves the result in
// every rank's dst. The two have the same length, and may be the same slice.
func Allreduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return run(ctx, c, call.Allreduce, dst, src, op, 0)
}

// Reduce is [Allreduce] with the result on root alone. The other ranks' dst is ignored.
func Reduce[T Number](ctx context.Context, c *Comm, dst, src []T, op Op, root int) error {
	return run(ctx, c, call.Reduce, dst, src, op, root)
}

// Bcast copies root's buf to every other rank's.
func Bcast[T Number](ctx context.Context, c *Comm, buf []T, root int) error {
	return run(ctx, c, call.Bcast, buf, buf, Sum, root)
}

// Allgather puts each rank's src into its block of every rank's dst, which has
// Size blocks in rank order. A rank's src may be its own block of dst.
func Allgather[T Number](ctx context.Context, c *Comm, dst, src []T) error {
	return run(ctx, c, call.Allgather, dst, src, Sum, 0)
}

// ReduceScatter combines all ranks' src, which has Size blocks in rank order, and
// leaves each rank's block of the result in its dst. That may be its own block of src.
func ReduceScatter[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return run(ctx, c, call.ReduceScatter, dst, src, op, 0)
}

// Barrier returns once every rank has called it.
func Barrier(ctx context.Context, c *Comm) error {
	return front.Error(c.core().Run(ctx, &call.Args{Kind: call.Barrier}))
}

// Gather is [Allgather] with the result on root alone. The other ranks' dst is ignored.
func Gather[T Number](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return run(ctx, c, call.Gather, dst, src, Sum, root)
}

// Scatter gives each rank its block of root's src, which has Size blocks in rank order.
// The other ranks' src is ignored. Root's dst may be its own block of src.
func Scatter[T Number](ctx context.Context, c *Comm, dst, src []T, root int) error {
	return run(ctx, c, call.Scatter, dst, src, Sum, root)
}

// Alltoall copies block j of rank i's src to block i of rank j's dst. Both have
// Size blocks, and may be the same slice.
func Alltoall[T Number](ctx context.Context, c *Comm, dst, src []T) error {
	return run(ctx, c, call.Alltoall, dst, src, Sum, 0)
}

// Scan leaves in each rank's dst the combination of the src of ranks 0 to itself,
// folded in that order. The two have the same length, and may be the same slice.
func Scan[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return run(ctx, c, call.Scan, dst, src, op, 0)
}

// Exscan is [Scan] without the rank's own src. Rank 0 gets zeros, whatever the op.
func Exscan[T Number](ctx context.Context, c *Comm, dst, src []T, op Op) error {
	return run(ctx, c, call.Exscan, dst, src, op, 0)
}

func run[T Number](ctx context.Context, c *Comm, kind call.Kind, dst, src []T, op Op, root int) error {
	return front.Error(c.core().Run(ctx, &call.Args{Kind: kind, Type: typeOf[T](), Op: kernel.Op(op), Root: root, Dst: raw.Bytes(dst), Src: raw.Bytes(src)}))
}
