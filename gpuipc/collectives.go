package gpuipc

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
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

// Gather is [Allgather] with the result on root alone. The other ranks' dst is ignored.
func Gather[T hier.Number](ctx context.Context, c *Comm, dst, src Buffer[T], root int, stream Stream) error {
	return c.run(ctx, call.Gather, hier.Sum, root, dst.span(), src.span(), stream)
}

// Scatter gives each rank its block of root's src, which has Size blocks in rank order.
// The other ranks' src is ignored. Root's dst may be its own block of src.
func Scatter[T hier.Number](ctx context.Context, c *Comm, dst, src Buffer[T], root int, stream Stream) error {
	return c.run(ctx, call.Scatter, hier.Sum, root, dst.span(), src.span(), stream)
}

// Alltoall copies block j of rank i's src to block i of rank j's dst. Both have
// Size blocks, and may be the same buffer.
func Alltoall[T hier.Number](ctx context.Context, c *Comm, dst, src Buffer[T], stream Stream) error {
	return c.run(ctx, call.Alltoall, hier.Sum, 0, dst.span(), src.span(), stream)
}

func (c *Comm) run(ctx context.Context, kind call.Kind, op hier.Op, root int, dst, src gpu.Span, stream Stream) error {
	args := call.Args{Kind: kind, Type: src.Type, Op: kernel.Op(op), Root: root}
	return front.Error(c.core().Run(ctx, gpucall.Collective{Args: args, Dst: dst, Src: src, Stream: cuda.Stream(stream)}))
}
