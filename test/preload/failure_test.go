//go:build system

package preload

import (
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestAMismatchGoesToTheHandlerOfEveryRank(t *testing.T) {
	eachMPI(t, 3, func(t *testing.T, m mpi, ranks int) {
		odd := "rank " + strconv.Itoa(ranks-1) + " called "
		for what, call := range map[string]string{
			"count": "Allreduce(1001 int32, Sum)", "op": "Allreduce(1 int32, Max)", "root": "Bcast(4 uint8, root 0)", "collective": "Barrier",
		} {
			// The call that follows gets it too.
			if output := m.run(ranks, "", "mismatch", what); strings.Count(output, odd+call) != 2*ranks {
				t.Errorf("%s:\n%s", what, output)
			}
		}
	})
}

func TestAMismatchEndsTheJobWhereErrorsAreFatal(t *testing.T) {
	eachMPI(t, 3, func(t *testing.T, m mpi, ranks int) {
		if p := m.start(ranks, "", "mismatch", "fatal count"); p.Wait() == 0 || !strings.Contains(p.Output(), "called Allreduce(1001 int32, Sum)") {
			t.Error(p.Output())
		}
	})
}

func TestAMismatchWithACallThatMPIServesNamesBothCalls(t *testing.T) {
	for what, calls := range map[string][]string{
		"late threshold":  {"got: hiercoll: Bcast", "rank 0 called Bcast(2097152 uint8, root 0)", "rank 1 called Bcast(4 uint8, root 0)"},
		"late fatal root": {"rank 0 called Bcast(4 uint8, root 1)", "rank 1 called Bcast(4 uint8, root 0)"}, // both are in MPI
	} {
		t.Run(what, func(t *testing.T) {
			eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
				gate := filepath.Join(t.TempDir(), "go")
				p := m.start(ranks, "GATE="+gate, "mismatch", what)
				p.Await(calls[0])
				testkit.WriteFile(t, gate, "")
				if testkit.Contains(t, strconv.Itoa(p.Wait())+p.Output(), calls...); p.Wait() == 0 {
					t.Error("it succeeded")
				}
			})
		})
	}
}

func TestOneRanksBadBlocksEndTheOthersWait(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		if p := m.start(ranks, "", "mismatch", "fatal blocks"); p.Wait() == 0 || !strings.Contains(p.Output(), "Allgather with bad arguments") {
			t.Error(p.Output())
		}
	})
}

func TestCallsOnTwoCopiesInDifferentOrdersDoNotSwapTheirData(t *testing.T) {
	if p := use(t, "openmpi").start(2, "", "crossed"); p.Wait() == 0 || !strings.Contains(p.Output(), "on different communicators") {
		t.Error(p.Output())
	}
}

func TestErrorsOfOtherCommunicatorsHaveTheWorldsRanks(t *testing.T) {
	output := use(t, "openmpi").run(3, "", "mismatch", "split late count")
	testkit.Contains(t, output, "rank 2 called Allreduce(1001 int32, Sum)", "[in solver; ranks are those of MPI_COMM_WORLD]")
}

func TestAHandlerMayFreeTheCommunicatorOfACallInMPI(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		testkit.Contains(t, m.run(ranks, counting, "freeing_handler"), "served 70 calls and passed 1 on")
	})
}

func TestATimeoutGivenToOneRankNamesTheLateOne(t *testing.T) {
	m, gate := use(t, "openmpi"), filepath.Join(t.TempDir(), "go")
	p := m.launch(2, m.preloading("", "sh", "-c", `[ $OMPI_COMM_WORLD_RANK = 0 ] || export HIER_TIMEOUT=2s; exec "$@"`, "sh", m.program, "late_rank", gate)...)
	p.Await("rank 0 got: ")
	testkit.WriteFile(t, gate, "")
	testkit.Contains(t, p.MustSucceed(), "rank 1: timed out", "did not make the call")
}

func TestStatusAndTheTraceShowALateRank(t *testing.T) {
	m, hiercoll := use(t, "openmpi"), testkit.Build(t, "cmd/hiercoll")
	if !testkit.InNetlab(t, 1, "none") { // where no other job shows
		return
	}
	gate, path := filepath.Join(t.TempDir(), "go"), filepath.Join(t.TempDir(), "trace.json")
	p := m.start(3, "HIER_TRACE="+path, "late_rank", gate)
	p.Await("running")
	time.Sleep(time.Second) // a rank is absent after half a second
	testkit.Contains(t, testkit.MustRun(t, nil, hiercoll, "status", "--json"), `"straggler": 1`, "Allreduce(1000 int32, Sum)", "MPI_COMM_WORLD")
	testkit.WriteFile(t, gate, "")
	if output := p.MustSucceed(); output != "running\ndone\n" {
		t.Errorf("a healthy run printed:\n%s", output)
	}
	calls := 0
	for _, event := range testkit.Decode[testkit.Trace](t, testkit.ReadFile(t, path)).TraceEvents {
		if event.Name == "Allreduce" && event.Ph != "B" {
			calls++
		}
	}
	if calls != 2*3 {
		t.Errorf("%d calls in the trace", calls)
	}
}

func TestTheJobEndsWithTheStatusOfARankThatAborts(t *testing.T) {
	eachMPI(t, 3, func(t *testing.T, m mpi, ranks int) {
		m.start(ranks, "", "abort_job").Ends(42)
	})
}

func TestSignalsAndChildrenAreAsWithoutGo(t *testing.T) {
	testkit.Contains(t, use(t, "openmpi").run(2, counting, "signals"), "passed 0 on")
}

func TestAProfilersHandlerMayRunOnGosThreads(t *testing.T) {
	m := use(t, "openmpi")
	p := m.launch(2, m.preloading(counting+" HIER_REPRODUCIBLE=on", "env", "--block-signal=PROF,CHLD,RTMIN", m.program, "profiled")...)
	testkit.Contains(t, p.MustSucceed(), "served 30 calls")
}

func wantOneWarning(t *testing.T, output, cause string) {
	t.Helper()
	output = strings.ReplaceAll(output, "plm:ssh: Warning", "") // Open MPI's own, when its child is quick to exec
	if testkit.Contains(t, output, "MPI serves every call", cause, "done"); strings.Count(strings.ToLower(output), "warn") != 1 {
		t.Error(output)
	}
}

func TestIfOneRankCannotStartMPIServesAll(t *testing.T) {
	m, alone := use(t, "openmpi"), filepath.Join(t.TempDir(), "libhiercoll-mpi.so")
	testkit.MustRun(t, nil, "cp", m.library, alone)
	mixed := filepath.Join(t.TempDir(), filepath.Base(m.library))
	testkit.MustRun(t, nil, "cp", m.library, mixed)
	testkit.MustRun(t, nil, "cc", "-shared", "-x", "c", "/dev/null", "-o", strings.TrimSuffix(mixed, ".so")+"-core.so")
	for _, c := range []struct{ rank, setting, cause string }{
		{"0", "HIER_CHUNK=huge", `HIER_CHUNK="huge"`},
		{"2", "HIER_IFACE=eth99", "matches no interface"},
		{"1", "HIER_LEADERS=2", "give it one value"},
		{"1", "LD_PRELOAD=" + alone, "keep the two files"},
		{"1", "LD_PRELOAD=" + mixed, "another version of hiercoll"},
	} {
		script := `[ $OMPI_COMM_WORLD_RANK != $0 ] || export "$1"; shift; exec "$@"`
		wantOneWarning(t, m.launch(3, m.preloading("HIER_LEADERS=1", "sh", "-c", script, c.rank, c.setting, m.program, "one_sum")...).MustSucceed(), c.cause)
	}
	if output := m.run(2, "HIER_LOG=OFF LD_PRELOAD="+alone, "one_sum"); output != "done\n" {
		t.Error(output)
	}
}

func TestARankWithTooLittleAddressSpaceForGoLeavesAllToMPI(t *testing.T) {
	m := use(t, "openmpi")
	p := m.launch(2, m.preloading("", "sh", "-c", `[ $OMPI_COMM_WORLD_RANK = 0 ] || ulimit -v 1000000; exec "$@"`, "sh", m.program, "one_sum")...)
	wantOneWarning(t, p.MustSucceed(), "ulimit -v")
}

func TestALibraryForTheOtherMPISaysSo(t *testing.T) {
	openMPI, mpich := use(t, "openmpi"), use(t, "mpich")
	openMPI.library, mpich.library = mpich.library, openMPI.library
	for _, m := range []mpi{openMPI, mpich} {
		if p := m.start(1, "", "one_sum"); p.Wait() == 0 || !strings.Contains(p.Output(), "this program uses another MPI") {
			t.Error(p.Output())
		}
	}
}

// The tests from here on mostly sleep, so they run beside each other.

func TestAFirewallThatLetsOnlyMPIThroughLeavesAllToIt(t *testing.T) {
	t.Parallel()
	m := use(t, "openmpi")
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 2, "none") {
		return
	}
	// The ranks put it up, since the launcher is connected by then. MPI listens on low ports, and hiercoll where the kernel chooses.
	const firewall = "add table ip t; add chain ip t in { type filter hook input priority 0; }; " +
		"add rule ip t in iifname eth0 tcp flags == syn tcp dport > 32000 drop"
	m.hosts = "-H node0,node1"
	p := m.launch(2, m.preloading("", "sh", "-c", `nft "$0" && exec "$@"`, firewall, m.program, "one_sum")...)
	wantOneWarning(t, p.MustSucceed(), "did not reach each other in time")
}

func TestALongOutageOfTheNetworkIsWaitedOut(t *testing.T) {
	t.Parallel()
	m, gate := use(t, "openmpi"), filepath.Join(t.TempDir(), "go")
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 2, "none") {
		return
	}
	m.hosts = "-H node0,node1"
	p := m.start(2, counting, "steps", gate)
	p.Await("running")
	testkit.Filter(t, 0, "iifname eth0 drop")
	time.Sleep(30 * time.Second) // by which a job of hiercoll's own has given the host up
	testkit.Heal(t, 0)
	testkit.WriteFile(t, gate, "")
	testkit.Contains(t, p.MustSucceed(), "served 2 calls")
}
