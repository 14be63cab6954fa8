package p2p

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// The progress goroutine takes over once no call has come for a whole pause. While calls keep coming, its pauses grow.
	shortestPause = time.Millisecond
	longestPause  = 16 * time.Millisecond
	// A parked goroutine wakes this often to look at the timeouts, and seldom if there are no requests.
	checkPause = 100 * time.Millisecond
	idlePause  = time.Minute

	// Trying a socket is a system call, so links that no request uses are tried only in some turns.
	sweepEvery = 64
	checkEvery = 16 * sweepEvery
)

// progressLock decides which goroutine makes progress. That one holds mu, even asleep, and gives it up to whoever wants it.
type progressLock struct {
	mu     sync.Mutex
	wanted atomic.Int32 // goroutines that wait for mu
	queued atomic.Int32 // callers that have given it up, and still wait for their requests
	calls  atomic.Uint32
	// resting says that the progress goroutine waits for a long call to end.
	resting              atomic.Bool
	vacant, resume, kick chan struct{}

	current *Request // that of the caller who holds mu
	count   uint32

	news   atomic.Bool // the control plane has some, or a context has ended
	bellMu sync.Mutex
	bell   wait.Bell
}

func (p *progressLock) init() {
	p.vacant, p.resume, p.kick = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{}, 1)
	p.news.Store(true)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (p *progressLock) setBell(bell wait.Bell) {
	p.bellMu.Lock()
	defer p.bellMu.Unlock()
	p.bell = bell
}

func (p *progressLock) ring() {
	p.bellMu.Lock()
	defer p.bellMu.Unlock()
	if p.bell.Word != nil {
		p.bell.Ring(wait.Anyone)
	}
}

// Wake has the endpoint look for news. It may be called from any goroutine.
func (p *progressLock) Wake() {
	p.news.Store(true)
	p.ring()
	signal(p.kick)
}

func (p *progressLock) lock() {
	p.calls.Add(1)
	if !p.mu.TryLock() {
		p.wanted.Add(1)
		p.ring()
		p.mu.Lock()
		p.wanted.Add(-1)
	}
}

func (e *Endpoint) unlock() {
	e.releaseLock()
	if e.queued.Load() > 0 {
		signal(e.vacant)
	}
	if e.resting.Load() {
		signal(e.resume)
	}
}

func (e *Endpoint) releaseLock() {
	e.current = nil
	if e.failure == nil {
		e.Waiter.Moved()
	}
	e.mu.Unlock()
}

// await makes progress until a request has ended, or leaves that to another caller. It reports whether it still holds the lock.
func (e *Endpoint) await(request *Request) (locked bool) {
	for request.left > 0 {
		if e.wanted.Load() > 0 {
			if locked := e.handOver(request); !locked {
				return false
			}
			continue
		}
		e.current = request
		switch moved := e.progress(false); {
		case moved:
			_ = (*monitor)(e).Check() // a failure ends the request
		case request.left == 0:
		case e.connecting > 0: // links are made by other goroutines
			e.watchContext(request)
			request.markAwaited()
			e.park()
		default:
			_ = e.Waiter.Idle() // likewise
		}
	}
	return true
}

// handOver lets another goroutine make progress. It returns with the lock, or else once the request has ended.
func (e *Endpoint) handOver(request *Request) (locked bool) {
	e.watchContext(request)
	request.markAwaited()
	if request.done == nil {
		request.done = make(chan struct{})
	}
	e.queued.Add(1)
	defer e.queued.Add(-1)
	e.releaseLock()
	for {
		select {
		case <-request.done:
			return false
		case <-e.vacant:
			if e.mu.TryLock() { // if not, whoever has it will say when it is vacant again
				return true
			}
		}
	}
}

func (e *Endpoint) park() {
	e.checkTimeouts()
	switch {
	case e.failure != nil:
	case len(e.requests) > 0 || e.troubled > 0 || e.holdingUpRelay() != nil:
		e.Waiter.Park(checkPause)
	default:
		e.wait.End()
		e.Waiter.Park(idlePause)
	}
}

// progressLoop is the progress goroutine. It works while no caller does, so a sender need
// not wait for a rank that computes, and a request from Start goes on by itself.
func (e *Endpoint) progressLoop() {
	timer := time.NewTimer(shortestPause)
	defer timer.Stop()
	for pause := shortestPause; ; timer.Reset(pause) {
		calls := e.calls.Load()
		select {
		case <-e.lifetime.Done():
			return
		case <-e.kick:
		case <-timer.C:
			if e.calls.Load() != calls {
				pause = min(2*pause, longestPause)
				if moved := e.progressIfFree(); moved {
					pause = shortestPause
				}
				continue
			}
		}
		e.resting.Store(true)
		if e.mu.TryLock() {
			e.resting.Store(false)
			if works := e.progressUntilCalled(); !works {
				return
			}
			pause = max(pause/2, shortestPause)
			continue
		}
		select {
		case <-e.lifetime.Done():
		case <-e.resume:
			e.resting.Store(false)
		}
	}
}

// progressIfFree does what can be done between two calls, and reports whether that was
// anything. Calls that need not wait take no turn, however many of them come.
func (e *Endpoint) progressIfFree() (moved bool) {
	if !e.mu.TryLock() {
		return false
	}
	defer e.unlock()
	for e.progress(true) {
		moved = true
		if e.wanted.Load() > 0 {
			break
		}
	}
	e.checkTimeouts()
	return moved
}

// progressUntilCalled makes progress until a caller comes, and reports whether the endpoint still works.
func (e *Endpoint) progressUntilCalled() bool {
	defer e.unlock()
	for e.failure == nil && e.wanted.Load() == 0 {
		if moved := e.progress(true); !moved {
			e.park()
		}
	}
	return e.failure == nil
}

// progress does what can be done without waiting, and reports whether that was anything.
func (e *Endpoint) progress(sweep bool) (moved bool) {
	e.readControlEvents()
	if e.failure != nil {
		return false
	}
	e.count++
	if e.count%checkEvery == 0 {
		e.checkTimeouts()
	}
	// A rank that is about to sleep must be woken by every link.
	sweep = sweep || e.count%sweepEvery == 0 || e.troubled > 0 || e.anyone.receives.oldest != nil || e.Waiter.Bell.Word.Load() != 0
	for i := 0; i < len(e.all) && e.failure == nil; i++ {
		if l := e.all[i]; !l.ended && (sweep || l.local || l.sends.oldest != nil || l.receives.oldest != nil || len(l.queue) > 0) {
			moved = e.advance(l) || moved
		}
	}
	if !e.ready.isEmpty() || !e.needBuffer.isEmpty() {
		moved = e.dispatch() || moved
	}
	if moved {
		e.Waiter.Moved()
	} else if e.troubled > 0 && e.failure == nil {
		return e.endSilentLinks()
	}
	return moved
}
