//go:build system && linux

package test

import (
	"context"
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var oneAllreduce = append(slices.Clone(sizedAllreduce), "bytes=1048576")

// onRank returns a command that runs another, and on one rank a script first, in a mount namespace of its own.
// The rank cannot ignore its limits, though it is root.
func onRank(rank int, script string, command []string) []string {
	wrapper := fmt.Sprintf(`if [ "$HIER_RANK" = %d ]; then %s || exit; fi; exec setpriv --bounding-set -ipc_lock "$@"`, rank, script)
	return append([]string{"unshare", "--mount", "sh", "-c", wrapper, "sh"}, command...)
}

// mustFailEverywhere runs a job whose ranks must all fail, and all give the reason.
func mustFailEverywhere(t *testing.T, env, command []string, reason ...string) string {
	t.Helper()
	ranks := testkit.StartRanks(t, "1,1", env, command...)
	ranks.Ends(1, reason...)
	return ranks[1].Output()
}

// addSecondDevice gives the guest rxe1, on the interface second0, until the test ends.
func addSecondDevice(t *testing.T) {
	t.Cleanup(func() { testkit.MustRun(t, nil, "sh", "-ec", "rdma link delete rxe1; ip link delete second0") })
	testkit.MustRun(t, nil, "sh", "-ec", `ip link add second0 type veth peer name second1
		ip address add 198.51.100.1/24 dev second0; ip link set second1 up; ip link set second0 up
		rdma link add rxe1 type rxe netdev second0`)
}

const hideDevices = "mount -t tmpfs none /sys/class/infiniband"

func TestGuestSaysWhatIsMissing(t *testing.T) {
	needGuest(t)
	for name, c := range map[string]struct{ script, fallback, failure string }{
		"device":  {hideDevices, "there is no active RDMA port on the machine of rank 1", "this machine has no RDMA device"},
		"library": {"mount --bind /dev/null /usr/lib/x86_64-linux-gnu/libibverbs.so.1", "rank 1 cannot use verbs: the library", "libibverbs cannot be loaded"},
		"access":  {"mount -t tmpfs none /dev/infiniband", "rank 1 cannot use verbs: no RDMA port can be used: rxe0:1 is not offered", "let this process use /dev/infiniband"},
		"limit":   {"ulimit -l 64", "rank 1 cannot use verbs: rxe0:1: ibv_reg_mr", "the limit on locked memory is 64 KiB and this rank needs"},
	} {
		t.Run(name, func(t *testing.T) {
			command := onRank(1, c.script, oneAllreduce)
			testkit.Contains(t, runGuestJob(t, "1,1", []string{"HIER_LOG=info"}, command...), "\ntcp: "+c.fallback, "not verbs, because "+c.fallback)
			output := mustFailEverywhere(t, []string{"HIER_NET=verbs"}, command, "rank 1: ", "HIER_NET=verbs cannot run", c.failure)
			if need := sumOf(output, "this rank needs"); need > 0 {
				t.Log(output)
				runGuestJob(t, "1,1", []string{"HIER_NET=verbs"}, onRank(1, "ulimit -l "+strconv.Itoa(need), oneAllreduce)...)
			}
		})
	}
}

func TestVerbsWithoutCgo(t *testing.T) {
	binary := filepath.Join(t.TempDir(), "hiercoll")
	testkit.MustRun(t, []string{"CGO_ENABLED=0"}, "go", "build", "-o", binary, testkit.Path("cmd", "hiercoll"))
	output, status := testkit.Run(t, []string{"HIER_NET=verbs"}, binary, "bench", "barrier", "--layout", "1,1")
	if testkit.Contains(t, output, "HIER_NET=verbs cannot run", "built without cgo"); status == 0 {
		t.Error("the job did not fail")
	}
}

var splitAndExplain = guestRank("split", func(ctx context.Context, c *hier.Comm, _ []string) error {
	// Rank 4 is left out, and rank 3 has no device.
	child, err := c.Split(ctx, []int{0, 1, 0, 1, -1}[c.Rank()], 0)
	if err != nil || child == nil {
		return err
	}
	fmt.Printf("rank %d, %s\n", c.Rank(), transportUsed(child))
	return checkedCall(ctx, child, call.Allreduce, 1<<20)
})

func TestGuestEachCommunicatorChoosesForItself(t *testing.T) {
	needGuest(t)
	output := runGuestJob(t, "5x1", nil, onRank(3, hideDevices, splitAndExplain)...)
	testkit.Contains(t, output, "rank 0, verbs", "rank 1, tcp: there is no active RDMA port", "rank 2, verbs", "rank 3, tcp")
}

func TestGuestLanesSpreadOverDevices(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	for choice, want := range map[string][2]bool{"": {true, true}, "rxe1:1": {false, true}, "roce0": {true, false}} {
		packets := func() [2]int { return [2]int{deviceCount(t, "rxe0", "rcvd_pkts"), deviceCount(t, "rxe1", "rcvd_pkts")} }
		before := packets()
		runGuestJob(t, "2,1", []string{"HIER_NET=verbs", "HIER_IFACE=" + choice}, oneAllreduce...)
		if after := packets(); want != [2]bool{after[0]-before[0] > 200, after[1]-before[1] > 200} {
			t.Errorf("with HIER_IFACE=%s, the devices' counts went from %v to %v", choice, before, after)
		}
	}
}

// Soft-RoCE belongs to no NUMA node, so the ranks see a sysfs that puts rxe0 on node 1 and rxe1 on node 0.
// Of each node's three ranks, only the last is on node 1.
func TestGuestRanksOnTwoNUMANodesUseBothDevices(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	const placed = `mount -t tmpfs none /sys/class/infiniband
		for n in 0 1; do
			d=/sys/class/infiniband/rxe$n; mkdir $d; ln -s /sys/devices/virtual/infiniband/rxe$n/* $d; echo $((1 - n)) >$d/numa_node
		done
		exec taskset -c $((HIER_RANK % 3)) "$@"`
	packets := func() [2]int { return [2]int{deviceCount(t, "rxe0", "rcvd_pkts"), deviceCount(t, "rxe1", "rcvd_pkts")} }
	before := packets()
	ranks := testkit.StartRanks(t, "3,3", []string{"HIER_LEADERS=2", "HIER_LOG=info"}, append([]string{"unshare", "--mount", "sh", "-ec", placed, "sh"}, oneAllreduce...)...)
	for rank, p := range ranks {
		status, want := p.Wait(), []string{"rxe1", "", "rxe0"}[rank%3]
		if got := regexp.MustCompile(`rxe\d`).FindString(p.Output()); status != 0 || got != want {
			t.Errorf("rank %d uses the device %q, not %q:\n%s", rank, got, want, p.Output())
		}
	}
	// Each lane carries 1 MiB, in packets of up to 4 KiB.
	if after := packets(); min(after[0]-before[0], after[1]-before[1]) < 256 {
		t.Errorf("the devices' counts went from %v to %v", before, after)
	}
}

func TestGuestUsesTheDeviceThatHasANode(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	const onlySecond = "cp -a /dev/infiniband/uverbs1 $TMPDIR/ && mount -t tmpfs none /dev/infiniband && mv $TMPDIR/uverbs1 /dev/infiniband/"
	env := []string{"HIER_LOG=info", "HIER_RDMA_SERVICE_LEVEL=3", "HIER_RDMA_TRAFFIC_CLASS=106"}
	output := runGuestJob(t, "1,1", env, onRank(0, "export HIER_RDMA_PORTS=rxe1", onRank(1, onlySecond, oneAllreduce))...)
	if testkit.Contains(t, output, "\nverbs: "); strings.Contains(output, "rxe0") {
		t.Error(output)
	}
}

// Rank 1 has only the IPv6 port, which is the others' second choice.
func TestGuestTriesTheNextKindOfPort(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	testkit.MustRun(t, nil, "sh", "-ec", "ip -4 address flush dev second0; ip address add 2001:db8::1/64 dev second0 nodad")
	output := runGuestJob(t, "1,1", nil, onRank(1, "export HIER_RDMA_PORTS=rxe1", dupAndExplain)...)
	if strings.Count(output, "the next kind of port is tried") != 1 || strings.Count(output, "world verbs")+strings.Count(output, "child verbs") != 4 {
		t.Error(output)
	}
}

var dupAndExplain = guestRank("trial", func(ctx context.Context, c *hier.Comm, _ []string) error {
	child, err := c.Dup(ctx)
	if err != nil {
		return err
	}
	fmt.Printf("world %s\nchild %s\n", transportUsed(c), transportUsed(child))
	return checkedCall(ctx, child, call.Allreduce, 1<<20)
})

// All ports are active, but rank 2's has only a link-local IPv6 address. Rank 0 meets only silence.
func TestGuestFailedTrialFallsBack(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	testkit.MustRun(t, nil, "ip", "-4", "address", "flush", "dev", "second0")
	// The timeout is shorter than a trial's usual patience, and must not turn the fallback into a failure.
	output := runGuestJob(t, "4x1", []string{"HIER_TIMEOUT=8s", "HIER_RDMA_PORTS=rxe0"}, onRank(2, "export HIER_RDMA_PORTS=rxe1", dupAndExplain)...)
	// Rank 2 may give up before rank 1 has learnt its address, so either can be the first to object.
	why := regexp.MustCompile(`(world|child) tcp: rank [12] cannot use verbs: a trial exchange on .* different kinds of network`)
	if len(why.FindAllString(output, -1)) != 2*4 || strings.Count(output, "nodes talk over TCP, which is slower") != 1 {
		t.Error(output)
	}

	doctor := onRank(1, "export HIER_RDMA_PORTS=rxe1", []string{testkit.Build(t, "cmd/hiercoll"), "doctor"})
	testkit.Contains(t, runGuestJob(t, "1,1", []string{"HIER_RDMA_PORTS=rxe0"}, doctor...), "warn  transport", "different kinds of network", "mend: give every node a port")
}

func TestGuestCommandsShowThePorts(t *testing.T) {
	needGuest(t)
	hiercoll := testkit.Build(t, "cmd/hiercoll")
	testkit.Contains(t, testkit.MustRun(t, nil, hiercoll, "topo"), "port rxe0:1: active, Ethernet")
	testkit.Contains(t, testkit.MustRun(t, nil, hiercoll, "doctor"), "rxe0:1 is active", "verbs would use rxe0:1 (RoCE v2, GID 1, 192.0.2.1)")
	limited := append([]string{"sh", "-c", `ulimit -l 64; exec setpriv --bounding-set -ipc_lock "$@"`, "sh"}, hiercoll, "doctor")
	testkit.Contains(t, testkit.MustRun(t, nil, limited...), "nodes will talk over TCP", "the limit on locked memory is 64 KiB")
	mustFailEverywhere(t, []string{"HIER_IFACE=rxe0:2"}, oneAllreduce, "matches no interface", "the RDMA port rxe0:1")
}
