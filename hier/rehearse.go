package hier

import (
	"fmt"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/shm"
)

// maxRehearsedLocal bounds the ranks of one node that can be explained.
const maxRehearsedLocal = 2048

// A rehearsal runs the real engine for one rank at a time, on a dry meter: every
// wait passes, and no data is touched. So an explanation cannot drift from the code.
type rehearsal struct {
	layout, flat         *plan.Layout
	segment, flatSegment []byte
	buffer               []byte
	inPlace              bool
	touch                func([]byte) // see kernel.Meter
}

// rehearse returns each rank's cost, and whether buffers are used in place.
func rehearse(p *plan.Plan, members []plan.Member, layout *plan.Layout, alloc bool) (costs []Cost, inPlace bool, err error) {
	if layout.MostLocal > maxRehearsedLocal {
		return nil, false, fmt.Errorf("a node has %d ranks: the limit for explaining is %d", layout.MostLocal, maxRehearsedLocal)
	}
	// Each lap of whole chunks, one for every lane, costs the same. So two are enough to run.
	laps, lap := int64(0), int64(p.Piece*layout.Lanes)
	short, long := *p, *p
	if !p.Piggybacked && p.Count > 3*lap {
		laps = p.Count/lap - 1
		short.Count = p.Count - laps*lap
		long.Count = short.Count + lap
	}
	r := &rehearsal{layout: layout}
	if p.Algorithm == inter.Linear {
		r.flat = plan.Flat(members)
		r.flatSegment = privateSegment(r.flat, 0)
	}
	release, err := r.reserve(long.Bytes(layout.Size()), alloc)
	if err != nil {
		return nil, false, err
	}
	defer release()
	for rank := range members {
		cost := r.run(rank, &short)
		if laps > 0 {
			cost = cost.plus(r.run(rank, &long).plus(cost, -1), laps)
		}
		costs = append(costs, cost)
	}
	return costs, r.inPlace, nil
}

// reserve maps a buffer and a segment. Untouched, they take no memory.
func (r *rehearsal) reserve(bytes int, alloc bool) (release func(), err error) {
	segmentBytes := 0
	for _, node := range r.layout.Nodes {
		size, _, _ := shm.Extent(r.layout, node.Ranks[0])
		segmentBytes = max(segmentBytes, size)
	}
	bufferBytes := shm.PartBytes(bytes + 1)
	memory, err := shm.MapPrivate(bufferBytes + segmentBytes)
	if err != nil {
		return nil, fmt.Errorf("reserving addresses to rehearse in: %w", err)
	}
	r.buffer, r.segment = memory[:bufferBytes], memory[bufferBytes:]
	if !alloc {
		return func() { _ = memory.Unmap() }, nil
	}
	shm.Register(1, memory, r.buffer, memory.Unmap)
	return func() { _, _ = shm.Release(r.buffer) }, nil
}

func (r *rehearsal) engineOf(rank int) *engine {
	e := new(engine)
	e.meter.Dry, e.meter.Touch, e.waiter.Monitor = true, r.touch, unhurried{}
	noTransport := func(int) inter.Transport { return nil }
	e.levels = e.newLevels(r.layout, rank, r.segment, noTransport)
	if r.flat != nil {
		e.flat = e.newLevels(r.flat, rank, r.flatSegment, noTransport)
	}
	return e
}

func (r *rehearsal) run(rank int, p *plan.Plan) Cost {
	e := r.engineOf(rank)
	whole := r.buffer[:p.Bytes(r.layout.Size())]
	dst, src := whole, whole
	if block := whole[:int(p.Count)*p.Type.Size()]; p.Kind == call.Allgather {
		src = block
	} else if p.Kind == call.ReduceScatter {
		dst = block
	}
	dst, src = inUse(&p.Signature, rank, dst, src)
	_ = e.run(1, p, dst, src) // nothing that could fail is done
	r.inPlace = r.inPlace || e.inPlace
	return costOf(&e.meter)
}

func (c Cost) plus(other Cost, times int64) Cost {
	return Cost{c.BytesSent + times*other.BytesSent, c.Messages + times*other.Messages, c.Operations + times*other.Operations}
}

// unhurried is the Monitor of a run that cannot fail.
type unhurried struct{}

func (unhurried) Check() error                       { return nil }
func (unhurried) Stalled(time.Duration, []int) error { return nil }
