package test

import (
	"cmp"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var (
	chaosRuns  = flag.Int("chaos.runs", 6, "how many jobs each chaos test breaks")
	chaosSeed  = flag.Uint64("chaos.seed", 0, "the seed of the first")
	chaosPause = flag.Duration("chaos.pause", time.Second, "the longest pause of a rank or a host")
	chaosFault = flag.String("chaos.fault", "", "the only fault to strike with")
	chaosTLS   = flag.Bool("chaos.encrypt", false, "encrypt every job, and not only some")
)

// A scenario is one job and what happens to it. Test and ranks both make it from the seed.
type scenario struct {
	seed      uint64
	layout    string
	nodeOf    []int
	fault     string
	victim    int
	otherNode int // the far end of a cut
	// lingers keeps the ranks alive after their failure until all have failed, and a stopped one has continued.
	lingers bool
	after   time.Duration // once all ranks run
	atCall  int
	env     []string
}

var localFaults = []string{"kill", "kill", "kill", "cancel", "cancel", "abort", "mismatch", "mismatch", "leave", "stop", "pause rank", "pause host"}

func newScenario(seed uint64, fault string) scenario {
	random := rand.New(rand.NewPCG(seed, 0))
	pick := func(choices ...string) string { return choices[random.IntN(len(choices))] }
	s := scenario{seed: seed, fault: fault, layout: pick("2x1", "2x2", "3,1,2", "3x1", "1,4", "3x2:cyclic", "2", "5")}
	if fault == "cut" || fault == "loss" {
		s.layout = strings.NewReplacer("5", "2x3").Replace(s.layout)
		if s.layout == "2" {
			s.layout = "1,2"
		}
	}
	if strings.HasPrefix(fault, "cut ") {
		s.layout = pick("3x1", "4x1", "3,1,2", "3x2:cyclic")
	}
	s.nodeOf, _ = plan.ParseSpec(s.layout)
	s.victim, s.atCall, s.after = random.IntN(len(s.nodeOf)), random.IntN(25), time.Duration(random.IntN(30_000))*time.Microsecond
	s.env = []string{pick("HIER_SHM=off", "HIER_LEADERS=3", "HIER_CHUNK=8k", "HIER_LINEAR=on", "HIER_REPRODUCIBLE=on", "A=", "A=", "A="), pick("GOMAXPROCS=1", "A=")}
	nodes := slices.Max(s.nodeOf) + 1
	s.otherNode, s.lingers = (s.nodeOf[s.victim]+1+random.IntN(max(1, nodes-1)))%nodes, random.IntN(2) == 0 && fault != "loss" && !s.pauses()
	if random.IntN(3) == 0 || *chaosTLS {
		s.env = append(s.env, "HIER_ENCRYPT=on")
	}
	return s
}

func (s scenario) pauses() bool { return strings.HasPrefix(s.fault, "pause") }
func (s scenario) cuts() bool   { return strings.HasPrefix(s.fault, "cut") }

// culprit is the rank that all must name, or -1 where two sides cannot know which of them is at fault.
func (s scenario) culprit() int {
	firstOn := func(node int) int { return slices.Index(s.nodeOf, node) }
	switch {
	case s.fault == "mismatch" && len(s.nodeOf) == 2:
		return 1
	case s.fault == "cut" && slices.Max(s.nodeOf) == 1:
		return -1
	case s.fault == "cut":
		return firstOn(s.nodeOf[s.victim])
	case s.cuts():
		return max(firstOn(s.nodeOf[s.victim]), firstOn(s.otherNode))
	}
	return s.victim
}

// strike does what the victim cannot do to itself, and returns when.
func (s scenario) strike(ranks testkit.Job) time.Time {
	if s.fault == "kill" || s.fault == "stop" || s.cuts() || s.pauses() {
		ranks.Await("running")
	}
	time.Sleep(s.after)
	if signal, ok := map[string]syscall.Signal{"kill": syscall.SIGKILL, "stop": syscall.SIGSTOP}[s.fault]; ok {
		ranks[s.victim].Signal(signal)
	}
	if s.pauses() {
		s.pause(ranks)
	}
	return time.Now()
}

// pause stops the victim or its whole node for a while, and then lets the job finish.
func (s scenario) pause(ranks testkit.Job) {
	for _, signal := range []syscall.Signal{syscall.SIGSTOP, syscall.SIGCONT} {
		for rank, p := range ranks {
			if rank == s.victim || s.fault == "pause host" && s.nodeOf[rank] == s.nodeOf[s.victim] {
				p.Signal(signal)
			}
		}
		if signal == syscall.SIGSTOP {
			time.Sleep(time.Duration(rand.New(rand.NewPCG(s.seed, 2)).Int64N(int64(*chaosPause))))
		}
	}
	time.Sleep(s.after)
	ranks[0].Signal(syscall.SIGUSR1)
}

// release lets ranks that linger check their buffers, once no rank can still be in its call.
func (s scenario) release(ranks testkit.Job) {
	for rank, p := range ranks {
		if rank != s.victim {
			p.Await("refilled")
		}
	}
	if victim := ranks[s.victim]; s.fault != "kill" {
		victim.Signal(syscall.SIGCONT)
		victim.Await("refilled")
	}
	ranks.Signal(syscall.SIGUSR1)
}

// field is the value of the first line that starts with a name, or "".
func field(output, name string) string {
	return append(testkit.Matches(`^`+name+`: (.*)$`, output), "")[0]
}

// check looks at how every rank ended, and returns the longest that one took to.
func (s scenario) check(t *testing.T, ranks testkit.Job, struck time.Time) (slowest time.Duration) {
	kind := map[string]string{"kill": "peer", "abort": "peer", "leave": "peer", "stop": "timeout"}[s.fault]
	if s.lingers {
		s.release(ranks)
	}
	for rank, p := range ranks {
		if rank == s.victim && (s.fault == "kill" || s.fault == "stop" && !s.lingers) {
			continue
		}
		status, output := p.Wait(), p.Output()
		good := status == 1 && strings.Contains(output, "kind: "+cmp.Or(kind, s.fault))
		switch {
		case s.fault == "loss", s.pauses(), s.fault == "leave" && rank == s.victim:
			good = status == 0
		case s.cuts(): // the timeout or the watch on a link may come first
			good = status == 1 && strings.Contains(output, "kind: ") && (s.culprit() < 0 || field(output, "culprit") == strconv.Itoa(s.culprit()))
		default:
			good = good && field(output, "culprit") == strconv.Itoa(s.culprit())
		}
		if !good || strings.Contains(output, "WRONG") || strings.Contains(output, "LEFT OVER") {
			t.Errorf("%+v: rank %d exited with %d:\n%s", s, rank, status, output)
		}
		ended, _ := strconv.ParseInt(field(output, "ended at"), 10, 64)
		slowest = max(slowest, time.UnixMicro(ended).Sub(struck))
	}
	ranks[s.victim].Kill()
	for _, p := range ranks {
		if syscall.Kill(-p.Process.Pid, 0) == nil {
			t.Errorf("%+v: a process is left", s)
		}
	}
	return slowest
}

func (s scenario) command() []string {
	return append(chaosRank[:len(chaosRank):len(chaosRank)], strconv.FormatUint(s.seed, 10), s.fault)
}

func TestChaos(t *testing.T) {
	scratch := t.TempDir()
	var mu sync.Mutex
	var slowestKill time.Duration
	t.Run("seed", func(t *testing.T) {
		for seed := *chaosSeed; seed < *chaosSeed+uint64(*chaosRuns); seed++ {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				t.Parallel()
				s := newScenario(seed, cmp.Or(*chaosFault, localFaults[seed%uint64(len(localFaults))]))
				ranks := testkit.StartRanks(t, s.layout, append(s.env, "TMPDIR="+scratch), s.command()...)
				if took := s.check(t, ranks, s.strike(ranks)); s.fault == "kill" {
					mu.Lock()
					defer mu.Unlock()
					slowestKill = max(slowestKill, took)
				}
			})
		}
	})
	if left, _ := os.ReadDir(scratch); len(left) > 0 {
		t.Errorf("files are left: %v", left)
	}
	t.Logf("the slowest rank to report a kill took %v", slowestKill)
}
