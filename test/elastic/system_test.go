//go:build system

package elastic

import (
	"crypto/rand"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

func TestFashionMNISTOutlivesAKill(t *testing.T) {
	const data = "/usr/share/datasets/fashion-mnist"
	_, err := os.Stat(data)
	testkit.Need(t, err == nil, "Debian's dataset-fashion-mnist")
	trainThroughAKill(t, 80, "--data", data, "--epochs", "2")
}

func TestManyRanksLoseHalf(t *testing.T) {
	j := startJob(t, "8x8", nil)
	j.strike(syscall.SIGKILL, slices.Concat(j.all[:9], j.all[24:47])...)
	j.startNew(0)
	j.finish()
}

// startOnHosts is startJob under netlab. The first host is not in HIER_JOIN.
func startOnHosts(t *testing.T, layout string, args ...string) *job {
	j := &job{T: t, env: []string{"HIER_JOIN=node1:29401, node2:29401", "HIER_HOST_TIMEOUT=4s", "HIER_TOKEN=" + rand.Text()}, command: slices.Concat(summingRank, args)}
	j.startLayout(layout)
	return j
}

func (j *job) startLayout(layout string) {
	nodeOf, _ := plan.ParseSpec(layout)
	for rank, node := range nodeOf {
		j.startOn(node, "HIER_RANK="+strconv.Itoa(rank), "HIER_SIZE="+strconv.Itoa(len(nodeOf)), "HIER_ADDR=node0:29400")
	}
	j.awaitGroup()
}

func (j *job) startOn(node int, env ...string) {
	j.adopt(testkit.Start(j.T, slices.Concat(j.env, env), testkit.On(node, nil, j.command...)...))
}

const resets = "reject with tcp reset"

// cut has two sets of hosts treat each other's packets with a verdict of nftables.
func (j *job) cut(verdict string, these, those []int) {
	for _, a := range these {
		for _, b := range those {
			for _, pair := range [][2]int{{a, b}, {b, a}} {
				testkit.Filter(j.T, pair[0], "ip saddr 198.18.0."+strconv.Itoa(1+pair[1])+" meta l4proto tcp "+verdict)
			}
		}
	}
}

func (j *job) heal() { testkit.Heal(j.T, 0, 1, 2, 3) }

// mustFail checks that some ranks end with an error, and never hold another group.
func (j *job) mustFail(text string, ranks ...*testkit.Process) {
	j.Helper()
	group := last(ranks[0], "group")
	for _, p := range ranks {
		j.forget(p)
		eventually(j.T, func() bool { return p.HasEnded() || last(p, "group") != group }, j.outputs)
		if last(p, "group") != group || p.Wait() != 1 || !strings.Contains(last(p, "error"), text) {
			j.Fatal(j.outputs())
		}
	}
}

// Each runs in a netlab of its own, so that they can wait for their links to time out side by side.
var partitions = map[string]func(t *testing.T){
	"the majority goes on without rank 0's host, and grows": func(t *testing.T) {
		j := startOnHosts(t, "3x2", "12s")
		j.cut("drop", []int{0}, []int{1, 2})
		j.mustFail("there is no majority", j.all[:2]...)
		j.awaitGroup()
		j.heal()
		j.startOn(0, "HIER_RANK=new")
		j.startOn(3, "HIER_RANK=new")
		j.finish()
	},
	"neither half goes on": func(t *testing.T) {
		j := startOnHosts(t, "2x2", "2s")
		j.cut("drop", []int{0}, []int{1})
		j.mustFail("there is no majority", j.all...)
	},
	"a firewall that refuses proves no death": func(t *testing.T) {
		j := startOnHosts(t, "2x4", "12s")
		j.cut("reject", []int{0}, []int{1})
		j.mustFail("there is no majority", j.all...)
	},
	"nor does it before the links have timed out": func(t *testing.T) {
		j := startOnHosts(t, "2x4", "2s")
		j.cut("reject", []int{0}, []int{1})
		j.mustFail("there is no majority", j.all...)
	},
	"nor does one that resets": func(t *testing.T) {
		j := startOnHosts(t, "2x2", "6s")
		j.cut(resets, []int{0}, []int{1})
		j.mustFail("there is no majority", j.all...)
	},
	"both halves wait in Shrink for the link": func(t *testing.T) {
		j := startOnHosts(t, "2x2")
		j.cut("drop", []int{0}, []int{1})
		j.all.Await("Shrink has no majority, and keeps trying")
		j.heal()
		j.finish()
	},
	"a rank that was left out returns after the others have ended": func(t *testing.T) {
		j := startOnHosts(t, "2,1", "8s")
		j.cut("drop", []int{0}, []int{1})
		j.strike(syscall.SIGSTOP, j.all[2])
		j.finish()
		j.heal()
		j.all[2].Signal(syscall.SIGCONT)
		j.mustFail("hier: Shrink", j.all[2])
	},
	"a stopped rank that is killed alone on its host is proved dead": func(t *testing.T) {
		j := startOnHosts(t, "2x1")
		j.strike(syscall.SIGSTOP, j.all[1])
		j.all[0].Signal(syscall.SIGUSR2) // its notices are then unread when the other is killed
		j.all[0].Await("failed:")
		j.strike(syscall.SIGKILL, j.all[1])
		j.finish()
	},
	"one rank goes on if all others are killed": func(t *testing.T) {
		j := startOnHosts(t, "1,2,2,3")
		j.strike(syscall.SIGSTOP, j.all[1:]...)
		j.strike(syscall.SIGKILL, j.all[1:]...)
		j.finish()
	},
	"ranks that die with their witnesses are not waited for": func(t *testing.T) {
		j := &job{T: t, env: []string{"HIER_TOKEN=" + rand.Text()}, command: summingRank}
		j.startLayout("3,20,7")
		j.strike(syscall.SIGSTOP, j.all[1:23]...)
		j.strike(syscall.SIGKILL, j.all[1:23]...)
		j.finish()
	},
	"a large host dies beside a small one": func(t *testing.T) {
		j := startOnHosts(t, "2,12")
		j.strike(syscall.SIGSTOP, j.all[2:]...)
		j.strike(syscall.SIGKILL, j.all[2:]...)
		j.finish()
	},
	"multicast gives way to the links": func(t *testing.T) {
		j := &job{T: t, env: []string{"HIER_TOKEN=" + rand.Text(), "HIER_BCAST=multicast"}, command: summingRank}
		j.startLayout("2,1,1")
		testkit.Filter(t, 1, "meta l4proto udp drop")
		j.strike(syscall.SIGKILL, j.all[1])
		j.finish()
		testkit.Contains(t, j.all[0].Output(), "Bcast uses the ordinary links, because multicast has failed on rank 2")
	},
	"the dead do not count": func(t *testing.T) {
		j := startOnHosts(t, "2,1,3", "2s")
		j.strike(syscall.SIGKILL, j.all[3:]...)
		j.awaitGroup()
		j.cut("drop", []int{0}, []int{1})
		j.mustFail("there is no majority: only 1 of the 3", j.all[2])
		j.finish()
	},
	"one end of a cut link is left out": func(t *testing.T) {
		j := startOnHosts(t, "3x2")
		j.cut("drop", []int{1}, []int{2})
		j.mustFail("it was left out", j.all[4:]...)
		j.finish()
	},
}

func TestPartitions(t *testing.T) {
	testkit.NeedProgram(t, "nft", "nftables")
	for name, test := range partitions {
		t.Run(name, func(t *testing.T) {
			if t.Parallel(); testkit.InNetlab(t, 4, "none") {
				test(t)
			}
		})
	}
}
