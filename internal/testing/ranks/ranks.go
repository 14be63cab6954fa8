// Package ranks has what the tests of the core share, which run their ranks with package hiertest.
package ranks

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// A Body is what each rank of a test runs.
type Body = func(context.Context, *hier.Comm) error

// Any is the culprit of a failure that more than one rank can be blamed for.
const Any = -1

var (
	// Layouts has one of each kind.
	Layouts = []string{"3", "3x1", "2,1", "2x3:cyclic"}
	// Quiet is for a test that provokes warnings.
	Quiet = hier.WithSetting("HIER_LOG", "off")
)

// Failures runs a body, and returns each rank's error. No rank closes before all have returned.
func Failures(t *testing.T, layout string, run Body, opts ...hier.Option) []error {
	t.Helper()
	var once sync.Once
	var returned sync.WaitGroup
	errs, err := hiertest.Errors(t.Context(), layout, func(ctx context.Context, c *hier.Comm) error {
		once.Do(func() { returned.Add(c.Size()) })
		defer returned.Wait()
		defer returned.Done()
		return run(ctx, c)
	}, opts...)
	if err != nil {
		t.Fatal(err)
	}
	return errs
}

// Expect checks that every rank has an error of some kind, with a culprit and some parts of its text.
func Expect(t *testing.T, errs []error, kind error, culprit int, parts ...string) {
	t.Helper()
	for rank, err := range errs {
		blamed, named := errors.AsType[*hier.RankError](err)
		if !errors.Is(err, kind) || !named || !errors.Is(err, blamed) || culprit != Any && blamed.Rank != culprit {
			t.Errorf("rank %d: got %v; want %q from rank %d", rank, err, kind, culprit)
		}
		testkit.Contains(t, fmt.Sprint(err), parts...)
	}
}

// Sum is an Allreduce of so many zeros.
func Sum(ctx context.Context, c *hier.Comm, count int) error {
	values := make([]float32, count)
	return hier.Allreduce(ctx, c, values, values, hier.Sum)
}

// ExceptOn runs odd on one rank, and usual on the others.
func ExceptOn(rank int, odd, usual Body) Body {
	return func(ctx context.Context, c *hier.Comm) error {
		if c.Rank() == rank {
			return odd(ctx, c)
		}
		return usual(ctx, c)
	}
}

// Summing is Sum as a Body.
func Summing(count int) Body {
	return func(ctx context.Context, c *hier.Comm) error { return Sum(ctx, c, count) }
}

// Forever repeats a body until it fails.
func Forever(run Body) Body {
	return func(ctx context.Context, c *hier.Comm) error {
		for {
			if err := run(ctx, c); err != nil {
				return err
			}
		}
	}
}

// Second returns the error of a function that has a result too.
func Second[T any](_ T, err error) error { return err }

// Same returns an error that shows the start of two slices, if they differ.
func Same[T comparable](what string, got, want []T) error {
	if !slices.Equal(got, want) {
		return fmt.Errorf("%s: got %.40s, want %.40s", what, []byte(fmt.Sprint(got[:min(20, len(got))])), []byte(fmt.Sprint(want[:min(20, len(want))])))
	}
	return nil
}

// Numbers is the input of a rank, which any rank can work out from the seed.
func Numbers(seed int64, rank, length int) []int64 {
	values := make([]int64, length)
	for i := range values {
		values[i] = (seed + int64(rank)<<32 + int64(i)) * 0x2545F4914F6CDD1D
	}
	return values
}
