//go:build linux && cgo

package main

import (
	"context"
	"maps"
	"runtime"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/fault"
)

const mpiWorld = "MPI_COMM_WORLD"

// worldSettings are the job-wide settings of MPI_COMM_WORLD. They hold for a communicator whose own ranks were not given them.
var worldSettings config.Given

// A layer is what the core needs from the C side of one communicator.
type layer struct {
	progress func()
	log      func() callLog
	// raise is given the error of a call that is stuck in MPI. It ends the job if errors are fatal there.
	raise func(text string)
}

// openBesideMPI starts Init, which runs while the layer passes rank 0's address through MPI.
func openBesideMPI(rank int, labels fault.Labels, l layer) (number int64) {
	return start(rank, labels, func(ctx context.Context, g *group) (*comm.Comm, error) {
		g.isMPI = true
		addProcessor()
		c, err := g.init(ctx, rank, func(o *config.Options) { maps.Copy(o.Given, worldSettings) })
		if err != nil {
			return nil, err
		}
		if worldSettings == nil { // the world comes first
			worldSettings = c.Settings().Given.JobWide()
		}
		c.SetFront("hiercoll")
		if _, isGiven := c.Settings().Given[config.Timeout]; !isGiven { // MPI waits without limit too
			c.SetTimeout(0)
		}
		c.SetMPI(&comm.MPI{Progress: l.progress, Calls: func() *status.Calls { return l.log().texts() }})
		g.watching.Go(func() { g.watchCalls(ctx, c, l) })
		return c, nil
	})
}

// addProcessor keeps GOMAXPROCS above the number of groups, each of which may have a thread in a call. A rank
// that is bound to one core starts with 1. The runtime would then take that from the program's thread between
// any two calls, and the control plane could answer other ranks only every 10 ms.
func addProcessor() {
	wanted := 2
	for range groups.Range {
		wanted++
	}
	if runtime.GOMAXPROCS(0) < wanted {
		runtime.GOMAXPROCS(wanted)
	}
}

// signalRoom is the stack that a signal handler of the program may use. Go keeps no larger variable on a stack.
const signalRoom = 120 << 10

var neverSet atomic.Bool

// keepRoomForSignals grows the goroutine's stack by its frame, which it never touches. Go asks that handlers be
// installed with SA_ONSTACK, but an unchanged program's are not. They run on this stack, and would overrun a small one.
// The collector shrinks stacks, so this is called at each entry and in each long wait.
//
//go:noinline
func keepRoomForSignals() {
	if neverSet.Load() {
		var room [signalRoom]byte
		touch(room[:])
	}
}

//go:noinline
func touch([]byte) {}
