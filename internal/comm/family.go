package comm

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/status"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// maxReportedComms bounds the communicators in a status report. The world and those in a call come first, then those that waited most.
const maxReportedComms = 64

// A family is a world and the communicators that were made from it, on one rank. It is the job's control.Reporter.
type family struct {
	world       atomic.Pointer[Comm]
	lastFailure atomic.Pointer[jobFailure]

	mu       sync.Mutex
	children map[*Comm]bool // nil once the world is closed
	// The totals of the communicators that have been closed.
	closedCalls int64
	closedWaits time.Duration
}

// adopt makes c close with the world, unless the world is closed already.
func (f *family) adopt(c *Comm) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.children == nil {
		return fault.ErrClosed
	}
	f.children[c] = true
	return nil
}

func (f *family) forget(c *Comm) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.children, c)
	f.closedCalls, f.closedWaits = f.closedCalls+raw.Peek(&c.observer.calls), f.closedWaits+c.times().Total
}

func (f *family) openChildren() []*Comm {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Collect(maps.Keys(f.children))
}

// close returns the open children, and adopts no more.
func (f *family) close() (children []*Comm) {
	f.mu.Lock()
	defer f.mu.Unlock()
	children, f.children = slices.Collect(maps.Keys(f.children)), nil
	return children
}

func (f *family) SlowShare() float64 { return float64(f.world.Load().path.Settings.SlowRank) / 100 }

func (f *family) Report() *status.Report {
	f.mu.Lock()
	r := &status.Report{Calls: f.closedCalls, Waited: f.closedWaits}
	comms := append(slices.Collect(maps.Keys(f.children)), f.world.Load())
	f.mu.Unlock()
	priority := map[*Comm]float64{}
	for _, c := range comms {
		times := c.times()
		if _, hasListener := c.Failures().Stalled(); hasListener { // a receive that stays posted across collectives does not delay the program
			times.Share = c.waiter.Times().Share
		}
		r.Calls, r.Waited, r.Share = r.Calls+raw.Peek(&c.observer.calls), r.Waited+times.Total, min(1, r.Share+times.Share)
		if priority[c] = times.Share; c.path.IsWorld || c.InCall() {
			priority[c] += 2
		}
	}
	slices.SortFunc(comms, func(a, b *Comm) int { return cmp.Compare(priority[b], priority[a]) })
	for _, c := range comms[:min(len(comms), maxReportedComms)] {
		r.Comms = append(r.Comms, c.report())
	}
	return r
}
