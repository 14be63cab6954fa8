package comm

import (
	"runtime"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

type gateState = uint64

const (
	idle    gateState = iota
	calling           // a collective call is in progress
	held              // Stats is reading the communicator
	closed
)

// pollEvery is how often Close checks whether a call has ended.
const pollEvery = 100 * time.Microsecond

// A gate lets one goroutine at a time into a communicator. Unlike a mutex, it rejects a second
// concurrent call, because the ranks might not run the two calls in the same order.
type gate struct {
	state   atomic.Uint64
	closing atomic.Bool
}

// enter returns idle if the caller may proceed, or else the state that keeps it out: calling or closed.
func (g *gate) enter() gateState {
	for !g.tryEnter() {
		if state := g.state.Load(); state == calling || state == closed {
			return state
		}
		runtime.Gosched()
	}
	return idle
}

func (g *gate) tryEnter() bool { return g.state.CompareAndSwap(idle, calling) }
func (g *gate) leave()         { sys.StoreRelease(&g.state, idle) }
func (g *gate) inCall() bool   { return g.state.Load() == calling }

// tryHold runs read while no call is in progress, even after Close. If a call is in progress, it returns false and does not run read.
func (g *gate) tryHold(read func()) bool {
	for !g.state.CompareAndSwap(idle, held) {
		switch g.state.Load() {
		case closed:
			read()
			return true
		case calling:
			return false
		}
		runtime.Gosched()
	}
	defer g.leave()
	read()
	return true
}

// close shuts the gate permanently. It wakes any call in progress, so that the call fails, and waits for the call to return.
func (g *gate) close(wake func()) {
	g.closing.Store(true)
	for !g.state.CompareAndSwap(idle, closed) {
		wake()
		time.Sleep(pollEvery)
	}
}
