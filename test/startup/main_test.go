package startup

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// sum is the program that the tests start as a rank.
var sum = testkit.Register("sum", func(ctx context.Context, args []string) error {
	flags := flag.NewFlagSet("sum", flag.ContinueOnError)
	rounds := flags.Int("rounds", 1, "how often to call Init")
	late := flags.Duration("late", 0, "how long rank 0 waits between rounds")
	hold := flags.Bool("hold", false, "go on until the job is ended")
	failOnce := flags.String("fail-once", "", "the last rank makes this file and fails, unless it exists")
	if err := flags.Parse(args); err != nil {
		return err
	}
	for round := 1; round <= *rounds; round++ {
		c, err := hier.Init(ctx)
		if err != nil {
			return err
		}
		if c.Rank() == c.Size()-1 && *failOnce != "" {
			if err := os.Mkdir(*failOnce, 0o700); err == nil {
				os.Exit(7)
			}
		}
		if err = checkSums(ctx, c); err == nil && round == *rounds {
			fmt.Printf("rank %d of %d has the sums, among %d on its node; pid %d\n", c.Rank(), c.Size(), c.LocalSize(), os.Getpid())
		}
		for ; *hold && err == nil; time.Sleep(10 * time.Millisecond) {
			err = hier.Barrier(ctx, c)
		}
		if err := errors.Join(err, c.Close()); err != nil {
			return err
		}
		if c.Rank() == 0 && round < *rounds {
			time.Sleep(*late)
		}
	}
	return nil
})

func checkSums(ctx context.Context, c *hier.Comm) error {
	for _, length := range []int{1, 100_000} {
		values := slices.Repeat([]int32{int32(c.Rank() + 1)}, length)
		if err := hier.Allreduce(ctx, c, values, values, hier.Sum); err != nil {
			return err
		}
		if want := int32(c.Size() * (c.Size() + 1) / 2); slices.Min(values) != want || slices.Max(values) != want {
			return fmt.Errorf("the sums are %d to %d, not %d", slices.Min(values), slices.Max(values), want)
		}
	}
	return nil
}

// with joins the words of a command: strings, and slices of them.
func with(parts ...any) (command []string) {
	for _, part := range parts {
		if words, ok := part.([]string); ok {
			command = append(command, words...)
		} else {
			command = append(command, fmt.Sprint(part))
		}
	}
	return command
}

// wantSums checks the output of a job of sum, given the size of each rank's node.
func wantSums(t *testing.T, output string, localSizes ...int) {
	t.Helper()
	for rank, local := range localSizes {
		testkit.Contains(t, output, fmt.Sprintf("rank %d of %d has the sums, among %d on", rank, len(localSizes), local))
	}
}

// byHand is the environment of a rank that has no launcher.
func byHand(rank, size int, addr string, more ...string) []string {
	return append([]string{"HIER_RANK=" + strconv.Itoa(rank), "HIER_SIZE=" + strconv.Itoa(size), "HIER_ADDR=" + addr, "HIER_TOKEN=secret"}, more...)
}

// freeAddr is a loopback address of this test's own, so that no other can take its port.
func freeAddr(t *testing.T) string {
	_, free := testkit.Listen(t)
	return free
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	if !testkit.Eventually(holds) {
		t.Fatal("waited in vain until " + what)
	}
}

// pidsOf waits until a job has printed the process ids of so many ranks.
func pidsOf(t *testing.T, job *testkit.Process, ranks int) (pids []string) {
	t.Helper()
	eventually(t, "all ranks run", func() bool {
		ended := job.HasEnded()
		pids = testkit.Matches(`; pid (\d+)\n`, job.Output())
		if ended && len(pids) < ranks {
			t.Fatalf("the job ended early:\n%s", job.Output())
		}
		return len(pids) >= ranks
	})
	return pids
}

func wantGone(t *testing.T, pids []string) {
	t.Helper()
	for _, pid := range pids {
		eventually(t, "process "+pid+" ends", func() bool {
			stat, err := os.ReadFile("/proc/" + pid + "/stat")
			return err != nil || strings.Contains(string(stat), ") Z ")
		})
	}
}

func hiercoll(t *testing.T) string { return testkit.Build(t, "cmd/hiercoll") }
