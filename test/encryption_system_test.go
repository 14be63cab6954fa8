//go:build system

package test

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// telltales are what a capture must not hold: a pattern for each kind of call, and fields of the control plane's messages.
var telltales = []string{"a small Allreduce", "a large Allreduce", "a large Bcast", "a short Send", "a long Send", "after Shrink", "after Grow", `"Peers"`, `"Purpose"`, `"Leaving"`}

// sniffer reads its host's packets until SIGUSR1, and prints the telltales in them.
var sniffer = testkit.Register("sniffer", func(context.Context, []string) error {
	everyProtocol := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, syscall.ETH_P_ALL))
	fd, err := syscall.Socket(syscall.AF_PACKET, syscall.SOCK_RAW, int(everyProtocol))
	if err == nil {
		err = syscall.SetsockoptInt(fd, syscall.SOL_SOCKET, syscall.SO_RCVBUFFORCE, 256<<20) // room for the whole job, whose probe of the link sends and receives up to 80 MB
	}
	if err != nil {
		return err
	}
	awaitSignal("listening")
	var capture []byte
	for packet := make([]byte, 128<<10); ; {
		n, _, err := syscall.Recvfrom(fd, packet, syscall.MSG_DONTWAIT)
		if err != nil {
			break
		}
		capture = append(capture, packet[:n]...)
	}
	fmt.Println("captured:", len(capture))
	for _, telltale := range telltales {
		if bytes.Contains(capture, []byte(telltale)) {
			fmt.Println("seen:", telltale)
		}
	}
	return nil
})

func awaitSignal(announcement string) {
	told := testkit.Notify(syscall.SIGUSR1)
	fmt.Println(announcement)
	<-told
}

var patternRank = testkit.Register("pattern", func(ctx context.Context, settings []string) error {
	c, err := initWith(ctx, settings)
	if err != nil {
		return err
	}
	allreduce := func(pattern string, copies int) error {
		data := bytes.Repeat([]byte(pattern), copies)
		return hier.Allreduce(ctx, c, data, data, hier.Max)
	}
	send := func(pattern string, copies int) error {
		data := bytes.Repeat([]byte(pattern), copies)
		return hier.SendRecv(ctx, c, make([]byte, len(data)), (c.Rank()+2)%3, data, (c.Rank()+1)%3, 0)
	}
	if c.Size() == 3 {
		err = errors.Join(allreduce("a small Allreduce", 1), allreduce("a large Allreduce", 30_000),
			hier.Bcast(ctx, c, bytes.Repeat([]byte("a large Bcast"), 30_000), 1), send("a short Send", 1), send("a long Send", 30_000))
		if err == nil {
			c, err = c.Shrink(ctx)
		}
		if err == nil {
			err = allreduce("after Shrink", 1)
		}
		fmt.Println("shrunk")
	}
	for err == nil && c.Size() == 3 {
		c, err = c.Grow(ctx)
		time.Sleep(10 * time.Millisecond)
	}
	if err != nil {
		return err
	}
	return errors.Join(allreduce("after Grow", 1), c.Close())
})

func TestACaptureHoldsNoPattern(t *testing.T) {
	if !testkit.InNetlab(t, 3, "none") {
		return
	}
	for name, settings := range whoAsks {
		var sniffers testkit.Job
		for node := range 3 {
			sniffers = append(sniffers, testkit.Start(t, nil, testkit.On(node, nil, sniffer...)...))
		}
		sniffers.Await("listening")
		env := []string{"HIER_JOIN=node0:19999", "HIER_TOKEN=" + rand.Text(), "HIER_CONNECTIONS=2"}
		ranks := startOnHosts(t, []int{0, 1, 2}, env, slices.Concat(patternRank, settings)...)
		ranks.Await("shrunk")
		append(ranks, testkit.Start(t, append(env, "HIER_RANK=new"), testkit.On(1, nil, patternRank...)...)).Ends(0)
		sniffers.Signal(syscall.SIGUSR1)
		seen := sniffers.Ends(testkit.AnyStatus)
		for _, p := range sniffers {
			if captured, _ := strconv.Atoi(field(p.Output(), "captured")); captured < 1<<20 {
				t.Errorf("%s: the capture lacks most of the job: %s", name, p.Output())
			}
		}
		if settings == nil {
			testkit.Contains(t, seen, telltales...)
		} else if strings.Contains(seen, "seen:") {
			t.Errorf("%s:\n%s", name, seen)
		}
	}
}

// flippedRank opens its links and waits. Then rank 0 sends one packet to rank 1, on the kind of link that is named.
var flippedRank = inWorld("flipped", func(ctx context.Context, c *hier.Comm, args []string) error {
	data, other := make([]byte, 1000), 1-c.Rank()
	if err := errors.Join(hier.SendRecv(ctx, c, make([]byte, 1), other, data[:1], other, 0), hier.Barrier(ctx, c)); err != nil {
		return err
	}
	switch awaitSignal("running"); {
	case args[0] == "collective":
		return printCulprit(errors.Join(hier.Allreduce(ctx, c, data, data, hier.Sum), hier.Barrier(ctx, c)))
	case c.Rank() == 1:
		return printCulprit(hier.Recv(ctx, c, data, 0, 0))
	case args[0] == "message":
		return hier.Send(ctx, c, data, 1, 0) // and its Close must not hide the cause
	}
	c.Abort(errors.New("news for the control link"))
	awaitSignal("aborted")
	return nil
})

func TestAFlippedBitNamesTheLink(t *testing.T) {
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 2, "none") {
		return
	}
	for link, witnesses := range map[string][]int{"collective": {0, 1}, "message": {1}, "control": {1}} {
		ranks := startOnHosts(t, []int{0, 1}, []string{"HIER_ENCRYPT=on"}, slices.Concat(flippedRank, []string{link})...)
		ranks.Await("running")
		which := "numgen inc mod 1000000 0" // the first
		if link == "control" {
			which = "" // each rank may have opened one, and the news takes both
		}
		testkit.Filter(t, 1, "iif eth0 meta l4proto tcp meta length > 200 "+which+" @th,800,16 set @th,800,16 ^ 1")
		ranks.Signal(syscall.SIGUSR1)
		for _, rank := range witnesses {
			ranks[rank].Ends(testkit.AnyStatus, "on the link from rank 0 (", "on node0) to rank 1 (", "on node1), its data was changed on the way", "culprit: 0")
		}
		testkit.Heal(t, 1)
	}
}
