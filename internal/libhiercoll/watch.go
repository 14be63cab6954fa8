//go:build linux && cgo

package main

import (
	"context"
	"maps"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/setup"
)

// The signature exchange compares only the calls that hiercoll serves. Ranks with mismatched sizes may fall on opposite sides of a
// threshold, and then one waits in hiercoll while another waits in MPI. So a rank that stays long in a collective compares its log with
// those of the previous and next ranks. That suffices: if any two ranks' calls differ, so do those of some two neighbours.

const (
	checkEvery = time.Second
	// A rank asks its neighbours at the second check of a call, and then after pauses that double, up to longestPause checks.
	longestPause = 16
)

// A layer is a struct hier_layer.
type layer struct {
	progress func()
	raise    func(text string)
	log      func() callLog
}

// A callLog is a copy of a struct hier_log.
type callLog struct {
	call.Log
	inCall       bool // the last call has not returned
	isLastPassed bool // the last call was passed to MPI
}

func (l callLog) last() uint64 { return l.First + uint64(len(l.Calls)) - 1 }

// watchCalls runs until ctx ends, or it has found that the ranks' calls differ.
func watchCalls(ctx context.Context, c *comm.Comm, l *layer) {
	var watched uint64
	checks := 0
	// The watchers of all communicators wake together.
	for c.Size() > 1 && wire.Sleep(ctx, time.Until(time.Now().Truncate(checkEvery).Add(checkEvery))) == nil {
		log := l.log()
		if !log.inCall || len(log.Calls) == 0 {
			continue
		}
		number, own := log.last(), log.Calls[len(log.Calls)-1]
		if number != watched {
			watched, checks = number, 0
		}
		if checks++; checks == 1 || checks&(checks-1) != 0 && checks%longestPause != 0 {
			continue
		}
		f := compareWithNeighbours(ctx, c, number, own)
		if f == nil {
			continue
		}
		c.Failures().Revoke(f)
		if path, now := c.Path(), l.log(); now.isLastPassed && now.inCall && now.last() == number { // revoking cannot end a call in MPI
			l.raise(path.Labels.Sprintf("%v", fault.InCall(own.Signature.Kind, f)))
			path.Log.Warn(path.Labels.Sprintf("this call is in MPI, and may never return: %v", f))
		}
		return
	}
}

// compareWithNeighbours returns a mismatch fault if a neighbour's call with the given number differs from this rank's.
func compareWithNeighbours(ctx context.Context, c *comm.Comm, number uint64, own call.Logged) (f *fault.Fault) {
	rank, size := c.Rank(), c.Size()
	for _, neighbour := range slices.Compact([]int{(rank + size - 1) % size, (rank + 1) % size}) {
		if theirs, found := c.Path().Group.CallsOf(ctx, neighbour).Find(number); found && theirs != own {
			culprit := neighbour
			if f != nil { // this rank differs from both neighbours
				culprit = rank
			}
			f = fault.CallsDiffer(culprit, rank, own, neighbour, theirs)
		}
	}
	return f
}

// record writes one of the program's calls, which has just ended, to the world's trace and debug log.
func record(world *setup.Path, name string, took time.Duration, fields map[string]any) {
	world.Job.Trace.AddCall(name, took, fields)
	if entry := world.Log.Check(zap.DebugLevel, name); entry != nil {
		logged := []zap.Field{zap.Duration("took", took)}
		for _, key := range slices.Sorted(maps.Keys(fields)) {
			logged = append(logged, zap.Any(key, fields[key]))
		}
		entry.Write(logged...)
	}
}
