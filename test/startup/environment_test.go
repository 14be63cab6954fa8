//go:build system

package startup

import (
	"fmt"
	"os"
	"regexp"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// startOn starts one rank on each of a list of hosts, with no launcher.
func startOn(t *testing.T, hosts []int, addr string, env []string, command ...string) (ranks testkit.Job) {
	for rank, host := range hosts {
		ranks = append(ranks, testkit.Start(t, nil, testkit.On(host, byHand(rank, len(hosts), addr, env...), command...)...))
	}
	return ranks
}

var twoByTwo = []int{0, 0, 1, 1}

func TestDevShmIsNotNeeded(t *testing.T) {
	if !testkit.InNetlab(t, 1, "none") {
		return
	}
	for _, script := range []string{
		"mount -o remount,size=64k /dev/shm",
		"cat /dev/zero >/dev/shm/full || true",
		"mount -o remount,ro /dev/shm",
	} {
		testkit.ShellOn(t, 0, script)
		job := testkit.Start(t, nil, run(t, "-n", 3, sum, "-hold")...)
		maps, _ := os.ReadFile("/proc/" + pidsOf(t, job, 3)[0] + "/maps")
		testkit.Contains(t, string(maps), "memfd:hiercoll-segment")
		wantSums(t, job.Output(), 3, 3, 3)
		job.Kill()
	}
}

func TestRefusedSharedMemoryIsAnError(t *testing.T) {
	limited := with("sh", "-c", `trap '' XFSZ; ulimit -f 8; exec "$@"`, "sh", sum)
	testkit.StartRanks(t, "2", nil, limited...).Ends(1, "memfd")
	wantSums(t, testkit.StartRanks(t, "2", with("HIER_SHM=off"), limited...).Ends(0), 2, 2)
}

func TestKilledRanksLeaveNoFileOrSocket(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	temp := t.TempDir()
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGKILL} {
		ranks := startOn(t, twoByTwo, "node0:29400", with("TMPDIR="+temp), with(sum, "-hold")...)
		for _, rank := range ranks {
			pidsOf(t, rank, 1)
		}
		testkit.Contains(t, testkit.ShellOn(t, 1, "ss -Hltx"), "@hiercoll-")
		for _, rank := range ranks {
			rank.Signal(signal)
			rank.Wait()
		}
		for host := range 2 {
			if left := testkit.ShellOn(t, host, "ss -Hltx; ls -A /dev/shm "+temp+" | grep -v '^/\\|^$' || true"); left != "" {
				t.Errorf("%v left this on %s:\n%s", signal, testkit.Host(host), left)
			}
		}
	}
}

func TestStrangersDoNotDisturbARunningJob(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	ranks := startOn(t, twoByTwo, "node0:29400", nil, with(sum, "-rounds=1", "-hold")...)
	for _, rank := range ranks {
		pidsOf(t, rank, 1)
	}
	listeners := regexp.MustCompile(`198\.18\.0\.\d+:\d+`).FindAllString(testkit.ShellOn(t, 0, "ss -Hlt")+testkit.ShellOn(t, 1, "ss -Hlt"), -1)
	if len(listeners) != len(ranks) {
		t.Fatalf("the listeners are %q", listeners)
	}
	for _, addr := range listeners {
		sendHealthChecks(t, addr)
	}
	ranks[3].Signal(syscall.SIGKILL) // so that the others say what first went wrong
	ranks[:3].Ends(1, "rank 3: peer failed")
}

// addMisleadingAddresses gives two hosts what misleads ranks elsewhere: each resolves its own
// name to loopback, and has a docker0 with the same address as the other's.
func addMisleadingAddresses(t *testing.T) {
	for host := range 2 {
		file := testkit.WriteFile(t, t.TempDir()+"/hosts", fmt.Sprintf("127.0.0.1 localhost\n127.0.1.1 node%d\n198.18.0.%d node%d\n", host, 2-host, 1-host))
		testkit.ShellOn(t, host, "mount --bind "+file+" /etc/hosts; ip link add docker0 up type bridge; ip addr add 172.17.0.1/16 dev docker0")
	}
}

func TestLoopbackNamesAndDockerBridges(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	addMisleadingAddresses(t)
	wantSums(t, startOn(t, twoByTwo, "node0:29400", nil, sum...).Ends(0), 2, 2, 2, 2)
	wantSums(t, testkit.MustRun(t, nil, with(mpich(t), hydraOn, "-hosts", "node0:2,node1:2", "-n", 4, sum)...), 2, 2, 2, 2)
	startOn(t, []int{0, 1}, "node0:29400", with("HIER_IFACE=docker0"), sum...).Ends(1, "cannot reach it", "HIER_IFACE")
}

func TestHostNamesAreOnlyShown(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	for _, names := range [][]string{{"same", "same"}, {"same.a", "same.b"}} {
		testkit.ShellOn(t, 0, "hostname "+names[0])
		testkit.ShellOn(t, 1, "hostname "+names[1])
		wantSums(t, startOn(t, []int{0, 1, 0}, "198.18.0.1:29400", nil, sum...).Ends(0), 2, 1, 2)
	}
	renamed := with("unshare", "--uts", "sh", "-c", `hostname rank$HIER_RANK; exec "$@"`, "sh", sum)
	wantSums(t, startOn(t, []int{0, 0}, "198.18.0.1:29400", nil, renamed...).Ends(0), 2, 2)
}

func TestIPv6Only(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	for host := range 2 {
		testkit.ShellOn(t, host, fmt.Sprintf("ip -4 addr flush dev eth0; ip -4 addr flush dev lo; ip addr add fd00::%d/64 dev eth0 nodad", host+1))
	}
	wantSums(t, startOn(t, twoByTwo, "[fd00::1]:29400", nil, sum...).Ends(0), 2, 2, 2, 2)
	wantSums(t, startOn(t, twoByTwo, "[fd00::1]:29400", with("HIER_IFACE=fd00::/64"), sum...).Ends(0), 2, 2, 2, 2)
	wantSums(t, testkit.MustRun(t, nil, run(t, "--layout", "2,1", sum)...), 2, 2, 1)
}

// Test hosts are containers: they run under one kernel, each with a network of its own.
func TestContainersShareMemoryThroughAFolder(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	output := startOn(t, []int{0, 1}, "node0:29400", with("HIER_LOG=info"), sum...).Ends(0)
	wantSums(t, output, 1, 1)
	testkit.Contains(t, output, "ranks 0 and 1 run under one kernel", "HIER_SOCKET_DIR")
	testkit.Contains(t, startOn(t, []int{0, 1}, "node0:29400", nil, hiercoll(t), "doctor").Ends(0), "warn  containers", "HIER_SOCKET_DIR")
	wantSums(t, startOn(t, twoByTwo, "node0:29400", with("HIER_SOCKET_DIR="+testkit.SocketDir(t)), sum...).Ends(0), 4, 4, 4, 4)
}

func TestRanksInTheirOwnPIDNamespaces(t *testing.T) {
	if !testkit.InNetlab(t, 1, "none") {
		return
	}
	// No rank can see another, let alone trace it.
	confined := with("unshare", "--pid", "--ipc", "--kill-child", "--mount-proc", "setpriv", "--bounding-set=-all", sum, "-hold")
	ranks := startOn(t, []int{0, 0, 0}, "node0:29400", nil, confined...)
	for rank, p := range ranks {
		p.Await(fmt.Sprintf("rank %d of 3 has the sums, among 3 on its node; pid 1\n", rank))
	}
	ranks[1].Kill()
	testkit.Job{ranks[0], ranks[2]}.Ends(1, "rank 1: peer failed")
}

func TestAnotherUserNeedsTheToken(t *testing.T) {
	if !testkit.InNetlab(t, 1, "none") {
		return
	}
	// The capability lets it reach the test's binary.
	nobody := with("setpriv", "--reuid=65534", "--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search", sum)
	root := testkit.Start(t, byHand(0, 2, "@job", "HIER_TOKEN="), sum...)
	testkit.Start(t, byHand(1, 2, "@job", "HIER_TOKEN="), nobody...).Ends(1, "belongs to user 0", "HIER_TOKEN")
	wantSums(t, testkit.Job{root, testkit.Start(t, byHand(1, 2, "@job", "HIER_TOKEN="), sum...)}.Ends(0), 2, 2)
	wantSums(t, testkit.Job{testkit.Start(t, byHand(0, 2, "@job"), sum...), testkit.Start(t, byHand(1, 2, "@job"), nobody...)}.Ends(0), 1, 1)
}

func TestAnOpenPortWithNoTokenIsAWarning(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	wantSums(t, startOn(t, []int{0, 1}, "node0:29400", with("HIER_TOKEN=", "HOME="+t.TempDir()), sum...).Ends(0), 1, 1)
}

func TestDoctorFindsAFirewall(t *testing.T) {
	if !testkit.InNetlab(t, 4, "none") {
		return
	}
	testkit.NeedProgram(t, "nft", "nftables")
	doctor := func() testkit.Job {
		return startOn(t, []int{0, 1, 2, 3}, "node0:29400", nil, hiercoll(t), "doctor")
	}
	testkit.Contains(t, doctor().Ends(0), "each of 4 nodes reaches every other", "Gbit/s")
	for _, from := range []string{"198.18.0.2", "198.18.0.3"} {
		testkit.Heal(t, 3)
		testkit.Filter(t, 3, "ip saddr "+from+" tcp flags syn reject with tcp reset")
		doctor()[0].Ends(1, "  fail  ", "firewall")
	}
}

func TestTooManyRanksForRankZerosFiles(t *testing.T) {
	addr := freeAddr(t)
	ranks := testkit.Job{testkit.Start(t, byHand(0, 40, addr), limitFiles(32)...)}
	ranks[0].Signal(syscall.SIGSTOP) // so that it stays until all are on their way
	for rank := 1; rank < 40; rank++ {
		ranks = append(ranks, testkit.Start(t, byHand(rank, 40, addr, "HIER_TIMEOUT=60s"), sum...))
	}
	ranks[0].Signal(syscall.SIGCONT)
	ranks.Ends(1, "limit is 32 open files", "needs 72")
}

func TestRunOnATerminal(t *testing.T) {
	script := testkit.NeedProgram(t, "script", "bsdutils")
	onTerminal := func(line string) string {
		return testkit.MustRun(t, with("SHELL=/bin/sh"), "sh", "-c", `echo typed | "$@"`, "sh", script, "-qec", line, "/dev/null")
	}
	testkit.Contains(t, onTerminal(hiercoll(t)+" run -n 2 --tag head -1"), "[0] typed")
	testkit.Contains(t, onTerminal("set -m; "+hiercoll(t)+" run -n 1 sh -c 'sleep 0.2; echo not stopped' & wait $!"), "not stopped")
}
