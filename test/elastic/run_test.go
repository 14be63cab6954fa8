package elastic

import (
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// launch runs a shell script as the ranks. Each first prints its rank and its pid.
func launch(t *testing.T, flags, script string, args ...string) *testkit.Process {
	return testkit.Start(t, nil, slices.Concat([]string{testkit.Build(t, "cmd/hiercoll"), "run"}, strings.Fields(flags),
		[]string{"sh", "-c", `echo "rank $HIER_RANK pid $$"; ` + script, "sh"}, args)...)
}

func signalRank(t *testing.T, job *testkit.Process, rank string, signal syscall.Signal) {
	t.Helper()
	job.Await("rank " + rank + " pid")
	pid, _ := strconv.Atoi(testkit.Matches(`^rank `+rank+` pid (\d+)`, job.Output())[0])
	if err := syscall.Kill(pid, signal); err != nil {
		t.Fatal(err, job.Output())
	}
}

func TestMinRanksDecidesTheStatus(t *testing.T) {
	t.Parallel()
	const lowOnesFail = `[ "$HIER_RANK" -ge "$1" ] || exit 7; sleep "$2"; echo done`
	outlasts, tooFew := launch(t, "-n 3 --min-ranks 2", lowOnesFail, "1", "2.5"), launch(t, "-n 3 --min-ranks 2", lowOnesFail, "2", "100")
	outlasts.Ends(0, "rank 0 exited with status 7; the job goes on with 2 of 3 ranks", "done\ndone\n")
	tooFew.Ends(7, "fewer than 2 ranks are left")
	launch(t, "-n 2 --min-ranks 1 --max-restarts 1", "exit 3").Ends(3, "restart 1 of 1")
}

func TestReplacementsAreCounted(t *testing.T) {
	t.Parallel()
	job := launch(t, "--layout 2x1 --min-ranks 1 --max-replacements 2", `echo "on $HIER_NODE"; [ "$HIER_RANK" = 0 ] || exit 7; exec sleep 100`)
	job.Await("the job goes on with 1 of 2")
	job.Signal(syscall.SIGTERM)
	job.Ends(143, "starting replacement 2 of 2")
	if strings.Count(job.Output(), "rank new pid") != 2 || strings.Count(job.Output(), "on node1") != 3 {
		t.Error(job.Output())
	}
}

func TestADeathBeforeInitEndsTheJob(t *testing.T) {
	t.Parallel()
	var jobs testkit.Job
	for _, victim := range []string{"0", "2"} {
		jobs = append(jobs, launch(t, "-n 3 --min-ranks 1", `[ "$HIER_RANK" != "$1" ] || exit 7; shift; sleep 0.2; exec "$@"`, append([]string{victim}, summingRank...)...))
	}
	jobs.Ends(7, "exited with status 7 before the job had started")
}

func TestARankThatWasLeftOutDoesNotKeepTheLauncher(t *testing.T) {
	t.Parallel()
	job := launch(t, "-n 3 --min-ranks 2", `exec "$@"`, append(summingRank[:3:3], "1s")...)
	job.Await("group: [0 1 2]")
	signalRank(t, job, "1", syscall.SIGSTOP)
	job.Await("group: [0 2]")
	signalRank(t, job, "0", syscall.SIGUSR1)
	job.Ends(0, "it was left out")
}

func TestRunRefusesBadCounts(t *testing.T) {
	for flags, want := range map[string]string{
		"-n 2 --min-ranks 3": "use 1 to 2", "-n 2 --min-ranks 0": "use 1 to 2", "-n 2 --max-replacements 1": "give --min-ranks a number below",
		"-n 2 --min-ranks 1 --max-replacements -1": "is negative", "-n 2 -x HIER_JOIN=a:1": "sets that itself",
	} {
		launch(t, flags, "").Ends(1, want)
	}
}

// trainThroughAKill kills rank 0 of 2x2.
func trainThroughAKill(t *testing.T, leastAccuracy float64, args ...string) {
	job := launch(t, "--layout 2x2 --min-ranks 3 --max-replacements 1", `exec "$@"`, append([]string{testkit.Build(t, "examples/train"), "--log-every", "10"}, args...)...)
	job.Await("step 10 ")
	signalRank(t, job, "0", syscall.SIGKILL)
	job.Ends(0, "recovered from: ", "the ranks are [1 2 3 4]")
	weights, accuracy := testkit.Matches(`has weights (\w+)`, job.Output()), testkit.Matches(`accuracy ([\d.]+)%`, job.Output())
	if len(weights) != 4 || len(slices.Compact(weights)) != 1 || len(accuracy) != 1 {
		t.Fatal(job.Output())
	}
	if reached, _ := strconv.ParseFloat(accuracy[0], 64); reached < leastAccuracy {
		t.Error(job.Output())
	}
	t.Log(testkit.Matches(`^((?:after|accuracy).*)`, job.Output()))
}

func TestTrainingOutlivesRankZero(t *testing.T) { trainThroughAKill(t, 95, "--epochs", "12") }

func TestStoppedRanksAloneDoNotKeepTheLauncher(t *testing.T) {
	t.Parallel()
	launch(t, "-n 2 --min-ranks 1", `[ "$HIER_RANK" = 0 ] || exit 7; kill -STOP $$`).Ends(0, "only stopped ranks are left")
}

func TestAJobThatFailsAsAWholeKeepsItsStatus(t *testing.T) {
	t.Parallel()
	job := launch(t, "-n 2 --min-ranks 1 --max-replacements 50", `[ "$HIER_RANK" = new ] || exit 3; sleep 1.5; exit 1`)
	if job.Ends(3); strings.Count(job.Output(), "starting replacement") > 1 {
		t.Error(job.Output())
	}
}
