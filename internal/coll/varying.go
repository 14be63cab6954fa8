package coll

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A collective with varying counts starts with an extra round, in which the ranks check that their
// counts agree and learn the longest. It is then planned like its namesake with equal counts:
// AllgatherV and ReduceScatterV by their total length, and the others by that of their longest block.

// runVarying is Run for a collective with varying counts.
func (e *Engine) runVarying(a *call.Args) error {
	s, err := a.Signature(e.inputs.Size(), len(a.Dst), len(a.Src))
	if err != nil {
		return e.invalid(err)
	}
	defer e.forgetBlocks()
	longest, err := e.agreeOnBlocks(s, a)
	if err != nil {
		return err
	}
	s.Count = int64(longest)
	p := &e.varying
	p.round.Offsets = offsetsOf(a.SharedCounts(), &e.offsets)
	p.Choose(s, s, &e.inputs)
	e.last = p
	return p.run(e, p, nilIfEmpty(a.Dst), nilIfEmpty(a.Src))
}

// offsetsOf returns plan.Round.Offsets for some counts, in the memory of *reused.
func offsetsOf(counts []int, reused *[]int) []int {
	if len(counts) == 0 || slices.Min(counts) == slices.Max(counts) {
		return nil
	}
	*reused = append((*reused)[:0], 0)
	for rank, count := range counts {
		*reused = append(*reused, (*reused)[rank]+count)
	}
	return *reused
}

// Counts returns the length of each rank's block, if they differ and every rank knows them.
func (p *Plan) Counts() (counts []int) {
	for rank := range len(p.round.Offsets) - 1 {
		_, length := p.round.Block(rank)
		counts = append(counts, length)
	}
	return counts
}

func nilIfEmpty(buffer []byte) []byte {
	if len(buffer) == 0 {
		return nil
	}
	return buffer
}

// agreeOnBlocks divides this rank's buffers into e.sends and e.receives, checks them
// against the other ranks', and returns the elements in the longest block of any rank.
func (e *Engine) agreeOnBlocks(s call.Signature, a *call.Args) (longest int, err error) {
	if e.sends == nil {
		e.sends, e.receives = make([][]byte, e.inputs.Size()), make([][]byte, e.inputs.Size())
	}
	if err := cmp.Or(s.CheckOp(), a.Blocks(e.rank, e.sends, e.receives)); err != nil {
		return 0, e.invalid(err)
	}
	if counts := a.SharedCounts(); counts != nil {
		name, own := "src", a.Src
		if s.Kind.Reduces() {
			name, own = "dst", a.Dst
		}
		if length := s.Type.Count(len(own)); length != counts[e.rank] {
			return 0, fault.New(fault.Mismatch, e.rank, "in %v, %s has %d elements on rank %d, and counts[%d] is %d; make them equal",
				s.Kind, name, length, phrase.Rank(e.rank), e.rank, counts[e.rank])
		}
	}
	bytes, err := e.compareCounts(s, a.SharedCounts())
	return s.Type.Count(bytes), err
}

// forgetBlocks lets go of the caller's buffers.
func (e *Engine) forgetBlocks() {
	clear(e.sends)
	clear(e.receives)
	e.varying.round.exchange.Forget()
}

// compareCounts returns the bytes in the longest block of any rank. Each rank adds a fingerprint of every
// block that it sends and takes away one of every block that it expects, so the sum is 0 if all agree.
func (e *Engine) compareCounts(s call.Signature, sharedCounts []int) (longest int, err error) {
	type summary struct{ balance, longest uint64 }
	var total summary
	for rank := range e.sends {
		total.balance += fingerprint(e.rank, rank, len(e.sends[rank])) - fingerprint(rank, e.rank, len(e.receives[rank]))
		total.longest = max(total.longest, uint64(len(e.sends[rank])), uint64(len(e.receives[rank])))
	}
	bytes := raw.SizeOf[summary]()
	own, all := e.scratch(outerSendScratch, bytes), e.scratch(outerRecvScratch, bytes*len(e.sends))
	raw.As[summary](own)[0], total.balance = total, 0
	err = e.RunStep(s, call.Signature{Kind: call.Allgather, Type: kernel.Uint8, Count: int64(bytes)}, all, own)
	if err != nil || e.meter.Dry {
		return int(total.longest), err
	}
	for _, theirs := range raw.As[summary](all) {
		total = summary{total.balance + theirs.balance, max(total.longest, theirs.longest)}
	}
	if total.balance != 0 {
		return 0, e.findMismatch(s, sharedCounts)
	}
	return int(total.longest), nil
}

func fingerprint(from, to, bytes int) uint64 {
	mix := func(x uint64) uint64 {
		x = (x ^ x>>32) * 0xD6E8FEB86659FD93
		x = (x ^ x>>32) * 0xD6E8FEB86659FD93
		return x ^ x>>32
	}
	return mix(mix(uint64(from+1)<<32|uint64(to)) + uint64(bytes))
}

// findMismatch has each rank tell each what it would send. One that expects
// something else fails, and so ends the others' wait in a last round.
func (e *Engine) findMismatch(s call.Signature, sharedCounts []int) error {
	odd, err := e.oddOneOut(s, sharedCounts)
	if err != nil {
		return err
	}
	lengths := make([]int64, len(e.sends))
	for rank, block := range e.sends {
		lengths[rank] = int64(len(block))
	}
	if err := e.RunStep(s, call.Signature{Kind: call.Alltoall, Type: kernel.Int64, Count: 1}, raw.Bytes(lengths), raw.Bytes(lengths)); err != nil {
		return err
	}
	for rank, block := range e.receives {
		if int(lengths[rank]) != len(block) {
			culprit := rank
			if odd != fault.NoRank {
				culprit = odd
			}
			return fault.New(fault.Mismatch, culprit, "in %v, rank %d gives %d %v to rank %d, which expects %d; the counts must agree",
				s.Kind, phrase.Rank(rank), s.Type.Count(int(lengths[rank])), s.Type, phrase.Rank(e.rank), s.Type.Count(len(block)))
		}
	}
	return e.RunStep(s, call.Signature{Kind: call.Barrier}, nil, nil)
}

// oddOneOut returns the first rank whose counts differ from those of most ranks, where all must give the same.
func (e *Engine) oddOneOut(s call.Signature, sharedCounts []int) (rank int, err error) {
	if sharedCounts == nil {
		return fault.NoRank, nil
	}
	own, all := []uint64{0}, make([]uint64, len(sharedCounts))
	for rank, count := range sharedCounts {
		own[0] += fingerprint(rank, rank, count)
	}
	if err := e.RunStep(s, call.Signature{Kind: call.Allgather, Type: kernel.Uint64, Count: 1}, raw.Bytes(all), raw.Bytes(own)); err != nil {
		return fault.NoRank, err
	}
	rank, _ = call.OddAndUsual(all)
	return rank, nil
}

// adaptToVaryingCounts changes the plan of a Gather, Scatter or Alltoall to that of GatherV, ScatterV or AlltoallV.
func (p *Plan) adaptToVaryingCounts(in *Inputs) {
	switch {
	// The slots have room for the longest block of every rank, so one very long block would leave them nearly empty.
	case in.canStage(p.Signature) && p.Bytes(in.Size()) <= maxScratchBytes:
		p.run = stageBlocks
	case in.canPiggyback(p.Signature) || in.canCombine(p.Signature):
		p.padded, p.run = p.run, runPadded
	default:
		p.useRoute(in, &direct, (*Engine).exchangeBlocks)
	}
}

// stageBlocks copies each block through the node's segment, at its own length.
func stageBlocks(e *Engine, p *Plan, _, _ []byte) error {
	p.round.Sends, p.round.Receives = e.sends, e.receives
	return e.runRound(p, nil, nil)
}

// runPadded pads small blocks to the longest, and uses the method for equal counts.
func runPadded(e *Engine, p *Plan, _, _ []byte) error {
	among := func(party call.Party, blocks [][]byte) [][]byte {
		if party == call.Root {
			return blocks[p.Root:][:1]
		}
		return blocks
	}
	sends, receives, longest := among(p.Kind.Receivers(), e.sends), among(p.Kind.Senders(), e.receives), p.BlockBytes()
	src, dst := e.scratch(outerSendScratch, len(sends)*longest), e.scratch(outerRecvScratch, len(receives)*longest)
	for i, block := range sends {
		e.meter.Copy(src[i*longest:], block)
	}
	usedDst, usedSrc := p.InUse(e.rank, dst, src)
	if err := p.padded(e, p, usedDst, usedSrc); err != nil {
		return err
	}
	for i, block := range receives {
		e.meter.Copy(block, dst[i*longest:][:len(block)])
	}
	return nil
}

// exchangeBlocks sends each block straight to its rank. It needs no round: compareCounts was one.
func (e *Engine) exchangeBlocks(*Plan, []byte, []byte) error {
	for distance := 1; distance < len(e.sends); distance++ {
		from, to := e.after(len(e.sends)-distance), e.after(distance)
		e.recv(from, e.receives[from])
		e.send(to, e.sends[to])
	}
	e.meter.Copy(e.receives[e.rank], e.sends[e.rank])
	return e.flush()
}
