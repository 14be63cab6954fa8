package wait

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// A strictMonitor records who is awaited, and ends a wait that hangs.
type strictMonitor struct {
	err     error
	awaited []int
}

func (m *strictMonitor) Check() error { return m.err }

func (m *strictMonitor) Stalled(idle time.Duration, awaited []int) error {
	if m.awaited = append(m.awaited[:0], awaited...); idle > time.Minute {
		return errors.New("it hangs")
	}
	return nil
}

func newWaiter(t *testing.T, sleepers *atomic.Uint32) *Waiter {
	event, err := sys.NewEvent()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(event.Close)
	return &Waiter{Bell: Bell{Word: new(atomic.Uint32), Event: event, Sleepers: sleepers}, Monitor: new(strictMonitor), Background: true}
}

func TestTwoRanksTakeTurnsAndLeaveNoTrace(t *testing.T) {
	var turn, sleepers atomic.Uint32
	waiters := []*Waiter{newWaiter(t, &sleepers), newWaiter(t, &sleepers)}
	quiet := newWaiter(t, nil).Bell.Event
	var ranks sync.WaitGroup
	for rank, w := range waiters {
		ranks.Go(func() {
			for mine := uint32(rank); mine < 4000; mine += 2 {
				for turn.Load() != mine {
					if w.OnLocal(1-rank, 1-rank); mine%3 == 0 { // it then sleeps in poll, not on the futex
						w.OnSocket(quiet, sys.Readable)
					}
					if err := w.Idle(); err != nil {
						t.Error(err)
						return
					}
				}
				w.Moved()
				if turn.Add(1); sleepers.Load() > 0 {
					waiters[1-rank].Bell.Ring(LocalRank(rank))
				}
			}
		})
	}
	if ranks.Wait(); sleepers.Load() != 0 || waiters[0].Bell.Word.Load() != 0 || waiters[1].Bell.Word.Load() != 0 {
		t.Errorf("%d ranks still count as asleep", sleepers.Load())
	}
}

func TestOnlyTheAwaitedRankWakesASleeper(t *testing.T) {
	w := newWaiter(t, nil)
	for w.Bell.Word.Load() == 0 {
		w.OnLocal(3, 13)
		_ = w.Idle()
	}
	if w.Bell.Ring(LocalRank(4)); w.Bell.Word.Load() == 0 {
		t.Error("another rank woke it")
	}
	if w.Bell.Ring(LocalRank(3)); w.Bell.Word.Load() != 0 {
		t.Error("the awaited rank did not wake it")
	}
}

func TestTheMonitorHearsWhoIsAwaitedAndCanEndTheWait(t *testing.T) {
	w := newWaiter(t, nil)
	monitor := w.Monitor.(*strictMonitor)
	for monitor.awaited == nil {
		w.OnLocal(0, 5)
		w.OnRemote(9)
		_ = w.Idle()
	}
	monitor.err = context.Canceled
	if err := w.Idle(); !errors.Is(err, context.Canceled) || len(monitor.awaited) != 2 || monitor.awaited[0] != 5 || monitor.awaited[1] != 9 {
		t.Errorf("got %v, after waiting for %v", err, monitor.awaited)
	}
}

func TestBackoffRestsFromYieldingLongerWhileSlicesKeepBeingLost(t *testing.T) {
	var b Backoff
	clock := time.Second
	restAfterALostSlice := func() (waits int) {
		b.yielded(clock, clock+2*sliceTime, false)
		for clock += 2 * sliceTime; !b.yields(0, false); waits++ {
			b.ended(false, 0, false)
		}
		return waits
	}
	for _, want := range []int{0, firstRest, 4 * firstRest, 16 * firstRest} {
		if got := restAfterALostSlice(); got != want {
			t.Errorf("it rested for %d waits, not %d", got, want)
		}
	}
	b.yielded(clock, clock+switchTime/2, false)
	if clock += time.Second; restAfterALostSlice() != 0 {
		t.Error("a long calm was not forgiven")
	}
	if b.ended(false, 0, false); b.waits%respinEvery != 0 && b.spins() != 0 {
		t.Error("it spins on a core that it shares")
	}
}

func TestAStopwatchCountsLittleOfASuspension(t *testing.T) {
	var s Stopwatch
	s.Elapsed()
	if s.last -= time.Hour; s.Elapsed() != longestGap {
		t.Errorf("an hour between two looks counted as %v", s.total)
	}
}

func TestTimersFireUnlessStopped(t *testing.T) {
	AfterFunc(50*time.Millisecond, func() { t.Error("a stopped timer fired") })()
	began := time.Now()
	ctx, cancel := WithTimeout(t.Context(), 100*time.Millisecond)
	defer cancel()
	if <-ctx.Done(); !errors.Is(ctx.Err(), context.DeadlineExceeded) || time.Since(began) < 100*time.Millisecond {
		t.Errorf("it ended with %v after %v", ctx.Err(), time.Since(began))
	}
}
