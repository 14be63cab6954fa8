package hier

import (
	"context"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// GatherV is [Gather] with blocks of any lengths. Root's counts has each rank's
// number of elements, and its dst their sum. The other ranks' dst and counts are ignored.
func GatherV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, root int) error {
	return c.vary(ctx, call.GatherV, typeOf[T](), root, func(v *varying) (err error) {
		if v.out[root] = raw.Bytes(src); c.rank == root {
			err = v.cut(v.in, "dst", raw.Bytes(dst), counts, v.out[root])
		}
		return err
	})
}

// ScatterV is [Scatter] with blocks of any lengths. Root's counts has each rank's
// number of elements, and its src their sum. The other ranks' src and counts are ignored.
func ScatterV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int, root int) error {
	return c.vary(ctx, call.ScatterV, typeOf[T](), root, func(v *varying) (err error) {
		if v.in[root] = raw.Bytes(dst); c.rank == root {
			err = v.cut(v.out, "src", raw.Bytes(src), counts, v.in[root])
		}
		return err
	})
}

// AllgatherV is [Allgather] with blocks of any lengths. Counts has each rank's
// number of elements, and dst their sum.
func AllgatherV[T Number](ctx context.Context, c *Comm, dst, src []T, counts []int) error {
	return c.vary(ctx, call.AllgatherV, typeOf[T](), 0, func(v *varying) error {
		for rank := range v.out {
			v.out[rank] = raw.Bytes(src)
		}
		v.whole = raw.Bytes(dst)
		return v.cut(v.in, "dst", v.whole, counts, raw.Bytes(src))
	})
}

// AlltoallV is [Alltoall] with blocks of any lengths. Each slice has its blocks one
// after another, with the numbers of elements in its counts. The two must not overlap.
func AlltoallV[T Number](ctx context.Context, c *Comm, dst []T, dstCounts []int, src []T, srcCounts []int) error {
	return c.vary(ctx, call.AlltoallV, typeOf[T](), 0, func(v *varying) error {
		if overlap(raw.Bytes(dst), raw.Bytes(src)) {
			return errApart
		}
		if err := v.cut(v.in, "dst", raw.Bytes(dst), dstCounts, nil); err != nil {
			return err
		}
		return v.cut(v.out, "src", raw.Bytes(src), srcCounts, nil)
	})
}

// A varying is a call whose blocks have any lengths.
type varying struct {
	*dealer
	call.Signature
	out, in [][]byte // what this rank gives to each, and gets from each
	whole   []byte   // the dst of AllgatherV
}

func (c *Comm) vary(ctx context.Context, kind call.Kind, t kernel.Type, root int, arrange func(*varying) error) error {
	return c.call(ctx, kind, func() error {
		if root < 0 || root >= c.Size() {
			return c.invalid("%w", call.BadRoot(root, c.Size()))
		}
		v := &varying{dealer: c.dealer(), out: make([][]byte, c.Size()), in: make([][]byte, c.Size())}
		v.Signature = call.Signature{For: kind, Type: t, Root: int32(root)}
		if err := arrange(v); err != nil {
			return c.invalid("%w", err)
		}
		longest, agreed, err := v.compare()
		switch {
		case err != nil:
			return err
		case !agreed:
			return c.findDisagreement(v)
		case kind == call.AllgatherV:
			return v.allgather()
		}
		return v.move(longest)
	})
}

// cut divides a buffer into blocks. The call's other buffer may be this rank's own block, or else lies apart.
func (v *varying) cut(blocks [][]byte, name string, buffer []byte, counts []int, other []byte) error {
	if len(counts) != len(blocks) {
		return fmt.Errorf("%s has %d counts: give one for each of the %d ranks", name, len(counts), len(blocks))
	}
	rest := buffer
	for rank, count := range counts {
		if count < 0 {
			return fmt.Errorf("the count for rank %d is %d: use 0 or more", rank, count)
		} else if count > v.Type.Count(len(rest)) {
			return fmt.Errorf("%s has %d elements, and its counts add up to more: make them equal", name, v.Type.Count(len(buffer)))
		}
		blocks[rank], rest = rest[:count*v.Type.Size()], rest[count*v.Type.Size():]
	}
	if len(rest) > 0 {
		return fmt.Errorf("%s has %d elements, and its counts add up to %d: make them equal", name, v.Type.Count(len(buffer)), v.Type.Count(len(buffer)-len(rest)))
	}
	if overlap(buffer, other) && raw.Address(other) != raw.Address(blocks[v.rank]) {
		return fmt.Errorf("dst and src overlap: the other slice must be apart from %s, or be this rank's own block of it", name)
	}
	return nil
}

// compare is the opening. Each rank adds a fingerprint of every block that it gives
// and takes away one of every block that it expects, so the sum is 0 if all agree.
func (v *varying) compare() (longest int, agreed bool, err error) {
	type summary struct{ balance, longest uint64 }
	own, all := raw.As[summary](v.room(callerOut, 16)), v.room(callerIn, 16*len(v.in))
	own[0] = summary{}
	for rank := range v.in {
		own[0].balance += fingerprint(v.rank, rank, len(v.out[rank])) - fingerprint(rank, v.rank, len(v.in[rank]))
		own[0].longest = max(own[0].longest, uint64(len(v.out[rank])))
	}
	s := v.Signature
	s.Kind, s.Count = call.Allgather, int64(s.Type.Count(16))
	err = v.round(s, all, raw.Bytes(own))
	var total summary
	for _, theirs := range raw.As[summary](all) {
		total = summary{total.balance + theirs.balance, max(total.longest, theirs.longest)}
	}
	return int(total.longest), total.balance == 0, err
}

func fingerprint(from, to, bytes int) uint64 {
	mix := func(x uint64) uint64 {
		x = (x ^ x>>32) * 0xD6E8FEB86659FD93
		x = (x ^ x>>32) * 0xD6E8FEB86659FD93
		return x ^ x>>32
	}
	return mix(mix(uint64(from+1)<<32|uint64(to)) + uint64(bytes))
}

// findDisagreement has each rank tell each what it would give. One that expects
// something else fails, and so ends the others' wait in a last round.
func (c *Comm) findDisagreement(v *varying) error {
	lengths := make([]int64, c.Size())
	for rank, block := range v.out {
		lengths[rank] = int64(len(block))
	}
	if err := v.deal(call.Signature{Kind: call.Alltoall, Type: kernel.Int64, Count: 1}, v.For, raw.Bytes(lengths), raw.Bytes(lengths)); err != nil {
		return err
	}
	for rank, block := range v.in {
		if int(lengths[rank]) != len(block) {
			c.monitor.round++
			return fault.New(fault.Mismatch, rank, "in %v, rank %d gives %d %v to rank %d, which expects %d; the counts must agree",
				v.For, rank, v.Type.Count(int(lengths[rank])), v.Type, c.rank, v.Type.Count(len(block)))
		}
	}
	return v.round(call.Signature{Kind: v.For}, nil, nil)
}

// allgather has each rank clear the others' blocks. An Allreduce then fills them all.
func (v *varying) allgather() error {
	v.meter.Copy(v.in[v.rank], v.out[v.rank])
	for rank, block := range v.in {
		if rank != v.rank {
			clear(block)
		}
	}
	return v.round(call.Signature{Kind: call.Allreduce, For: v.For, Type: kernel.Uint8, Op: kernel.Or, Count: int64(len(v.whole))}, v.whole, v.whole)
}

// move pads short blocks to one length, so that they can be carried or combined.
func (v *varying) move(longest int) error {
	s, size := v.Signature, len(v.in)
	s.Kind, s.For, s.Count = v.For.WithEqualCounts(), 0, int64(s.Type.Count(longest))
	if plan.WayOf(s, v.layout) == plan.Direct {
		for distance := 1; distance < size; distance++ {
			v.recv((v.rank+size-distance)%size, v.in[(v.rank+size-distance)%size])
			v.send((v.rank+distance)%size, v.out[(v.rank+distance)%size])
		}
		v.meter.Copy(v.in[v.rank], v.out[v.rank])
		return v.flush()
	}
	among := func(party call.Party, blocks [][]byte) [][]byte {
		if party == call.Root {
			return blocks[s.Root:][:1]
		}
		return blocks
	}
	out, in := among(s.Kind.Receivers(), v.out), among(s.Kind.Senders(), v.in)
	src, dst := v.room(callerOut, len(out)*longest), v.room(callerIn, len(in)*longest)
	for i, block := range out {
		copy(src[i*longest:], block)
	}
	err := v.deal(s, v.For, dst, src)
	for i, block := range in {
		if err == nil {
			copy(block, dst[i*longest:])
		}
	}
	return err
}
