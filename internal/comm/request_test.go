package comm_test

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// Each call works on the result of the one before, so only one order gives the answer.
func TestRequestsRunInTheOrderStarted(t *testing.T) {
	for _, layout := range ranks.Layouts {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			values, want := make([]uint64, 20_000), uint64(1)
			values[0] = 1
			var requests []*hier.Request
			for i := range 60 {
				op, factor := hier.Sum, uint64(c.Size())
				if i%7 == 3 && i < 20 {
					op, factor = hier.Prod, 1
					for range c.Size() - 1 {
						factor *= want
					}
				}
				want *= factor
				if part := values[:1+i%3*9000]; (i+c.Rank())%11 != 0 {
					requests = append(requests, hier.StartAllreduce(ctx, c, part, part, op))
				} else if err := hier.Allreduce(ctx, c, part, part, op); err != nil {
					return err
				}
			}
			err := hier.Barrier(ctx, c)
			for _, r := range requests {
				if done, requestErr := r.Test(); !done || requestErr != nil {
					return errors.Join(errors.New("a blocking call overtook a request"), requestErr)
				}
			}
			if values[0] != want {
				return fmt.Errorf("got %d, want %d", values[0], want)
			}
			return err
		})
	}
}

func TestARequestAdvancesWithoutBeingWaitedFor(t *testing.T) {
	finished := make(chan struct{})
	hiertest.Run(t, "2x1", ranks.ExceptOn(0, func(ctx context.Context, c *hier.Comm) error {
		values := make([]float32, 1<<20)
		r := hier.StartAllreduce(ctx, c, values, values, hier.Sum)
		<-finished
		<-r.Done()
		return r.Wait()
	}, func(ctx context.Context, c *hier.Comm) error {
		defer close(finished)
		return ranks.Sum(ctx, c, 1<<20)
	}))
}

func TestAContextEndsACallThatWaitsForItsTurn(t *testing.T) {
	gaveUp := make(chan struct{})
	ranks.Expect(t, ranks.Failures(t, "2", ranks.ExceptOn(0, func(ctx context.Context, c *hier.Comm) error {
		defer close(gaveUp)
		stuck := hier.StartBarrier(ctx, c)
		if done, _ := stuck.Test(); done {
			return errors.New("a barrier ended without rank 1")
		}
		short, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		if err := hier.Barrier(short, c); !errors.Is(err, context.DeadlineExceeded) {
			return err
		}
		return stuck.Wait()
	}, func(ctx context.Context, c *hier.Comm) error {
		<-gaveUp
		return ranks.Forever(hier.Barrier)(ctx, c)
	})), context.DeadlineExceeded, 0)
}

// After many requests that it awaited at once, a rank leaves the next short one for its Wait to run.
func TestADeferredRequestRunsThoughNobodyWaitsForIt(t *testing.T) {
	finished := make(chan struct{})
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		for range 100 {
			if err := hier.StartBarrier(ctx, c).Wait(); err != nil {
				return err
			}
		}
		r := hier.StartBarrier(ctx, c)
		if c.Rank() == 0 {
			<-finished
		} else {
			defer close(finished)
		}
		return r.Wait()
	})
}

func TestRequestsShareAGoroutineAndAnyGoroutineMayWait(t *testing.T) {
	const count = 5000
	started := make(chan struct{})
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		if c.Rank() == 1 {
			<-started
		}
		values, requests, errs := slices.Repeat([]int{1}, count), make([]*hier.Request, count), make([]error, 4)
		for i := range requests {
			requests[i] = hier.StartAllreduce(ctx, c, values[i:i+1], values[i:i+1], hier.Sum)
		}
		if goroutines := runtime.NumGoroutine(); c.Rank() == 0 {
			if close(started); goroutines > 100 {
				return fmt.Errorf("%d requests have %d goroutines", count, goroutines)
			}
		}
		var waiters sync.WaitGroup
		for first := range errs {
			waiters.Go(func() {
				for i := first; i < count; i += 1 + first*first*50 {
					errs[first] = errors.Join(errs[first], requests[i].Wait(), ranks.Same("a sum", values[i:i+1], []int{2}))
				}
			})
		}
		waiters.Wait()
		return errors.Join(errs...)
	})
}

func TestTheContextOfAQueuedRequestEndsTheOneBeforeIt(t *testing.T) {
	gaveUp := make(chan struct{})
	ranks.Expect(t, ranks.Failures(t, "2", ranks.ExceptOn(0, func(ctx context.Context, c *hier.Comm) error {
		defer close(gaveUp)
		short, cancel := context.WithTimeout(ctx, 10*time.Millisecond)
		defer cancel()
		stuck, queued := hier.StartBarrier(ctx, c), hier.StartBarrier(short, c)
		return errors.Join(stuck.Wait(), queued.Wait())
	}, func(ctx context.Context, c *hier.Comm) error {
		<-gaveUp
		return ranks.Forever(hier.Barrier)(ctx, c)
	})), context.DeadlineExceeded, 0)
}

func TestDeferredRequestsMayBeAwaitedInAnyOrder(t *testing.T) {
	hiertest.Run(t, "2", func(ctx context.Context, c *hier.Comm) error {
		dup, err := c.Dup(ctx)
		for i := 0; i < 500 && err == nil; i++ {
			if err = errors.Join(hier.StartBarrier(ctx, c).Wait(), hier.StartBarrier(ctx, dup).Wait()); i%25 == 24 {
				both := []*hier.Request{hier.StartBarrier(ctx, c), hier.StartBarrier(ctx, dup)}
				err = errors.Join(err, both[c.Rank()].Wait(), both[1-c.Rank()].Wait())
			}
		}
		return err
	})
}
