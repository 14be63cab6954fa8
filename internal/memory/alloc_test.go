package memory_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/ranks"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func mappings() int {
	maps, _ := os.ReadFile("/proc/self/maps")
	return strings.Count(string(maps), "memfd:hiercoll")
}

func TestAllocAndFree(t *testing.T) {
	for _, layout := range []string{"1", "3", "2x2"} {
		hiertest.Run(t, layout, func(ctx context.Context, c *hier.Comm) error {
			empty, emptyErr := hier.Alloc[float64](ctx, c, 0)
			values, err := hier.Alloc[float64](ctx, c, 100_001)
			if err != nil || emptyErr != nil || len(empty) != 0 || cap(values) != 100_001 || slices.Max(values) != 0 {
				return errors.Join(errors.New("the memory is not as asked for"), err, emptyErr)
			}
			values[100_000] = 1
			if err := errors.Join(hier.Allreduce(ctx, c, values[7:], values[7:], hier.Sum), c.Close()); err != nil {
				return err
			}
			if values[100_000] != float64(c.Size()) || c.Stats().Last.Alloc != (c.Size() > 1) {
				return fmt.Errorf("after Close it holds %v, from %+v", values[100_000], c.Stats().Last)
			}
			if !errors.Is(hier.Free(values[1:]), hier.ErrInvalid) || !errors.Is(hier.Free([]int{1}), hier.ErrInvalid) {
				return errors.New("a slice that is not from Alloc was freed")
			}
			return errors.Join(hier.Free(values[:0]), hier.Free(empty))
		})
	}
	if left := mappings(); left != 0 {
		t.Errorf("%d mappings are left", left)
	}
}

func TestFreeingTwiceIsAnError(t *testing.T) {
	hiertest.Run(t, "1", func(ctx context.Context, c *hier.Comm) error {
		values, err := hier.Alloc[int](ctx, c, 5)
		if err := errors.Join(err, hier.Free(values)); err != nil || !errors.Is(hier.Free(values), hier.ErrInvalid) {
			return errors.Join(errors.New("the second Free was no error"), err)
		}
		return nil
	})
}

func TestMemoryOfOneCommunicatorServesAnother(t *testing.T) {
	hiertest.Run(t, "4", func(ctx context.Context, world *hier.Comm) error {
		pair, err := world.Split(ctx, world.Rank()%2, 0)
		ofWorld, worldErr := hier.Alloc[int32](ctx, world, 100_000)
		ofPair, pairErr := hier.Alloc[int32](ctx, pair, 100_000)
		if err := errors.Join(err, worldErr, pairErr); err != nil {
			return err
		}
		for _, c := range []*hier.Comm{world, pair} {
			for _, values := range [][]int32{ofWorld, ofPair} {
				copy(values, slices.Repeat([]int32{1}, len(values)))
				if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil || int(slices.Min(values)) != c.Size() || int(slices.Max(values)) != c.Size() {
					return errors.Join(errors.New("a wrong sum"), err)
				}
			}
		}
		return errors.Join(hier.Free(ofWorld), hier.Free(ofPair))
	})
}

func TestWithoutSharedMemoryNothingIsMapped(t *testing.T) {
	for _, shm := range []bool{false, true} {
		hiertest.Run(t, "3", func(ctx context.Context, c *hier.Comm) error {
			values, err := hier.Alloc[float32](ctx, c, 100_000)
			if err := errors.Join(err, hier.Allreduce(ctx, c, values, values, hier.Sum)); err != nil {
				return err
			}
			if mapped, sent := mappings(), c.Stats().BytesSent; shm != (mapped > 0) || shm != (sent == 0) || c.LocalRank() != c.Rank() {
				return fmt.Errorf("%d mappings, %d bytes sent, local rank %d", mapped, sent, c.LocalRank())
			}
			return hier.Free(values)
		}, hier.WithSharedMemory(shm))
	}
}

func TestALargeAllocCanBeCancelled(t *testing.T) {
	ranks.Expect(t, ranks.Failures(t, "2", func(ctx context.Context, c *hier.Comm) error {
		ctx, cancel := context.WithTimeout(ctx, 5*time.Millisecond)
		defer cancel()
		return ranks.Second(hier.Alloc[byte](ctx, c, 512<<20))
	}), context.DeadlineExceeded, ranks.Any)
	if left := mappings(); left != 0 {
		t.Errorf("%d mappings are left", left)
	}
}
