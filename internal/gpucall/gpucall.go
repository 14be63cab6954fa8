// Package gpucall calls gpuipc's collectives on bytes whose type is known only at run time.
package gpucall

import (
	"context"

	"github.com/hiercoll/hiercoll/gpuipc"
	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Bytes are a GPU's memory, of any type.
type Bytes = gpuipc.Buffer[byte]

// A Call is a collective with its arguments. The Signature's Count is ignored, and Bcast works on Dst.
type Call struct {
	call.Signature
	Dst, Src Bytes
	Stream   gpuipc.Stream
}

// Run makes the call.
func (k Call) Run(ctx context.Context, c *gpuipc.Comm) error {
	if err := gpukernel.Check(k.Signature); err != nil {
		return err
	}
	if k.Kind.Reduces() {
		return reductions[k.Type](ctx, c, k)
	}
	return copies[k.Type.Size()](ctx, c, k)
}

type caller func(context.Context, *gpuipc.Comm, Call) error

var (
	reductions = map[kernel.Type]caller{
		kernel.Int32: reduce[int32], kernel.Int64: reduce[int64], kernel.Float32: reduce[float32], kernel.Float64: reduce[float64],
		kernel.Float16: reduce[hier.Float16], kernel.BFloat16: reduce[hier.BFloat16],
	}
	copies = map[int]caller{1: move[int8], 2: move[int16], 4: move[int32], 8: move[complex64], 16: move[complex128]}
)

func as[T hier.Number](b Bytes) gpuipc.Buffer[T] {
	return gpuipc.At[T](b.Addr(), b.Len()/raw.SizeOf[T]())
}

func reduce[T gpuipc.Number](ctx context.Context, c *gpuipc.Comm, k Call) error {
	dst, src, op := as[T](k.Dst), as[T](k.Src), hier.Op(k.Op)
	switch k.Kind {
	case call.Reduce:
		return gpuipc.Reduce(ctx, c, dst, src, op, int(k.Root), k.Stream)
	case call.ReduceScatter:
		return gpuipc.ReduceScatter(ctx, c, dst, src, op, k.Stream)
	}
	return gpuipc.Allreduce(ctx, c, dst, src, op, k.Stream)
}

func move[T hier.Number](ctx context.Context, c *gpuipc.Comm, k Call) error {
	if k.Kind == call.Bcast {
		return gpuipc.Bcast(ctx, c, as[T](k.Dst), int(k.Root), k.Stream)
	}
	return gpuipc.Allgather(ctx, c, as[T](k.Dst), as[T](k.Src), k.Stream)
}

// InPlace returns a rank's call that works in place on whole, which is the longer of its two buffers.
func InPlace(s call.Signature, rank int, whole Bytes) Call {
	k, block := Call{Signature: s, Dst: whole, Src: whole}, int(s.Count)*s.Type.Size()
	switch s.Kind {
	case call.Allgather:
		k.Src = whole.Slice(rank*block, (rank+1)*block)
	case call.ReduceScatter:
		k.Dst = whole.Slice(rank*block, (rank+1)*block)
	}
	return k
}
