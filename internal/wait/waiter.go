// Package wait is how a rank passes the time until its peers act: it spins,
// then yields, then sleeps.
//
// The caller owns the loop. It tries to advance, notes what blocks it with
// OnLocal, OnRemote and OnSocket, and then calls Idle, or Moved if it advanced.
package wait

import (
	"cmp"
	"runtime"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/sys"
)

// One sleep lasts a quarter of the wait so far, within these bounds. Each waking
// costs Go's runtime some 200 µs, so a long wait must have few.
const (
	// FirstSleep is how late an ended context may be noticed. Past it, the Monitor must ring the bell for that.
	FirstSleep   = 25 * time.Millisecond
	longestSleep = 500 * time.Millisecond
)

// A Monitor decides when a wait must be given up.
type Monitor interface {
	// Check returns the error that ends the call, if there is one yet.
	Check() error
	// Stalled is told, before each sleep, how long nothing has moved and which
	// ranks are awaited. It returns an error once that is too long.
	Stalled(idle time.Duration, awaited []int) error
}

// A Waiter does the waiting of one communicator on one rank.
type Waiter struct {
	Bell    Bell
	Monitor Monitor
	Backoff Backoff
	// Pipelining is set while large data moves. Peers then keep a core for long, to good purpose.
	Pipelining bool
	// Goroutines is set when some peers are goroutines of this process.
	Goroutines bool
	// Background is set while the program computes beside this wait, and needs the core more.
	Background bool
	// Progress, if not nil, moves the messages of MPI, which an awaited rank may need before it can come.
	Progress func()

	ringers  Ringer
	awaited  []int
	sockets  []sys.PollFD
	isPolled bool
	onDevice bool

	wasOnDevice bool // at any time in this wait
	idling      bool
	spins       int
	began       time.Duration // when spinning ended, on the package's clock
	lastSeen    time.Duration
	idle        time.Duration
	armed       uint32 // what Bell.Word was set to
	counted     bool   // among Bell.Sleepers
	slept       bool
	tally       tally
}

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// OnLocal notes that the caller waits for a flag of rank, the index-th of its node.
func (w *Waiter) OnLocal(index, rank int) {
	w.ringers |= LocalRank(index)
	w.awaited = append(w.awaited, rank)
}

// OnRemote notes that the caller waits for rank, over the network.
func (w *Waiter) OnRemote(rank int) { w.awaited = append(w.awaited, rank) }

// OnSocket notes that the caller can go on once fd has events.
func (w *Waiter) OnSocket(fd sys.FD, events int16) {
	w.sockets = append(w.sockets, sys.PollFD{FD: fd, Events: events})
}

// OnPolled notes that the caller waits for something that wakes nobody, and so must try again soon.
func (w *Waiter) OnPolled() { w.isPolled = true }

// OnDevice notes that the caller waits for its own GPU. That is work, and does not count as waiting for other ranks.
func (w *Waiter) OnDevice() { w.onDevice = true }

// IsOnDevice reports that to the Monitor.
func (w *Waiter) IsOnDevice() bool { return w.onDevice }

// Moved notes that the caller advanced, which ends the current wait.
func (w *Waiter) Moved() {
	w.clearBlockers()
	if w.idling {
		w.end()
	}
}

func (w *Waiter) end() {
	if w.armed != 0 {
		w.Bell.Word.Store(0)
	}
	if w.counted {
		w.counted = false
		w.Bell.Sleepers.Add(^uint32(0))
	}
	switch {
	case w.wasOnDevice:
		w.wasOnDevice = false
	case w.began != 0:
		w.tally.add(w.began, now())
		w.Backoff.ended(w.slept, w.idle, w.Pipelining)
	default:
		w.Backoff.sharesCore = false // spinning paid
	}
	w.idling, w.spins, w.began, w.idle, w.armed, w.slept = false, 0, 0, 0, 0, false
}

func (w *Waiter) clearBlockers() {
	w.ringers, w.awaited, w.sockets, w.isPolled, w.onDevice = 0, w.awaited[:0], w.sockets[:0], false, false
}

// Turn is Moved or Idle, for a loop that may keep moving for long and must be stoppable meanwhile.
func (w *Waiter) Turn(moved bool) error {
	if !moved {
		return w.Idle()
	}
	w.Moved()
	return w.Monitor.Check()
}

// Idle lets a little time pass, or returns the error that ends the call.
func (w *Waiter) Idle() error {
	w.idling = true
	var err error
	// Trying a socket is a system call, which is pause enough.
	if len(w.sockets) > 0 || w.isPolled || !w.Spin() {
		err = w.yieldOrSleep()
	}
	w.clearBlockers()
	return err
}

// Spin is the first stage of Idle alone. It returns false, at once, when that is over.
func (w *Waiter) Spin() bool {
	if w.spins >= w.Backoff.spins() {
		return false
	}
	w.idling = true
	w.spins++
	sys.Pause()
	return true
}

func (w *Waiter) yieldOrSleep() error {
	if err := w.Monitor.Check(); err != nil {
		return err
	}
	start := now()
	if w.began == 0 {
		startDeferredWork()
		w.began, w.lastSeen = start, start
		w.tally.firstOfCall = cmp.Or(w.tally.firstOfCall, start)
	}
	if w.wasOnDevice = w.wasOnDevice || w.onDevice; w.onDevice && start-w.began < deviceSpin {
		offerCore()
		return nil
	}
	if w.armed == 0 && !w.slept && !w.Background && w.Backoff.yields(start-w.began, w.Pipelining) {
		if w.Goroutines {
			runtime.Gosched()
			start = now()
		}
		sys.Yield()
		w.Backoff.yielded(start, now(), w.Pipelining)
		w.progressWhileYielding(start - w.began)
		return nil
	}
	return w.sleep()
}

func (w *Waiter) sleep() error {
	state := uint32(w.ringers) | asleepBit
	if len(w.sockets) > 0 {
		state |= pollBit
	}
	if state != w.armed {
		w.armed = state
		w.Bell.Word.Store(state)
		if !w.counted && w.Bell.Sleepers != nil {
			w.counted = true
			w.Bell.Sleepers.Add(1)
		}
		return nil // the caller must look once more before it is safe to sleep
	}
	if err := w.Monitor.Stalled(w.idle, w.awaited); err != nil {
		return err
	}
	switch length := w.length(); {
	case w.Background && ranOtherGoroutines():
	case w.onDevice:
		runtime.Gosched()
		w.doze(state, napAfter(w.idle))
	case w.isPolled:
		sys.Yield()
	case w.Progress != nil:
		w.progressInsteadOfSleeping(state, length)
	default:
		w.doze(state, length)
	}
	if w.Bell.Word.Load() == 0 {
		w.armed = 0
	}
	// Time for which this process was suspended is nobody else's fault.
	woke := now()
	w.idle += min(woke-w.lastSeen, longestGap)
	w.lastSeen, w.slept = woke, true
	return nil
}

// doze sleeps until the bell rings or a socket is ready, for length at most. It reports whether neither has happened.
func (w *Waiter) doze(state uint32, length time.Duration) (isQuiet bool) {
	if state&pollBit == 0 {
		if length > 0 {
			sys.FutexWait(w.Bell.Word, state, length)
		}
		return w.Bell.Word.Load() == state
	}
	watched := len(w.sockets)
	w.OnSocket(w.Bell.Event, sys.Readable)
	sys.Poll(w.sockets, length)
	if w.sockets[watched].Revents != 0 {
		w.Bell.Event.Drain()
	}
	isQuiet = !slices.ContainsFunc(w.sockets, func(s sys.PollFD) bool { return s.Revents != 0 })
	w.sockets = w.sockets[:watched]
	return isQuiet
}

func (w *Waiter) length() time.Duration {
	// With nobody to ring or to poll, it is a goroutine of the control plane that is awaited.
	if w.idle < sys.Doze && !w.Goroutines && !w.Background && (w.ringers != 0 || len(w.sockets) > 0) {
		return sys.Doze
	}
	return min(max(FirstSleep, w.idle/4), longestSleep)
}

// ranOtherGoroutines offers this thread to goroutines that have none. One that
// sleeps in a system call keeps its place until the runtime notices, for up to 10 ms.
func ranOtherGoroutines() bool {
	start := now()
	runtime.Gosched()
	return now()-start > sliceTime
}
