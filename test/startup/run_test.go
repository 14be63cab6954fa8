package startup

import (
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func run(t *testing.T, parts ...any) []string { return with(hiercoll(t), "run", with(parts...)) }

func TestRunPlacesRanks(t *testing.T) {
	t.Parallel()
	var jobs testkit.Job // at once, since jobs on one machine must not mix
	for _, flags := range []string{"-n 2", "-np 2", "-np=2", "--layout 2,1", "-H localhost:2", "-H localhost -host localhost"} {
		jobs = append(jobs, testkit.Start(t, nil, run(t, strings.Fields(flags), sum)...))
	}
	for i, locals := range [][]int{{2, 2}, {2, 2}, {2, 2}, {2, 2, 1}, {2, 2}, {2, 2}} {
		wantSums(t, jobs[i].Ends(0), locals...)
	}
}

func TestRunRefusesBadInput(t *testing.T) {
	t.Parallel()
	plain := filepath.Join(t.TempDir(), "plain")
	_ = os.WriteFile(plain, nil, 0o600)
	for _, c := range []struct {
		args   []string
		status int
		want   string
	}{
		{with("-n", 2), 1, "name the program"},
		{with("true"), 1, "how many ranks"},
		{with("-n", 0, "true"), 1, "use 1 to 16384"},
		{with("-n", 3, "--layout", "2x2", "true"), 1, "has 4 ranks, not 3"},
		{with("-n", 3, "-H", "a:2", "true"), 1, "take 2 ranks, not 3"},
		{with("-H", "-oFoo", "true"), 1, "is not a host"},
		{with("-n", 1, "--bind", "socket", "true"), 1, "auto, core or none"},
		{with("-n", 1, "--shm", "maybe", "true"), 1, "HIER_SHM"},
		{with("-n", 1, "-x", "NO_SUCH_VARIABLE", "true"), 1, "no such variable"},
		{with("-H", "localhost", "-x", "HIER_ADDR=localhost:29400", "true"), 1, "sets that itself"},
		{with("-hostfile", plain, "true"), 1, "no host is named"},
		{with("-n", 2, "no-such-program"), 127, "there is no program"},
		{with("-n", 2, plain), 127, "chmod +x"},
		{with("-n", 2, testkit.WriteFile(t, plain+".sh", "echo\n")), 127, "needs a #! line"},
		{with("-H", "localhost", "no-such-program"), 127, "same path on every host"},
		{with("-H", "localhost", "--agent", "true", "true"), 1, "not hiercoll's agent"},
		{with("-H", "a,localhost", "--ssh", "false", "true"), 1, "could not reach host a"},
		{with("-H", "a", "--ssh", "sh -c 'sleep 100'", "--timeout", "200ms", "true"), 1, "no answer within 200ms"},
	} {
		testkit.Start(t, nil, run(t, c.args)...).Ends(c.status, c.want)
	}
}

func TestRunPassesWholeLines(t *testing.T) {
	t.Parallel()
	script := `for i in $(seq 200); do printf a$HIER_RANK; printf 'b\n'; done; printf last >&2`
	output := testkit.MustRun(t, nil, run(t, "-n", 3, "--tag", "sh", "-c", script)...)
	for rank := range 3 {
		if n := strings.Count(output, fmt.Sprintf("[%d] a%db\n", rank, rank)); n != 200 {
			t.Errorf("rank %d has %d whole lines", rank, n)
		}
		testkit.Contains(t, output, fmt.Sprintf("[%d] last\n", rank))
	}
}

// awkwardWords would be changed by a shell, a flag parser or JSON.
var awkwardWords = []string{"two words", "", `'"\`, "$HOME; `id` *", "line\nbreak", "-np", "caf\xe9"}

func wantWordsKept(t *testing.T, flags ...string) {
	t.Helper()
	output := testkit.MustRun(t, nil, run(t, flags, "printf", "<%s>", awkwardWords)...)
	testkit.Contains(t, output, "<"+strings.Join(awkwardWords, "><")+">")
}

func TestRunKeepsArgumentsAndInput(t *testing.T) {
	t.Parallel()
	wantWordsKept(t, "-n", "1")
	wantWordsKept(t, "-H", "localhost")
	output := testkit.MustRun(t, nil, with("sh", "-c", `echo typed | "$@"`, "sh", run(t, "-n", 2, "--tag", "cat"))...)
	if output != "[0] typed\n" {
		t.Errorf("got %q", output)
	}
}

func TestRunBindsRanksToTheirOwnCPUs(t *testing.T) {
	t.Parallel()
	show := with("grep", "Cpus_allowed_list", "/proc/self/status")
	own := testkit.MustRun(t, nil, show...)
	if unbound := testkit.MustRun(t, nil, run(t, "-n", 2, "--bind", "none", show)...); unbound != own+own {
		t.Errorf("unbound ranks have %q", unbound)
	}
	bound := strings.Fields(testkit.MustRun(t, nil, run(t, "-n", 2, show)...))
	if several := strings.ContainsAny(own, ",-"); several == (bound[1] == bound[3]) {
		t.Errorf("of %q, the ranks have %q", own, bound)
	}
}

func TestRunExitsWithTheStatusOfTheRankThatFailed(t *testing.T) {
	t.Parallel()
	testkit.Start(t, nil, run(t, "-n", 3, sum, "-fail-once", t.TempDir()+"/failed")...).Ends(7, "rank 2: peer failed", "hiercoll: rank 2 exited with status 7")
}

// Rank 0 ends as a program does that panics on its peer's failure.
func TestRunAlsoNamesTheRankThatEndedFirst(t *testing.T) {
	t.Parallel()
	script := `[ $HIER_RANK = 1 ] && echo $$ >"$0" && exit 1
		until [ -s "$0" ] && [ ! -e /proc/$(cat "$0") ]; do sleep 0.01; done; sleep 0.3; exit 2`
	testkit.Start(t, nil, run(t, "-n", 2, "sh", "-c", script, t.TempDir()+"/pid")...).Ends(2, "rank 0 exited with status 2; before that, rank 1 exited with status 1")
}

func TestRunReportsLostOutput(t *testing.T) {
	t.Parallel()
	command := with("sh", "-c", `"$@" >/dev/full`, "sh", run(t, "-n", 2, "--max-restarts", 1, "echo", "result"))
	if output := testkit.Start(t, nil, command...).Ends(1); strings.Count(output, "\n") != 1 || !strings.Contains(output, "no space left") {
		t.Error(output)
	}
}

func TestRunStopsRanksThatIgnoreAFailure(t *testing.T) {
	t.Parallel()
	script := `trap '' TERM; echo "; pid $$"; [ $HIER_RANK = 1 ] && kill -KILL $$; sleep 1000`
	job := testkit.Start(t, nil, run(t, "-n", 2, "sh", "-c", script)...)
	job.Ends(137, "rank 1 was ended by signal 9")
	wantGone(t, pidsOf(t, job, 2))
}

func TestRunRestartsWithANewToken(t *testing.T) {
	t.Parallel()
	output := testkit.MustRun(t, nil, run(t, "-n", 2, "--max-restarts", 2, sum, "-fail-once", t.TempDir()+"/failed")...)
	testkit.Contains(t, output, "restart 1 of 2")
	wantSums(t, output, 2, 2)

	output = testkit.Start(t, nil, run(t, "-n", 1, "--max-restarts", 2, "sh", "-c", "echo token=$HIER_TOKEN; exit 3")...).Ends(3)
	if tokens := regexp.MustCompile(`token=\w{20,}`).FindAllString(output, -1); len(slices.Compact(tokens)) != 3 {
		t.Error(output)
	}
}

// wrapped is a rank under a script, which the kernel does not end along with the launcher.
var wrapped = with("sh", "-c", `"$@"; exit`, "sh", sum, "-hold")

func TestASignalLeavesNoProcess(t *testing.T) {
	t.Parallel()
	for signal, status := range map[syscall.Signal]int{syscall.SIGINT: 130, syscall.SIGTERM: 143, syscall.SIGKILL: -1} {
		for _, flags := range [][]string{with("--layout", "2,1"), with("-H", "localhost:3")} {
			job := testkit.Start(t, nil, run(t, flags, wrapped)...)
			pids := pidsOf(t, job, 3)
			job.Signal(signal)
			job.Ends(status)
			wantGone(t, pids)
		}
	}
}

func TestAKilledLauncherLeavesNoBuiltProgram(t *testing.T) {
	t.Parallel()
	source, temp := t.TempDir(), t.TempDir()
	testkit.WriteFile(t, source+"/go.mod", "module spin\n")
	testkit.WriteFile(t, source+"/main.go", "package main\nimport \"syscall\"\nfunc main() { println(\"; pid\", syscall.Getpid()); for { syscall.Pause() } }")
	job := testkit.Start(t, with("TMPDIR="+temp), run(t, "-n", 2, source)...)
	pids := pidsOf(t, job, 2)
	// A scheduler first signals every process of the job, and so the cleanup process too.
	_ = cleanerOf(t, job).Signal(syscall.SIGTERM)
	job.Kill()
	wantGone(t, pids)
	wantEmpty(t, temp)
}

func cleanerOf(t *testing.T, job *testkit.Process) *os.Process {
	t.Helper()
	paths, _ := filepath.Glob("/proc/[0-9]*")
	for _, path := range paths {
		status, _ := os.ReadFile(path + "/status")
		if !strings.Contains(string(status), fmt.Sprintf("\nPPid:\t%d\n", job.Process.Pid)) {
			continue
		}
		if line, _ := os.ReadFile(path + "/cmdline"); strings.Contains(string(line), "--as-sweeper") {
			pid, _ := strconv.Atoi(filepath.Base(path))
			process, _ := os.FindProcess(pid)
			return process
		}
	}
	t.Fatal("the launcher has no cleanup process")
	return nil
}

func TestRunOutlivesAHangUpUnderNohup(t *testing.T) {
	t.Parallel()
	job := testkit.Start(t, nil, with("nohup", run(t, "-n", 2, sum, "-hold"))...)
	pidsOf(t, job, 2)
	job.Signal(syscall.SIGHUP)
	job.Signal(syscall.SIGTERM)
	job.Ends(143)
}

func TestRunEndsWithItsReader(t *testing.T) {
	t.Parallel()
	output := testkit.MustRun(t, nil, with("sh", "-c", `("$@"; echo status $? >&2) | head -1`, "sh", run(t, "-n", 2, "yes"))...)
	testkit.Contains(t, output, "y\n", "status 141")
}

func TestRunDoesNotWaitForADaemon(t *testing.T) {
	t.Parallel()
	// It ends when nobody reads it any more.
	testkit.Contains(t, testkit.MustRun(t, nil, run(t, "-n", 1, "sh", "-c", `setsid sh -c 'while echo tick; do sleep 0.1; done' &`)...), "tick")
}

func TestDoctor(t *testing.T) {
	t.Parallel()
	doctor := func(status int, env []string, args ...string) string {
		return testkit.Start(t, env, with(hiercoll(t), "doctor", args)...).Ends(status)
	}
	testkit.Contains(t, doctor(0, nil), "ok    shared memory", "ok    settings")
	testkit.Contains(t, doctor(0, with("HIER_SHM=off", "HIER_TIMEOT=1s")), "warn  shared memory", "did you mean HIER_TIMEOUT", "mend: ")
	testkit.Contains(t, doctor(1, with("HIER_IFACE=eth9", "HIER_SHM=maybe"), "--json"), `"verdict": "fail"`, "eth9", "maybe")
	testkit.Contains(t, doctor(0, nil, "--layout", "2,1", "--"), "(2 ranks)", "each of 2 nodes reaches every other", "all 3 ranks got the right sum")
	testkit.Contains(t, doctor(1, byHand(1, 2, freeAddr(t), "HIER_TIMEOUT=100ms")), "fail  start-up", "rank 0 did not answer")
}
