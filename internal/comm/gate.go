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

// A gate lets one goroutine at a time into a communicator. Unlike a mutex it
// turns a second call away, since the order of two such calls is unknown.
type gate struct {
	state   atomic.Uint64
	closing atomic.Bool
}

// enter returns idle if the caller is in, or else why not.
func (g *gate) enter() gateState {
	for !g.state.CompareAndSwap(idle, calling) {
		if state := g.state.Load(); state == calling || state == closed {
			return state
		}
		runtime.Gosched()
	}
	return idle
}

func (g *gate) leave()       { sys.StoreRelease(&g.state, idle) }
func (g *gate) inCall() bool { return g.state.Load() == calling }

// tryHold runs read between two calls, or after the last. It reports false if a call is in progress.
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

// close shuts the gate for good. A call in progress is woken to see that, and waited for.
func (g *gate) close(wake func()) {
	g.closing.Store(true)
	for !g.state.CompareAndSwap(idle, closed) {
		wake()
		time.Sleep(pollEvery)
	}
}
