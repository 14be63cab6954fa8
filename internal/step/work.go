package step

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

// Await reports its wait to the failure detector at intervals that double, because many ranks may share the cores.
const firstPause, longestPause = 10 * time.Millisecond, 400 * time.Millisecond

// Work is the context that Await passes to its work function.
type Work struct {
	context.Context
	// The work sets IsBusy while it is busy locally and waits for no other rank, so that this time does not count towards the timeout.
	IsBusy atomic.Bool
}

// Await runs work that talks to other ranks through the control plane, and then a Barrier. So it succeeds on all ranks or on none.
func Await(c Call, work func(*Work) error) error {
	if err := c.ExpectRound(); err != nil {
		return err
	}
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	w, done := &Work{Context: ctx}, make(chan error)
	go func() { done <- work(w) }()
	var idle wait.Stopwatch
	idle.Elapsed()
	for pause := firstPause; ; pause = min(2*pause, longestPause) {
		select {
		case err := <-done:
			if err != nil {
				return err
			}
			return Barrier(c)
		case <-c.Woken():
		case <-c.Context().Done():
		case <-time.After(pause):
		}
		if w.IsBusy.Load() {
			idle = wait.Stopwatch{}
		}
		err := c.Check()
		if err == nil {
			err = c.Stalled(idle.Elapsed(), c.Group().Awaited())
		}
		if err != nil {
			cancel()
			<-done
			return err
		}
	}
}
