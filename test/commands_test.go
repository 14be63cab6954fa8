package test

import (
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/cli/bench"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
	"github.com/hiercoll/hiercoll/topo"
)

func command(t *testing.T, words string) []string {
	return append([]string{testkit.Build(t, "cmd/hiercoll")}, strings.Fields(words)...)
}

func decode[T any](t *testing.T, words string) T {
	t.Helper()
	return testkit.Decode[T](t, testkit.MustRun(t, nil, command(t, words)...))
}

func TestBenchMeasuresAndChecksEachCollective(t *testing.T) {
	for collective, busFactor := range map[string]float64{"allreduce": 1.5, "reduce": 1, "broadcast": 1, "all_gather": 0.75, "reduce_scatter": 0.75} {
		report := decode[bench.Report](t, "bench "+collective+" --layout 3,1 -b 64 -e 1M -f 128 -n 3 -w 1 -r 1 -d half -o max --alloc --json -")
		if len(report.Rows) != 3 || report.Ranks != 4 || report.Nodes != 2 {
			t.Fatalf("%+v", report)
		}
		row := report.Rows[2]
		for _, r := range []*bench.Result{row.InPlace, row.OutOfPlace} {
			if row.Bytes != 1<<20 || *r.Wrong != 0 || math.Abs(r.AlgBW*r.Microseconds*1e3-1<<20) > 1 || math.Abs(r.BusBW/r.AlgBW-busFactor) > 1e-9 {
				t.Errorf("%s: %+v, %+v", collective, row, *r)
			}
		}
	}
	if report := decode[bench.Report](t, "bench -np 3 -d all -o all --sizes 1000 -n 1 -w 0 --json -"); len(report.Rows) != 8*7+4*5+2*3 {
		t.Errorf("%d pairs of type and operation ran", len(report.Rows))
	}
	testkit.Contains(t, testkit.MustRun(t, nil, command(t, "bench barrier -c 0")...), "barrier, 2 rank(s)", "N/A")
}

func TestBenchSavesWhatItCanOpenAgain(t *testing.T) {
	saved, plot := filepath.Join(t.TempDir(), "results.json"), filepath.Join(t.TempDir(), "plot.SVG")
	table := testkit.MustRun(t, nil, command(t, "bench -b 0 -e 8k -i 4k -n 3 --compare-shm --json "+saved)...)
	testkit.Contains(t, table, "shared memory on", "shared memory off", "off/on", "busbw", "#wrong", "0 OK")
	if again := testkit.MustRun(t, nil, command(t, "bench --from "+saved+" --plot "+plot)...); again != table {
		t.Errorf("it printed\n%s\nand later\n%s", table, again)
	}
	svg, _ := os.ReadFile(plot)
	testkit.Contains(t, string(svg), "<svg", "float32 sum shared memory off")
	// Users keep these files, so every later release must open this one.
	testkit.Contains(t, testkit.MustRun(t, nil, command(t, "bench --from testdata/bench-format-1.json")...), "out-of-place", "1048576")
}

func TestBenchShowsProgressOnATerminal(t *testing.T) {
	script := testkit.NeedProgram(t, "script", "bsdutils")
	testkit.Contains(t, testkit.MustRun(t, nil, script, "-qec", strings.Join(command(t, "bench -e 64"), " "), os.DevNull), "(2/4)", "0 OK")
}

func TestExplainAndTopoAndEnv(t *testing.T) {
	e := decode[hier.Explanation](t, "explain allreduce --layout 6x4 --count 40000000 --json")
	if e.Algorithm.Name != "ring" || len(e.Ranks) != 24 || len(e.Nodes) != 6 || e.Transport.Why == "" || e.Call.Op != hier.Sum {
		t.Errorf("%+v", e)
	}
	testkit.Contains(t, testkit.MustRun(t, nil, command(t, "explain reduce -r 5 -o Max --reduce binomial")...),
		"Max, root 5", "binomial", "a setting forces it", "it is on node 1", "bytes sent")
	if m := decode[topo.Machine](t, "topo --json"); len(m.CPUs) == 0 {
		t.Errorf("%+v", m)
	}
	testkit.Contains(t, testkit.MustRun(t, nil, command(t, "topo")...), "core 0: CPUs")

	output := testkit.MustRun(t, []string{"HIER_TOKEN=hunter2", "HIER_SHM=No", "HIER_NODE=a\x1b[2J", "HIER_TIMOUT=1s"}, command(t, "env --chunk 65536")...)
	testkit.Contains(t, strings.Join(strings.Fields(output), " "),
		"HIER_SHM off environment", "HIER_CHUNK 64k --chunk", "HIER_TIMEOUT 10m default", `"a\x1b[2J"`, "did you mean HIER_TIMEOUT?")
	if strings.Contains(output, "hunter2") {
		t.Error("it shows the token")
	}
}

func TestARecordedMachineInTopoAndExplain(t *testing.T) {
	root := testkit.Unpack(t, "nvidiagpunumanodes")
	testkit.Contains(t, testkit.MustRun(t, nil, command(t, "topo --root "+root)...), "NUMA node 8: CPUs", "NUMA node 250: memory only")
	root = testkit.Unpack(t, "48amd64")
	testkit.Contains(t, testkit.MustRun(t, nil, command(t, "explain --layout 2x24 --machine "+root)...), "NUMA node, node, network", "0-2 | 3-5")
}

func TestCommandsRefuseBadInput(t *testing.T) {
	for words, want := range map[string]string{
		"bench alreduce": "use one of allreduce", "bench -b 1M -e 1k": "swap them", "bench -b lots": "-b: \"lots\"", "bench -f 1": "a factor from 2",
		"bench -b 0 -e 1G -i 1": "limit of 10000 sizes", "bench bcast -r 2": "use 0 to 1", "bench -o xor": "needs an integer type", "bench -n -1": "count calls",
		"bench --sizes 100T": "lower -e", "bench --plot a.gif": ".svg, .png or .pdf", "bench --json /no/such/file": "a folder that exists",
		"bench --from doc.go": "is not from `hiercoll bench --json`", "bench --shm maybe": "use on or off", "bench --frobnicate": "see `hiercoll bench --help`",
		"explain --layout 2y4": "is not a layout", "explain --count -3": "a whole number of elements", "explain a b": "name one collective",
		"explain --bcast ring": "has no algorithm", "topo --root /no/such": "no CPUs in", "env --leaders 9": "from 1 to 8",
	} {
		testkit.Start(t, nil, command(t, words)...).Ends(1, want)
	}
}

func TestAHealthyRunPrintsNothingOfItsOwn(t *testing.T) {
	output := testkit.MustRun(t, nil, command(t, "run --layout 2,1 "+testkit.Path("examples", "allreduce"))...)
	if strings.Count(output, "\n") != 3 || strings.Count(output, "of 3: the sum is 6\n") != 3 {
		t.Error(output)
	}
	testkit.Contains(t, testkit.MustRun(t, []string{"HIER_LOG=info"}, testkit.Build(t, "examples/allreduce")), "the sum is 1", "plan", "Allreduce(1 float32, Sum)")
}
