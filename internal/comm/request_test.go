package comm_test

import (
	"context"
	"errors"
	"fmt"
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
