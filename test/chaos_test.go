package test

import (
	"cmp"
	"context"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/testing/oracle"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

var (
	chaosRuns = flag.Int("chaos.runs", 30, "how many jobs each chaos test breaks")
	chaosSeed = flag.Uint64("chaos.seed", 0, "the seed of the first")
)

// A scenario is one job and what happens to it. Test and ranks both make it from the seed.
type scenario struct {
	seed   uint64
	layout string
	nodeOf []int
	fault  string
	victim int
	after  time.Duration // once all ranks run
	atCall int
	env    []string
}

var localFaults = []string{"kill", "kill", "kill", "cancel", "cancel", "abort", "mismatch", "mismatch", "leave", "stop"}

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
	s.nodeOf, _ = plan.ParseSpec(s.layout)
	s.victim, s.atCall, s.after = random.IntN(len(s.nodeOf)), random.IntN(25), time.Duration(random.IntN(30_000))*time.Microsecond
	s.env = []string{pick("HIER_SHM=off", "HIER_LEADERS=3", "HIER_CHUNK=8k", "HIER_LINEAR=on", "HIER_REPRODUCIBLE=on", "A=", "A=", "A="), pick("GOMAXPROCS=1", "A=")}
	return s
}

const chaosBytes = 1 << 20

// chaosRank makes random calls and checks each, until one fails.
var chaosRank = testkit.Register("chaos", func(ctx context.Context, args []string) error {
	seed, _ := strconv.ParseUint(args[0], 10, 64)
	s := newScenario(seed, args[1])
	world, err := hier.Init(ctx)
	if err != nil {
		return err
	}
	// Start-up keeps the long timeout: the machine may be slow.
	timeout := map[string]time.Duration{"stop": 1500 * time.Millisecond, "cut": 1500 * time.Millisecond}[s.fault]
	shared, err := hier.Alloc[byte](ctx, world, chaosBytes)
	c, dupErr := world.Dup(ctx, hier.WithTimeout(timeout))
	if err = errors.Join(err, dupErr); err == nil {
		fmt.Println("running")
		err = s.play(ctx, c, shared)
	}
	kinds := map[string]error{"peer": hier.ErrPeerFailed, "timeout": hier.ErrTimeout, "mismatch": hier.ErrMismatch, "cancel": context.Canceled}
	for name, kind := range kinds {
		if errors.Is(err, kind) {
			fmt.Println("kind:", name)
		}
	}
	if culprit, ok := errors.AsType[*hier.RankError](err); ok {
		fmt.Println("culprit:", culprit.Rank)
	}
	fmt.Println("ended at:", time.Now().UnixMicro())
	return errors.Join(err, world.Close(), hier.Free(shared), leftovers())
})

func (s scenario) play(ctx context.Context, c *hier.Comm, shared []byte) error {
	isVictim := c.Rank() == s.victim
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if strike := map[string]func(){"cancel": cancel, "abort": func() { c.Abort(errors.New("chaos")) }}[s.fault]; isVictim && strike != nil {
		time.AfterFunc(s.after, strike)
	}
	random, private := rand.New(rand.NewPCG(s.seed, 1)), make([]byte, chaosBytes)
	for i := 0; s.fault != "loss" || i < 12; i++ {
		k := oracle.Case{Size: c.Size(), Seed: random.Uint64()}
		k.Kind, k.Type = oneOf(random, call.Pipelined), []kernel.Type{kernel.Float32, kernel.Int64, kernel.BFloat16}[random.IntN(3)]
		// Not every rank would notice a mismatch between two, and a rank that only sends may not notice one that leaves.
		if other := oneOf(random, call.Blockwise|call.Prefix|call.Pattern); random.IntN(2) == 0 && (!other.Is(call.Pattern) || i != s.atCall) {
			k.Kind = other
		}
		if k.Count = int64(k.Type.Count(random.IntN(chaosBytes>>(4*random.IntN(5)))) / k.Kind.Blocks(k.Size)); k.Kind.Rooted() {
			k.Root = int32(random.IntN(k.Size))
		}
		strikes := isVictim && i == s.atCall
		if strikes && s.fault == "leave" {
			return c.Close()
		} else if strikes && s.fault == "mismatch" {
			k.Count = 1 - min(1, k.Count)
		}
		if err := chaosCall(ctx, c, k, [][]byte{private, shared}[random.IntN(2)], random.IntN(12)); err != nil {
			return err
		}
	}
	return nil
}

func oneOf(random *rand.Rand, class call.Class) call.Kind {
	kinds := call.Kinds(class)
	return kinds[random.IntN(len(kinds))]
}

// chaosCall makes one call: mostly a blocking collective, and at times a started one, or one that makes something.
func chaosCall(ctx context.Context, c *hier.Comm, k oracle.Case, memory []byte, manner int) (err error) {
	dst, src := k.Signature.InPlace(c.Rank(), memory[:k.Bytes(k.Size)])
	if k.Kind == call.PingPong || k.Kind == call.SendRecv {
		src = make([]byte, len(dst))
	}
	k.Filler(c.Rank())(src)
	if manner < 2 && !k.Kind.Is(call.Pattern) {
		err = (*comm.Comm)(c).Start(ctx, k.Signature.Args(dst, src)).Wait()
	} else {
		err = (*comm.Comm)(c).Bind(ctx, k.Signature, dst, src)()
	}
	switch {
	case err != nil:
		return err
	case k.Wrong(c.Rank(), dst) > 0:
		return fmt.Errorf("WRONG RESULT of %v", k.Signature)
	case manner == 2:
		child, err := c.Split(ctx, c.Rank()%2, 0)
		return errors.Join(err, child.Close())
	case manner == 3:
		extra, err := hier.Alloc[byte](ctx, c, 5000)
		return errors.Join(err, hier.Free(extra))
	case manner == 4:
		extra, err := hier.ShareFrom(ctx, c, memory[:5000], int(k.Root))
		return errors.Join(err, hier.Free(extra))
	case manner == 5:
		counts := slices.Repeat([]int{int(k.Seed % 50_000)}, k.Size)
		return hier.AlltoallV(ctx, c, make([]byte, k.Size*counts[0]), counts, memory[:k.Size*counts[0]], counts)
	case manner == 6:
		return hier.AllreduceFunc(ctx, c, memory[:k.Count], memory[:k.Count], func(a, b byte) byte { return a + b })
	}
	return nil
}

// strike does what the victim cannot do to itself, and returns when.
func (s scenario) strike(ranks []*testkit.Process) time.Time {
	for _, rank := range ranks {
		if s.fault == "kill" || s.fault == "stop" || s.fault == "cut" {
			rank.Await("running")
		}
	}
	time.Sleep(s.after)
	if signal, ok := map[string]syscall.Signal{"kill": syscall.SIGKILL, "stop": syscall.SIGSTOP}[s.fault]; ok {
		ranks[s.victim].Signal(signal)
	}
	return time.Now()
}

func field(output, name string) string {
	if match := regexp.MustCompile(`(?m)^` + name + `: (.*)$`).FindStringSubmatch(output); match != nil {
		return match[1]
	}
	return ""
}

// judge checks how every rank ended, and returns the longest that one took to.
func (s scenario) judge(t *testing.T, ranks []*testkit.Process, struck time.Time) (slowest time.Duration) {
	kind := map[string]string{"kill": "peer", "abort": "peer", "leave": "peer", "stop": "timeout", "cut": "timeout"}[s.fault]
	for rank, p := range ranks {
		if rank == s.victim && (s.fault == "kill" || s.fault == "stop") {
			continue
		}
		status, output := p.Wait(), p.Output()
		good := status == 1 && strings.Contains(output, "kind: "+cmp.Or(kind, s.fault))
		switch {
		case s.fault == "loss", s.fault == "leave" && rank == s.victim:
			good = status == 0
		case s.fault == "cut": // each side blames the other
			good = status == 1 && strings.Contains(output, "kind: ")
		case s.fault != "mismatch":
			good = good && field(output, "culprit") == strconv.Itoa(s.victim)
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
				s := newScenario(seed, localFaults[seed%uint64(len(localFaults))])
				ranks := testkit.StartRanks(t, s.layout, append(s.env, "TMPDIR="+scratch), s.command()...)
				if took := s.judge(t, ranks, s.strike(ranks)); s.fault == "kill" {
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
