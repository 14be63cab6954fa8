//go:build system && linux

package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// Rank 1 stops itself in the middle of a transfer, and is continued by the test.
var stoppedReceiver = guestRank("stopped", func(ctx context.Context, c *hier.Comm, _ []string) error {
	if c.Rank() == 1 {
		time.AfterFunc(100*time.Millisecond, func() {
			fmt.Println("stopping")
			_ = syscall.Kill(os.Getpid(), syscall.SIGSTOP)
		})
	}
	for range 4 {
		if err := checkedCall(ctx, c, call.Bcast, 8<<20); err != nil {
			return err
		}
	}
	return nil
})

func TestGuestSlowReceiver(t *testing.T) {
	needGuest(t)
	ranks := testkit.StartRanks(t, "1,1", []string{"HIER_NET=verbs"}, stoppedReceiver...)
	ticks := func() int {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/stat", ranks[0].Process.Pid))
		fields := strings.Fields(string(stat))
		return sumOf("="+fields[13]+"="+fields[14], "=")
	}
	ranks[1].Await("stopping")
	time.Sleep(time.Second)
	before := ticks()
	time.Sleep(2 * time.Second)
	if used := ticks() - before; used > 60 || ranks[0].HasEnded() {
		t.Errorf("the sender used %d0 ms of CPU in 2 s of waiting, and printed:\n%s", used, ranks[0].Output())
	}
	ranks[1].Signal(syscall.SIGCONT)
	ranks.Ends(0)
	if count := deviceCount(t, "rxe0", "send_rnr_err"); count > 0 {
		t.Errorf("%d sends found no receive posted", count)
	}
}

var endlessAllreduce = guestRank("endless", func(ctx context.Context, c *hier.Comm, _ []string) error {
	buffer := make([]float32, 1<<20)
	for {
		err := hier.Allreduce(ctx, c, buffer, buffer, hier.Sum)
		if culprit, ok := errors.AsType[*hier.RankError](err); ok && errors.Is(err, hier.ErrPeerFailed) {
			fmt.Printf("ErrPeerFailed of rank %d\n", culprit.Rank)
		}
		if err != nil {
			return err
		}
		fmt.Println("under way on", transportUsed(c))
	}
})

func TestGuestKilledRank(t *testing.T) {
	needGuest(t)
	said := map[string]string{}
	for _, net := range []string{"tcp", "verbs"} {
		ranks := testkit.StartRanks(t, "2,1,1", []string{"HIER_NET=" + net}, endlessAllreduce...)
		ranks[3].Await("under way on " + net)
		time.Sleep(50 * time.Millisecond)
		killed, slowest := time.Now(), time.Duration(0)
		ranks[3].Kill()
		for _, p := range ranks[:3] {
			p.Ends(testkit.AnyStatus, "ErrPeerFailed of rank 3")
			_, text, _ := strings.Cut(p.Output(), "error: ")
			said[net] += regexp.MustCompile(`pid \d+`).ReplaceAllString(text, "pid N")
			slowest = max(slowest, p.Ended.Sub(killed))
		}
		// A queue pair takes over 30 s to give up by itself.
		if t.Logf("over %s, the last rank ended %v after the kill", net, slowest); slowest > 6*time.Second {
			t.Error("that is too long")
		}
	}
	if said["tcp"] != said["verbs"] {
		t.Errorf("the errors differ: %q", said)
	}
}

// The port loses its carrier, which packets to its own address do not need, and then that address. Both processes and TCP live on.
func TestGuestFailedQueuePair(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	ranks := testkit.StartRanks(t, "1,1", []string{"HIER_IFACE=rxe1:1"}, endlessAllreduce...)
	ranks[0].Await("under way on verbs")
	testkit.MustRun(t, nil, "ip", "link", "set", "second1", "down")
	ranks.Await("the RDMA port rxe1:1 went down")
	testkit.MustRun(t, nil, "ip", "address", "flush", "dev", "second0")
	ranks.Ends(testkit.AnyStatus, "ErrPeerFailed", "the queue pair on rxe1:1 failed", "the device has reported: port error")
}

// Without its local route, the port's own address is sought by ARP, which nobody answers.
func TestGuestSurvivesAnAddressThatIsResolvedLate(t *testing.T) {
	needGuest(t)
	addSecondDevice(t)
	route := strings.Fields("local 198.51.100.1 dev second0 table local")
	testkit.MustRun(t, nil, append([]string{"ip", "route", "delete"}, route...)...)
	ranks := testkit.StartRanks(t, "1,1", []string{"HIER_NET=verbs", "HIER_RDMA_PORTS=rxe1", "HIER_LOG=info"}, oneAllreduce...)
	ranks[0].Await("ibv_modify_qp: connection timed out; it tries again")
	testkit.MustRun(t, nil, append([]string{"ip", "route", "add"}, route...)...)
	ranks.Ends(0)
}

var mismatchOverVerbs = guestRank("mismatch", func(ctx context.Context, c *hier.Comm, _ []string) error {
	for _, counts := range [][3]int{{10_000, 10_000, 1}, {1, 1, 10_000}, {9000, 10_000, 9000}, {1 << 20, 1 << 20, 0}} {
		child, err := c.Dup(ctx)
		if err != nil {
			return err
		}
		buffer := make([]float32, counts[c.Rank()])
		if err := hier.Allreduce(ctx, child, buffer, buffer, hier.Sum); !errors.Is(err, hier.ErrMismatch) {
			return errors.Join(fmt.Errorf("counts of %v gave no ErrMismatch", counts), err)
		}
		child.Close()
	}
	return nil
})

func TestGuestMismatch(t *testing.T) {
	needGuest(t)
	runGuestJob(t, "1,1,1", []string{"HIER_NET=verbs"}, mismatchOverVerbs...)
}

var forkingRank = guestRank("fork", func(ctx context.Context, c *hier.Comm, _ []string) error {
	for range 3 {
		child, err := forkSleeper()
		if err != nil {
			return err
		}
		// While the child lives, writing to a private page would move it from under the device.
		err = errors.Join(checkedCall(ctx, c, call.Allreduce, 2<<20), checkedCall(ctx, c, call.Allreduce, 8000))
		files, listErr := exec.Command("ls", "-l", "/proc/self/fd/").Output()
		if strings.Contains(string(files), "infiniband") {
			listErr = fmt.Errorf("a started program inherits the device:\n%s", files)
		}
		if err := errors.Join(err, listErr, syscall.Kill(child, syscall.SIGKILL)); err != nil {
			return err
		}
	}
	return nil
})

// The forked child keeps the dead rank's queue pair and socket open.
var dyingParent = guestRank("orphan", func(ctx context.Context, c *hier.Comm, _ []string) error {
	if err := checkedCall(ctx, c, call.Allreduce, 1<<20); err != nil {
		return err
	}
	if c.Rank() == 2 {
		child, _ := forkSleeper()
		fmt.Println("forked", child)
		_ = syscall.Kill(os.Getpid(), syscall.SIGKILL)
	}
	return checkedCall(ctx, c, call.Allreduce, 1<<20)
})

func TestGuestFork(t *testing.T) {
	needGuest(t)
	runGuestJob(t, "2,1", []string{"HIER_NET=verbs"}, forkingRank...)

	ranks := testkit.StartRanks(t, "1,2", []string{"HIER_NET=verbs"}, dyingParent...)
	ranks[2].Await("forked")
	if child := sumOf(ranks[2].Output(), "forked"); child > 0 {
		defer func() { _ = syscall.Kill(child, syscall.SIGKILL) }()
	}
	ranks[:2].Ends(testkit.AnyStatus, "rank 2: peer failed: its process")
}

// heldByProcess describes what the kernel holds for this process.
func heldByProcess() string {
	status, _ := os.ReadFile("/proc/self/status")
	maps, _ := os.ReadFile("/proc/self/maps")
	files, _ := os.ReadDir("/proc/self/fd")
	return fmt.Sprintf("pinned %d KiB, %d shared mappings, %d descriptors", sumOf(string(status), "VmPin:"), strings.Count(string(maps), " rw-s "), len(files))
}

// heldByAll adds the device's own count of its resources, taken while no rank changes it.
func heldByAll(ctx context.Context, c *hier.Comm) (string, error) {
	arrived := hier.Barrier(ctx, c)
	resources, err := exec.Command("rdma", "resource", "show", "rxe0").Output()
	held := strings.TrimSpace(string(resources)) + ", " + heldByProcess()
	return held, errors.Join(arrived, err, hier.Barrier(ctx, c))
}

var dupAndClose = guestRank("dup", func(ctx context.Context, c *hier.Comm, _ []string) error {
	before, err := heldByAll(ctx, c)
	for round := 0; round < 40 && err == nil; round++ {
		var child *hier.Comm
		if child, err = c.Dup(ctx); err == nil {
			err = errors.Join(checkedCall(ctx, child, call.Allreduce, 400), child.Close())
		}
	}
	if err != nil {
		return err
	}
	after, err := heldByAll(ctx, c)
	if err := errors.Join(err, c.Close()); err != nil || after != before {
		return errors.Join(fmt.Errorf("before: %s\nafter: %s", before, after), err)
	}
	fmt.Printf("before and after: %s\nclosed: %s\n", before, heldByProcess())
	return nil
})

func TestGuestDupAndCloseLeaveNothing(t *testing.T) {
	needGuest(t)
	output := runGuestJob(t, "1,1", []string{"HIER_NET=verbs"}, dupAndClose...)
	t.Log(output)
	testkit.Contains(t, output, " qp 3 ", " mr 8 ") // the two ranks' worlds, and the kernel's own queue pair
	if strings.Count(output, "closed: pinned 0 KiB, 0 shared mappings") != 2 {
		t.Error("something is left after the world is closed")
	}
}
