//go:build linux && cgo

package main

import (
	"cmp"
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// shrink starts making a group of the ranks of g that are in kept.
func (g *group) shrink(kept []int) (number int64) {
	if g.comm == nil {
		return 0 // no group has that number, so it reads as destroyed
	}
	labels := *g.labels
	if labels.Ranks != nil { // PyTorch numbers a world anew
		labels = *labels.Subset(kept)
	}
	return start(slices.Index(kept, g.comm.Rank()), labels, func(ctx context.Context, next *group) (*comm.Comm, error) {
		g.calling.Lock()
		defer g.calling.Unlock()
		shrunk, err := g.shrinkTo(ctx, kept)
		if err != nil {
			next.failure.Store(&failure{err, g.labels}) // it names ranks of the old group
		}
		return shrunk, err
	})
}

// shrinkTo fails unless exactly the ranks in kept survive, because PyTorch numbers the new group's ranks by itself.
func (g *group) shrinkTo(ctx context.Context, kept []int) (*comm.Comm, error) {
	from, ids := cmp.Or(g.shrunk.Load(), g.comm), g.comm.IDs()
	isKept := map[int]bool{} // by ID
	for _, rank := range kept {
		isKept[ids[rank]] = true
	}
	var options config.Options
	for rank, id := range from.IDs() {
		if !isKept[id] {
			options.Excluded = append(options.Excluded, rank)
		}
	}
	shrunk, err := from.Shrink(ctx, &options)
	if err != nil {
		return nil, err
	}
	left := shrunk.IDs() // in order, since no rank joins a process group
	lost := slices.DeleteFunc(slices.Clone(kept), func(rank int) bool { _, found := slices.BinarySearch(left, ids[rank]); return found })
	if len(lost) == 0 && len(left) == len(kept) {
		g.shrunk.Store(nil)
		return shrunk, nil
	}
	if g.shrunk.Store(shrunk); len(lost) == 0 {
		return nil, fault.InCall(call.Shrink, fault.New(fault.Mismatch, fault.NoRank, "give shrink_group the same list on every rank"))
	}
	f := fault.New(fault.Left, fault.NoRank, "the group has also lost %v; call shrink_group again, and exclude those too", phrase.Ranks(lost))
	f.Ranks = lost
	return nil, fault.InCall(call.Shrink, f)
}
