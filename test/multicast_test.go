//go:build system

package test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"regexp"
	"strconv"
	"testing"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

const toAGroup = "ip daddr 239.192.0.0/14"

var byMulticast = []string{"HIER_BCAST=multicast", "HIER_TIMEOUT=30s"}

// cutBatches has a host cut its batches into packets, as a real NIC does. A veth would pass each on whole.
func cutBatches(t *testing.T, nodes ...int) {
	for _, node := range nodes {
		testkit.ShellOn(t, node, "ip link set eth0 gso_max_segs 1")
	}
}

// onSwitch runs a script where netlab's bridge is, which is with its first process.
func onSwitch(t *testing.T, script string) string {
	return testkit.MustRun(t, nil, "nsenter", "--target", "1", "--net", "sh", "-ec", script)
}

func checkedBcast(ctx context.Context, c *hier.Comm, data *rand.ChaCha8, length, root int) error {
	want, got := make([]byte, length), make([]byte, length)
	if _, _ = data.Read(want); c.Rank() == root { // it never fails
		copy(got, want)
	}
	err := hier.Bcast(ctx, c, got, root)
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("%d bytes from rank %d arrived changed", length, root)
	}
	return err
}

// All jobs take the same lengths and roots, so their datagrams have the same numbers. The argument picks the data.
var bcastsRank = inWorld("bcasts", func(ctx context.Context, c *hier.Comm, args []string) (err error) {
	random, data := rand.New(rand.NewPCG(1, 0)), rand.NewChaCha8([32]byte{args[0][0]})
	for i := 0; i < 100 && err == nil; i++ {
		err = checkedBcast(ctx, c, data, random.IntN(4<<20>>random.IntN(12)), random.IntN(c.Size()))
	}
	return errors.Join(err, c.Close())
})

func startBcasts(t *testing.T, nodeOf []int, data string, env ...string) testkit.Job {
	return startOnHosts(t, nodeOf, append(env, byMulticast...), append(bcastsRank, data)...)
}

// mustCount fails the test unless a pattern finds a number above 0, which shows that a fault did strike.
func mustCount(t *testing.T, text, pattern string) {
	t.Helper()
	found := regexp.MustCompile(pattern + ` [1-9]\d*`).FindString(text)
	if t.Log(found); found == "" {
		t.Errorf("no %s in:\n%s", pattern, text)
	}
}

var bcastTrafficRank = inWorld("bcast traffic", func(ctx context.Context, c *hier.Comm, _ []string) error {
	before := interfaceCounter("tx_bytes")
	err := errors.Join(hier.Barrier(ctx, c), checkedBcast(ctx, c, rand.NewChaCha8([32]byte{}), trafficBytes, 2), hier.Barrier(ctx, c))
	fmt.Println("sent:", interfaceCounter("tx_bytes")-before)
	return errors.Join(err, c.Close())
})

func TestSixHostsTogetherSendOneCopyOfAMulticastBcast(t *testing.T) {
	if !testkit.InNetlab(t, 6, "1gbit") {
		return
	}
	hosts, copies := []int{0, 1, 2, 3, 4, 5}, 0.0
	cutBatches(t, hosts...) // so that every packet's headers count
	ranks := startOnHosts(t, hosts, byMulticast, bcastTrafficRank...)
	ranks.Ends(0)
	for _, p := range ranks {
		sent, _ := strconv.ParseFloat(field(p.Output(), "sent"), 64)
		copies += sent / trafficBytes
	}
	if t.Logf("all interfaces together sent %.4f copies, headers included", copies); copies < 1 || copies > 1.15 {
		t.Error("that is not within 1 to 1.15")
	}
}

func TestMulticastRepairsWhatIsLost(t *testing.T) {
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 4, "none") {
		return
	}
	cutBatches(t, 0, 1) // what the others send is lost in whole batches
	for node := range 4 {
		drop(t, node, toAGroup+" numgen random mod 100 lt 2 counter")
	}
	startBcasts(t, []int{0, 0, 1, 2, 2, 3}, "a").Ends(0)
	mustCount(t, testkit.MustRun(t, nil, "nft", "list", "ruleset"), "counter packets")
}

// Every round of the trial then misses some lane's leader.
func TestTheMulticastTrialAddsUpItsRounds(t *testing.T) {
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 2, "none") {
		return
	}
	drop(t, 1, toAGroup+" numgen inc mod 3 0")
	startBcasts(t, []int{0, 1}, "a", "HIER_LEADERS=4").Ends(0)
}

// Not every kernel has netem. So the switch sends one datagram in 16 through a slow class of htb, where the others overtake it, and sends some twice.
func TestMulticastTakesDatagramsInAnyOrder(t *testing.T) {
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 3, "none") {
		return
	}
	cutBatches(t, 0, 1, 2)
	onSwitch(t, `for port in port0 port1 port2; do
		tc qdisc add dev $port root handle 1: htb
		tc class add dev $port parent 1: classid 1:2 htb rate 20mbit
		nft "add table netdev chaos; add chain netdev chaos $port { type filter hook ingress device $port priority 0; };
			add rule netdev chaos $port `+toAGroup+` numgen random mod 16 0 meta priority set 0x10002;
			add rule netdev chaos $port `+toAGroup+` numgen random mod 16 0 counter dup to port1"
	done`)
	startBcasts(t, []int{0, 1, 2}, "a").Ends(0)
	mustCount(t, onSwitch(t, "tc -s class show dev port1"), "overlimits")
	mustCount(t, onSwitch(t, "nft list ruleset"), "counter packets")
}

func TestTwoJobsMulticastOnOneNetwork(t *testing.T) {
	if !testkit.InNetlab(t, 3, "none") {
		return
	}
	const token = "HIER_TOKEN=one secret for all of a team's jobs"
	first, second := startBcasts(t, []int{0, 1, 2}, "a", token), startBcasts(t, []int{0, 1, 2}, "b", token)
	append(first, second...).Ends(0)
}

func TestLeadersThatShareAHostHearEachOther(t *testing.T) {
	if !testkit.InNetlab(t, 2, "none") {
		return
	}
	ranks := startBcasts(t, []int{0, 0, 1, 1}, "a", "HIER_SHM=off")
	ranks.Ends(0)
	for rank, p := range ranks {
		if p.Output() != "" {
			t.Errorf("rank %d: %s", rank, p.Output())
		}
	}
}

func TestBlockedMulticastIsAnErrorThatSaysWhy(t *testing.T) {
	doctor := command(t, "doctor")
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 3, "none") {
		return
	}
	hosts := []int{0, 1, 2}
	ranks := startOnHosts(t, hosts, byMulticast, doctor...)
	ranks.Ends(0)
	testkit.Contains(t, ranks[0].Output(), "UDP datagrams reach every node")

	drop(t, 2, toAGroup)
	for _, program := range [][]string{append(bcastsRank, "a"), doctor} {
		startOnHosts(t, hosts, byMulticast, program...).Ends(1, "rank 2: HIER_BCAST=multicast cannot run", "no datagram from rank", "firewall", "239.192.0.0/14")
	}
	startOnHosts(t, hosts, nil, append(bcastsRank, "a")...).Ends(0) // nothing needs it unless it is asked for
}
