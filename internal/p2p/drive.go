package p2p

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// The stand-in takes over once no call has come for a whole nap. While calls keep coming, its naps grow.
	shortestPause = time.Millisecond
	longestPause  = 16 * time.Millisecond
	// A parked driver wakes this often to audit its jobs, and seldom if it has none.
	checkPause = 100 * time.Millisecond
	idlePause  = time.Minute

	// Trying a socket is a system call, so links that no job uses are tried only in some turns.
	sweepEvery = 64
	checkEvery = 16 * sweepEvery
)

// progressLock decides who drives. The driver holds mu, even asleep, and gives it up to whoever wants it.
type progressLock struct {
	mu     sync.Mutex
	wanted atomic.Int32 // goroutines that wait for mu
	queued atomic.Int32 // callers that have given it up, and still wait for their jobs
	calls  atomic.Uint32
	// resting says that the stand-in waits for a long call to end.
	resting              atomic.Bool
	vacant, resume, kick chan struct{}

	current *Request // the driver's own
	count   uint32

	news   atomic.Bool // the control plane has some, or a context has ended
	bellMu sync.Mutex
	bell   wait.Bell
}

func (t *progressLock) init() {
	t.vacant, t.resume, t.kick = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{}, 1)
	t.news.Store(true)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (t *progressLock) setBell(bell wait.Bell) {
	t.bellMu.Lock()
	defer t.bellMu.Unlock()
	t.bell = bell
}

func (t *progressLock) ring() {
	t.bellMu.Lock()
	defer t.bellMu.Unlock()
	if t.bell.Word != nil {
		t.bell.Ring(wait.Anyone)
	}
}

// Wake has the office look for news. It may be called from any goroutine.
func (t *progressLock) Wake() {
	t.news.Store(true)
	t.ring()
	signal(t.kick)
}

func (t *progressLock) lock() {
	if t.calls.Add(1); !t.mu.TryLock() {
		t.wanted.Add(1)
		t.ring()
		t.mu.Lock()
		t.wanted.Add(-1)
	}
}

func (o *Endpoint) unlock() {
	o.releaseLock()
	if o.queued.Load() > 0 {
		signal(o.vacant)
	}
	if o.resting.Load() {
		signal(o.resume)
	}
}

func (o *Endpoint) releaseLock() {
	if o.current = nil; o.failure == nil {
		o.Waiter.Moved()
	}
	o.mu.Unlock()
}

// await drives until a job has ended, or leaves that to another caller. It reports whether it still holds the lock.
func (o *Endpoint) await(request *Request) (locked bool) {
	for request.awaited = true; request.left > 0; {
		if o.wanted.Load() > 0 {
			if !o.handOver(request) {
				return false
			}
			continue
		}
		switch o.current = request; {
		case o.progress(false):
			_ = (*monitor)(o).Check() // a failure ends the job
		case request.left == 0:
		case o.connecting > 0: // links are made by other goroutines
			o.watchContext(request)
			o.park()
		default:
			_ = o.Waiter.Idle() // likewise
		}
	}
	return true
}

// handOver lets another goroutine drive. It returns with the lock, or else once the job has ended.
func (o *Endpoint) handOver(request *Request) (locked bool) {
	if o.watchContext(request); request.done == nil {
		request.done = make(chan struct{})
	}
	o.queued.Add(1)
	defer o.queued.Add(-1)
	for o.releaseLock(); ; {
		select {
		case <-request.done:
			return false
		case <-o.vacant:
			if o.mu.TryLock() { // if not, whoever has it will say when it is vacant again
				return true
			}
		}
	}
}

func (o *Endpoint) park() {
	if o.checkRequests(false); len(o.requests) > 0 {
		o.Waiter.Park(checkPause)
	} else if o.failure == nil {
		o.Waiter.Park(idlePause)
	}
}

// progressLoop drives while no caller does. So a sender need not wait for a rank that
// computes, and a job from Start goes on by itself.
func (o *Endpoint) progressLoop() {
	timer := time.NewTimer(shortestPause)
	defer timer.Stop()
	for pause := shortestPause; ; timer.Reset(pause) {
		calls := o.calls.Load()
		select {
		case <-o.lifetime.Done():
			return
		case <-o.kick:
		case <-timer.C:
			if o.calls.Load() != calls {
				if pause = min(2*pause, longestPause); o.progressIfFree() {
					pause = shortestPause
				}
				continue
			}
		}
		o.resting.Store(true)
		if o.mu.TryLock() {
			o.resting.Store(false)
			if !o.progressUntilCalled() {
				return
			}
			pause = max(pause/2, shortestPause)
			continue
		}
		select {
		case <-o.lifetime.Done():
		case <-o.resume:
			o.resting.Store(false)
		}
	}
}

// progressIfFree does what can be done between two calls, and reports whether that was
// anything. Calls that need not wait take no turn, however many of them come.
func (o *Endpoint) progressIfFree() (moved bool) {
	if !o.mu.TryLock() {
		return false
	}
	defer o.unlock()
	for o.progress(true) {
		if moved = true; o.wanted.Load() > 0 {
			break
		}
	}
	return moved
}

// progressUntilCalled drives until a caller comes, and reports whether the office still works.
func (o *Endpoint) progressUntilCalled() bool {
	defer o.unlock()
	for o.failure == nil && o.wanted.Load() == 0 {
		if !o.progress(true) {
			o.park()
		}
	}
	return o.failure == nil
}

// progress does what can be done without waiting, and reports whether that was anything.
func (o *Endpoint) progress(sweep bool) (moved bool) {
	if o.readControlEvents(); o.failure != nil {
		return false
	}
	if o.count++; o.count%checkEvery == 0 {
		o.checkRequests(false)
	}
	// A rank that is about to sleep must be woken by every link.
	sweep = sweep || o.count%sweepEvery == 0 || o.troubled > 0 || o.Waiter.Bell.Word.Load() != 0
	for i := 0; i < len(o.all) && o.failure == nil; i++ {
		if l := o.all[i]; !l.ended && (sweep || l.local || l.users > 0 || len(l.queue) > 0) {
			moved = o.advance(l) || moved
		}
	}
	// Many sends that wait for one frame must not all be looked at after each frame before it.
	if n := len(o.outgoing); n > 0 && (n <= shortQueue || !moved || o.count%checkEvery == 0) {
		moved = o.dispatch() || moved
	}
	if moved {
		o.Waiter.Moved()
	} else if o.troubled > 0 && o.failure == nil {
		return o.endSilentLinks()
	}
	return moved
}
