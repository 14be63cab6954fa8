package gpuipc

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
)

// A Pattern picks blocks of equal length out of a buffer, for [Pack] and [Unpack].
// Its numbers count elements, of whatever type it is used with.
type Pattern struct {
	blocks *gpu.Pattern
	owner  *Comm // nil if it holds no GPU memory
}

func (p *Pattern) core() *gpu.Pattern {
	if p == nil {
		return nil
	}
	return cmp.Or(p.blocks, new(gpu.Pattern))
}

// Strided returns the Pattern of so many blocks of a length, whose starts lie
// stride apart. A column of a matrix is Strided(rows, 1, columns).
func Strided(blocks, length, stride int) *Pattern {
	return &Pattern{blocks: gpu.Strided(blocks, length, stride)}
}

// Indexed returns the Pattern of blocks of a length that begin at starts, in that
// order. It copies starts to c's GPU, where they stay until [Pattern.Free] or Close.
func Indexed(ctx context.Context, c *Comm, starts []int, length int) (*Pattern, error) {
	p, err := c.core().Indexed(ctx, starts, length)
	if err != nil {
		return nil, front.Error(err)
	}
	return &Pattern{p, c}, nil
}

// Free releases the GPU memory of a Pattern from [Indexed]. The work that uses it
// must be done. It waits for the collectives and messages queued so far, as [Comm.Wait] would.
func (p *Pattern) Free() error {
	if p == nil || p.owner == nil {
		return nil
	}
	return front.Error(p.owner.core().FreePattern(p.blocks))
}

// Pack queues a copy of the blocks that p picks from src, one after another, to
// dst, which has just their length. It involves no other rank, and does not block.
func Pack[T hier.Number](c *Comm, dst, src Buffer[T], p *Pattern, stream Stream) error {
	return front.Error(c.core().Pack(dst.span(), src.span(), p.core(), cuda.Stream(stream)))
}

// Unpack is the reverse of [Pack]. It leaves the rest of dst alone. The blocks must not overlap.
func Unpack[T hier.Number](c *Comm, dst, src Buffer[T], p *Pattern, stream Stream) error {
	return front.Error(c.core().Unpack(dst.span(), src.span(), p.core(), cuda.Stream(stream)))
}
