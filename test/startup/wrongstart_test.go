//go:build system

package startup

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// These are starts that could go wrong in silence, or only after the timeout. Patience is far shorter than that.

var podVariables = with("RANK=0", "WORLD_SIZE=1", "MASTER_ADDR=localhost", "MASTER_PORT=29500")

func TestNestedLaunchers(t *testing.T) {
	mpiexec, torchrun := mpich(t), testkit.NeedConda(t, "pytorch")+"/bin/torchrun"
	mpirun := with(testkit.NeedConda(t, "openmpi")+"/bin/mpirun", "--allow-run-as-root", "--oversubscribe")
	if hiercoll(t); !testkit.InNetlab(t, 1, "none") {
		return
	}
	for _, launcher := range [][]string{{mpiexec}, {mpiexec, "-pmi-port"}, mpirun} {
		wantSums(t, testkit.MustRun(t, podVariables, with(launcher, "-n", 3, sum)...), 3, 3, 3)
		wantSums(t, testkit.MustRun(t, podVariables, with(launcher, "-n", 3, "sh", "-c", `"$@"; true`, "sh", sum)...), 3, 3, 3)
	}
	if output := testkit.MustRun(t, nil, with(mpiexec, "-n", 2, torchrun, "--standalone", "--no-python", sum)...); strings.Count(output, "rank 0 of 1") != 2 {
		t.Error(output)
	}
	testkit.Start(t, nil, run(t, "-n", 1, mpiexec, "-n", 3, sum)...).Ends(1, "has inherited HIER_RANK=0")
	if output := testkit.Start(t, nil, run(t, "-n", 2, mpiexec, "-n", 2, sum)...).Ends(1); strings.Contains(output, "of 2") {
		t.Errorf("processes of two inner launchers met: %s", output)
	}
}

// Cray's launcher is not packaged. Under MPICH's, a script leaves only its variable.
func TestALauncherThatGivesNoSize(t *testing.T) {
	command := with(mpich(t), "-n", 3, "sh", "-c", `export PALS_RANKID=$PMI_RANK; unset PMI_RANK PMI_SIZE PMI_FD; exec "$@"`, "sh", sum)
	testkit.Start(t, nil, command...).Ends(1, "PALS_RANKID gives a rank but HIER_SIZE is not set")
	wantSums(t, testkit.MustRun(t, with("HIER_SIZE=3", "HIER_ADDR="+freeAddr(t)), command...), 3, 3, 3)
}

func TestTwoProgramsInOneRankOfMPICH(t *testing.T) {
	command := with(mpich(t), "-n", 2, "sh", "-c", hiercoll(t)+` doctor; "$@"`, "sh", sum)
	output, _ := testkit.Run(t, nil, command...)
	testkit.Contains(t, output, "all 2 ranks got the right sum", "serves only one program in each rank")
	wantSums(t, testkit.MustRun(t, with("HIER_ADDR="+freeAddr(t)), command...), 2, 2)
}

func sentOn(t *testing.T, iface string) int {
	bytes, _ := strconv.Atoi(regexp.MustCompile(iface + `:(?:\s+\d+){8}\s+(\d+)`).FindStringSubmatch(testkit.ShellOn(t, 1, "cat /proc/net/dev"))[1])
	return bytes
}

func TestTheNetworkThatTheUserNamed(t *testing.T) {
	torchrun := with(testkit.NeedConda(t, "pytorch")+"/bin/torchrun", "--no-python", "--nnodes=2", "--nproc-per-node=2")
	mpirun := with(testkit.NeedConda(t, "openmpi")+"/bin/mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "plm_ssh_agent", "on")
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	testkit.ShellOn(t, 0, "ip link add eth1 type veth peer name eth1 netns $(cat $NETLAB/node1)")
	for host := range 2 {
		testkit.ShellOn(t, host, fmt.Sprintf("ip addr add 198.19.0.%d/24 dev eth1; ip link set eth1 up", host+1))
	}
	underTorchrun := func(master string, env ...string) func() string {
		return func() string { return onTwoNodes(t, env, torchrun, with("--master-addr", master, sum)) }
	}
	for name, job := range map[string]func() string{
		"MASTER_ADDR":        underTorchrun("198.19.0.1"),
		"GLOO_SOCKET_IFNAME": underTorchrun("node0", "GLOO_SOCKET_IFNAME=eth7, eth1"),
		"btl_tcp_if_include": func() string {
			return testkit.MustRun(t, nil, with(mpirun, "--mca", "btl_tcp_if_include", "lo,198.19.0.0/24", "-H", "node0:2,node1:2", "-n", 4, "--map-by", "ppr:2:node", "-x", "HIER_ADDR=node0:29400", sum)...)
		},
	} {
		first, second := sentOn(t, "eth0"), sentOn(t, "eth1")
		wantSums(t, job(), 2, 2, 2, 2)
		if first, second = sentOn(t, "eth0")-first, sentOn(t, "eth1")-second; second < 5*first {
			t.Errorf("with %s, %d bytes took the first network and %d the second", name, first, second)
		}
	}
}

func TestTheOtherHostsNeedNotKnowThisOnesName(t *testing.T) {
	if hiercoll(t); !testkit.InNetlab(t, 2, "none") {
		return
	}
	testkit.ShellOn(t, 0, "hostname laptop")
	for _, ssh := range []string{startSSH(t, 2), "--ssh=on"} {
		wantSums(t, testkit.MustRun(t, nil, run(t, ssh, "-H", "localhost,node1", sum)...), 1, 1)
	}
}

func TestSlurmWhereRankZeroIsHardToFind(t *testing.T) {
	testkit.NeedProgram(t, "slurmctld", "slurm-wlm")
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	env := startSlurm(t, "NodeName=cn[0-1] NodeHostname=node[0-1] NodeAddr=node[0-1]")
	output, _ := testkit.Run(t, env, with("srun", "--mpi=none", "-N2", "-l", sum)...)
	testkit.Contains(t, output, "0: error", "is not a host name", "1: error", "set HIER_ADDR")
	wantSums(t, testkit.MustRun(t, env, with("srun", "--mpi=pmi2", "-N2", sum)...), 1, 1)
	testkit.ShellOn(t, 0, "printf '198.18.0.1 cn0\\n198.18.0.2 cn1\\n' >>$NETLAB/hosts")
	wantSums(t, testkit.MustRun(t, env, with("srun", "--mpi=none", "-m", "arbitrary", "-w", "cn1,cn0,cn0", "-n3", sum)...), 1, 2, 2)
	wantSums(t, testkit.MustRun(t, with(env, podVariables), with("srun", "--mpi=none", "-N2", "env", "-u", "RANK", sum)...), 1, 1)
	output, _ = testkit.Run(t, with(env, podVariables), with("srun", "--mpi=none", "-N2", sum)...)
	testkit.Contains(t, output, "two launchers disagree")
}

func TestAFirewallBeforeRankZeroEndsTheStart(t *testing.T) {
	t.Parallel()
	if hiercoll(t); !testkit.InNetlab(t, 2, "none") {
		return
	}
	testkit.Filter(t, 0, "iif eth0 drop")
	job := testkit.Start(t, nil, run(t, "--ssh=on", "-H", "node0,node1", "--host-timeout", "20s", sum)...)
	job.Ends(1, "Init is still waiting for rank 0", "rank 1 cannot reach its host", "firewall")
}

func TestDoctorNamesTheMTU(t *testing.T) {
	t.Parallel()
	if hiercoll(t); !testkit.InNetlab(t, 3, "none") {
		return
	}
	for host := range 3 { // the switch keeps 1500
		testkit.ShellOn(t, host, "ip link set eth0 mtu 9000 gso_max_segs 1")
	}
	began := time.Now()
	output := testkit.Start(t, nil, hiercoll(t), "doctor", "--ssh=on", "-H", "node0:4,node1:4,node2:4").Ends(1)
	testkit.Contains(t, output, "fail  mtu", "9000 on eth0", "jumbo frames")
	t.Logf("after %v:\n%s", time.Since(began).Round(time.Second), output)
}

func TestDoctorDoesNotWaitLongForAMissingRank(t *testing.T) {
	t.Parallel()
	testkit.Start(t, byHand(0, 2, freeAddr(t)), hiercoll(t), "doctor").Ends(1, "fail  start-up", "for rank 1 of 2")
}
