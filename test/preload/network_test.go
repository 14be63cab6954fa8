//go:build system

package preload

import (
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestLanesRunOverMPIsMessages(t *testing.T) {
	eachMPI(t, 3, func(t *testing.T, m mpi, ranks int) {
		const lent = counting + everySize + " HIER_NET=mpi HIER_SHM=off"
		for _, scenario := range [][]string{{"datatypes"}, {"outstanding_messages"}, {"short_lived", "1000"}} {
			testkit.Contains(t, m.run(ranks, lent, scenario...), `"transport": "mpi"`, "passed 0 on")
		}
		if output := m.run(ranks, lent, "mismatch", "count"); strings.Count(output, "called Allreduce(1001 int32, Sum)") < 2*ranks {
			t.Error(output)
		}
	})
}

// Here MPI's fabric is the same link, on which only hiercoll's ports are slow.
func TestTheTrialFindsAFasterNetworkInMPI(t *testing.T) {
	m := use(t, "openmpi")
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 2, "none") {
		return
	}
	m.hosts = "-H node0,node1"
	testkit.ShellOn(t, 0, "tc qdisc add dev eth0 root handle 1: htb && tc class add dev eth0 parent 1: classid 1:1 htb rate 200mbit && "+
		"nft 'add table ip t; add chain ip t out { type filter hook postrouting priority 0; }; add rule ip t out tcp sport > 32000 tcp dport > 32000 meta priority set 1:1'")
	for settings, network := range map[string]string{"": "mpi", " HIER_NET=tcp": "tcp", " HIER_ENCRYPT=on": "tcp"} {
		testkit.Contains(t, m.run(2, counting+settings, "one_sum"), `"transport": "`+network+`"`, "served 1 calls")
	}
}

func TestOnlyAnMPIProgramCanAskForMPIsNetwork(t *testing.T) {
	p := testkit.Start(t, []string{"HIER_NET=mpi"}, testkit.Build(t, "cmd/hiercoll"), "bench", "allreduce", "--sizes", "8")
	if p.Wait() == 0 || !strings.Contains(p.Output(), "works only in an MPI program") {
		t.Error(p.Output())
	}
}
