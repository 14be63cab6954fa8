package gpucomm

import (
	"cmp"
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/step"
)

// A blockwise is one rank's part of a Gather, Scatter, Alltoall or AlltoallV. Each block is a message.
type blockwise struct {
	*Comm
	call.Signature
	dst, src        Span
	srcPlace        place
	sends, receives []Span // by rank; an empty one needs no message
}

// runBlockwise is the rest of Run for those calls, once the buffers and the stream have been checked.
func (c *Comm) runBlockwise(ctx context.Context, s call.Signature, a *call.Args, dst, src Span, srcPlace place, caller cuda.Stream) error {
	b := blockwise{Comm: c, Signature: s, dst: dst, src: src, srcPlace: srcPlace}
	if err := b.agreeOnBlocks(a); err != nil {
		return err
	}
	step, err := b.chooseStep()
	if err != nil {
		return err
	}
	if err := b.follow(b.main, caller); err != nil {
		return err
	}
	if to, from := b.receives[b.rank], b.sends[b.rank]; from.Count > 0 && to.Start != from.Start {
		err = b.driver.Copy(to.Start, from.Start, from.bytes(), b.main)
	}
	for first := 0; err == nil && first < b.longest(); first += step {
		err = b.runRound(ctx, first, step)
	}
	return cmp.Or(err, b.follow(caller, b.main))
}

// agreeOnBlocks divides the buffers. It succeeds on all ranks or none, before any dst is written.
func (b *blockwise) agreeOnBlocks(a *call.Args) error {
	dstCounts, srcCounts := a.DstCounts, a.SrcCounts
	if !b.Kind.Is(call.Varying) {
		dstCounts = slices.Repeat([]int{int(b.Count)}, b.Size())
		srcCounts = dstCounts
	} else if err := cmp.Or(b.checkCounts("dst", b.dst, dstCounts), b.checkCounts("src", b.src, srcCounts)); err != nil {
		return err
	} else if b.dst.extent().Overlaps(b.src.extent()) {
		return b.invalid("dst and src overlap: pass two buffers that are apart")
	}
	b.sends = b.divide(b.src, srcCounts, b.Kind.Senders(), b.Kind.Receivers())
	b.receives = b.divide(b.dst, dstCounts, b.Kind.Receivers(), b.Kind.Senders())
	if err := step.Compare(b.world.Steps(), b.Signature); err != nil || !b.Kind.Is(call.Varying) {
		return err
	}
	given := slices.Clone(srcCounts)
	if err := step.Alltoall(b.world.Steps(), given); err != nil {
		return err
	}
	for rank, count := range given {
		if count != dstCounts[rank] {
			return fault.New(fault.Mismatch, rank, "in %v, rank %d gives %d %v to rank %d, which expects %d; the counts must agree",
				b.Kind, phrase.Rank(rank), count, b.Type, phrase.Rank(b.rank), dstCounts[rank])
		}
	}
	return step.Barrier(b.world.Steps())
}

func (b *blockwise) checkCounts(name string, buffer Span, counts []int) error {
	if len(counts) != b.Size() {
		return b.invalid("there are %d counts for %s: give one for each of the %d ranks", len(counts), name, b.Size())
	}
	total := 0
	for rank, count := range counts {
		if count < 0 || count > buffer.Count {
			return b.invalid("the count for rank %d is %d: use 0 to the %d elements of %s", phrase.Rank(rank), count, buffer.Count, name)
		}
		total += count
	}
	if total != buffer.Count {
		return b.invalid("%s has %d elements, and its counts add up to %d: make them equal", name, buffer.Count, total)
	}
	return nil
}

// divide returns the part of a buffer that each of peers has to do with. Only the ranks among holders have that buffer.
func (b *blockwise) divide(buffer Span, counts []int, holders, peers call.Party) []Span {
	blocks, next := make([]Span, b.Size()), buffer.Start
	for rank := range blocks {
		if b.Includes(holders, b.rank) && b.Includes(peers, rank) {
			blocks[rank] = Span{next, counts[rank], b.Type}
			next = blocks[rank].end()
		}
	}
	return blocks
}

func (b *blockwise) longest() (count int) {
	for rank := range b.sends {
		count = max(count, b.sends[rank].Count, b.receives[rank].Count)
	}
	return count
}

func (b *blockwise) inPlace() bool { return b.Kind == call.Alltoall && b.dst.Start == b.src.Start }

// chooseStep returns how many elements of each block move in one round. That is all of them, unless
// some rank works in place and has to set aside what it sends.
func (b *blockwise) chooseStep() (int, error) {
	fits := b.Type.Count(roundDown(stagingChunks*b.chunkBytes/b.Size(), gpukernel.Word))
	if b.Kind != call.Alltoall || b.longest() <= fits {
		return b.longest(), nil
	}
	inPlace, err := step.Allgather(b.world.Steps(), b.inPlace())
	if slices.Contains(inPlace, true) {
		return fits, err
	}
	return b.longest(), err
}

// runRound moves some elements of each block to or from another rank.
func (b *blockwise) runRound(ctx context.Context, first, count int) error {
	var transfers []*transfer
	// Ranks that each begin with their own successor do not all send to one at once.
	for distance := 1; distance < b.Size(); distance++ {
		from, to := (b.rank+b.Size()-distance)%b.Size(), (b.rank+distance)%b.Size()
		if data := b.receives[from].part(first, count); data.Count > 0 {
			transfers = append(transfers, &transfer{Comm: b.Comm, Message: Message{Peer: from, Tag: blockTag, Data: data}})
		}
		data := b.sends[to].part(first, count)
		if data.Count == 0 {
			continue
		}
		t := &transfer{Comm: b.Comm, Message: Message{Sends: true, Peer: to, Tag: blockTag, Data: data}}
		t.place, t.mapped = place{b.srcPlace.registration, b.srcPlace.offset + data.Start - b.src.Start}, b.srcPlace.registration != staging
		if b.inPlace() {
			if err := b.setAside(ctx, t, to*data.bytes()); err != nil {
				return err
			}
		}
		transfers = append(transfers, t)
	}
	return b.exchange(ctx, transfers, b.main)
}

// setAside has a send go from a copy of its data, at some offset in the collectives' staging buffer.
// A rank that is an IPC domain of its own has none until it is needed here.
func (b *blockwise) setAside(ctx context.Context, t *transfer, offset int) (err error) {
	if b.peers != nil {
		b.scratch = b.peers.staging
	} else if b.scratch == 0 {
		if err := b.settle(ctx); err != nil { // as in alloc
			return err
		}
		if b.scratch, err = b.allocPrivate(stagingChunks * b.chunkBytes); err != nil {
			return err
		}
	}
	from := t.Data.Start
	t.Data.Start, t.place, t.mapped = b.scratch.Plus(offset), place{staging, cuda.Ptr(offset)}, true
	return b.driver.Copy(t.Data.Start, from, t.Data.bytes(), b.main)
}
