//go:build system

package preload

import (
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestMPIsMessagesMoveWhileARankWaits(t *testing.T) {
	eachMPI(t, 3, func(t *testing.T, m mpi, ranks int) {
		testkit.Contains(t, m.run(ranks, counting, "outstanding_messages"), "passed 0 on")
	})
}

func TestCopiesOfTheWorldShareItsGroupAndOthersWaitUntilOnePays(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		// Every other communicator is a copy of the world.
		if output := m.run(ranks, counting, "short_lived", "2"); adopted(output) != 0 || served(t, output) != 2000 {
			t.Error(output)
		}
		// The twenty others take one group in turn, each from its 64th call.
		if output := m.run(ranks, counting, "short_lived", "100"); adopted(output) != 1 || served(t, output) != 2000+20*(100-63) {
			t.Error(output)
		}
	})
}

func TestLongLivedCommunicatorsAreAdoptedWhileAllRanksHaveAPlace(t *testing.T) {
	m := use(t, "openmpi")
	if output := m.run(4, counting, "long_lived"); adopted(output) != 2 || served(t, output) != 31*(70-63)+2+5*70 {
		t.Error(output)
	}
	// Threads cannot share groups: two halves, 30 copies of one, and the one copy of the world for which that half still has a place.
	output := m.run(4, counting, "long_lived", "threaded")
	if adopted(output) != 2+30+1 || served(t, output) != 32*(70-63)+2 || strings.Contains(output, "warning") {
		t.Error(output)
	}
}

func TestReproducibleSumsNeedNoWarmingUp(t *testing.T) {
	testkit.Contains(t, use(t, "openmpi").run(2, counting+" HIER_REPRODUCIBLE=on", "short_lived", "1000"), "served 4000 calls and passed 0")
}

func TestCallbacksMayUseACommunicatorThatIsBeingFreed(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		testkit.Contains(t, m.run(ranks, counting+everySize+" HIER_REPRODUCIBLE=on", "callbacks"), "served 49 calls and passed 1 on")
	})
}

func TestThreadsUseTheirOwnCommunicators(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		// A thread that frees its communicator early may make the layer wait longer with another's.
		if output := m.run(ranks, counting, "threads"); adopted(output) == 0 || served(t, output) < 70+200 {
			t.Error(output)
		}
	})
}

func TestACommunicatorWithSpawnedRanksIsLeftToMPI(t *testing.T) {
	if m := use(t, "openmpi"); testkit.InNetlab(t, 1, "none") { // two worlds meet over TCP
		m.hosts = "-H node0:3"
		testkit.Contains(t, m.run(2, counting, "spawn"), "served 1 calls and passed 70 on")
	}
}

func TestASessionIsLeftToMPIUntilInit(t *testing.T) {
	eachMPI(t, 2, func(t *testing.T, m mpi, ranks int) {
		testkit.Contains(t, m.run(ranks, counting, "session"), "served 7 calls and passed 63 on")
	})
}
