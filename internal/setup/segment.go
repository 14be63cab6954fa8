package setup

import (
	"context"
	"slices"

	"github.com/edsrzf/mmap-go"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/shm"
)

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
	return shm.Unmap(s.memory)
}

func (p *Path) shareSegment(ctx context.Context) (err error) {
	layout, s := p.Layout, &p.segment
	node := &layout.Nodes[layout.NodeOf[p.Rank]]
	var leaders []int
	if layout.Distributed() && len(node.Ranks) > 1 {
		leaders = node.RanksAt(slices.Compact(slices.Sorted(slices.Values(node.Leaders))))
	}
	s.events = map[int]sys.FD{}
	if !slices.Contains(leaders, p.Rank) && (layout.Distributed() || p.Settings.UsesLinear()) {
		if s.events[p.Rank], err = sys.NewEvent(); err != nil {
			return err
		}
	}
	size, _, _ := shm.Extent(layout, p.Rank)
	if len(node.Ranks) == 1 {
		s.memory, err = shm.MapPrivate(size) // not Go's heap, which a network device must not hold on to
		return err
	}
	_, fds, err := p.Group.ShareMemfd(ctx, node.Ranks, "hiercoll-segment", size, len(leaders))
	if err != nil {
		return err
	}
	for i, leader := range leaders {
		s.events[leader] = fds[1+i]
	}
	s.memory, err = shm.Map(ctx, fds[0], size, 0, 0) // the engine reserves its pages as it needs them
	return err
}
