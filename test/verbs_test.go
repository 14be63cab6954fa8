//go:build system && linux

package test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/testing/bind"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// The tests named TestGuest... run in the virtual machine of scripts/rdma-vm, on its Soft-RoCE device.
func needGuest(t *testing.T) {
	if os.Getenv("RDMA_VM") == "" {
		t.Skip("it runs under scripts/rdma-vm: see .ci/suites/verbs")
	}
	// Emulating costs by the packet. Multicast reaches the link's far end too, and Soft-RoCE repeats for ever what that refuses.
	for _, end := range []string{"roce0", "roce1"} {
		testkit.WriteFile(t, "/sys/class/net/"+end+"/mtu", "9000")
	}
}

// guestRank registers a program that runs body on the world.
func guestRank(name string, body rankBody) []string {
	return inWorld("verbs-"+name, func(ctx context.Context, c *hier.Comm, args []string) error {
		err := body(ctx, c, args)
		if err != nil {
			c.Abort(err)
		}
		return errors.Join(err, c.Close())
	})
}

// runGuestJob runs a job that has to succeed, and returns what its ranks print.
func runGuestJob(t *testing.T, layout string, env []string, command ...string) string {
	t.Helper()
	return testkit.StartRanks(t, layout, env, command...).Ends(0)
}

// A rank keeps its buffers, since page faults are slow to emulate. Each call has other values.
var (
	guestDst, guestSrc []byte
	guestCalls         uint64
)

// checkedCall makes a call whose longer buffer has about so many bytes, and checks the result.
func checkedCall(ctx context.Context, c *hier.Comm, kind call.Kind, bytes int) error {
	s := call.Signature{Kind: kind, Type: kernel.Int32, Count: int64(bytes / 4 / kind.Blocks(c.Size()))}
	if kind.Rooted() {
		s.Root = int16(bytes / 4 % c.Size())
	}
	want := oracle.Case{Signature: s, Size: c.Size(), Seed: guestCalls}
	guestCalls++
	dstBytes, srcBytes := want.Lengths()
	guestDst, guestSrc = slices.Grow(guestDst, dstBytes), slices.Grow(guestSrc, srcBytes)
	dst, src := guestDst[:dstBytes], guestSrc[:srcBytes]
	if want.Filler(c.Rank())(src); kind == call.Bcast {
		dst = src
	}
	if err := bind.Call(ctx, c, s, dst, src)(); err != nil {
		return err
	}
	if wrong := want.Wrong(c.Rank(), dst); wrong > 0 {
		return fmt.Errorf("%v: %d elements are wrong", s, wrong)
	}
	return nil
}

func transportUsed(c *hier.Comm) string {
	e, err := c.Explain(hier.Call{Collective: "allreduce", Count: 1 << 20})
	if err != nil {
		return err.Error()
	}
	return e.Transport.Name + ": " + e.Transport.Why
}

// sumOf adds up the numbers that follow a label in text.
func sumOf(text, label string) (sum int) {
	for _, match := range testkit.Matches(regexp.QuoteMeta(label)+`\s*(\d+)`, text) {
		n, _ := strconv.Atoi(match) // they are digits
		sum += n
	}
	return sum
}

func sysfsCount(t *testing.T, path string) int {
	t.Helper()
	return sumOf("="+testkit.ReadFile(t, path), "=")
}

// deviceCount reads one of a device's own counters, fresh.
func deviceCount(t *testing.T, device, counter string) int {
	t.Helper()
	dir := "/sys/class/infiniband/" + device + "/ports/1/hw_counters/"
	testkit.WriteFile(t, dir+"lifespan", "0")
	return sysfsCount(t, dir+counter)
}

var everyCollectiveOverVerbs = guestRank("collectives", func(ctx context.Context, c *hier.Comm, _ []string) error {
	guestDst, guestSrc = make([]byte, 0, 32<<20), make([]byte, 0, 32<<20)
	for _, kind := range call.Kinds(call.Pipelined) {
		for _, bytes := range []int{0, 20, 3000, 100_004, 1_300_008, 32 << 20} {
			if err := errors.Join(checkedCall(ctx, c, kind, bytes), hier.Barrier(ctx, c)); err != nil {
				return err
			}
		}
	}
	fmt.Println(transportUsed(c), "sent", c.Stats().BytesSent)
	return nil
})

func TestGuestEveryCollective(t *testing.T) {
	needGuest(t)
	const mtu, loopback = 4096, "/sys/class/net/lo/statistics/tx_bytes"
	for _, layout := range []string{"1,1", "2,1", "2,2,1"} {
		packets, overTCP := deviceCount(t, "rxe0", "rcvd_pkts"), sysfsCount(t, loopback)
		output := runGuestJob(t, layout, nil, everyCollectiveOverVerbs...)
		packets, overTCP = deviceCount(t, "rxe0", "rcvd_pkts")-packets, sysfsCount(t, loopback)-overTCP
		sent := sumOf(output, "sent")
		t.Logf("%s: the ranks sent %d MiB; the device counted %d packets of up to %d bytes, and TCP %d KiB", layout, sent>>20, packets, mtu, overTCP>>10)
		testkit.Contains(t, output, "verbs: every node has an active RDMA port")
		if sent < 128<<20 || packets < sent/mtu || overTCP > 1<<20 {
			t.Errorf("%s: the data did not go through the device", layout)
		}
	}
}

var everyAlgorithmOverVerbs = guestRank("algorithms", func(ctx context.Context, c *hier.Comm, _ []string) error {
	try := func(kind call.Kind, option hier.Option) error {
		child, err := c.Dup(ctx, option)
		if err != nil {
			return err
		}
		defer child.Close()
		if used := transportUsed(child); !strings.HasPrefix(used, "verbs") {
			return errors.New(used)
		}
		return errors.Join(checkedCall(ctx, child, kind, 40), checkedCall(ctx, child, kind, 300_004))
	}
	for _, kind := range call.Kinds(call.Pipelined) {
		for _, algorithm := range inter.Algorithms(kind) {
			if err := try(kind, hier.WithAlgorithm(kind.String(), algorithm.Name)); err != nil {
				return fmt.Errorf("%s: %w", algorithm.Name, err)
			}
		}
	}
	return errors.Join(try(call.Allreduce, hier.WithSharedMemory(false)), try(call.Allreduce, hier.WithLeaders(3)),
		try(call.Allreduce, hier.WithSetting("HIER_REPRODUCIBLE", "on")))
})

func TestGuestEveryAlgorithm(t *testing.T) {
	needGuest(t)
	runGuestJob(t, "2,1,1", []string{"HIER_NET=verbs"}, everyAlgorithmOverVerbs...)
}

var sizedAllreduce = guestRank("sized", func(ctx context.Context, c *hier.Comm, args []string) error {
	fmt.Println(transportUsed(c))
	return checkedCall(ctx, c, call.Allreduce, sumOf(args[0], "bytes="))
})

var multicastOverVerbs = guestRank("multicast", func(ctx context.Context, c *hier.Comm, _ []string) error {
	for _, bytes := range []int{20, 3000, 100_004, 1_300_008, 1_300_012} {
		if err := checkedCall(ctx, c, call.Bcast, bytes); err != nil {
			return err
		}
	}
	e, err := c.Explain(hier.Call{Collective: "bcast", Count: 1 << 20})
	fmt.Println(e, "total", c.Stats().BytesSent)
	return err
})

func TestGuestMulticast(t *testing.T) {
	needGuest(t)
	const loopback = "/sys/class/net/lo/statistics/tx_bytes"
	packets, overTCP := deviceCount(t, "rxe0", "sent_pkts"), sysfsCount(t, loopback)
	output := runGuestJob(t, "2,1,1", []string{"HIER_NET=verbs", "HIER_BCAST=multicast"}, multicastOverVerbs...)
	packets, overTCP = deviceCount(t, "rxe0", "sent_pkts")-packets, sysfsCount(t, loopback)-overTCP
	sent := sumOf(output, "total")
	t.Logf("the ranks sent %d KiB; the device counted %d packets, and TCP %d KiB", sent>>10, packets, overTCP>>10)
	if testkit.Contains(t, output, " UD"); sent < 2<<20 || packets < sent/4096 || overTCP > sent/4 {
		t.Errorf("the data did not go through the device:\n%s", output)
	}
}
