package hier

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/inter/tcp"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/shm"
)

// checkEvery is how often a rank that sets something up looks for a reason to give up.
const checkEvery = 10 * time.Millisecond

// flatSocket numbers the sockets of the linear algorithms' lane. Those of the other lanes lie below it, and of verbs above.
const flatSocket = config.MaxLeaders

// setUp runs work that talks to the node's other ranks through the control
// plane, and then a barrier. So all ranks succeed, or the communicator breaks.
func (c *Comm) setUp(kind call.Kind, work func(context.Context) error) error {
	barrier := call.Signature{Kind: kind}
	if kind == call.Alloc { // messages then show its arguments
		barrier = c.plans[kind].Signature
	}
	// A fault in the barrier's round ends the work too.
	if err := c.monitor.begin(c.group.Started.Load()+1, &barrier); err != nil {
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
			return c.exchange(barrier, nil, nil)
		case <-time.After(checkEvery):
		}
		if c.monitor.working.Load() {
			idle = 0
		}
		err := c.monitor.Check()
		if err == nil {
			err = c.monitor.Stalled(idle, append(c.neighbours(), c.group.Dialing()...))
		}
		if err != nil {
			cancel()
			<-done
			return err
		}
	}
}

// neighbours are the other ranks of this node.
func (c *Comm) neighbours() (ranks []int) {
	for rank, member := range c.members {
		if rank != c.rank && member.Node == c.members[c.rank].Node {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// connect gives a new communicator its links, its segment and its lanes.
func (c *Comm) connect(ctx context.Context) error {
	if err := c.group.Connect(ctx); err != nil {
		return err
	}
	if err := c.planNetwork(); err != nil {
		return err
	}
	layout := plan.NewLayout(c.members, &c.settings.Values)
	memory, err := c.shareSegment(ctx, layout)
	if err != nil {
		return err
	}
	c.levels = c.newLevels(layout, c.rank, memory, func(lane int) inter.Transport { return tcp.New(c.group, lane) })
	if c.settings.UsesLinear() {
		flat := plan.Flat(c.members)
		c.flat = c.newLevels(flat, c.rank, privateSegment(flat, c.rank), func(int) inter.Transport { return tcp.New(c.group, flatSocket) })
	}
	c.monitor.node.Store(c.levels.node)
	c.monitor.bell.Store(&c.waiter.Bell)
	c.startObserving()
	return nil
}

func privateSegment(layout *plan.Layout, rank int) []byte {
	size, _, _ := shm.Extent(layout, rank)
	return make([]byte, size)
}

// shareSegment maps the node's segment. With it come the eventfds that wake the
// node's leaders, who sleep on sockets.
func (c *Comm) shareSegment(ctx context.Context, layout *plan.Layout) (memory []byte, err error) {
	node := &layout.Nodes[layout.NodeOf[c.rank]]
	var leaders []int
	if layout.Distributed() && len(node.Ranks) > 1 {
		for _, index := range slices.Compact(slices.Sorted(slices.Values(node.Leaders))) {
			leaders = append(leaders, node.Ranks[index])
		}
	}
	c.events = map[int]sys.FD{}
	if !slices.Contains(leaders, c.rank) && (layout.Distributed() || c.settings.UsesLinear()) {
		if c.events[c.rank], err = sys.NewEvent(); err != nil {
			return nil, err
		}
	}
	size, ownOffset, ownLength := shm.Extent(layout, c.rank)
	if len(node.Ranks) == 1 && c.network.wantsVerbs { // Go's memory must not stay registered
		c.segment, err = shm.MapPrivate(size)
		return c.segment, err
	} else if len(node.Ranks) == 1 {
		return privateSegment(layout, c.rank), nil
	}
	_, fds, err := c.shareMemfd(ctx, node.Ranks, "hiercoll-segment", size, len(leaders))
	if err != nil {
		return nil, err
	}
	for i, leader := range leaders {
		c.events[leader] = fds[1+i]
	}
	c.segment, err = c.mapShared(ctx, fds[0], size, ownOffset, ownLength)
	return c.segment, err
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
