//go:build system

package test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var nextPort = 20000

// startOnHosts starts each rank on its node's test host.
func startOnHosts(t *testing.T, nodeOf []int, env []string, command ...string) (ranks testkit.Job) {
	nextPort++
	job := []string{"HIER_SIZE=" + strconv.Itoa(len(nodeOf)), "HIER_ADDR=node0:" + strconv.Itoa(nextPort), "HIER_TOKEN=" + rand.Text()}
	for rank, node := range nodeOf {
		ranks = append(ranks, testkit.Start(t, slices.Concat(job, env, []string{"HIER_RANK=" + strconv.Itoa(rank)}), testkit.On(node, nil, command...)...))
	}
	return ranks
}

// drop has a host drop the packets that it receives and that match a rule of nftables.
func drop(t *testing.T, node int, which string) { testkit.Filter(t, node, "iif eth0 "+which+" drop") }

func from(node int) string { return "ip saddr 198.18.0." + strconv.Itoa(1+node) }

func TestChaosOnTheNetwork(t *testing.T) {
	if testkit.NeedProgram(t, "nft", "nftables"); !testkit.InNetlab(t, 4, "none") {
		return
	}
	for seed := *chaosSeed; seed < *chaosSeed+uint64(*chaosRuns); seed++ {
		s := newScenario(seed, []string{"cut", "loss", "cut pair", "kill", "cut one way", "loss"}[seed%6])
		victim := s.nodeOf[s.victim]
		if s.fault == "loss" {
			drop(t, victim, "numgen random mod 100 lt 1")
		}
		ranks := startOnHosts(t, s.nodeOf, s.env, s.command()...)
		struck := s.strike(ranks)
		switch s.fault {
		case "cut":
			drop(t, victim, "")
		case "cut pair":
			drop(t, s.otherNode, from(victim))
			fallthrough
		case "cut one way":
			drop(t, victim, from(s.otherNode))
		}
		s.check(t, ranks, struck)
		for _, node := range []int{victim, s.otherNode} {
			testkit.ShellOn(t, node, `nft flush ruleset; test -z "$(ls -A /dev/shm)"; ! grep hiercoll /proc/net/unix`)
		}
	}
}

var smallSumsRank = withTimeout("small sums", 10*time.Minute, func(ctx context.Context, c *hier.Comm) error {
	return repeat(func() error { return hier.Barrier(ctx, c) })
})

var multicastingRank = withTimeout("multicasting", 10*time.Minute, func(ctx context.Context, c *hier.Comm) error {
	message, sender := make([]byte, 1000), 0
	return repeat(func() error {
		if sender = (sender + 1) % c.Size(); sender != c.Rank() {
			return hier.Recv(ctx, c, message, sender, 0)
		}
		return hier.Multicast(ctx, c, message, slices.Delete([]int{0, 1, 2, 3, 4, 5}, sender, sender+1), 0)
	})
})

// The timeout is long, so only the watch on the link can end these.
func TestACutBetweenTwoHostsIsNamedByAll(t *testing.T) {
	for name, k := range map[string]struct {
		nodeOf  []int
		program []string
		culprit int
		hosts   []string
	}{
		"no control link": {[]int{0, 1, 2, 3}, smallSumsRank, 2, []string{"rank 0, pid", "rank 2, pid"}},
		"one way":         {[]int{0, 0, 1, 1, 2, 2}, multicastingRank, 4, []string{"ranks 0, 1, pid", "ranks 4, 5, pid"}},
	} {
		t.Run(strings.ReplaceAll(name, " ", "-"), func(t *testing.T) {
			if t.Parallel(); !testkit.InNetlab(t, 4, "none") {
				return
			}
			ranks := startOnHosts(t, k.nodeOf, impatient, k.program...)
			ranks.Await("running")
			time.Sleep(100 * time.Millisecond)
			cut := time.Now()
			if drop(t, 0, from(2)); name != "one way" {
				drop(t, 2, from(0))
			}
			for rank, p := range ranks {
				p.Ends(testkit.AnyStatus, append(k.hosts, "the link between two hosts is cut", "on node0", "on node2", fmt.Sprint("culprit: ", k.culprit))...)
				t.Logf("rank %d ended after %v", rank, p.Ended.Sub(cut).Round(time.Millisecond))
			}
		})
	}
}

var impatient = []string{"HIER_HOST_TIMEOUT=4s"}

// With the default timeout of ten minutes, only the keepalives can end this.
func TestAHostThatDropsOffTheNetworkIsNamed(t *testing.T) {
	if !testkit.InNetlab(t, 3, "none") {
		return
	}
	s := newScenario(1, "pause host") // its ranks go on until they fail
	ranks := startOnHosts(t, []int{0, 0, 1, 1, 2, 2}, impatient, s.command()...)
	ranks.Await("running")
	cut := time.Now()
	testkit.ShellOn(t, 1, "ip link set eth0 down")
	for rank, p := range ranks {
		p.Ends(testkit.AnyStatus, "kind: peer")
		if culprit := field(p.Output(), "culprit"); culprit != "2" {
			t.Errorf("rank %d blames another host:\n%s", rank, p.Output())
		}
		t.Logf("rank %d ended after %v", rank, p.Ended.Sub(cut).Round(time.Millisecond))
	}
}

const trafficBytes = 48 << 20

func interfaceCounter(name string) float64 {
	text, _ := os.ReadFile("/sys/class/net/eth0/statistics/" + name)
	n, _ := strconv.ParseFloat(strings.TrimSpace(string(text)), 64)
	return n
}

var trafficRank = inWorld("traffic", func(ctx context.Context, c *hier.Comm, _ []string) error {
	values := make([]float32, trafficBytes/4)
	bytes, packets := interfaceCounter("tx_bytes"), interfaceCounter("tx_packets")
	err := errors.Join(hier.Barrier(ctx, c), hier.Allreduce(ctx, c, values, values, hier.Sum), hier.Barrier(ctx, c))
	const headers = 14 + 20 + 32 // Ethernet, IP, and TCP with timestamps
	fmt.Println("sent:", interfaceCounter("tx_bytes")-bytes-headers*(interfaceCounter("tx_packets")-packets))
	return errors.Join(err, c.Close())
})

func TestEachHostSendsItsShareAndNoMore(t *testing.T) {
	if !testkit.InNetlab(t, 3, "none") {
		return
	}
	for _, layout := range []string{"4,4", "3,1,2", "3x2:cyclic"} {
		nodeOf, _ := plan.ParseSpec(layout)
		nodes := float64(slices.Max(nodeOf) + 1)
		for rank, p := range startOnHosts(t, nodeOf, nil, trafficRank...) {
			status := p.Wait()
			sent, _ := strconv.ParseFloat(field(p.Output(), "sent"), 64)
			ratio := sent / (2 * (nodes - 1) / nodes * trafficBytes)
			if t.Logf("%s: rank %d's host sent %.4f of 2(N-1)/N", layout, rank, ratio); status != 0 || ratio < 0.97 || ratio > 1.03 {
				t.Error(p.Output())
			}
		}
	}
}

func TestFashionMNISTOnTwoHosts(t *testing.T) {
	const data = "/usr/share/datasets/fashion-mnist"
	_, err := os.Stat(data)
	testkit.Need(t, err == nil, "Debian's dataset-fashion-mnist")
	train := testkit.Build(t, "examples/train")
	if !testkit.InNetlab(t, 2, "1gbit") {
		return
	}
	together := startOnHosts(t, []int{0, 0, 1, 1}, nil, train, "--data", data, "--log-every", "1").Ends(testkit.AnyStatus)
	alone := testkit.Start(t, nil, train, "--data", data, "--log-every", "1")
	alone.Await("step 21 ")
	compareTraining(t, together, alone.Output(), 4, 80)
}
