//go:build system

package elastic

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var chaosOutage = flag.Duration("chaos.outage", 0, "only cut and heal links, for so long and with the default timeouts")

// A storm does random harm to the hosts and the network of a job under `hiercoll run -H`.
type storm struct {
	*gridJob
	network job
	random  *rand.Rand
	nodeOf  []int
}

func pickFrom[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }

func (s *storm) start(layouts []string, env []string, flags ...string) {
	layout := pickFrom(s.random, layouts...)
	s.nodeOf, _ = plan.ParseSpec(layout)
	var hosts []string
	for node := range slices.Max(s.nodeOf) + 1 {
		hosts = append(hosts, fmt.Sprintf("%s:%d", testkit.Host(node), len(s.ranksOn(node))))
	}
	env = append(env, pickFrom(s.random, "HIER_ENCRYPT=on", "HIER_LEADERS=2", "HIER_SHM=off", "GOMAXPROCS=1", "A=", "A="))
	s.network.Log(layout, env, flags)
	s.gridJob = startGrid(s.network.T, env, len(s.nodeOf), append(flags, "--ssh", "on", "-H", strings.Join(hosts, ","))...)
	s.sleep(0, 100*time.Millisecond)
}

func (s *storm) ranksOn(node int) (ranks []int) {
	for rank, own := range s.nodeOf {
		if own == node {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (s *storm) sleep(least, most time.Duration) {
	time.Sleep(least + time.Duration(s.random.Int64N(int64(most-least)+1)))
}

// isolate cuts one host off from all others, or if it may be partial, perhaps from only one.
func (s *storm) isolate(verdict string, mayBePartial bool) (node int) {
	nodes := s.random.Perm(slices.Max(s.nodeOf) + 1)
	if mayBePartial && s.random.IntN(2) == 0 {
		nodes = nodes[:2]
	}
	s.network.Log(verdict, nodes)
	s.network.cut(verdict, nodes[:1], nodes[1:])
	return nodes[0]
}

// end lets the job finish, which must be in a world of some size.
func (s *storm) end(size int) {
	s.letFinish()
	if s.check(true); len(testkit.Matches(fmt.Sprintf(`^(finished) in \[\d+(?: \d+){%d}\]$`, size-1), s.Output())) == 0 {
		s.t.Fatalf("it has not finished with %d ranks:\n%s", size, s.Output())
	}
}

var (
	anyLayout = []string{"2x1", "2x2", "3x1", "3,1,2", "4x1", "3x2", "4x3"}
	// In these, the other hosts have a majority without any one.
	threeOrMore = []string{"3x1", "3x2", "4x1", "2,1,2", "4x3"}
	// An outage shows after 4 s, and is waited for, past HIER_TIMEOUT too.
	patient = []string{"HIER_TIMEOUT=8s", "HIER_HOST_TIMEOUT=90s"}
	// A host is given up on after 3 s, and Shrink keeps trying.
	impatient = []string{"HIER_TIMEOUT=90s", "HIER_HOST_TIMEOUT=3s"}
)

// bearOutage has a job outlast one with no call failing.
func (s *storm) bearOutage(env []string, least, most time.Duration) {
	s.start(anyLayout, env)
	if verdict := pickFrom(s.random, "drop", "drop", "reject", "down"); verdict == "down" {
		testkit.ShellOn(s.t, 1, "ip link set eth0 down")
	} else {
		s.isolate(verdict, true)
	}
	s.sleep(least, most)
	testkit.ShellOn(s.t, 1, "ip link set eth0 up")
	s.network.heal()
	if s.end(len(s.nodeOf)); strings.Contains(s.Output(), "failed:") {
		s.t.Fatal(s.Output())
	}
}

var storms = []func(s *storm){
	func(s *storm) { s.bearOutage(patient, 0, 10*time.Second) },
	func(s *storm) { // resets break the communicator, and all ranks are in the next
		s.start(anyLayout, patient, "--min-ranks", "1")
		s.isolate(resets, true)
		s.sleep(0, 6*time.Second)
		s.network.heal()
		s.end(len(s.nodeOf))
	},
	func(s *storm) { // neither half has a majority, until the link is back
		s.start([]string{"2x1", "2x2", "2x5"}, impatient, "--min-ranks", "1", "--max-replacements", "5")
		s.isolate(pickFrom(s.random, "drop", "reject", resets), false)
		s.sleep(2*time.Second, 10*time.Second)
		s.network.heal()
		if s.end(len(s.nodeOf)); strings.Contains(s.Output(), "starting replacement") {
			s.t.Fatal(s.Output())
		}
	},
	func(s *storm) { // the majority goes on, and the rest returns before it has finished, or after
		s.start(threeOrMore, impatient, "--min-ranks", "1")
		lost := s.ranksOn(s.isolate(pickFrom(s.random, "drop", "reject", resets), false))
		if s.awaitWorld(len(s.nodeOf)-len(lost), lost...); s.random.IntN(2) == 0 {
			s.letFinish()
			s.Await("finished in")
		}
		s.sleep(0, 500*time.Millisecond)
		s.network.heal()
		s.end(len(s.nodeOf) - len(lost))
	},
	func(s *storm) { // ranks on any hosts die or leave, in any order, and some are replaced
		replacements := s.random.IntN(4)
		s.start(anyLayout[1:], nil, "--min-ranks", "1", "--max-replacements", strconv.Itoa(replacements))
		victims := s.random.Perm(len(s.nodeOf))[:1+s.random.IntN(len(s.nodeOf)-1)]
		for _, id := range victims {
			s.signal(pickFrom(s.random, syscall.SIGKILL, syscall.SIGKILL, syscall.SIGTERM), id)
			s.sleep(0, 400*time.Millisecond>>(3*s.random.IntN(4)))
		}
		size := len(s.nodeOf) - max(0, len(victims)-replacements)
		s.awaitWorld(size, victims...)
		s.end(size)
	},
	func(s *storm) { // ranks die during an outage
		s.start(anyLayout[1:], patient, "--min-ranks", "1")
		s.isolate(pickFrom(s.random, "drop", "reject", resets), true)
		s.sleep(0, 5*time.Second)
		victims := s.random.Perm(len(s.nodeOf))[:1+s.random.IntN(2)]
		s.signal(syscall.SIGKILL, victims...)
		s.sleep(0, 2*time.Second)
		s.network.heal()
		s.end(len(s.nodeOf) - len(victims))
	},
	func(s *storm) { // some leave with status 0, and the rest are killed later
		s.start(anyLayout[1:], nil, "--min-ranks", "1")
		order := s.random.Perm(len(s.nodeOf))
		leavers := 1 + s.random.IntN(len(order)-1)
		s.signal(syscall.SIGTERM, order[:leavers]...)
		s.awaitWorld(len(order)-leavers, order[:leavers]...)
		s.signal(syscall.SIGKILL, order[leavers:]...)
		s.check(false)
	},
}

func TestStorms(t *testing.T) {
	testkit.NeedProgram(t, "nft", "nftables")
	testkit.Build(t, "cmd/hiercoll")
	for seed := *chaosSeed; seed < *chaosSeed+uint64(*chaosRuns); seed++ {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			if t.Parallel(); !testkit.InNetlab(t, 4, "none") {
				return
			}
			s := &storm{network: job{T: t}, random: rand.New(rand.NewPCG(seed, 0))}
			if *chaosOutage > 0 {
				s.bearOutage(nil, *chaosOutage, *chaosOutage)
				testkit.Contains(t, s.Output(), "has been silent for", "works again")
			} else {
				storms[seed%uint64(len(storms))](s)
			}
		})
	}
}
