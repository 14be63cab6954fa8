package test

import (
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"runtime/debug"
	"slices"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// A rankBody is what a rank does with the world and its arguments.
type rankBody = func(ctx context.Context, c *hier.Comm, args []string) error

// inWorld registers a program that runs body between Init and Close. For Close's error, body must call that itself.
func inWorld(name string, body rankBody) []string {
	return testkit.Register(name, func(ctx context.Context, args []string) error {
		c, err := hier.Init(ctx)
		if err != nil {
			return err
		}
		defer c.Close()
		return body(ctx, c, args)
	})
}

// asRank is inWorld for a program that must close well, and leave nothing behind.
func asRank(name string, body rankBody) []string {
	return inWorld(name, func(ctx context.Context, c *hier.Comm, args []string) error {
		return errors.Join(body(ctx, c, args), c.Close(), testkit.Leftovers())
	})
}

func succeed(t *testing.T, layout string, env []string, program []string, args ...string) {
	t.Helper()
	if output := testkit.StartRanks(t, layout, env, slices.Concat(program, args)...).Ends(0); output != "" {
		t.Logf("%s: %s", layout, output)
	}
}

// mixedCall is the i-th of a sequence of calls of many kinds and sizes.
func mixedCall(ctx context.Context, c *hier.Comm, i int, values []float32) error {
	part := values[:[]int{1, 20, 300, 7, 2000}[i%5]]
	if i%97 == 0 {
		part = values
	}
	block := len(part) / c.Size()
	switch i % 7 {
	case 0:
		return hier.Barrier(ctx, c)
	case 1:
		return hier.Bcast(ctx, c, part, i%c.Size())
	case 2:
		return hier.Reduce(ctx, c, part, part, hier.Max, i%c.Size())
	case 3:
		return hier.Allgather(ctx, c, part[:block*c.Size()], part[block*c.Rank():][:block])
	case 4:
		return hier.ReduceScatter(ctx, c, part[block*c.Rank():][:block], part[:block*c.Size()], hier.Sum)
	}
	return hier.Allreduce(ctx, c, part, part, hier.Avg)
}

var steadyRank = asRank("steady", func(ctx context.Context, c *hier.Comm, _ []string) error {
	shared, err := hier.Alloc[float32](ctx, c, 200_000)
	ordinary := make([]float32, len(shared))
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	// What a call allocates shows in every round. A new thread, or a wait so long
	// that it starts to watch the context, shows only in some.
	allocations := math.Inf(1)
	for range 15 {
		allocations = min(allocations, testing.AllocsPerRun(1, func() {
			for i := 0; i < 7*97*2 && err == nil; i++ {
				err = mixedCall(ctx, c, i, [][]float32{ordinary, shared}[i%2])
			}
		}))
	}
	if allocations > 0 {
		return fmt.Errorf("%v allocations in each round of calls", allocations)
	}
	return errors.Join(err, hier.Free(shared))
})

func TestSteadyCallsAllocateNothing(t *testing.T) {
	succeed(t, "2", nil, steadyRank)
	succeed(t, "4", []string{"HIER_REPRODUCIBLE=on"}, steadyRank)
}

var workingMemoryRank = testkit.Register("memory", func(ctx context.Context, _ []string) error {
	values := make([]hier.BFloat16, 32<<20)
	for i := 0; i < len(values); i += 1024 {
		values[i] = hier.NewBFloat16(1)
	}
	// The proportional set size divides shared pages among those who map them.
	used := func() int { return kibibytes("smaps_rollup", "Pss_Anon") + kibibytes("smaps_rollup", "Pss_Shmem") }
	before := used()
	debug.SetGCPercent(-1) // so that garbage counts
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	block := len(values) / c.Size()
	err = errors.Join(hier.Allreduce(ctx, c, values, values, hier.Sum), hier.Allreduce(ctx, c, values[:9000], values[:9000], hier.Sum),
		hier.Bcast(ctx, c, values, 1), hier.Allgather(ctx, c, values[:block*c.Size()], values[block*c.Rank():][:block]))
	grown := used() - before
	if fmt.Printf("%.1f MiB of working memory\n", float64(grown)/1024); grown > 16<<10 {
		return errors.New("that is over 16 MiB")
	}
	return errors.Join(err, hier.Barrier(ctx, c), c.Close())
})

func TestWorkingMemoryDoesNotGrowWithTheMessage(t *testing.T) {
	succeed(t, "4,1,2", nil, workingMemoryRank)
	succeed(t, "2,1", []string{"HIER_LEADERS=8", "HIER_CHUNK=1M", "HIER_ALLREDUCE=reduce-bcast"}, workingMemoryRank)
}

var longRunRank = asRank("long run", func(ctx context.Context, c *hier.Comm, args []string) error {
	calls, _ := strconv.Atoi(args[0])
	values := make([]float32, 40_000)
	var resident, heap []int
	for i := range calls {
		if err := mixedCall(ctx, c, i, values); err != nil {
			return err
		}
		if i == calls/10 || i == calls-1 {
			var stats runtime.MemStats
			debug.FreeOSMemory()
			runtime.ReadMemStats(&stats)
			resident, heap = append(resident, kibibytes("status", "RssAnon")+kibibytes("status", "RssShmem")), append(heap, int(stats.HeapAlloc>>10))
		}
	}
	if fmt.Printf("after a tenth and all of %d calls: %v KiB resident, %v on the heap\n", calls, resident, heap); resident[1] > resident[0]+2048 || heap[1] > heap[0]+256 {
		return errors.New("memory grows")
	}
	return nil
})

var splittingRank = asRank("splitting", func(ctx context.Context, world *hier.Comm, args []string) error {
	if err := syscall.Setrlimit(syscall.RLIMIT_NOFILE, &syscall.Rlimit{Cur: 128, Max: 128}); err != nil {
		return err
	}
	rounds, _ := strconv.Atoi(args[0])
	for round := range rounds {
		c, err := world.Split(ctx, (world.Rank()+round)%4/3, -world.Rank())
		values := []int{1}
		if err := errors.Join(err, hier.Allreduce(ctx, c, values, values, hier.Sum), c.Close()); err != nil || values[0] != c.Size() {
			return errors.Join(err, fmt.Errorf("round %d gave %d", round, values[0]))
		}
	}
	return nil
})

func TestSplittingLeavesNothingBehind(t *testing.T) { succeed(t, "2x2", nil, splittingRank, "200") }

var patientRank = asRank("patient", func(ctx context.Context, c *hier.Comm, args []string) error {
	delay, _ := time.ParseDuration(args[0])
	if c.Rank() == c.Size()-1 {
		time.Sleep(delay)
	}
	cpu := func() time.Duration {
		var usage syscall.Rusage
		_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
		return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	before := cpu()
	err := hier.Barrier(ctx, c)
	share := float64(cpu()-before) / float64(delay)
	if fmt.Printf("%.2f%% of a core\n", 100*share); share > 0.02 {
		return errors.New("that is over 2%")
	}
	return err
})

func TestWaitingIsPolite(t *testing.T) { succeed(t, "2x2", nil, patientRank, "2s") }

var againRank = testkit.Register("again", func(ctx context.Context, _ []string) error {
	for attempt := range 4 {
		c, err := hier.Init(ctx)
		if err != nil {
			return err
		}
		values := make([]int, 1+attempt%2*c.Rank())
		if err := hier.Allreduce(ctx, c, values, values, hier.Sum); (err != nil) != (attempt%2 == 1) {
			return errors.Join(fmt.Errorf("attempt %d", attempt), err)
		}
		if err := c.Close(); err != nil {
			return err
		}
	}
	return testkit.Leftovers()
})

func TestInitWorksAgainAfterAFailure(t *testing.T) { succeed(t, "2,1", nil, againRank) }

var hastyRank = inWorld("hasty", func(ctx context.Context, c *hier.Comm, args []string) error {
	count, _ := strconv.Atoi(args[0])
	values := make([]float32, count)
	if err := hier.Reduce(ctx, c, values, values, hier.Sum, 1); err != nil {
		return err
	}
	os.Exit(0)
	return nil
})

func TestExitingWithoutCloseFailsNobodysLastCall(t *testing.T) {
	for range 3 {
		for _, layout := range []string{"3", "3x1", "2x2"} {
			succeed(t, layout, nil, hastyRank, "1")
			succeed(t, layout, nil, hastyRank, "2000000")
		}
	}
}
