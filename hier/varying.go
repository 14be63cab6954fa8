package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
)

// GatherV is [Gather] with blocks of any lengths. Root's counts has each rank's
// number of elements, and its dst their sum. The other ranks' dst and counts are ignored.
func GatherV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, root int) error {
	return front.Error(c.core().Run(ctx, varying(call.GatherV, dst, counts, src, nil, Sum, root)))
}

// ScatterV is [Scatter] with blocks of any lengths. Root's counts has each rank's
// number of elements, and its src their sum. The other ranks' src and counts are ignored.
func ScatterV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, root int) error {
	return front.Error(c.core().Run(ctx, varying(call.ScatterV, dst, nil, src, counts, Sum, root)))
}

// AllgatherV is [Allgather] with blocks of any lengths. Counts has each rank's
// number of elements, and is the same on all ranks. So src has counts[Rank] elements, and
// dst their sum. Nothing is padded to the longest block.
func AllgatherV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int) error {
	return front.Error(c.core().Run(ctx, varying(call.AllgatherV, dst, counts, src, nil, Sum, 0)))
}

// ReduceScatterV is [ReduceScatter] with blocks of any lengths. Counts has each rank's
// number of elements, and is the same on all ranks. So dst has counts[Rank] elements, and src their sum.
func ReduceScatterV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, op Op) error {
	return front.Error(c.core().Run(ctx, varying(call.ReduceScatterV, dst, nil, src, counts, op, 0)))
}

// AlltoallV is [Alltoall] with blocks of any lengths. Each slice has its blocks one
// after another, with the numbers of elements in its counts. The two must not overlap.
func AlltoallV[T Number](ctx context.Context, c *Comm, dst []T, dstCounts []int, src []T, srcCounts []int) error {
	return front.Error(c.core().Run(ctx, varying(call.AlltoallV, dst, dstCounts, src, srcCounts, Sum, 0)))
}

func varying[T Number](kind call.Kind, dst []T, dstCounts []int, src []T, srcCounts []int, op Op, root int) *call.Args {
	a := args(kind, dst, src, op, root)
	a.DstCounts, a.SrcCounts = dstCounts, srcCounts
	return a
}
