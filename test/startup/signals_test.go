package startup

import (
	"fmt"
	"go/build"
	"os"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// Ranks are this process's children, or with hosts an agent's.
var placements = [][]string{{"-n", "2"}, {"-H", "localhost:2"}}

func TestRanksGetTheLaunchersSignals(t *testing.T) {
	t.Parallel()
	for _, placement := range placements {
		job := testkit.Start(t, nil, run(t, placement, "bash", "-c", `trap 'echo got one' USR1; trap 'echo got two' USR2; echo "; pid $$"; while :; do read -t 0.05 <> <(:); done`)...)
		pids := pidsOf(t, job, 2)
		for signal, text := range map[syscall.Signal]string{syscall.SIGUSR1: "got one", syscall.SIGUSR2: "got two"} {
			job.Signal(signal)
			eventually(t, text, func() bool { return strings.Count(job.Output(), text) == 2 })
		}
		for _, signal := range []syscall.Signal{syscall.SIGTSTP, syscall.SIGCONT} {
			job.Signal(signal)
			for _, text := range append(pids, strconv.Itoa(job.Process.Pid)) {
				pid, _ := strconv.Atoi(text)
				eventually(t, signal.String(), func() bool { return sys.IsStopped(pid) == (signal == syscall.SIGTSTP) })
			}
		}
		job.Signal(syscall.SIGTERM)
		job.Ends(143)
	}
}

func TestGraceLetsRanksSave(t *testing.T) {
	t.Parallel()
	const saver = `trap 'sleep 4; echo saved; exit' TERM; echo "; pid $$"; while :; do sleep 0.05; done`
	var jobs testkit.Job
	log := t.TempDir() + "/log"
	for _, placement := range placements {
		jobs = append(jobs, testkit.Start(t, nil, run(t, placement, "--grace", "1m", "sh", "-c", saver)...),
			testkit.Start(t, nil, run(t, placement, "--grace", "1m", "sh", "-c", `sh -c "$0"; true`, saver)...), // the outer script ends at once
			testkit.Start(t, nil, run(t, placement, "--grace", "1m", "sh", "-c", `sh -c "$0" 3>>"$1" >/dev/null 2>&1 & sleep 0.2; echo "; pid $$"; wait`, strings.Replace(saver, "saved", "saved >&3", 1), log)...))
	}
	for _, job := range jobs {
		pidsOf(t, job, 2)
		job.Signal(syscall.SIGTERM)
	}
	output := jobs.Ends(143)
	if logged, _ := os.ReadFile(log); strings.Count(output+string(logged), "saved") != 2*len(jobs) {
		t.Error(output, string(logged))
	}
	testkit.Start(t, nil, run(t, "-n", 1, "--grace", "-1s", "true")...).Ends(1, "--grace is negative")
}

func TestARestartGetsTheInputThatWasNotRead(t *testing.T) {
	t.Parallel()
	for _, lines := range []int{100, 200_000} {
		// The first attempt reads nothing, and the second one line.
		const script = `case $HIER_RESTARTS in 0) sleep 0.2; exit 1;; 1) read -r line; exit 1;; esac; cksum`
		want := testkit.MustRun(t, nil, "sh", "-c", `seq 2 "$0" | cksum`, fmt.Sprint(lines))
		testkit.Contains(t, testkit.MustRun(t, nil, with("sh", "-c", `seq "$0" | "$@"`, lines, run(t, "-H", "localhost", "--max-restarts", 2, "sh", "-c", script))...), want)
	}
}

func TestRankZeroReadsTheInputOnAnyHost(t *testing.T) {
	path := testkit.WriteFile(t, t.TempDir()+"/input", strings.Repeat("a\x00\r\n", 1<<20))
	withInput := func(command ...any) string {
		return testkit.MustRun(t, nil, with("sh", "-c", `"$@" <"$0"`, path, run(t, "--tag", "-H", "localhost:2", with(command...)))...)
	}
	testkit.Contains(t, withInput("wc", "-c"), "[0] 4194304\n", "[1] 0\n")
	testkit.Contains(t, withInput("echo", "it reads nothing"), "[0] it reads nothing")
}

func TestIgnoredSignalsStayIgnored(t *testing.T) {
	t.Parallel()
	signals := []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGTSTP}
	if build.Default.CgoEnabled {
		signals = append(signals, syscall.SIGQUIT, syscall.SIGTERM, syscall.SIGUSR1, syscall.SIGALRM, syscall.SIGPIPE, syscall.SIGXFSZ)
	}
	trap := "trap '' CHLD" // the launcher must still see its ranks end
	for _, signal := range signals {
		trap += " " + strconv.Itoa(int(signal))
	}
	const rank = `echo "; pid $$"; echo "; pid $PPID"; until [ -e "$0" ]; do sleep 0.02; done; echo finished`
	for _, placement := range placements {
		done := t.TempDir() + "/done"
		job := testkit.Start(t, nil, with("bash", "-c", trap+`; exec "$@"`, "bash", run(t, placement, "sh", "-c", rank, done))...)
		for _, text := range append(pidsOf(t, job, 4), strconv.Itoa(job.Process.Pid)) {
			pid, _ := strconv.Atoi(text)
			for _, signal := range signals {
				_ = syscall.Kill(pid, signal) // the status tells
			}
		}
		time.Sleep(100 * time.Millisecond) // for a signal that is wrongly passed on
		testkit.WriteFile(t, done, "")
		if output := job.Ends(0); strings.Count(output, "finished") != 2 {
			t.Error(output)
		}
	}
}
