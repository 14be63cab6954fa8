package gpu

import (
	"cmp"
	"slices"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Pattern picks blocks of equal length out of a buffer. Its numbers count elements.
type Pattern struct {
	blocks, length int
	// Block i starts at stride times i, or times element i of the table.
	stride   int
	last     int // the greatest such multiplier
	overlaps bool

	owner *Node // nil without a table
	table cuda.Ptr
	freed atomic.Bool
}

// Strided returns the Pattern of so many blocks of a length, whose starts lie stride apart.
func Strided(blocks, length, stride int) *Pattern {
	return &Pattern{blocks: blocks, length: length, stride: stride, last: blocks - 1, overlaps: blocks > 1 && stride < length}
}

// Indexed returns the Pattern of blocks of a length that begin at starts, which it copies to the GPU.
func (n *Node) Indexed(starts []int, length int) (p *Pattern, err error) {
	sorted := slices.Sorted(slices.Values(starts))
	if length < 0 || len(sorted) > 0 && sorted[0] < 0 {
		return nil, n.invalid("the length or a start is negative: use 0 or more")
	}
	if len(starts) == 0 {
		return Strided(0, length, 0), nil
	}
	// The starts' common power of two becomes the stride, so that Pack sees how they are aligned.
	p = &Pattern{blocks: len(starts), length: length, stride: gpukernel.Word, owner: n}
	for i, start := range sorted {
		p.stride |= start
		p.overlaps = p.overlaps || i > 0 && start-sorted[i-1] < length
	}
	p.stride &= -p.stride
	p.last = sorted[len(sorted)-1] / p.stride
	table := make([]uint64, len(starts))
	for i, start := range starts {
		table[i] = uint64(start / p.stride)
	}
	if p.table, err = n.allocPrivate(len(raw.Bytes(table))); err != nil {
		return nil, err
	}
	stream, err := n.Driver.NewStream()
	if err == nil {
		err = cmp.Or(n.Driver.Upload(p.table, raw.Bytes(table), stream), n.Driver.DestroyStream(stream))
	}
	if err != nil {
		return nil, err
	}
	return p, nil
}

// Free releases the GPU memory of a Pattern from Indexed. Only the first call does anything.
func (p *Pattern) Free() error {
	if p.owner == nil || p.freed.Swap(true) {
		return nil
	}
	return p.owner.release(p.table)
}

// Pack queues a copy of the blocks that p picks from spread to packed; or, with unpack, back.
func (n *Node) Pack(packed, spread Span, p *Pattern, unpack bool, stream cuda.Stream) error {
	_, packedErr := n.Inspect("the packed buffer", packed)
	_, spreadErr := n.Inspect("the buffer of the blocks", spread)
	_, streamErr := n.CheckStream(stream)
	if err := cmp.Or(packedErr, spreadErr, streamErr); err != nil {
		return err
	}
	// The lengths are compared by division, which cannot overflow.
	switch {
	case p == nil || p.freed.Load() || p.owner != nil && p.owner != n:
		return n.invalid("the pattern is nil, freed or another communicator's: get one from Strided or Indexed")
	case min(p.blocks, p.length, p.stride) < 0:
		return n.invalid("the pattern has %d blocks of %d with stride %d: none may be negative", p.blocks, p.length, p.stride)
	case min(p.blocks, p.length) == 0 && packed.Count == 0:
		return nil
	case p.length == 0 || packed.Count%p.length != 0 || packed.Count/p.length != p.blocks:
		return n.invalid("the packed buffer has %d elements: give it those of %d blocks of %d", packed.Count, p.blocks, p.length)
	case p.length > spread.Count || p.last > 0 && p.stride > (spread.Count-p.length)/p.last:
		return n.invalid("the pattern reaches past the %d elements of the buffer that holds its blocks", spread.Count)
	case unpack && p.overlaps:
		return n.invalid("the pattern's blocks overlap, so the result would depend on the order of the GPU's threads")
	case call.ExtentOf(packed.Memory()).Overlaps(call.ExtentOf(spread.Memory())):
		return n.invalid("dst and src overlap: pass two buffers that are apart")
	}
	size := packed.Type.Size()
	blocks := gpukernel.Blocks{Count: p.blocks, Bytes: p.length * size, Stride: p.stride * size, Starts: p.table}
	return n.kernels.Pack(packed.Start, spread.Start, blocks, unpack, stream)
}
