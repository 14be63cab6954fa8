package gpu

import (
	"cmp"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Gate lets a stream and a goroutine of the same process wait for each other, through two counts in pinned memory:
//
//	the stream                                the goroutine
//	signal: writes the next count     ---->   TakeSignal
//	hold:   waits for the next count  <----   Open, or Abandon
//
// No stream waits for another process, so a survivor can always let its own go. Since queued work cannot be
// called off, every kernel first reads a verdict, and does nothing if a hold before it was abandoned.
type Gate struct {
	flags   *flags
	verdict gpukernel.Verdict

	signals, holds atomic.Uint64 // that are queued
	fetched        uint64        // the hold whose verdict the kernels queued next will find on the device

	taken, opened uint64 // the goroutine's
}

// flags keep their two writers to cache lines of their own.
type flags struct {
	signalled atomic.Uint32
	_         [124]byte
	verdict   atomic.Uint64 // see the struct Ruling of kernels.cu
	opened    atomic.Uint32
	_         [116]byte
}

const openedOffset, verdictOffset = 136, 128

// allHolds is more than can ever be queued, and less than would wrap round.
const allHolds = 1 << 30

// newGates gives each gate a verdict of its own on the device, unless it is given one for all.
func (n *Node) newGates(count int, sharedVerdict cuda.Ptr) (gates []*Gate, err error) {
	pinned, err := n.allocPinned(count * raw.SizeOf[flags]())
	if err != nil {
		return nil, err
	}
	clear(pinned)
	verdicts := sharedVerdict
	if sharedVerdict == 0 {
		if verdicts, err = n.allocPrivate(8 * count); err == nil {
			err = n.Driver.Zero(verdicts, 8*count, n.stream)
		}
	}
	for i := range count {
		own := pinned[i*raw.SizeOf[flags]():]
		gates = append(gates, &Gate{flags: &raw.As[flags](own)[0], verdict: gpukernel.Verdict{OnHost: addressOf(own).Plus(verdictOffset), OnDevice: verdicts.Plus(8 * i)}})
	}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.gates = append(n.gates, gates...)
	return gates, err
}

func (g *Gate) address(offset int) cuda.Ptr { return g.verdict.OnHost.Plus(offset - verdictOffset) }

func (g *Gate) hasSignalled(count uint64) bool {
	return int32(g.flags.signalled.Load()-uint32(count)) >= 0
}

// TakeSignal implements coll.Gate.
func (g *Gate) TakeSignal() bool {
	if !g.hasSignalled(g.taken + 1) {
		return false
	}
	g.taken++
	return true
}

// Open implements coll.Gate.
func (g *Gate) Open() {
	g.opened++
	g.flags.opened.Store(uint32(g.opened))
}

// Abandon implements coll.Gate.
func (g *Gate) Abandon(leavesDst bool) {
	verdict := 2 * (g.opened + 1)
	if leavesDst {
		verdict++
	}
	g.flags.verdict.CompareAndSwap(0, verdict)
	g.flags.opened.Store(uint32(g.opened + allHolds))
}

func (g *Gate) hasAbandonedWork() bool {
	verdict := g.flags.verdict.Load()
	return verdict != 0 && g.holds.Load() >= verdict/2
}

// A queue puts work on a stream, between the holds of a gate. After an error it queues nothing more.
type queue struct {
	*Node
	gate    *Gate
	stream  cuda.Stream
	flushes bool // kernels read what a network device has written
	err     error
}

// signal counts before it writes, since a slot may pass to another goroutine as soon as its proxy has seen the signal.
func (q *queue) signal() {
	g := q.gate
	switch {
	case q.err != nil:
	case !q.HostWaits:
		if q.err = q.Driver.WriteValue(q.stream, g.address(0), uint32(g.signals.Add(1))); q.err != nil {
			g.signals.Add(^uint64(0))
		}
	default:
		if q.waitOnHost(func() (bool, error) { return q.Driver.Done(q.stream) }); q.err == nil && g.flags.verdict.Load() == 0 {
			g.flags.signalled.Store(uint32(g.signals.Add(1)))
		} else {
			q.hasStrayWork.Store(true)
		}
	}
}

// end returns the queue's error. What was queued before that has nothing behind it that would show its end.
func (q *queue) end() error {
	if q.err != nil {
		q.hasStrayWork.Store(true)
	}
	return q.err
}

func (q *queue) hold() {
	g := q.gate
	switch count := uint32(g.holds.Add(1)); {
	case q.err != nil:
	case !q.HostWaits:
		q.err = q.Driver.WaitValue(q.stream, g.address(openedOffset), count, q.flushes)
	default:
		q.waitOnHost(func() (bool, error) { return int32(g.flags.opened.Load()-count) >= 0, nil })
	}
}

func (q *queue) waitOnHost(isOver func() (bool, error)) {
	q.err = wait.ForDevice(func(time.Duration) (bool, error) {
		over, err := isOver()
		return over || q.gate.flags.verdict.Load() != 0, err
	})
}

// fetchVerdict comes before each kernel that obeys it. A rank that has no kernel between two holds so takes no turn on a shared GPU.
func (q *queue) fetchVerdict() {
	if g := q.gate; q.err == nil && g.fetched != g.holds.Load() {
		g.fetched = g.holds.Load()
		q.err = q.kernels.Fetch(g.verdict, g.fetched, q.stream)
	}
}

func (q *queue) combine(c gpukernel.Combination) {
	if q.fetchVerdict(); q.err == nil {
		q.err = q.kernels.Combine(c, q.gate.verdict.OnDevice, q.stream)
	}
}

// copy queues a kernel, since the driver's own copy would not obey the verdict.
func (q *queue) copy(dst, src cuda.Ptr, s Span, isOnHost bool) {
	q.combine(gpukernel.Combination{Dsts: []gpukernel.Buffer{{Start: dst}}, Srcs: []gpukernel.Buffer{{Start: src}},
		Rows: 1, Columns: s.Count, In: s.Type, Out: s.Type, IsOnHost: isOnHost})
}

// poison ends a call that began at a hold.
func (q *queue) poison(firstHold uint64, dst Span) {
	if q.fetchVerdict(); q.err == nil && dst.Count > 0 {
		q.err = q.kernels.Poison(q.gate.verdict, firstHold, dst.Start, dst.bytes(), q.stream)
	}
}

// An Await waits until a condition holds, or its rank's call must end.
type Await func(isOver func() (bool, error)) error

// TryGates moves a pattern that the host changes while a stream is held. If streams cannot
// be held, it sets HostWaits and returns why. It involves no other rank.
func (n *Node) TryGates(await Await) (why, err error) {
	slot := n.Inbound.all[0]
	count := min(1024, len(slot.Pinned)/8)
	words, pattern := raw.As[int32](slot.Pinned), Span{Count: count, Type: kernel.Int32}
	clear(words[:2*count])
	q := queue{Node: n, gate: slot.Gate, stream: n.stream}
	q.signal()
	q.hold()
	q.signal()
	q.copy(addressOf(slot.Pinned).Plus(pattern.bytes()), addressOf(slot.Pinned), pattern, true)
	if why = q.err; why == nil {
		err = await(func() (bool, error) { return slot.hasSignalled(1), nil })
		time.Sleep(time.Millisecond) // in which a stream that is not held would go on
		if copy(words, trialPattern(0, count, 1)); slot.hasSignalled(2) {
			why = errors.New("a stream did not wait")
		}
	}
	slot.Open()
	if err := cmp.Or(err, await(n.isSetUp)); err != nil {
		return nil, err
	} else if why == nil && !slices.Equal(words[count:2*count], words[:count]) {
		why = errors.New("a kernel did not see what the host had written during its wait")
	}
	slot.taken, n.HostWaits = slot.signals.Load(), why != nil
	return why, nil
}
