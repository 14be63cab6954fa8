package coll

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// Limits that are checked before a dry run. effort.go has those that are checked during it.
const (
	maxExplainedLocal  = 2048
	maxExplainedPieces = 80_000_000
	chunkPieces        = 16 // what a chunk costs a dry run, beside its blocks
)

// A dryRun runs the real engine for one rank at a time, with a dry meter: every wait ends at once,
// and no data is touched. So an explanation cannot drift from the code. It is the engines' Communicator and wait.Monitor.
type dryRun struct {
	Inputs
	flat   *plan.Layout
	alloc  bool  // the buffers are as if from Alloc
	nodeOf []int // equal for ranks that exchange messages through shared memory

	segment, flatSegment, buffer []byte
	wire                         []byte       // of a call on GPU memory
	touch                        func([]byte) // see kernel.Meter
	engine                       *Engine
	steps                        int64 // of that engine
}

// costs returns what a plan costs each rank.
func (d *dryRun) costs(p *Plan) (costs []Cost, err error) {
	if d.MostLocal > maxExplainedLocal {
		return nil, fmt.Errorf("a node has %d ranks: the limit for explaining is %d", d.MostLocal, maxExplainedLocal)
	}
	// Chunks of uneven blocks all differ, so each rank must go through each block's piece of each.
	if r, size := &p.round, int64(d.Size()); r.Offsets != nil && int64(r.Chunks()) > maxExplainedPieces/size/(size+chunkPieces) {
		return nil, fmt.Errorf("with a list of counts, %d chunks on %d ranks take too long to explain: use smaller counts, or one count for all", r.Chunks(), size)
	}
	// In a pipeline, each lap of one chunk for every lane costs the same. So a short run and one with a lap more tell all.
	laps, lap, short, long := int64(0), int64(p.round.Piece*d.Lanes), *p, *p
	if p.Kind.WithEqualCounts().Is(call.Pipelined) && !p.round.Piggybacked && p.round.Offsets == nil && p.Count > 3*lap && !p.OnGPU {
		laps = p.Count/lap - 1
		short.Count, long.Count = p.Count-laps*lap, p.Count-(laps-1)*lap
		short.round.Count, long.round.Count = short.Count, long.Count
	}
	release, err := d.reserve(long.DataBytes(d.Size()))
	if err != nil {
		return nil, err
	}
	defer release()
	costs = make([]Cost, d.Size())
	stride, outlook := scatteringStride(d.Size()), forecast{}
	for i := range d.Size() {
		rank := i * stride % d.Size()
		cost, err := d.run(rank, &short)
		effort := d.effort()
		if laps > 0 && err == nil {
			var longer Cost
			longer, err = d.run(rank, &long)
			cost, effort = cost.Plus(longer.Plus(cost, -1), laps), effort+d.effort()
		}
		if err := cmp.Or(err, outlook.add(effort, d.Size())); err != nil {
			return nil, err
		}
		costs[rank], p.round.inPlace = cost, p.round.inPlace || short.round.inPlace
	}
	return costs, nil
}

// reserve maps two buffers and a segment. Untouched, they take no memory.
func (d *dryRun) reserve(bytes int) (release func(), err error) {
	segmentBytes, bufferBytes := 0, 2*shm.PartBytes(bytes+1)
	for _, node := range d.Nodes {
		size, _, _ := shm.Extent(d.Layout, node.Ranks[0])
		segmentBytes = max(segmentBytes, size)
	}
	memory, err := shm.MapPrivate(bufferBytes + segmentBytes)
	if err != nil {
		return nil, fmt.Errorf("reserving addresses for a dry run: %w", err)
	}
	d.buffer, d.segment = memory[:bufferBytes], memory[bufferBytes:]
	if !d.alloc {
		return func() { _ = memory.Unmap() }, nil
	}
	shm.Register(1, memory, d.buffer, memory.Unmap)
	return func() { _, _ = shm.Release(d.buffer) }, nil
}

func (d *dryRun) run(rank int, p *Plan) (cost Cost, err error) {
	e := &Engine{comm: d, waiter: &wait.Waiter{Monitor: d}, meter: kernel.Meter{Dry: true, Touch: d.touch}}
	if d.engine != nil {
		e.buffers = d.engine.buffers
	}
	d.engine, d.steps, p.round.isPrepared = e, 0, false
	e.Place(d.Inputs, rank, d.segment, nil)
	if d.flat != nil {
		e.PlaceFlat(d.flat, d.flatSegment)
	}
	if p.OnGPU {
		e.gpuCall = d.gpuCall(e)
	}
	args := d.args(rank, p)
	if p.Kind.Is(call.Varying) {
		if _, err := e.agreeOnBlocks(p.Signature, args); err != nil {
			return cost, err
		}
	}
	dst, src := p.InUse(rank, nilIfEmpty(args.Dst), nilIfEmpty(args.Src))
	err = p.run(e, p, dst, src)
	return e.Cost(), err
}

// args makes up a rank's arguments for a plan.
func (d *dryRun) args(rank int, p *Plan) *call.Args {
	dstBytes, srcBytes := p.Lengths(d.Size())
	counts := p.Counts()
	switch {
	case counts != nil && p.Kind.Reduces():
		dstBytes, srcBytes = counts[rank]*p.Type.Size(), p.DataBytes(d.Size())
	case counts != nil:
		dstBytes, srcBytes = p.DataBytes(d.Size()), counts[rank]*p.Type.Size()
	case p.Kind.Is(call.Varying):
		counts = slices.Repeat([]int{int(p.Count)}, d.Size())
	}
	args := p.Args(d.buffer[:dstBytes], d.buffer[len(d.buffer)/2:][:srcBytes])
	args.DstCounts, args.SrcCounts = counts, counts
	return args
}

func (d *dryRun) BeginRound(*call.Signature) (uint64, error) { return 1, d.Check() }
func (d *dryRun) Arrived(uint64, time.Duration)              {}
func (d *dryRun) Stalled(time.Duration, []int) error         { return nil }

// effort is what the last run has taken so far.
func (d *dryRun) effort() int64 {
	return stepEffort*d.steps + messageEffort*d.engine.meter.Messages + d.engine.meter.Pretended
}

func (d *dryRun) Check() error {
	d.steps++
	if d.effort() > maxRankEffort {
		return errTooLong
	}
	return nil
}

func (d *dryRun) Transfer(ops []p2p.Op) error {
	for i := range ops {
		crossings := int64(ops[i].Crossings(d.engine.rank, d.nodeOf))
		d.engine.meter.Messages += crossings
		d.engine.meter.BytesSent += crossings * int64(len(ops[i].Data))
	}
	d.steps += int64(len(ops)) - 1
	return d.Check()
}
