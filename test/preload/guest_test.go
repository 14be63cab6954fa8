//go:build system

package preload

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func (m mpi) sharedLibrary(name, source string) string {
	return m.compile("mpicc", filepath.Join(m.t.TempDir(), name), "-shared", "-fPIC", "testdata/others/"+source)
}

func TestGoSendsNoSignal(t *testing.T) {
	testkit.Contains(t, use(t, "openmpi").run(2, counting, "urgent"), "served 7")
}

func TestLargeStacksAndThreadLocalsLeaveRoomForGo(t *testing.T) {
	m := use(t, "openmpi")
	// Open MPI's own threads need a stack that holds the thread-local data.
	for _, script := range []string{"ulimit -s 32768; LD_PRELOAD=$LD_PRELOAD:" + m.sharedLibrary("large.so", "thread_locals.c"), "ulimit -s 2000000; ulimit -v 16000000"} {
		p := m.launch(2, m.preloading(counting, "sh", "-c", script+`; exec "$@"`, "sh", m.program, "one_sum")...)
		testkit.Contains(t, p.MustSucceed(), "served 1 calls")
	}
}

func TestAGPULibraryWithNoGPUIsNoObstacle(t *testing.T) {
	m := use(t, "openmpi")
	for _, name := range []string{"libze_loader.so.1", "libamdhip64.so.6"} {
		testkit.Contains(t, m.run(2, counting+" LD_PRELOAD="+m.library+":"+m.sharedLibrary(name, "profiler.c"), "one_sum"), "served 1 calls")
	}
}

func TestAProfilerWorksBesideTheLayerOrIsNamed(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		tool := m.sharedLibrary("profiler.so", "profiler.c")
		testkit.Contains(t, m.run(ranks, counting+" LD_PRELOAD="+tool+":"+m.library, "one_sum"), "served 1 calls", "the profiler saw 1")
		testkit.Contains(t, m.run(ranks, counting+" LD_PRELOAD="+m.library+":"+tool, "one_sum"), "served 1 calls", "profiler.so sees no collectives")
		onOneRank := `[ "$OMPI_COMM_WORLD_RANK$PMI_RANK" = 0 ] || LD_PRELOAD=$0:$LD_PRELOAD; exec "$@"`
		testkit.Contains(t, m.launch(ranks, m.preloading(counting, "sh", "-c", onOneRank, tool, m.program, "one_sum")...).MustSucceed(), "served 1 calls", "the profiler saw 1")
	})
}

func TestUnderULFMTheLayerStandsAside(t *testing.T) {
	m := use(t, "openmpi")
	p := m.launch(2, append([]string{"--with-ft", "ulfm"}, m.preloading("", m.program, "survivors")...)...)
	p.Wait() // the launcher may report the killed rank
	testkit.Contains(t, p.Output(), "its fault tolerance is on", "done")
}

func TestALibraryForMPICHsOtherABISaysSo(t *testing.T) {
	m := use(t, "mpich")
	sources, _ := filepath.Glob("testdata/*.c") // the pattern is valid
	m.program = m.compile("mpicc_abi", filepath.Join(t.TempDir(), "program"), append([]string{"-D_GNU_SOURCE"}, sources...)...)
	if p := m.start(1, "", "one_sum"); p.Wait() == 0 || !strings.Contains(p.Output(), "this program uses another MPI") {
		t.Error(p.Output())
	}
}

func TestDoctorSaysWhetherAnInstalledLibraryFitsTheMPIOnThePath(t *testing.T) {
	m, prefix := use(t, "openmpi"), t.TempDir()
	testkit.MustRun(t, nil, "make", "-C", testkit.Path("mpi"), "-o", "all", "install", "OUT="+m.library, "PREFIX="+prefix)
	testkit.MustRun(t, nil, "install", "-D", testkit.Build(t, "cmd/hiercoll"), prefix+"/bin/hiercoll")
	for name, want := range map[string]string{"openmpi": "fits the Open MPI", "mpich": "is built for Open MPI, but the mpiexec on the path is of MPICH"} {
		p := testkit.Start(t, []string{"PATH=" + testkit.NeedConda(t, name) + "/bin:/usr/bin:/bin"}, prefix+"/bin/hiercoll", "doctor")
		p.Wait()
		testkit.Contains(t, p.Output(), want)
	}
	testkit.Contains(t, m.run(2, counting+" LD_PRELOAD="+prefix+"/lib/libhiercoll-mpi.so", "one_sum"), "served 1 calls")
}
