//go:build linux && cgo

package main

// #include "hiercoll.h"
import "C"

import (
	"cmp"
	"context"
	"slices"
	"sync"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/elastic"
	"github.com/hiercoll/hiercoll/internal/fault"
)

//export hierLostRanks
func hierLostRanks(number C.hier_group, into *C.int64_t, limit C.int64_t) C.int64_t {
	g := groupOf(number)
	if g.comm == nil {
		return -1
	}
	var lost []int
	if shrunk := g.shrunk.Load(); shrunk != nil {
		survivors := slices.Sorted(slices.Values(shrunk.Path().IDs))
		for rank, id := range g.comm.IDs() {
			if _, survives := slices.BinarySearch(survivors, id); !survives {
				lost = append(lost, rank)
			}
		}
	} else if f := g.loss(); f != nil {
		lost = f.Blamed()
	} else {
		return -1
	}
	return C.int64_t(copy(intsAt(into, limit), g.labels.Subset(lost).Ranks))
}

// loss returns the group's failure if that is the loss of other ranks. The group may have been idle since.
func (g *group) loss() *fault.Fault {
	f := g.comm.Failures().Limit()
	if first := g.failure.Load(); first != nil {
		f = fault.From(first.err, fault.NoRank)
	}
	if f == nil || !elastic.IsLoss(f) || f.Kind == fault.Aborted && f.Rank == g.comm.Rank() {
		return nil
	}
	return f
}

//export hierIsOutsider
func hierIsOutsider(number C.hier_group) C.bool { return groupOf(number).joinLater != nil }

//export hierRecover
func hierRecover(number C.hier_group) C.hier_group {
	g := groupOf(number)
	if g.joinLater != nil {
		return C.hier_group(start(0, *g.labels, g.joinLater))
	}
	var closing sync.WaitGroup
	for other := range groups.Range {
		if other != int64(number) {
			closing.Go(func() { closeGroup(other.(int64)) }) // all at once, since a rank may wait in any of them
		}
	}
	return C.hier_group(start(0, *g.labels, func(ctx context.Context, _ *group) (*comm.Comm, error) {
		defer closing.Wait()
		g.calling.Lock()
		defer g.calling.Unlock()
		world, err := elastic.Recover(ctx, cmp.Or(g.shrunk.Swap(nil), g.comm), pythonTrainer{})
		if err != nil {
			_ = world.Close() // the first error says more
			return nil, err
		}
		return world, nil
	}))
}

// A pythonTrainer has nothing in Go. Python sets up afterwards, and recovers again if that fails.
type pythonTrainer struct{}

func (pythonTrainer) Release() error                          { return nil }
func (pythonTrainer) SetUp(context.Context, *comm.Comm) error { return nil }
func (pythonTrainer) HasState() bool                          { return true }

//export hierGrow
func hierGrow(number C.hier_group) C.hier_group {
	g := groupOf(number)
	g.begin(0)
	defer g.end()
	grown, err := g.comm.Grow(context.Background(), &config.Options{})
	if !g.note(err) || grown == g.comm {
		return 0
	}
	return C.hier_group(start(0, *g.labels, func(context.Context, *group) (*comm.Comm, error) { return grown, nil }))
}

//export hierPlace
func hierPlace(number C.hier_group, into *C.struct_hier_place) {
	c := groupOf(number).comm
	*into = C.struct_hier_place{rank: C.int64_t(c.Rank()), size: C.int64_t(c.Size()), epoch: C.int64_t(c.Path().Group.Epoch), newest: C.int64_t(slices.Max(c.IDs()))}
}

//export hierFindRoot
func hierFindRoot(number C.hier_group, grows, steps C.int64_t) C.int64_t {
	g := groupOf(number)
	g.begin(0)
	defer g.end()
	root, _, err := elastic.FindRoot(context.Background(), g.comm, elastic.Progress{int(grows), int(steps)})
	if !g.note(err) {
		return -1
	}
	return C.int64_t(root)
}
