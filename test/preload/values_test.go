//go:build system

package preload

import (
	"math"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var counts = regexp.MustCompile(`served .* of \d+`)

func compareWithMPI(t *testing.T, m mpi, ranks int, settings string) {
	// Over MPI's network, few of the calls with blocks are served.
	for scenario, servedOver := range map[string]int{"reductions": 64, "datatypes": 64, "locations": 64, "blocks": 0} {
		output := m.run(ranks, counting+everySize+settings, scenario)
		servable := number(t, output, `servable (\d+)`)
		if served(t, output) != servable {
			t.Errorf("%s:\n%s", scenario, output)
		}
		// With the thresholds, calls go both ways. MINLOC and MAXLOC have none.
		if output = m.run(ranks, counting+settings, scenario); served(t, output) <= servedOver || (served(t, output) < servable) == (scenario == "locations") {
			t.Errorf("%s:\n%s", scenario, output)
		}
	}
}

func TestResultsEqualMPIs(t *testing.T) {
	eachMPI(t, 3, func(t *testing.T, m mpi, ranks int) { compareWithMPI(t, m, ranks, "") })
}

func TestOnTwoHosts(t *testing.T) {
	if m := use(t, "openmpi"); testkit.InNetlab(t, 2, "none") {
		m.hosts = "-H node0:2,node1:2 --map-by node --mca coll ^han" // HAN's Allgather is wrong where the ranks' datatypes differ
		compareWithMPI(t, m, 4, " HIER_NET=tcp")
		compareWithMPI(t, m, 4, " HIER_NET=mpi")
		testkit.Contains(t, m.run(4, counting, "outstanding_messages"), `"nodes": 2`)
	}
}

func TestBadArgumentsGetMPIsOwnErrors(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		testkit.Contains(t, m.run(ranks, counting, "bad_arguments"), "served 1 calls and passed 5 on")
	})
}

func TestACallKeepsItsBitsAndItsAnswer(t *testing.T) {
	eachMPI(t, 4, func(t *testing.T, m mpi, ranks int) {
		for _, scenario := range []string{"repeats", "aliased"} {
			testkit.Contains(t, m.run(ranks, "MPIR_CVAR_POSIX_NUM_COLLS_THRESHOLD=0", scenario), "done") // or MPICH itself changes its algorithm
		}
	})
}

func TestFortranIsServedInEachBinding(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		for binding := range 3 {
			program := m.compile("mpifort", filepath.Join(t.TempDir(), "sums"), "-fallow-argument-mismatch", "-DBINDING="+strconv.Itoa(binding), "testdata/others/sums.F90")
			testkit.Contains(t, m.launch(ranks, m.preloading(counting+everySize, program)...).MustSucceed(), "served 7 calls and passed 0")
		}
	})
}

func TestPETScFindsTheSameSolution(t *testing.T) {
	m := use(t, "lammps")
	script := []string{"env", "OMP_NUM_THREADS=1", m.prefix + "/bin/python", "testdata/laplace.py"}
	want := regexp.MustCompile(`norm \S+\n`).FindString(m.launch(4, script...).MustSucceed())
	for settings, leastPercent := range map[string]int{counting: 10, counting + everySize: 90} {
		output := m.launch(4, m.preloading(settings, script...)...).MustSucceed()
		if all := served(t, output) + number(t, output, `passed (\d+) on`) - number(t, output, `(\d+) with one rank`); want == "" || !strings.Contains(output, want) || 100*served(t, output) < leastPercent*all {
			t.Errorf("want %q, and %d%% served:\n%s", want, leastPercent, output)
		}
	}
}

func TestAGPUBufferOnOneRankSendsAllToMPI(t *testing.T) {
	m, cuda := use(t, "mpich"), filepath.Join(t.TempDir(), "libcuda.so.1")
	testkit.MustRun(t, nil, "gcc", "-shared", "-fPIC", "-o", cuda, "testdata/cuda/cuda.c")
	testkit.Contains(t, m.run(2, counting+" LD_PRELOAD="+m.library+":"+cuda, "devices"), "Allreduce 2 of 4")
}

func TestMpi4pyGetsTheSameValues(t *testing.T) {
	m := use(t, "lammps")
	script := []string{m.prefix + "/bin/python", "testdata/collectives.py"}
	digests := func(output string) []string {
		return regexp.MustCompile(`(?m)^\d .* [0-9a-f]{16}$`).FindAllString(output, -1)
	}
	want, output := digests(m.launch(4, script...).MustSucceed()), m.launch(4, m.preloading(counting, script...)...).MustSucceed()
	if got := digests(output); len(want) < 1000 || strings.Join(got, "\n") != strings.Join(want, "\n") {
		t.Errorf("got\n%s\nwant\n%s", output, strings.Join(want, "\n"))
	}
	for _, name := range []string{"Allreduce", "Reduce", "Bcast", "Allgather", "Reduce_scatter_block", "Barrier"} {
		if number(t, output, " "+name+` (\d+) of`) == 0 {
			t.Errorf("no %s was served", name)
		}
	}
	t.Log(len(want), "results;", counts.FindString(output))
}

// thermodynamics returns the numbers of LAMMPS's table, row after row.
func thermodynamics(output string) (numbers []float64) {
	for _, row := range regexp.MustCompile(`(?m)^ +\d+( +[-+.e\d]+){5} *$`).FindAllString(output, -1) {
		for field := range strings.FieldsSeq(row) {
			x, _ := strconv.ParseFloat(field, 64) // a 0 fails the comparison
			numbers = append(numbers, x)
		}
	}
	return numbers
}

func TestLAMMPSGivesTheSameThermodynamics(t *testing.T) {
	m := use(t, "lammps")
	lammps := []string{"env", "OMP_NUM_THREADS=1", m.prefix + "/bin/lmp", "-in", "testdata/melt.lammps", "-log", "none"}
	want := thermodynamics(m.launch(4, lammps...).MustSucceed())
	for _, settings := range []string{counting, counting + everySize} {
		output := m.launch(4, m.preloading(settings, lammps...)...).MustSucceed()
		got, worst := thermodynamics(output), 0.0
		if len(got) != 5*6 || len(want) != len(got) || served(t, output) == 0 {
			t.Fatalf("%d numbers, and %d without the library:\n%s", len(got), len(want), output)
		}
		for i := range got {
			worst = max(worst, math.Abs(got[i]-want[i])/max(1, math.Abs(want[i])))
		}
		if worst > 1e-9 {
			t.Errorf("got %v, want %v", got, want)
		}
		t.Logf("the largest difference is %.1g; %s", worst, counts.FindString(output))
	}
}
