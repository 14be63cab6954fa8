package wait

import (
	"runtime"
	"slices"
	"sync/atomic"
	"time"
)

// longestDeferral is how long deferred work lies undone while the process computes.
const longestDeferral = time.Millisecond

// A Deferral is work that its owner expects to do itself very soon, and that is not worth waking a goroutine for.
// In case it does not, Start is called after longestDeferral, or as soon as any Waiter of the process stops
// spinning: the peer that it waits for may be waiting for that work.
type Deferral struct {
	// Start hands the work to a goroutine, and reports whether there was any. Any goroutine may call it.
	Start func() bool
	isSet atomic.Bool
}

// deferrals lists those that are set. A change replaces the whole list.
var deferrals atomic.Pointer[[]*Deferral]

// Set defers the work. That costs next to nothing if it has been deferred within the last longestDeferral.
func (d *Deferral) Set() {
	if d.isSet.Load() || d.isSet.Swap(true) {
		return
	}
	changeDeferrals(func(all []*Deferral) []*Deferral { return append(all, d) })
	time.AfterFunc(longestDeferral, func() {
		changeDeferrals(func(all []*Deferral) []*Deferral {
			return slices.DeleteFunc(all, func(other *Deferral) bool { return other == d })
		})
		d.isSet.Store(false)
		d.Start()
	})
}

func changeDeferrals(change func([]*Deferral) []*Deferral) {
	for {
		var all []*Deferral
		before := deferrals.Load()
		if before != nil {
			all = slices.Clone(*before)
		}
		if all = change(all); deferrals.CompareAndSwap(before, &all) {
			return
		}
	}
}

func startDeferredWork() {
	if all := deferrals.Load(); all != nil {
		for _, d := range *all {
			if d.Start() {
				runtime.Gosched() // with GOMAXPROCS=1, a waiting thread keeps its goroutine from running
			}
		}
	}
}
