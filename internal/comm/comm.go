// Package comm is the communicator behind every front (an API that programs call). It works on bytes, with the element type as a value.
//
// Its job is the order of calls. One call at a time passes the gate (call.go, gate.go), after the requests that were started
// before it (request.go, queue.go). Messages need no order, and go round the gate (message.go). A call's waits and errors go to the
// failure model (monitor.go, failure.go), and its times to the log and the counters (observer.go, stats.go).
//
// Other packages supply the bodies of the calls: coll for collectives, setup for Init, Split and Dup (derive.go),
// resize for Shrink and Grow (resize.go), and memory for Alloc and Share.
//
// A front defines its own type with Comm as the underlying type, and converts pointers between the two.
// So Comm must have no exported or embedded field: the front's users would see it.
package comm

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/resize"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Comm is one rank's end of a communicator. A nil Comm has size 0 and rank -1, and its calls fail.
type Comm struct {
	family *family
	path   *setup.Path
	engine *coll.Engine // same as path.Engine
	rank   int
	size   int

	gate     gate
	queue    queue
	waiter   wait.Waiter
	monitor  monitor
	messages messages
	observer observer
	naming   naming
	next     resize.Succession

	value               [2]uint64 // see RunOnValue
	stopOnce, closeOnce sync.Once
}

// newComm makes a communicator and starts its failure detector. The communicator is not connected until its first call sets it up.
func (f *family) newComm(b setup.Blueprint) *Comm {
	c := &Comm{family: f}
	c.path = setup.NewPath(b, &c.monitor, &c.waiter)
	c.engine, c.rank, c.size = c.path.Engine, c.path.Rank, c.path.Size()
	c.messages.path, c.observer.path, c.waiter.Monitor = c.path, c.path, &c.monitor
	c.queue.deferral.Start = c.queue.hurry
	c.monitor.start(c)
	return c
}

// Rank is this process's number in the communicator.
func (c *Comm) Rank() int { return c.Path().Rank }

// Size is the number of ranks.
func (c *Comm) Size() int {
	if c == nil {
		return 0
	}
	return c.size
}

// IDs gives each rank's lasting number in the job.
func (c *Comm) IDs() []int { return slices.Clone(c.Path().IDs) }

var noPath = &setup.Path{Rank: -1, LocalRank: -1}

// Path returns the communicator's data path, which also holds its ranks, settings and log.
func (c *Comm) Path() *setup.Path {
	if c == nil {
		return noPath
	}
	return cmp.Or(c.path, noPath)
}

// Failures returns the communicator's failure detector.
func (c *Comm) Failures() *failure.Detector { return c.monitor.failures }

// SetCallTimeout overrides the communicator's timeout for this rank's collectives from now on. Zero ends the override.
func (c *Comm) SetCallTimeout(timeout time.Duration) {
	if c.monitor.timeout.Load() != int64(timeout) { // a store would cost each small call
		c.monitor.timeout.Store(int64(timeout))
	}
}

// SetProgress has collectives call progress while they wait, on the caller's goroutine. Call it between calls.
func (c *Comm) SetProgress(progress func()) { c.waiter.Progress = progress }

// InCall reports whether a collective is in progress.
func (c *Comm) InCall() bool { return c.gate.inCall() }

// HasRequests reports whether some collective that was started has yet to end.
func (c *Comm) HasRequests() bool { return c.queue.hasEntries.Load() }

// Closing reports whether Close has begun.
func (c *Comm) Closing() bool { return c.gate.closing.Load() }

// Abort breaks the communicator on every rank. Aborting the world aborts this rank's other communicators too.
func (c *Comm) Abort(cause error) {
	if c.Size() == 0 || c.Closing() {
		return
	}
	if cause == nil {
		cause = errors.New("no cause was given")
	}
	c.monitor.programKnows.Store(true)
	c.Failures().Revoke(fault.New(fault.Aborted, c.rank, "aborted: %w", fmt.Errorf("%w", cause))) // any ranks in it are another communicator's, so it becomes text
	if c.path.IsWorld {
		for _, child := range c.family.openChildren() {
			child.Abort(cause)
		}
	}
}
