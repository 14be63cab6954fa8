package hier_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// A dawdling context slows a call down, and ends it once two ranks have left.
type dawdling struct {
	context.Context
	left *atomic.Int32
}

func (d dawdling) Err() error {
	if time.Sleep(10 * time.Millisecond); d.left.Load() == 2 {
		return context.Canceled
	}
	return nil
}

// Notices travel between neighbours, and ranks 1 and 3 are all that 0 and 2 have.
func TestAFailureIsHeardAfterTheNeighboursHaveLeft(t *testing.T) {
	var left atomic.Int32
	heard := make(chan struct{})
	errs, _ := hiertest.Errors(t.Context(), "4x1", func(ctx context.Context, c *hier.Comm) error {
		values := make([]float32, 8000)
		switch c.Rank() {
		case 0:
			defer close(heard)
		case 2:
			ctx = dawdling{ctx, &left}
			defer func() { <-heard }()
		default:
			defer left.Add(1)
			defer c.Close()
		}
		return hier.Reduce(ctx, c, values, values, hier.Sum, 0)
	}, hier.WithAlgorithm("reduce", "binomial"), hier.WithSetting("HIER_CHUNK", "64"), hier.WithTimeout(time.Minute))
	ranks.Expect(t, []error{errs[0], errs[2]}, context.Canceled, 2)
}

func TestAbortingTheWorldAbortsItsChildren(t *testing.T) {
	ranks.Expect(t, ranks.Failures(t, "2,1", func(ctx context.Context, world *hier.Comm) error {
		child, err := world.Split(ctx, 0, -world.Rank())
		if err != nil {
			return err
		}
		if world.Rank() == 0 {
			world.Abort(errors.New("the disk is full"))
		}
		return hier.Barrier(ctx, child)
	}), hier.ErrPeerFailed, 2, "the disk is full")
}

func TestTheFirstCauseIsKept(t *testing.T) {
	// A program's own cause may be any error, even one of the library's.
	cause := fmt.Errorf("another communicator: %w", hier.ErrClosed)
	ranks.Expect(t, ranks.Failures(t, "1", func(ctx context.Context, c *hier.Comm) error {
		ctx, cancel := context.WithCancel(ctx)
		c.Abort(cause)
		cancel()
		return hier.Barrier(ctx, c)
	}), cause, 0, "aborted: another communicator")
	ranks.Expect(t, ranks.Failures(t, "2", ranks.ExceptOn(1, func(ctx context.Context, c *hier.Comm) error {
		ctx, cancel := context.WithCancelCause(ctx)
		cancel(cause)
		return hier.Barrier(ctx, c)
	}, hier.Barrier)), context.Canceled, 1, "another communicator")
}

func TestATraceIsWrittenWithoutClose(t *testing.T) {
	path := filepath.Join(t.TempDir(), "trace.json")
	hiertest.Run(t, "1", func(ctx context.Context, c *hier.Comm) error {
		err := hier.Barrier(ctx, c)
		for deadline := time.Now().Add(testkit.Patience); time.Now().Before(deadline); time.Sleep(10 * time.Millisecond) {
			if text, _ := os.ReadFile(path); strings.Contains(string(text), "Barrier") {
				return err
			}
		}
		return errors.New("the call was never written")
	}, hier.WithSetting("HIER_TRACE", path))
}
