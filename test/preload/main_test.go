//go:build system

package preload

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMain(m *testing.M) { testkit.Main(m) }

// An mpi is an installed MPI, with the library and testdata's program built for it.
type mpi struct {
	t                        *testing.T
	prefix, library, program string
	isMPICH                  bool
	hosts                    string // of netlab, if any
}

var building sync.Mutex

// use builds for the MPI of a conda environment, unless that is done.
func use(t *testing.T, name string) mpi {
	dir := filepath.Join(filepath.Dir(testkit.Build(t, "cmd/hiercoll")), name)
	m := mpi{t: t, prefix: testkit.NeedConda(t, name), library: dir + "/libhiercoll-mpi.so", program: dir + "/program", isMPICH: name == "mpich"}
	building.Lock()
	defer building.Unlock()
	if _, err := os.Stat(m.program); err == nil {
		return m
	}
	testkit.MustRun(t, nil, "mkdir", "-p", dir)
	testkit.MustRun(t, []string{"CFLAGS=-O2 -flto=auto -Wall -Wextra -Werror"}, testkit.NeedProgram(t, "make", "make"), "-C", testkit.Path("mpi"), "MPICC="+m.prefix+"/bin/mpicc", "OUT="+m.library)
	sources, _ := filepath.Glob("testdata/*.c") // the pattern is valid
	m.compile("mpicc", m.program, append([]string{"-D_GNU_SOURCE", "-Wall", "-Werror", "-pthread"}, sources...)...)
	return m
}

// compile builds a file with one of the MPI's compiler wrappers, and returns its path.
func (m mpi) compile(wrapper, out string, arguments ...string) string {
	compilers := []string{"OMPI_CC=gcc", "MPICH_CC=gcc", "OMPI_FC=" + m.prefix + "/bin/gfortran", "MPICH_FC=" + m.prefix + "/bin/gfortran"}
	testkit.MustRun(m.t, compilers, append([]string{m.prefix + "/bin/" + wrapper, "-O1", "-Wl,-rpath," + m.prefix + "/lib", "-o", out}, arguments...)...)
	return out
}

// eachMPI runs a test under Open MPI with so many ranks, and under MPICH with 2: that spins, and is very slow on shared cores.
func eachMPI(t *testing.T, ranks int, test func(t *testing.T, m mpi, ranks int)) {
	t.Run("openmpi", func(t *testing.T) { test(t, use(t, "openmpi"), ranks) })
	t.Run("mpich", func(t *testing.T) { test(t, use(t, "mpich"), 2) })
}

// launch starts a command with no library. Single-copy transfers are off, so that a message needs both its ranks.
func (m mpi) launch(ranks int, command ...string) *testkit.Process {
	flags := "--allow-run-as-root --oversubscribe --bind-to none --mca mpi_yield_when_idle 1 --mca pml ob1 --mca smsc ^cma --mca btl self,sm"
	if m.isMPICH {
		flags = "-genv MPIR_CVAR_CH4_CMA_ENABLE 0 -genv FI_TCP_IFACE lo"
	} else if m.hosts != "" {
		flags += ",tcp --mca plm_ssh_agent on --mca plm_ssh_no_tree_spawn 1 " + m.hosts
	}
	// Open MPI names its files after the host and the process, which repeat from one netlab to the next.
	return testkit.Start(m.t, []string{"TMPDIR=" + m.t.TempDir()}, slices.Concat([]string{m.prefix + "/bin/mpiexec", "-n", strconv.Itoa(ranks)}, strings.Fields(flags), command)...)
}

// preloading is the start of a command that has the library, and some settings, which are split at spaces.
func (m mpi) preloading(settings string, command ...string) []string {
	return slices.Concat([]string{"env", "LD_PRELOAD=" + m.library}, strings.Fields(settings), command)
}

func (m mpi) start(ranks int, settings string, scenario ...string) *testkit.Process {
	return m.launch(ranks, append(m.preloading(settings, m.program), scenario...)...)
}

// run is for a scenario that must succeed.
func (m mpi) run(ranks int, settings string, scenario ...string) (output string) {
	m.t.Helper()
	return m.start(ranks, settings, scenario...).MustSucceed()
}

const (
	counting  = "HIER_LOG=info"
	everySize = " HIER_MPI=all"
)

// number returns what the one group of a pattern matches in some output.
func number(t *testing.T, output, pattern string) int {
	t.Helper()
	match := regexp.MustCompile(pattern).FindStringSubmatch(output)
	if match == nil {
		t.Fatalf("nothing matches %q in:\n%s", pattern, output)
	}
	n, _ := strconv.Atoi(match[1]) // they are digits
	return n
}

func served(t *testing.T, output string) int {
	t.Helper()
	return number(t, output, `served (\d+) calls`)
}

// adopted counts the communicators that the core has set up, beside the world.
func adopted(output string) int { return strings.Count(output, "\tjoined\t") - 1 }
