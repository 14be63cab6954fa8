package test

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/hiertest"
	"github.com/hiercoll/hiercoll/internal/testing/testkit"
)

// withTimeout registers a program that runs body on a copy of the world that has a
// short timeout, since start-up may be slow. It prints the culprit of its error.
func withTimeout(name string, timeout time.Duration, body func(ctx context.Context, c *hier.Comm) error) []string {
	return inWorld(name, func(ctx context.Context, world *hier.Comm, _ []string) error {
		c, err := world.Dup(ctx, hier.WithTimeout(timeout))
		if err != nil {
			return err
		}
		fmt.Println("running")
		return printCulprit(body(ctx, c))
	})
}

func printCulprit(err error) error {
	if culprit, ok := errors.AsType[*hier.RankError](err); ok {
		fmt.Println("culprit:", culprit.Rank)
	}
	return err
}

// allBlame checks that every rank but the culprit names that one, in some words.
func allBlame(t *testing.T, ranks testkit.Job, culprit int, words ...string) {
	t.Helper()
	for rank, p := range ranks {
		if rank != culprit {
			p.Ends(testkit.AnyStatus, append(words, fmt.Sprintf("culprit: %d\n", culprit))...)
		}
	}
}

// stopSelf returns once the process has been continued. Sending the signal alone would let this thread run on a little.
func stopSelf() {
	continued := testkit.Notify(syscall.SIGCONT)
	defer signal.Stop(continued)
	self, _ := os.FindProcess(os.Getpid()) // it cannot fail on Linux
	_ = self.Signal(syscall.SIGSTOP)
	<-continued
}

func repeat(call func() error) (err error) {
	for err == nil {
		err = call()
	}
	return err
}

var heartbeatRank = withTimeout("heartbeat", time.Second, func(ctx context.Context, c *hier.Comm) error {
	switch c.Rank() {
	case 0:
		go func() {
			for hier.Send(ctx, c, []int{0}, 3, 1) == nil {
				time.Sleep(300 * time.Millisecond)
			}
		}()
	case 3:
		return repeat(func() error { return hier.Recv(ctx, c, []int{0}, 0, 1) })
	default:
		time.Sleep(200 * time.Millisecond)
	}
	return hier.Barrier(ctx, c)
})

func TestARankThatOnlyReceivesHasNotMadeTheCall(t *testing.T) {
	t.Parallel()
	allBlame(t, testkit.StartRanks(t, "2x2", nil, heartbeatRank...), 3, "did not make the call")
}

var relayedRank = withTimeout("relayed", time.Second, func(ctx context.Context, c *hier.Comm) error {
	received := 0
	return repeat(func() error {
		if c.Rank() == 2 {
			return hier.Multicast(ctx, c, []int{0}, []int{0, 1}, 0)
		}
		if received++; c.Rank() == 1 && received == 3 {
			stopSelf()
		}
		return hier.Recv(ctx, c, []int{0}, 2, 0)
	})
})

func TestAStoppedTargetOfAMulticastIsNamed(t *testing.T) {
	t.Parallel()
	for _, layout := range []string{"2,1", "3"} {
		allBlame(t, testkit.StartRanks(t, layout, nil, relayedRank...), 1, "stopped")
	}
}

// Rank 1 waits in the world for a rank 0 that is stopped, while rank 2 waits for rank 1 in a communicator of those two.
var twoCommsRank = withTimeout("two communicators", time.Minute, func(ctx context.Context, world *hier.Comm) error {
	short, err := world.Dup(ctx, hier.WithTimeout(time.Second))
	pair, splitErr := short.Split(ctx, min(world.Rank(), 1), 0)
	if err = errors.Join(err, splitErr, hier.Barrier(ctx, world)); err != nil {
		return err
	}
	switch world.Rank() {
	case 0:
		stopSelf()
	case 2:
		return hier.Barrier(ctx, pair)
	}
	return hier.Barrier(ctx, world)
})

func TestTheCulpritIsFoundAcrossCommunicators(t *testing.T) {
	t.Parallel()
	ranks := testkit.StartRanks(t, "3", nil, twoCommsRank...)
	allBlame(t, ranks[:2], 0, "stopped")
	ranks[2].Ends(testkit.AnyStatus, "waits on another communicator for world rank 0", "stopped")
}

var splitLoopRank = withTimeout("split loop", time.Minute, splitUntilFailure)

func splitUntilFailure(ctx context.Context, c *hier.Comm) error {
	return repeat(func() error {
		child, err := c.Split(ctx, 0, 0)
		if err != nil {
			return err
		}
		defer child.Close()
		return hier.Barrier(ctx, child)
	})
}

func TestAKillDuringSplitIsBlamedOnTheKilledRank(t *testing.T) {
	for range *chaosRuns {
		ranks, victim := testkit.StartRanks(t, "3x2", nil, splitLoopRank...), rand.IntN(6)
		ranks.Await("running")
		time.Sleep(time.Duration(rand.IntN(10_000)) * time.Microsecond)
		ranks[victim].Kill()
		if allBlame(t, ranks, victim); t.Failed() {
			return
		}
	}
}

// Some ranks may finish a Split that fails on others.
func TestAnAbortDuringSplitIsBlamedOnTheAbortingRank(t *testing.T) {
	hiertest.Run(t, "3x2", func(ctx context.Context, world *hier.Comm) error {
		for round := range 60 {
			c, err := world.Dup(ctx)
			if err != nil {
				return err
			}
			if c.Rank() == round%c.Size() {
				time.AfterFunc(time.Duration(rand.IntN(5000))*time.Microsecond, func() { c.Abort(errors.New("chaos")) })
			}
			err = splitUntilFailure(ctx, c)
			if culprit, _ := errors.AsType[*hier.RankError](err); culprit == nil || culprit.Rank != round%c.Size() {
				return fmt.Errorf("round %d: %w", round, err)
			}
			_ = c.Close()
		}
		return nil
	})
}

var oddOneRank = withTimeout("odd one", time.Minute, func(ctx context.Context, c *hier.Comm) error {
	odd, _ := strconv.Atoi(os.Getenv("ODD"))
	values := make([]int, 1+min(1, c.Rank()^odd))
	return hier.Allreduce(ctx, c, values, values, hier.Sum)
})

func TestAllRanksNameTheOneWhoseCallDiffers(t *testing.T) {
	for _, layout := range []string{"4", "2x2", "4x1"} {
		for _, odd := range []int{0, 2} {
			allBlame(t, testkit.StartRanks(t, layout, []string{fmt.Sprint("ODD=", odd)}, oddOneRank...), odd, "ranks disagree")
		}
	}
}

var slowReceiverRank = withTimeout("slow receiver", time.Second, func(ctx context.Context, c *hier.Comm) (err error) {
	const count = 40
	message := make([]byte, 100_000)
	for _, isReversed := range []bool{false, true} {
		var requests []*hier.Request
		for i := 0; i < count && err == nil; i++ {
			if c.Rank() == 0 {
				requests = append(requests, hier.StartSend(ctx, c, message, 1, i))
				continue
			}
			time.Sleep(40 * time.Millisecond)
			err = hier.Recv(ctx, c, message, 0, map[bool]int{false: i, true: count - 1 - i}[isReversed])
		}
		for _, r := range requests {
			err = errors.Join(err, r.Wait())
		}
	}
	return err
})

func TestAQueueThatDrainsSteadilyNeverTimesOut(t *testing.T) {
	t.Parallel()
	for rank, p := range testkit.StartRanks(t, "2", nil, slowReceiverRank...) {
		if p.Wait() != 0 || p.Output() != "running\n" {
			t.Errorf("rank %d: %s", rank, p.Output())
		}
	}
}

var manyReceivesRank = withTimeout("many receives", time.Second, func(ctx context.Context, c *hier.Comm) error {
	if c.Rank() == 1 {
		if os.Getenv("STOPS") != "" {
			stopSelf()
		}
		time.Sleep(time.Hour)
	}
	var requests []*hier.Request
	for tag := range 1000 {
		requests = append(requests, hier.StartRecv(ctx, c, []int{0}, 1, tag))
	}
	goroutines, files := 0, 0
	for done := false; !done; done, _ = requests[0].Test() {
		open, _ := os.ReadDir("/proc/self/fd")
		goroutines, files = max(goroutines, runtime.NumGoroutine()), max(files, len(open))
		time.Sleep(100 * time.Microsecond)
	}
	if goroutines > 40 || files > 40 {
		return fmt.Errorf("it had %d goroutines and %d descriptors", goroutines, files)
	}
	return requests[999].Wait()
})

func TestManyReceivesThatTimeOutShareOneInquiry(t *testing.T) {
	t.Parallel()
	allBlame(t, testkit.StartRanks(t, "2", nil, manyReceivesRank...), 1, "did not make the call")
	allBlame(t, testkit.StartRanks(t, "2", []string{"STOPS=1"}, manyReceivesRank...), 1, "stopped")
}

var abortAfterRank = withTimeout("abort after", time.Minute, func(ctx context.Context, world *hier.Comm) error {
	const block = 2 << 20
	short, long, counts := make([]byte, block), make([]byte, 3*block), []int{block, block, block}
	for _, run := range []func(*hier.Comm) error{
		func(c *hier.Comm) error { return hier.Reduce(ctx, c, short, short, hier.Sum, 0) },
		func(c *hier.Comm) error { return hier.Gather(ctx, c, long, short, 0) },
		func(c *hier.Comm) error { return hier.GatherV(ctx, c, long, short, counts, 0) },
		func(c *hier.Comm) error { return hier.Scatter(ctx, c, short, long, 0) },
		func(c *hier.Comm) error { return hier.Alltoall(ctx, c, long, long) },
		func(c *hier.Comm) error { return hier.Scan(ctx, c, short, short, hier.Sum) },
	} {
		for range 3 {
			c, err := world.Dup(ctx)
			if err = errors.Join(err, run(c)); err != nil {
				return err
			} else if c.Rank() == 1 {
				c.Abort(errors.New("it is done"))
			}
			if err := hier.Barrier(ctx, c); !errors.Is(err, hier.ErrPeerFailed) {
				return errors.Join(errors.New("the next call did not fail"), err)
			}
			_ = c.Close()
		}
	}
	return nil
})

func TestACollectiveThatTheFailedRankFinishedSucceedsEverywhere(t *testing.T) {
	succeed(t, "3x1", nil, abortAfterRank)
}

var recoveringRank = withTimeout("recovering", time.Minute, func(ctx context.Context, c *hier.Comm) error {
	dup, err := c.Dup(ctx)
	if c.Rank() == 2 {
		dup.Abort(errors.New("an old story"))
	}
	if hier.Barrier(ctx, dup) == nil {
		return errors.New("the abort went unheard")
	}
	if err = errors.Join(err, hier.SendRecv(ctx, c, []int{0}, (c.Rank()+2)%3, []int{0}, (c.Rank()+1)%3, 0)); err != nil || c.Rank() == 1 {
		return err
	}
	return hier.Barrier(ctx, c)
})

func TestAFailureThatTheProgramGotOverIsNotBlamedLater(t *testing.T) {
	allBlame(t, testkit.StartRanks(t, "3", nil, recoveringRank...), 1, "without making this call")
}

// Ranks 1 and 4 have a link for messages and none for news, and rank 0's departure keeps that of rank 4 from spreading.
var closeThenStopRank = withTimeout("close then stop", time.Minute, func(ctx context.Context, world *hier.Comm) error {
	c, err := world.Dup(ctx)
	if other := 5 - world.Rank(); err == nil && (other == 1 || other == 4) {
		err = hier.SendRecv(ctx, c, []int{0}, other, []int{0}, other, 0)
	}
	if world.Rank() == 0 {
		err = errors.Join(err, c.Close())
	}
	err = errors.Join(err, hier.Barrier(ctx, world))
	switch world.Rank() {
	case 4:
		err = errors.Join(err, c.Close())
		fmt.Println("stopping")
		stopSelf()
	case 1, 2:
		time.Sleep(2 * time.Second)
		err = errors.Join(err, hier.SendRecv(ctx, c, []int{0}, 3-world.Rank(), []int{0}, 3-world.Rank(), 0))
		fmt.Println("exchanged")
	}
	return errors.Join(err, hier.Barrier(ctx, world))
})

func TestARankThatClosesAndIsThenStoppedBreaksNothing(t *testing.T) {
	t.Parallel()
	ranks := testkit.StartRanks(t, "6x1", nil, closeThenStopRank...)
	ranks[4].Await("stopping")
	ranks[1].Await("exchanged")
	ranks[4].Signal(syscall.SIGCONT)
	ranks.Ends(0)
}

var multicastBcastRank = withTimeout("multicast bcast", time.Second, func(ctx context.Context, c *hier.Comm) error {
	message := make([]byte, 8<<20)
	return repeat(func() error { return hier.Bcast(ctx, c, message, 0) })
})

func TestARankThatFailsInAMulticastBcastIsNamed(t *testing.T) {
	for _, k := range []struct {
		victim int
		signal syscall.Signal
	}{{0, syscall.SIGKILL}, {3, syscall.SIGKILL}, {4, syscall.SIGSTOP}} {
		t.Run(fmt.Sprint(k.victim), func(t *testing.T) {
			t.Parallel()
			ranks := testkit.StartRanks(t, "2,2,1", []string{"HIER_BCAST=multicast"}, multicastBcastRank...)
			ranks.Await("running")
			time.Sleep(50 * time.Millisecond)
			ranks[k.victim].Signal(k.signal)
			allBlame(t, ranks, k.victim, "Bcast")
		})
	}
}
