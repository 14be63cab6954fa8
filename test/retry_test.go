package test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// retrier cancels Allreduces on memory from Alloc, refills the buffer, and repeats the sum on the world.
// With the argument "stop", rank 0 first stops rank 1, and continues it only after its own refill.
var retrier = inWorld("retrier", func(ctx context.Context, world *hier.Comm, args []string) error {
	stops, count, attempts, longestDelay := args[0] == "stop", 60_000, 40, 2*time.Millisecond
	if stops { // the stop must come while rank 1 writes, so that outlasts a time slice: the ranks may share a core
		count, attempts, longestDelay = 24<<20, 100, 60*time.Millisecond
	}
	pids := make([]int, world.Size())
	values, err := hier.Alloc[int32](ctx, world, count)
	if err := errors.Join(err, hier.Allgather(ctx, world, pids, []int{os.Getpid()})); err != nil {
		return err
	}
	peer, _ := os.FindProcess(pids[1]) // it cannot fail on Linux
	for range attempts {
		c, err := world.Dup(ctx)
		if err != nil {
			return err
		}
		doomed, cancel := context.WithCancel(ctx)
		if world.Rank() == 0 {
			time.AfterFunc(rand.N(longestDelay), func() {
				if stops {
					_ = peer.Signal(syscall.SIGSTOP) // if it has ended, the calls say so
				}
				cancel()
			})
		}
		for err == nil {
			err = hier.Allreduce(doomed, c, values, values, hier.Sum)
		}
		cancel()
		copy(values, slices.Repeat([]int32{1}, count))
		if stops && world.Rank() == 0 {
			_ = peer.Signal(syscall.SIGCONT)
		}
		if err := errors.Join(c.Close(), hier.Allreduce(ctx, world, values, values, hier.Sum)); err != nil {
			return err
		}
		if i := slices.IndexFunc(values, func(x int32) bool { return int(x) != world.Size() }); i >= 0 {
			return fmt.Errorf("element %d is %d, and there was no error", i, values[i])
		}
		if stops && !world.Stats().Last.Alloc {
			fmt.Println("the memory is no longer shared")
			break
		}
	}
	return hier.Free(values)
})

func TestARetryOnAllocMemoryIsRight(t *testing.T) {
	for _, k := range []struct{ layout, how, says string }{{"4", "run", ""}, {"2", "stop", "no longer shared"}} {
		testkit.StartRanks(t, k.layout, nil, append(retrier, k.how)...).Ends(0, k.says)
	}
}
