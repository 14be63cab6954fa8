package startup

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net"
	"os"
	"regexp"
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

// finish waits for ranks that are all to exit with one status, and joins their output.
func finish(t *testing.T, status int, ranks ...*testkit.Process) (output string) {
	t.Helper()
	for _, rank := range ranks {
		if got := rank.Wait(); got != status {
			t.Errorf("%q exited with %d, not %d:\n%s", rank.Args, got, status, rank.Output())
		}
		output += rank.Output()
	}
	return output
}

// allFail checks that each rank fails, and says every part.
func allFail(t *testing.T, ranks []*testkit.Process, parts ...string) {
	t.Helper()
	for _, rank := range ranks {
		testkit.Contains(t, finish(t, 1, rank), parts...)
	}
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

// freeAddr is a loopback address of this test's own, so that no other can take its port.
func freeAddr(t *testing.T) string {
	_, port, _ := net.SplitHostPort(listen(t).Addr().String()) // held at 127.0.0.1, it is given to nobody else
	return "127.0.0.2:" + port
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(testkit.Patience); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("waited in vain until " + what)
		}
	}
}

// pidsOf waits until a job has printed the process ids of so many ranks.
func pidsOf(t *testing.T, job *testkit.Process, ranks int) (pids []string) {
	t.Helper()
	eventually(t, "all ranks run", func() bool {
		ended := job.HasEnded()
		pids = nil
		for _, match := range regexp.MustCompile(`; pid (\d+)\n`).FindAllStringSubmatch(job.Output(), -1) {
			pids = append(pids, match[1])
		}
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

func write(t *testing.T, path, text string) string {
	t.Helper()
	if err := os.WriteFile(path, []byte(text), 0o700); err != nil {
		t.Fatal(err)
	}
	return path
}

func hiercoll(t *testing.T) string { return testkit.Build(t, "cmd/hiercoll") }
