package wait

import (
	"context"
	"errors"
	"sync"
	"time"
)

// The clocks in this file stand still while the process is suspended: stopped by a signal, in a
// debugger, or in a frozen container. With the system's clock, every deadline would have
// passed when it continues, and it would blame its peers before it had read their answers.

// longestGap is the most that counts of the time between two looks at the clock.
const longestGap = time.Second

// A Stopwatch measures a wait that looks at it at least twice a second. It starts at the first look.
type Stopwatch struct{ last, total time.Duration }

// Elapsed is the time for which the process has run since the first look.
func (s *Stopwatch) Elapsed() time.Duration {
	s.total += s.Lap()
	return s.total
}

// Lap is the time for which the process has run since the last look. Use either Lap or Elapsed.
func (s *Stopwatch) Lap() time.Duration {
	last := s.last
	s.last = now()
	if last == 0 {
		return 0
	}
	return min(s.last-last, longestGap)
}

// AfterFunc is time.AfterFunc that does not count a suspension.
func AfterFunc(limit time.Duration, f func()) (stop func()) {
	var (
		mu    sync.Mutex
		timer *time.Timer // nil once stopped
		watch Stopwatch
	)
	step := max(time.Millisecond, min(limit/4, longestGap/2))
	mu.Lock()
	defer mu.Unlock()
	watch.Lap()
	timer = time.AfterFunc(step, func() {
		mu.Lock()
		limit -= min(watch.Lap(), 2*step)
		expired := timer != nil && limit <= 0
		if timer != nil && !expired {
			timer.Reset(min(step, limit))
		}
		mu.Unlock()
		if expired {
			f()
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		if timer != nil {
			timer.Stop()
			timer = nil
		}
	}
}

// WithTimeout is context.WithTimeout that does not count a suspension.
func WithTimeout(parent context.Context, limit time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	stop := AfterFunc(limit, func() { cancel(context.DeadlineExceeded) })
	return limitedContext{ctx}, func() {
		stop()
		cancel(nil)
	}
}

// A limitedContext reports its time limit as the standard library's contexts do.
type limitedContext struct{ context.Context }

func (c limitedContext) Err() error {
	if errors.Is(context.Cause(c.Context), context.DeadlineExceeded) {
		return context.DeadlineExceeded
	}
	return c.Context.Err()
}

// A Clock is a Stopwatch that keeps looking by itself, until Stop. Any goroutine may use it.
type Clock struct {
	mu    sync.Mutex
	watch Stopwatch
	timer *time.Timer // nil once stopped
}

// StartClock returns a Clock that starts at 0.
func StartClock() *Clock {
	c := new(Clock)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.watch.Elapsed()
	c.timer = time.AfterFunc(longestGap/2, func() { c.Elapsed() })
	return c
}

// Elapsed is the time for which the process has run since StartClock.
func (c *Clock) Elapsed() time.Duration {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.timer != nil {
		c.timer.Reset(longestGap / 2)
	}
	return c.watch.Elapsed()
}

// Stop releases the Clock's timer.
func (c *Clock) Stop() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.timer.Stop()
	c.timer = nil
}
