package gpucomm

import (
	"cmp"
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/trial"
)

// A mapping that opens may still corrupt data in silence, as between PCIe peers with the IOMMU on. So
// a kernel moves a pattern through each, both ways. The staging buffer has these slots for that:
//
//	0             the rank's own pattern
//	1 + i         twice the pattern of rank i, as this rank has read it
//	1 + size + i  twice the pattern of rank i, as that rank has written it
const (
	trialCount = 4096 // of int32
	slotBytes  = 4 * trialCount
)

func trialPattern(localIndex, count int, factor int32) []int32 {
	pattern := make([]int32, count)
	for i := range pattern {
		pattern[i] = factor * int32(uint32(1+localIndex*count+i)*0x9e3779b1) // which sets high bits too
	}
	return pattern
}

// patternStages test the domain's mappings, which all its ranks have opened.
func (c *Comm) patternStages(ctx context.Context) []trial.Stage {
	p, size := c.peers, len(c.peers.ranks)
	slot := func(owner, index int) cuda.Ptr { return p.ranks[owner].memory[staging].Plus(index * slotBytes) }
	double := func(dst, src cuda.Ptr) error {
		fold := gpukernel.Fold{Op: kernel.Sum, In: kernel.Int32, Out: kernel.Int32}
		return c.kernels.Combine(fold, []cuda.Ptr{dst}, []cuda.Ptr{src, src}, trialCount, c.main)
	}
	me, slots := p.localIndex, make([]int32, (1+2*size)*trialCount)
	copy(slots, trialPattern(me, trialCount, 1))
	upload := func(*trial.Attempt) error { return trial.Fatal(c.driver.Upload(slot(me, 0), raw.Bytes(slots), c.main)) }
	cross := func(*trial.Attempt) error {
		for other := range size {
			if err := cmp.Or(double(slot(me, 1+other), slot(other, 0)), double(slot(other, 1+size+me), slot(me, 0))); err != nil {
				return trial.Fatal(err)
			}
		}
		return trial.Fatal(c.await(ctx, c.main))
	}
	check := func(*trial.Attempt) error {
		if err := c.driver.Download(raw.Bytes(slots), slot(me, 0), c.main); err != nil {
			return trial.Fatal(err)
		}
		for i := range 2 * size {
			if other := i % size; !slices.Equal(slots[(1+i)*trialCount:][:trialCount], trialPattern(other, trialCount, 2)) {
				return phrase.Errorf("a pattern was changed between the GPUs of ranks %d and %d; turn the IOMMU off or to passthrough, and check PCIe's ACS",
					phrase.Rank(c.rank), phrase.Rank(c.domain.ranks[other]))
			}
		}
		return nil
	}
	return []trial.Stage{{Do: upload}, {Do: cross}, {Do: check}}
}
