package hier_test

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"testing"
	"time"

	"go.uber.org/goleak"
	"go.uber.org/zap"
	"go.uber.org/zap/zaptest/observer"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) {
	// This keeps `go test ./...` short. The command line overrides it, as CI's does.
	if err := flag.Set("rapid.checks", "20"); err != nil {
		panic(err)
	}
	goleak.VerifyTestMain(m)
}

func TestDisagreeingCalls(t *testing.T) {
	type buffers = func(ctx context.Context, c *hier.Comm, dst, src []float32) error
	allreduce := func(count int, op hier.Op) buffers {
		return func(ctx context.Context, c *hier.Comm, dst, src []float32) error {
			return hier.Allreduce(ctx, c, dst[:count], src[:count], op)
		}
	}
	bcast := func(root int) buffers {
		return func(ctx context.Context, c *hier.Comm, dst, _ []float32) error {
			return hier.Bcast(ctx, c, dst[:4], root)
		}
	}
	for _, k := range []struct {
		usual, odd         buffers
		usualText, oddText string
	}{
		{allreduce(4, hier.Sum), allreduce(5, hier.Sum), "Allreduce(4 float32, Sum)", "Allreduce(5 float32, Sum)"},
		{allreduce(4, hier.Sum), allreduce(100_000, hier.Sum), "(4 float32", "(100000 float32"},
		{allreduce(100_000, hier.Sum), allreduce(0, hier.Sum), "(100000 float32", "(0 float32"},
		{allreduce(0, hier.Sum), allreduce(0, hier.Max), "Sum)", "Max)"},
		{bcast(0), bcast(1), "root 0", "root 1"},
		{bcast(2), allreduce(4, hier.Sum), "Bcast(", "Allreduce("},
		{allreduce(4, hier.Sum), func(ctx context.Context, c *hier.Comm, _, _ []float32) error {
			return hier.Allreduce(ctx, c, make([]int32, 4), make([]int32, 4), hier.Sum)
		}, "float32", "int32"},
		{allreduce(4, hier.Sum), func(ctx context.Context, c *hier.Comm, _, _ []float32) error {
			return ranks.Second(c.Split(ctx, 0, 0))
		}, "Allreduce(", "Split"},
	} {
		for _, layout := range ranks.Layouts {
			errs := ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
				run, dst := k.usual, slices.Repeat([]float32{float32(c.Rank())}, 100_000)
				if c.Rank() == 2 {
					run = k.odd
				}
				err := run(ctx, c, dst, slices.Repeat([]float32{9}, 100_000))
				if slices.Min(dst) != float32(c.Rank()) || slices.Max(dst) != float32(c.Rank()) {
					return errors.New("dst changed")
				}
				if again := hier.Barrier(ctx, c); !errors.Is(again, err) {
					return fmt.Errorf("the next call forgot the cause, and returned %v", again) //nolint:errorlint // it must not pass for the cause
				}
				return err
			})
			ranks.Expect(t, errs, hier.ErrMismatch, ranks.Any, k.usualText, k.oddText)
		}
	}
}

func TestBadArgumentsFailEveryRank(t *testing.T) {
	f, z := make([]float32, 12), make([]complex64, 2)
	dup := func(opt hier.Option) ranks.Body {
		return func(ctx context.Context, c *hier.Comm) error { return ranks.Second(c.Dup(ctx, opt)) }
	}
	for want, bad := range map[string]ranks.Body{
		"dst has 3 elements and src has 4": func(ctx context.Context, c *hier.Comm) error { return hier.Allreduce(ctx, c, f[:3], f[4:8], hier.Sum) },
		"dst and src overlap":              func(ctx context.Context, c *hier.Comm) error { return hier.Allreduce(ctx, c, f[:4], f[3:7], hier.Sum) },
		"pass the same slice twice":        func(ctx context.Context, c *hier.Comm) error { return hier.Reduce(ctx, c, f[3:7], f[:4], hier.Sum, 1) },
		"dst must have 6":                  func(ctx context.Context, c *hier.Comm) error { return hier.Allgather(ctx, c, f[:5], f[8:10]) },
		"be its elements [2:4]":            func(ctx context.Context, c *hier.Comm) error { return hier.Allgather(ctx, c, f[:6], f[:2]) },
		"src must have 9": func(ctx context.Context, c *hier.Comm) error {
			return hier.ReduceScatter(ctx, c, f[:3], f[4:], hier.Sum)
		},
		"root 3 is not a rank":       func(ctx context.Context, c *hier.Comm) error { return hier.Bcast(ctx, c, f, 3) },
		"root -1 is not a rank":      func(ctx context.Context, c *hier.Comm) error { return hier.Reduce(ctx, c, f, f, hier.Sum, -1) },
		"root 4294967296 is not":     func(ctx context.Context, c *hier.Comm) error { return hier.Bcast(ctx, c, f, 1<<32) },
		"Op(77) is not an operation": func(ctx context.Context, c *hier.Comm) error { return hier.Allreduce(ctx, c, f, f, 77) },
		"Xor needs an integer type":  func(ctx context.Context, c *hier.Comm) error { return hier.Allreduce(ctx, c, f, f, hier.Xor) },
		"Min needs an ordered type":  func(ctx context.Context, c *hier.Comm) error { return hier.Allreduce(ctx, c, z, z, hier.Min) },
		"Avg needs a floating type":  func(ctx context.Context, c *hier.Comm) error { return hier.Allreduce[int](ctx, c, nil, nil, hier.Avg) },
		"the context is nil":         func(_ context.Context, c *hier.Comm) error { return hier.Barrier(nil, c) }, //nolint:staticcheck // the mistake
		"-1 is not a usable number":  func(ctx context.Context, c *hier.Comm) error { return ranks.Second(hier.Alloc[int8](ctx, c, -1)) },
		"9 is not a level":           func(ctx context.Context, c *hier.Comm) error { return ranks.Second(c.SplitType(ctx, 9)) },
		"use one of auto, linear":    dup(hier.WithAlgorithm("bcast", "ring")),
		"is not a collective":        dup(hier.WithAlgorithm("alreduce", "ring")),
		"did you mean HIER_CHUNK":    dup(hier.WithSetting("HIER_CHUNCK", "1k")),
		"HIER_NODE cannot change":    dup(hier.WithNode("a")),
	} {
		for _, layout := range []string{"3", "2,1"} {
			ranks.Expect(t, ranks.Failures(t, layout, ranks.ExceptOn(1, bad, ranks.Summing(4))), hier.ErrInvalid, 1, want)
		}
	}
}

func TestANilCommunicatorIsAnError(t *testing.T) {
	var c *hier.Comm
	c.Abort(nil)
	for _, err := range []error{ranks.Sum(t.Context(), c, 1), hier.StartBarrier(t.Context(), c).Wait(), ranks.Second(c.Dup(t.Context())), ranks.Second(c.Explain(hier.Call{}))} {
		if !errors.Is(err, hier.ErrInvalid) {
			t.Errorf("got %v", err)
		}
	}
	if c.Close() != nil || c.Size() != 0 || c.Rank() != -1 || c.LocalSize() != 0 || c.LocalRank() != -1 || c.Stats().Calls != 0 {
		t.Error("it does not look empty")
	}
}

func TestAnEndedContextReachesEveryRank(t *testing.T) {
	for _, layout := range ranks.Layouts {
		for _, after := range []time.Duration{0, 20 * time.Millisecond} {
			for _, count := range []int{1, 500_000} {
				ranks.Expect(t, ranks.Failures(t, layout, ranks.ExceptOn(1, func(ctx context.Context, c *hier.Comm) error {
					ctx, cancel := context.WithTimeoutCause(ctx, after, errors.New("lunch"))
					defer cancel()
					return ranks.Forever(ranks.Summing(count))(ctx, c)
				}, ranks.Forever(ranks.Summing(count)))), context.DeadlineExceeded, 1, "lunch")
			}
		}
	}
}

func TestAbortReachesEveryRank(t *testing.T) {
	for _, layout := range ranks.Layouts {
		ranks.Expect(t, ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
			if c.Rank() == 2 {
				defer time.AfterFunc(10*time.Millisecond, func() { c.Abort(errors.New("the disk is full")) }).Stop()
			}
			return ranks.Forever(ranks.Summing(50_000))(ctx, c)
		}), hier.ErrPeerFailed, 2, "aborted: the disk is full")
	}
}

func TestAnAbsentRankIsNamed(t *testing.T) {
	for _, layout := range []string{"4", "2x2", "4x1"} {
		core, logs := observer.New(zap.WarnLevel)
		errs := ranks.Failures(t, layout, func(ctx context.Context, world *hier.Comm) error {
			c, err := world.Dup(ctx, hier.WithTimeout(600*time.Millisecond))
			if err == nil && c.Rank() != 3 {
				err = ranks.Sum(ctx, c, 8)
			}
			if done := hier.Barrier(ctx, world); err == nil {
				return done
			}
			return err
		}, hier.WithLogger(zap.New(core)))
		ranks.Expect(t, errs[:3], hier.ErrTimeout, 3, "Allreduce(8 float32, Sum)", "did not make the call")
		testkit.Contains(t, fmt.Sprint(logs.All()), "still waiting: rank 3", "Allreduce(8 float32, Sum)")
	}
}

func TestAnyRankMayFinishFirst(t *testing.T) {
	for range 5 {
		for _, layout := range ranks.Layouts {
			for _, count := range []int{1, 400_000} {
				hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error { return hier.Bcast(ctx, c, make([]int32, count), 0) })
			}
		}
	}
}

func TestLeavingFailsOnlyTheCallsThatNeededTheRank(t *testing.T) {
	for _, layout := range ranks.Layouts {
		errs := ranks.Failures(t, layout, func(ctx context.Context, c *hier.Comm) error {
			if err := ranks.Sum(ctx, c, 100_000); err != nil {
				return errors.New("the last common call failed: " + err.Error())
			}
			if c.Rank() == 0 {
				return errors.Join(c.Close(), c.Close(), ranks.Sum(ctx, c, 1))
			}
			return ranks.Sum(ctx, c, 1)
		})
		if !errors.Is(errs[0], hier.ErrClosed) {
			t.Errorf("a call after Close returned %v", errs[0])
		}
		ranks.Expect(t, errs[1:], hier.ErrPeerFailed, 0, "closed the communicator")
	}
}

func TestCloseEndsCallsInProgress(t *testing.T) {
	for _, layout := range []string{"2", "2x1"} {
		hiertest.Run(t, layout, func(ctx context.Context, world *hier.Comm) error {
			child, err := world.Dup(ctx)
			if err != nil || world.Rank() == 1 {
				_ = hier.Barrier(ctx, world) // it ends when rank 0 leaves
				return err
			}
			first, queued := hier.StartBarrier(ctx, child), hier.StartBarrier(ctx, child)
			time.Sleep(20 * time.Millisecond)
			if err := world.Close(); err != nil || !errors.Is(first.Wait(), hier.ErrClosed) || !errors.Is(queued.Wait(), hier.ErrClosed) {
				return errors.Join(errors.New("the calls did not end with ErrClosed"), err, first.Wait(), queued.Wait())
			}
			return nil
		})
	}
}

func TestTwoCallsAtOnceAreInvalid(t *testing.T) {
	firstIsIn := make(chan error, 2)
	errs := ranks.Failures(t, "2", ranks.ExceptOn(0, func(ctx context.Context, c *hier.Comm) error {
		done := make(chan error)
		for range 2 {
			go func() { done <- ranks.Forever(hier.Barrier)(ctx, c) }()
		}
		firstIsIn <- <-done
		return <-done
	}, func(ctx context.Context, c *hier.Comm) error {
		<-firstIsIn // until then, one of rank 0's calls waits for this rank
		return ranks.Forever(hier.Barrier)(ctx, c)
	}))
	ranks.Expect(t, errs, hier.ErrInvalid, 0, "at once", "Dup")
}

func TestAFailureLeavesOtherCommunicatorsAlone(t *testing.T) {
	hiertest.Run(t, "2x2", func(ctx context.Context, world *hier.Comm) error {
		child, err := world.Dup(ctx)
		if err != nil {
			return err
		}
		if err := ranks.Sum(ctx, child, world.Rank()); !errors.Is(err, hier.ErrMismatch) {
			return errors.Join(errors.New("no mismatch"), err)
		}
		return errors.Join(child.Close(), ranks.Sum(ctx, world, 100_000))
	})
}

func TestAllocBeyondMemoryIsAnError(t *testing.T) {
	for _, err := range ranks.Failures(t, "2", func(ctx context.Context, c *hier.Comm) error { return ranks.Second(hier.Alloc[byte](ctx, c, 1<<45)) }) {
		testkit.Contains(t, fmt.Sprint(err), "MiB available", "allocate less")
	}
}
