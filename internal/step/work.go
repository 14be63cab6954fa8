package step

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

// Await tells the failure model how long it has waited, at pauses that double: many ranks may share the cores.
const firstPause, longestPause = 10 * time.Millisecond, 400 * time.Millisecond

// Work is the context of what Await runs.
type Work struct {
	context.Context
	// IsBusy is set while the work waits for no other rank, so that no timeout ends it.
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
