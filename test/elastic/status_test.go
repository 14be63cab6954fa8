package elastic

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// A gridJob is gridRank under `hiercoll run`.
type gridJob struct {
	*testkit.Process
	t    *testing.T
	gate string
}

func startGrid(t *testing.T, env []string, size int, flags ...string) *gridJob {
	j := &gridJob{t: t, gate: filepath.Join(t.TempDir(), "finish")}
	j.Process = testkit.Start(t, env, slices.Concat([]string{testkit.Build(t, "cmd/hiercoll"), "run"}, flags, gridRank, []string{j.gate})...)
	j.awaitWorld(size)
	return j
}

// awaitWorld waits until all ranks of the latest world work in it, and it has some size and none of some IDs.
func (j *gridJob) awaitWorld(size int, without ...int) {
	j.t.Helper()
	eventually(j.t, func() bool {
		hasEnded, latest, members, ids := j.HasEnded(), 0, 0, []int(nil)
		for _, line := range testkit.Matches(`^world (.*)\]$`, j.Output()) {
			number, list, _ := strings.Cut(line, ": [")
			if n, _ := strconv.Atoi(number); n > latest {
				latest, members, ids = n, 1, nil
				for id := range strings.FieldsSeq(list) {
					n, _ := strconv.Atoi(id)
					ids = append(ids, n)
				}
			} else if n == latest {
				members++
			}
		}
		isThere := members == size && len(ids) == size && !slices.ContainsFunc(without, func(id int) bool { return slices.Contains(ids, id) })
		if hasEnded && !isThere {
			j.t.Fatalf("the job has ended with no world of %d:\n%s", size, j.Output())
		}
		return isThere
	}, j.Output)
}

func (j *gridJob) signal(signal syscall.Signal, ids ...int) {
	for _, id := range ids {
		pid, _ := strconv.Atoi(testkit.Matches(fmt.Sprintf(`^ID %d has pid (\d+)`, id), j.Output())[0])
		_ = syscall.Kill(pid, signal) // the launcher may have ended it
	}
}

func (j *gridJob) letFinish() { testkit.WriteFile(j.t, j.gate, "") }

// check waits for the end. The status must say whether the job has finished, and its worlds must form one line.
func (j *gridJob) check(finishes bool) {
	j.t.Helper()
	status, worlds := j.Wait(), map[string]string{}
	output := j.Output()
	for _, line := range testkit.Matches(`^world (.*)$`, output) {
		number, ids, _ := strings.Cut(line, ": ")
		if worlds[number] != "" && worlds[number] != ids {
			j.t.Errorf("two sides have gone on: %s and %s", worlds[number], ids)
		}
		worlds[number] = ids
	}
	if (status == 0) != finishes || strings.Contains(output, "finished in") != finishes || strings.Contains(output, "WRONG") || j.t.Failed() {
		j.t.Fatalf("the status is %d:\n%s", status, output)
	}
}

func TestOpenSplitsDoNotHoldShrinkUp(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"6", "3x2:cyclic"} {
		j := startGrid(t, nil, 6, "--layout", layout, "--min-ranks", "2")
		for size := 5; size > 2; size-- {
			j.signal(syscall.SIGKILL, size)
			j.awaitWorld(size, size)
		}
		j.letFinish()
		j.check(true)
		for _, failure := range testkit.Matches(`^failed: (.*)`, j.Output()) {
			testkit.Contains(t, failure, "ended without closing the communicator")
		}
	}
}

func TestADeathOnAnotherHostAfterRankZerosIsSurvived(t *testing.T) {
	t.Parallel()
	job := testkit.Start(t, nil, slices.Concat([]string{testkit.Build(t, "cmd/hiercoll"), "run", "--ssh", `sh -c 'eval "$2"' ssh`, "-H", "127.0.0.1:2,127.0.0.2:2",
		"--min-ranks", "2", "sh", "-c", `echo "rank $HIER_RANK pid $$"; exec "$@"`, "sh"}, summingRank)...)
	job.Await("group: [0 1 2 3]")
	signalRank(t, job, "0", syscall.SIGKILL)
	job.Await("group: [1 2 3]")
	signalRank(t, job, "3", syscall.SIGKILL)
	job.Await("group: [1 2]")
	signalRank(t, job, "1", syscall.SIGUSR1)
	job.Ends(0, "the job goes on with 2 of 4 ranks")
}

func TestRanksThatLeaveWithStatusZeroHaveNotFinished(t *testing.T) {
	t.Parallel()
	j := startGrid(t, nil, 4, "-n", "4", "--min-ranks", "2")
	j.signal(syscall.SIGTERM, 0, 1)
	j.awaitWorld(2, 0, 1)
	j.signal(syscall.SIGKILL, 2, 3)
	j.check(false)
	testkit.Contains(t, j.Output(), "rank 0 exited with status 0, but the others had not finished")
}

func TestRanksThatLeaveWithStatusZeroAreReplaced(t *testing.T) {
	t.Parallel()
	j := startGrid(t, nil, 4, "-n", "4", "--min-ranks", "2", "--max-replacements", "3")
	j.signal(syscall.SIGTERM, 0, 1)
	j.awaitWorld(4, 0, 1)
	j.signal(syscall.SIGKILL, 2)
	j.awaitWorld(4, 2)
	j.letFinish()
	j.check(true)
}

func TestTooManyThatLeaveEndTheJob(t *testing.T) {
	t.Parallel()
	j := startGrid(t, nil, 4, "-n", "4", "--min-ranks", "3")
	j.signal(syscall.SIGTERM, 0, 1)
	j.check(false)
	testkit.Contains(t, j.Output(), "fewer than 3 ranks were left")
}

// earlyRank leaves before the last Barrier if its rank is below 2. The others fail there, and finish alone if there is an argument.
var earlyRank = testkit.Register("early", func(ctx context.Context, args []string) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer func() { c.Close() }()
	if c.Rank() >= 2 {
		if err = hier.Barrier(ctx, c); len(args) > 0 {
			c, err = c.Shrink(ctx)
		}
	}
	return err
})

func TestTheStatusIsThatOfTheRanksThatWentFurthest(t *testing.T) {
	t.Parallel()
	launch(t, "-n 3 --min-ranks 1", `exec "$@"`, earlyRank...).Ends(1, "but the others had not finished")
	launch(t, "-n 3 --min-ranks 1", `"$@" && sleep 0.3`, earlyRank...).Ends(1, "but the others had not finished") // the rank that fails exits first
	launch(t, "-n 3 --min-ranks 3", `exec "$@"`, append(earlyRank[:3:3], "recovers")...).Ends(0)
}

// chainRank waits for the next rank on a communicator of the two, and the last one dies. So each holds up the one before it.
var chainRank = testkit.Register("chain", func(ctx context.Context, _ []string) error {
	c, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	defer func() { c.Close() }()
	var pairs [2]*hier.Comm // with the next rank, and with the one before
	for shift := range pairs {
		if pairs[(c.Rank()+shift)%2], err = c.Split(ctx, (c.Rank()+shift)/2, 0); err != nil {
			return err
		}
	}
	if err := hier.Barrier(ctx, c); err == nil && c.Rank() == c.Size()-1 {
		os.Exit(3)
	} else if err == nil && hier.Barrier(ctx, pairs[0]) == nil {
		return errWrong
	}
	c, err = c.Shrink(ctx)
	return err
})

func TestAChainOfHeldCallsDoesNotHoldShrinkUp(t *testing.T) {
	t.Parallel()
	launch(t, "-n 6 --min-ranks 5", `exec "$@"`, chainRank...).Ends(0)
}

func TestTheStatusSurvivesAReaderThatIsSlow(t *testing.T) {
	t.Parallel()
	const script = `{ "$@"; echo "status $?" >&2; } | { sleep 3; cat >/dev/null; }`
	output := testkit.MustRun(t, nil, slices.Concat([]string{"sh", "-c", script, "sh", testkit.Build(t, "cmd/hiercoll"), "run", "-n", "4", "--min-ranks", "3",
		"sh", "-c", `[ "$HIER_RANK" != 0 ] || seq 16000; exec "$@"`, "sh"}, chainRank)...)
	testkit.Contains(t, output, "status 0")
}

func TestARankThatWasStoppedWhileItsNeighboursDiedDoesNotGoOnAlone(t *testing.T) {
	t.Parallel()
	j := startJob(t, "5", nil, "3s")
	j.strike(syscall.SIGSTOP, j.all[0])
	j.strike(syscall.SIGKILL, j.all[1], j.all[4])
	time.Sleep(4 * time.Second)
	j.finish()
	j.all[0].Signal(syscall.SIGCONT)
	eventually(t, func() bool { return j.all[0].HasEnded() || last(j.all[0], "group") == "[0]" }, j.outputs)
	if last(j.all[0], "group") == "[0]" || j.all[0].Wait() != 1 {
		t.Error(j.outputs())
	}
}
