package comm

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/wait"
	"github.com/hiercoll/hiercoll/shm"
)

// A rank that sets something up tells the failure model how long it has waited, at pauses that double. Many ranks may share the cores.
const firstLook, longestLook = 10 * time.Millisecond, 400 * time.Millisecond

// A setUpContext is the context of the work that setUp runs.
type setUpContext struct {
	context.Context
	reserving atomic.Bool // the work is busy, and waits for nobody
}

// reserve is host.Reserve, which can take long. If it fails, it unmaps mapping.
func (ctx *setUpContext) reserve(mapping mmap.MMap, offset, length int) (mmap.MMap, error) {
	ctx.reserving.Store(true)
	defer ctx.reserving.Store(false)
	if err := host.Reserve(ctx, mapping[offset:][:length]); err != nil {
		_ = mapping.Unmap() // the first error says more
		return nil, err
	}
	return mapping, nil
}

// mapShared maps a memfd, which it closes, and reserves this rank's part.
func (ctx *setUpContext) mapShared(fd sys.FD, size, ownOffset, ownLength int) (mmap.MMap, error) {
	mapping, err := shm.Map(ctx, fd, size, 0, 0)
	if err != nil {
		return nil, err
	}
	return ctx.reserve(mapping, ownOffset, ownLength)
}

// mapPrivate maps and reserves memory that no other rank sees.
func (ctx *setUpContext) mapPrivate(size int) (mmap.MMap, error) {
	mapping, err := shm.MapPrivate(size)
	if err != nil {
		return nil, err
	}
	return ctx.reserve(mapping, 0, size)
}

// setUp runs work that talks to the node's other ranks through the control
// plane, and then a barrier. So all ranks succeed, or the communicator breaks.
func (c *Comm) setUp(work func(*setUpContext) error) error {
	// A fault in the barrier's round ends the work too.
	if err := c.monitor.expectRound(); err != nil {
		return err
	}
	cancelable, cancel := context.WithCancel(context.Background())
	defer cancel()
	ctx := &setUpContext{Context: cancelable}
	done := make(chan error)
	go func() { done <- work(ctx) }()
	var idle wait.Stopwatch
	idle.Elapsed()
	for pause := firstLook; ; pause = min(2*pause, longestLook) {
		select {
		case err := <-done:
			if err != nil {
				return err
			}
			return c.Barrier()
		case <-c.monitor.woken:
		case <-c.monitor.ctx.Done():
		case <-time.After(pause):
		}
		if ctx.reserving.Load() {
			idle = wait.Stopwatch{}
		}
		err := c.monitor.Check()
		if err == nil {
			err = c.monitor.Stalled(idle.Elapsed(), c.group.Awaited())
		}
		if err != nil {
			cancel()
			<-done
			return err
		}
	}
}

// connectAlone sets up a communicator that has no parent to wait in. It is the body of its first call. First may be nil.
func (c *Comm) connectAlone(first func(context.Context, *Comm) error) error {
	err := c.setUp(func(ctx *setUpContext) error {
		if first != nil {
			if err := first(ctx, c); err != nil {
				return err
			}
		}
		return c.connect(ctx)
	})
	if err != nil {
		return err
	}
	return c.network.upgrade(c, c.allRanks(), c.settings)
}

// connect gives a new communicator its links, its segment and its lanes.
func (c *Comm) connect(ctx *setUpContext) error {
	if err := c.group.Connect(ctx); err != nil {
		return err
	}
	c.layout = plan.NewLayout(c.members, &c.settings.Values)
	if err := c.shareSegment(ctx); err != nil {
		return err
	}
	c.engine.Place(coll.Inputs{Layout: c.layout, Settings: &c.settings.Values}, c.rank, c.segment.memory, c.segment.events)
	if c.settings.UsesLinear() {
		flat := plan.Flat(c.members)
		c.engine.PlaceFlat(flat, coll.PrivateSegment(flat, c.rank))
	}
	if err := c.engine.Node().Reserve(&plan.Round{Piggybacked: true}); err != nil {
		return err
	}
	if err := c.network.start(); err != nil {
		return err
	}
	c.monitor.node.Store(c.engine.Node())
	c.monitor.bell.Store(&c.engine.Waiter.Bell)
	c.startObserving()
	return nil
}

// A segment is a node's shared memory, and the eventfds that wake those of its ranks that sleep on sockets.
type segment struct {
	memory mmap.MMap
	events map[int]sys.FD // by rank
}

func (s *segment) close() error {
	for _, event := range s.events {
		event.Close()
	}
	if s.memory == nil {
		return nil
	}
	return s.memory.Unmap()
}

func (c *Comm) shareSegment(ctx *setUpContext) (err error) {
	layout, s := c.layout, &c.segment
	node := &layout.Nodes[layout.NodeOf[c.rank]]
	var leaders []int
	if layout.Distributed() && len(node.Ranks) > 1 {
		leaders = node.RanksAt(slices.Compact(slices.Sorted(slices.Values(node.Leaders))))
	}
	s.events = map[int]sys.FD{}
	if !slices.Contains(leaders, c.rank) && (layout.Distributed() || c.settings.UsesLinear()) {
		if s.events[c.rank], err = sys.NewEvent(); err != nil {
			return err
		}
	}
	size, _, _ := shm.Extent(layout, c.rank)
	if len(node.Ranks) == 1 {
		s.memory, err = shm.MapPrivate(size) // not Go's heap, which a network device must not hold on to
		return err
	}
	_, fds, err := c.shareMemfd(ctx, node.Ranks, "hiercoll-segment", size, len(leaders))
	if err != nil {
		return err
	}
	for i, leader := range leaders {
		s.events[leader] = fds[1+i]
	}
	s.memory, err = shm.Map(ctx, fds[0], size, 0, 0) // the engine reserves its pages as it needs them
	return err
}

// shareMemfd has the first of a node's ranks make a memfd and some eventfds, and
// pass them to the others with a random name. The caller owns the descriptors.
func (c *Comm) shareMemfd(ctx context.Context, ranks []int, label string, size, events int) (id uint64, fds []sys.FD, err error) {
	tag := c.Failures().Started.Load()
	if c.rank != ranks[0] {
		id, fds, err = c.group.RecvDescriptors(ctx, ranks[0], tag)
		if err == nil && len(fds) != 1+events {
			err = fmt.Errorf("rank %d passed %d descriptors, not %d", ranks[0], len(fds), 1+events)
		}
	} else {
		id, fds = rand.Uint64()|1, slices.Repeat([]sys.FD{sys.NoFD}, 1+events)
		fds[0], err = sys.NewMemfd(label, size)
		for i := 1; err == nil && i <= events; i++ {
			fds[i], err = sys.NewEvent()
		}
		for i := 1; err == nil && i < len(ranks); i++ {
			err = c.group.SendDescriptors(ctx, ranks[i], tag, id, fds)
		}
	}
	if err != nil {
		sys.CloseAll(fds)
		return 0, nil, err
	}
	return id, fds, nil
}
