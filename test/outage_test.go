//go:build system

package test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// firstUseRank is told when to make the calls for which its connections do not exist yet.
var firstUseRank = asRank("first use", func(ctx context.Context, c *hier.Comm, args []string) error {
	awaitSignal("running")
	data, other := slices.Repeat([]int{c.Rank()}, 100_000), (c.Rank()+c.Size()/2)%c.Size()
	got := make([]int, len(data))
	var err error
	switch args[0] {
	case "Dup":
		c, err = c.Dup(ctx)
	case "Shrink":
		var dup *hier.Comm
		if dup, err = c.Dup(ctx); err == nil {
			awaitSignal("duplicated")
			c, err = dup.Shrink(ctx)
		}
	}
	if err == nil {
		err = hier.SendRecv(ctx, c, got, other, data, other, 0)
	}
	if err == nil && (got[len(got)-1] != other || c.Size() != 4) {
		return errors.New("WRONG")
	}
	return err
})

// The timeouts are the defaults, and the outage is longer than any that a connection or a dial would bear by itself.
func TestAnOutageIsWarnedOfAndWaitedOut(t *testing.T) {
	for _, during := range []string{"SendRecv", "Dup", "Shrink"} {
		t.Run(during, func(t *testing.T) {
			if t.Parallel(); !testkit.InNetlab(t, 2, "none") {
				return
			}
			ranks := startOnHosts(t, []int{0, 0, 1, 1}, nil, append(firstUseRank[:3:3], during)...)
			if ranks.Await("running"); during == "Shrink" {
				ranks.Signal(syscall.SIGUSR1)
				ranks.Await("duplicated")
			}
			drop(t, 1, "")
			cut := time.Now()
			ranks.Signal(syscall.SIGUSR1)
			ranks[0].Await("the link from host node0 to host node1 (ranks 2, 3) has been silent")
			t.Logf("the warning came after %v", time.Since(cut).Round(time.Second))
			time.Sleep(28*time.Second - time.Since(cut))
			testkit.Heal(t, 1)
			ranks.Ends(0)
		})
	}
}

// lastWordsRank 0 sends more than the stopped rank 1 has room for, and closes.
var lastWordsRank = inWorld("last words", func(ctx context.Context, c *hier.Comm, _ []string) error {
	data := make([]byte, 60_000)
	pass := func(messages int) (err error) {
		for i := 0; i < messages && err == nil; i++ {
			if data[0] = byte(i); c.Rank() == 0 {
				err = hier.Send(ctx, c, data, 1, 0)
			} else if err = hier.Recv(ctx, c, data, 0, 0); data[0] != byte(i) {
				return errors.New("WRONG")
			}
		}
		return err
	}
	err := errors.Join(pass(1), hier.Barrier(ctx, c))
	awaitSignal("running")
	err = errors.Join(err, pass(4))
	fmt.Println("passed:", err)
	return errors.Join(err, c.Close())
})

func TestCloseWaitsUntilItsMessagesHaveArrivedOrSaysSo(t *testing.T) {
	if t.Parallel(); !testkit.InNetlab(t, 2, "none") {
		return
	}
	// The kernel now drops the data of a closed socket within seconds, and not minutes.
	testkit.ShellOn(t, 0, "echo 1 >/proc/sys/net/ipv4/tcp_orphan_retries; echo 4096 1000000 1000000 >/proc/sys/net/ipv4/tcp_wmem")
	testkit.ShellOn(t, 1, "echo 4096 65536 65536 >/proc/sys/net/ipv4/tcp_rmem")
	for _, timeout := range []string{"10m", "3s"} {
		ranks := startOnHosts(t, []int{0, 1}, []string{"HIER_TIMEOUT=" + timeout}, lastWordsRank...)
		ranks.Await("running")
		ranks[1].Signal(syscall.SIGSTOP)
		ranks.Signal(syscall.SIGUSR1)
		if ranks[0].Await("passed: <nil>"); timeout == "3s" {
			ranks[0].Ends(testkit.AnyStatus, "error: hier: Close: rank 1: timed out", "bytes that have not reached rank 1")
			continue
		}
		if time.Sleep(3 * time.Second); ranks[0].HasEnded() {
			t.Errorf("Close has returned while its messages were with the kernel:\n%s", ranks[0].Output())
		}
		ranks[1].Signal(syscall.SIGCONT)
		ranks.Ends(0)
	}
}

var stoppingRank = withTimeout("stopping", 3*time.Second, func(ctx context.Context, c *hier.Comm) error {
	if c.Rank() == c.Size()-1 {
		stopSelf()
	}
	return hier.Barrier(ctx, c)
})

// A short queue fills as a long one does in a large job.
func TestAStoppedRankWithAFullQueueIsStillOnlyStopped(t *testing.T) {
	if t.Parallel(); !testkit.InNetlab(t, 3, "none") {
		return
	}
	testkit.ShellOn(t, 2, "echo 1 >/proc/sys/net/core/somaxconn")
	ranks := startOnHosts(t, []int{0, 0, 1, 1, 2}, nil, stoppingRank...)
	ranks[:4].Ends(testkit.AnyStatus, "rank 4: timed out", "did not answer, though its host does")
}

// Each host gets an address of the internet's documentation ranges, in a subnet of its own or in a common one.
func TestOnlyTrafficThatLeavesPrivateNetworksIsEncrypted(t *testing.T) {
	if t.Parallel(); !testkit.InNetlab(t, 3, "none") {
		return
	}
	for node := range 3 {
		testkit.ShellOn(t, node, fmt.Sprintf("ip addr add 192.0.2.%[1]d/32 dev eth0; ip route add 192.0.2.0/24 dev eth0 src 192.0.2.%[1]d; ip addr add 203.0.113.%[1]d/24 dev eth0", 1+node))
	}
	for i, k := range []struct {
		root, encrypt string
		isSeen        bool
	}{{"192.0.2.1", "", false}, {"192.0.2.1", "off", true}, {"203.0.113.1", "", true}, {"198.18.0.1", "", true}} {
		capture := testkit.Start(t, nil, testkit.On(1, nil, sniffer...)...)
		capture.Await("listening")
		env := []string{fmt.Sprintf("HIER_ADDR=%s:%d", k.root, 19000+i), "HIER_ENCRYPT=" + k.encrypt, "HIER_TOKEN=", "HOME=" + t.TempDir()}
		ranks := startOnHosts(t, []int{0, 1, 2}, env, patternRank...)
		ranks.Await("shrunk")
		ranks.Signal(syscall.SIGKILL)
		capture.Signal(syscall.SIGUSR1)
		if seen := capture.Ends(testkit.AnyStatus); strings.Contains(seen, "seen:") != k.isSeen || len(field(seen, "captured")) < 7 {
			t.Errorf("%+v:\n%s", k, seen)
		}
	}
}

// workerRank 2 closes when it is told to. The others go on with messages until they are.
var workerRank = asRank("worker", func(ctx context.Context, c *hier.Comm, _ []string) (err error) {
	if c.Rank() == 2 {
		awaitSignal("running")
		return nil
	}
	exchange := func() error { return hier.SendRecv(ctx, c, []int{0}, 1-c.Rank(), []int{0}, 1-c.Rank(), 0) }
	err = exchange()
	awaitSignal("running")
	return errors.Join(err, exchange())
})

func TestARankThatClosesDuringAnOutageIsNotTakenForItsHost(t *testing.T) {
	if t.Parallel(); !testkit.InNetlab(t, 2, "none") {
		return
	}
	ranks := startOnHosts(t, []int{0, 1, 1}, []string{"HIER_TIMEOUT=4s", "HIER_HOST_TIMEOUT=15s"}, workerRank...)
	ranks.Await("running")
	drop(t, 0, "")
	drop(t, 1, "")
	ranks[0].Await("has been silent")
	ranks[2].Signal(syscall.SIGUSR1)
	ranks[2].Wait()
	testkit.Heal(t, 0, 1)
	time.Sleep(15 * time.Second)
	ranks.Signal(syscall.SIGUSR1)
	ranks.Ends(0)
}

func TestCloseReportsAFailureThatNoCallHas(t *testing.T) {
	if t.Parallel(); !testkit.InNetlab(t, 3, "none") {
		return
	}
	ranks := startOnHosts(t, []int{0, 1, 2}, impatient, unheardRank...)
	ranks.Await("running")
	drop(t, 1, from(0))
	ranks[0].Signal(syscall.SIGUSR1)
	ranks[0].Ends(testkit.AnyStatus, "sent: <nil>", "hier: Close: ", "the link between two hosts is cut")
}

// unheardRank 0 sends a message into a cut link, and closes once that has failed the communicator.
var unheardRank = asRank("unheard", func(ctx context.Context, c *hier.Comm, _ []string) error {
	err := hier.SendRecv(ctx, c, []int{0}, (c.Rank()+2)%3, []int{0}, (c.Rank()+1)%3, 0)
	awaitSignal("running")
	fmt.Println("sent:", errors.Join(err, hier.Send(ctx, c, []int{0}, 1, 0)))
	for !(*comm.Comm)(c).Failures().Revoked() {
		time.Sleep(10 * time.Millisecond)
	}
	return nil
})
