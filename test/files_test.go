package test

import (
	"context"
	"encoding/xml"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// editedReport saves a benchmark's JSON with one text replaced.
func editedReport(t *testing.T, old, replacement string) string {
	text := testkit.ReadFile(t, "testdata/bench-format-1.json")
	testkit.Contains(t, text, old)
	return testkit.WriteFile(t, t.TempDir()+"/edited.json", strings.ReplaceAll(text, old, replacement))
}

func TestResultsThatDoNotFitLeaveTheEarlierFile(t *testing.T) {
	for flag, name := range map[string]string{"--json": "results.json", "--plot": "results.svg"} {
		path := testkit.WriteFile(t, filepath.Join(t.TempDir(), name), "earlier")
		output, status := testkit.Run(t, nil, "sh", "-c", `ulimit -f 1; exec "$@"`, "sh", testkit.Build(t, "cmd/hiercoll"),
			"bench", "--from", "testdata/bench-format-1.json", flag, path)
		text, _ := os.ReadFile(path)
		if left, _ := os.ReadDir(filepath.Dir(path)); status == 0 || string(text) != "earlier" || len(left) != 1 {
			t.Errorf("%s: status %d, and the folder has %v with %.20q:\n%s", flag, status, left, text, output)
		}
	}
}

func TestAPlotOfOddResultsIsValidOrRefused(t *testing.T) {
	hiercoll, plot := testkit.Build(t, "cmd/hiercoll"), filepath.Join(t.TempDir(), "plot.svg")
	output, _ := testkit.Run(t, nil, hiercoll, "bench", "--plot", plot, "--from", editedReport(t, `"time_us": `, `"time_us": 1.7e308, "was": `))
	testkit.Contains(t, output, "row 1", "0 to a year")

	testkit.MustRun(t, nil, hiercoll, "bench", "--plot", plot, "--from", editedReport(t, `"float32"`, `"a\u0001<b>\u001b"`))
	text, _ := os.ReadFile(plot)
	if err := xml.Unmarshal(text, new(struct{})); err != nil || !strings.Contains(string(text), "&lt;b&gt;") {
		t.Errorf("the plot is malformed: %v", err)
	}
}

func TestAKilledRanksSocketIsRemoved(t *testing.T) {
	dir := testkit.SocketDir(t)
	env := []string{"HIER_SOCKET_DIR=" + dir}
	for _, killed := range []int{1, 3} {
		ranks := testkit.StartRanks(t, "3", env, splitLoopRank...)
		ranks.Await("running")
		ranks[:killed].Signal(syscall.SIGSTOP)
		for _, p := range ranks[:killed] {
			p.Kill()
		}
		ranks.Ends(testkit.AnyStatus)
		left, _ := filepath.Glob(dir + "/*")
		if killed == 3 { // with no survivor, a later job does it
			for _, path := range left {
				_ = os.Chtimes(path, time.Time{}, time.Now().Add(-time.Hour))
			}
			succeed(t, "2", env, idleRank)
			left, _ = filepath.Glob(dir + "/*")
		}
		if len(left) > 0 {
			t.Errorf("after %d kills there are %v", killed, left)
		}
	}
}

var idleRank = asRank("nothing", func(context.Context, *hier.Comm, []string) error { return nil })

func TestErrorsUnderLimitsNameTheLimit(t *testing.T) {
	for limit, want := range map[string]string{"-f 100": "ulimit -f", "-n 16": "ulimit -n"} {
		testkit.StartRanks(t, "2", nil, append([]string{"sh", "-c", "ulimit " + limit + `; exec "$@"`, "sh"}, idleRank...)...).Ends(testkit.AnyStatus, want)
	}
}

// shell starts a script in a new folder that holds a FIFO. $0 is the command, and $1 a benchmark's results.
func shell(t *testing.T, script string) *testkit.Process {
	return testkit.Start(t, nil, "bash", "-c", `cd "$2" && mkfifo fifo.svg || exit; `+script,
		testkit.Build(t, "cmd/hiercoll"), testkit.Path("test", "testdata", "bench-format-1.json"), t.TempDir())
}

func TestAFIFOWithNoOtherEndIsRefused(t *testing.T) {
	t.Parallel()
	started := map[*testkit.Process]string{}
	for script, want := range map[string]string{
		`HIER_CONFIG=fifo.svg "$0" env`:          "no writer",
		`"$0" run --hostfile fifo.svg true`:      "no writer",
		`"$0" bench --from fifo.svg`:             "no writer",
		`"$0" bench --from "$1" --json fifo.svg`: "no reader",
		`"$0" bench --from "$1" --plot fifo.svg`: "no reader",
		`"$0" bench -e 8 -n 1 --trace fifo.svg`:  "not a regular file",
		`mkdir -p devices/system/cpu && mv fifo.svg devices/system/cpu/online && "$0" explain --machine .`: "no CPUs",
	} {
		started[shell(t, script)] = want
	}
	for p, want := range started {
		if p.Wait() == 0 {
			t.Errorf("%q succeeded", p.Args)
		}
		testkit.Contains(t, p.Output(), want)
	}
}

func TestPipesWithAnotherEndWork(t *testing.T) {
	t.Parallel()
	started := map[*testkit.Process]string{}
	for script, want := range map[string]string{
		`HIER_CONFIG=<(sleep 2.5; echo HIER_SHM=off) "$0" explain`:                     "HIER_SHM is off",
		`echo HIER_SHM=off | HIER_CONFIG=/dev/stdin "$0" explain`:                      "HIER_SHM is off",
		`"$0" bench -e 8 -n 1 --config <(echo HIER_SHM=off; echo HIER_LOG=info)`:       "HIER_SHM is off",
		`"$0" run --hostfile <(echo localhost) echo it ran`:                            "it ran",
		`{ sleep 0.3; cat "$1" >fifo.svg; } & "$0" bench --from fifo.svg --json -`:     `"rows"`,
		`cat fifo.svg & "$0" bench --from /dev/stdin --json fifo.svg <"$1" && wait $!`: `"rows"`,
	} {
		started[shell(t, script)] = want
	}
	for p, want := range started {
		p.Ends(0, want)
	}
}
