package comm

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/shm"
)

// checkEvery is how often a rank that sets something up looks for a reason to give up.
const checkEvery = 10 * time.Millisecond

// setUp runs work that talks to the node's other ranks through the control
// plane, and then a barrier. So all ranks succeed, or the communicator breaks.
func (c *Comm) setUp(work func(context.Context) error) error {
	// A fault in the barrier's round ends the work too.
	if err := c.monitor.expectRound(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	done := make(chan error)
	go func() { done <- work(ctx) }()
	for idle := time.Duration(0); ; idle += checkEvery {
		select {
		case err := <-done:
			if err != nil {
				return err
			}
			return c.Barrier()
		case <-time.After(checkEvery):
		}
		if c.monitor.working.Load() {
			idle = 0
		}
		err := c.monitor.Check()
		if err == nil {
			others := slices.Delete(c.NodeRanks(), c.localRank, c.localRank+1)
			err = c.monitor.Stalled(idle, append(others, c.group.Dialing()...))
		}
		if err != nil {
			cancel()
			<-done
			return err
		}
	}
}

// connect gives a new communicator its links, its segment and its lanes.
func (c *Comm) connect(ctx context.Context) error {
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

func (c *Comm) shareSegment(ctx context.Context) (err error) {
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
	size, ownOffset, ownLength := shm.Extent(layout, c.rank)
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
	s.memory, err = c.mapShared(ctx, fds[0], size, ownOffset, ownLength)
	return err
}

// mapShared is shm.Map, which can take long, during which this rank waits for nobody.
func (c *Comm) mapShared(ctx context.Context, fd sys.FD, size, ownOffset, ownLength int) (mmap.MMap, error) {
	c.monitor.working.Store(true)
	defer c.monitor.working.Store(false)
	return shm.Map(ctx, fd, size, ownOffset, ownLength)
}

// shareMemfd has the first of a node's ranks make a memfd and some eventfds, and
// pass them to the others with a random name. The caller owns the descriptors.
func (c *Comm) shareMemfd(ctx context.Context, ranks []int, label string, size, events int) (id uint64, fds []sys.FD, err error) {
	tag := c.group.Started.Load()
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
