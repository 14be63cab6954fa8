package p2p

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// The stand-in takes over once no call has come for a whole nap. While calls keep coming, its naps grow.
	shortestNap = time.Millisecond
	longestNap  = 16 * time.Millisecond
	// A parked driver wakes this often to audit its jobs, and seldom if it has none.
	auditNap = 100 * time.Millisecond
	idleNap  = time.Minute

	// Trying a socket is a system call, so links that no job uses are tried only in some turns.
	sweepEvery = 64
	auditEvery = 16 * sweepEvery
)

// turns decides who drives. The driver holds mu, even asleep, and gives it up to whoever wants it.
type turns struct {
	mu     sync.Mutex
	wanted atomic.Int32 // goroutines that wait for mu
	queued atomic.Int32 // callers that have given it up, and still wait for their jobs
	calls  atomic.Uint32
	// resting says that the stand-in waits for a long call to end.
	resting              atomic.Bool
	vacant, resume, kick chan struct{}

	current *Job // the driver's own
	count   uint32

	news   atomic.Bool // the control plane has some, or a context has ended
	bellMu sync.Mutex
	bell   wait.Bell
}

func (t *turns) init() {
	t.vacant, t.resume, t.kick = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{}, 1)
	t.news.Store(true)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (t *turns) setBell(bell wait.Bell) {
	t.bellMu.Lock()
	defer t.bellMu.Unlock()
	t.bell = bell
}

func (t *turns) ring() {
	t.bellMu.Lock()
	defer t.bellMu.Unlock()
	if t.bell.Word != nil {
		t.bell.Ring(wait.Anyone)
	}
}

// Wake has the office look for news. It may be called from any goroutine.
func (t *turns) Wake() {
	t.news.Store(true)
	t.ring()
	signal(t.kick)
}

func (t *turns) lock() {
	if t.calls.Add(1); !t.mu.TryLock() {
		t.wanted.Add(1)
		t.ring()
		t.mu.Lock()
		t.wanted.Add(-1)
	}
}

func (o *Office) unlock() {
	o.letGo()
	if o.queued.Load() > 0 {
		signal(o.vacant)
	}
	if o.resting.Load() {
		signal(o.resume)
	}
}

func (o *Office) letGo() {
	if o.current = nil; o.failure == nil {
		o.Waiter.Moved()
	}
	o.mu.Unlock()
}

// await drives until a job has ended, or leaves that to another caller. It reports whether it still holds the lock.
func (o *Office) await(job *Job) (locked bool) {
	for job.awaited = true; job.left > 0; {
		if o.wanted.Load() > 0 {
			if !o.giveWay(job) {
				return false
			}
			continue
		}
		switch o.current = job; {
		case o.turn(false):
			_ = (*monitor)(o).Check() // a failure ends the job
		case job.left == 0:
		case o.greeting > 0: // links are made by other goroutines
			o.watchContext(job)
			o.park()
		default:
			_ = o.Waiter.Idle() // likewise
		}
	}
	return true
}

// giveWay lets another goroutine drive. It returns with the lock, or else once the job has ended.
func (o *Office) giveWay(job *Job) (locked bool) {
	if o.watchContext(job); job.done == nil {
		job.done = make(chan struct{})
	}
	o.queued.Add(1)
	defer o.queued.Add(-1)
	for o.letGo(); ; {
		select {
		case <-job.done:
			return false
		case <-o.vacant:
			if o.mu.TryLock() { // if not, whoever has it will say when it is vacant again
				return true
			}
		}
	}
}

func (o *Office) park() {
	if o.audit(false); len(o.jobs) > 0 {
		o.Waiter.Park(auditNap)
	} else if o.failure == nil {
		o.Waiter.Park(idleNap)
	}
}

// standIn drives while no caller does. So a sender need not wait for a rank that
// computes, and a job from Start goes on by itself.
func (o *Office) standIn() {
	timer := time.NewTimer(shortestNap)
	defer timer.Stop()
	for nap := shortestNap; ; timer.Reset(nap) {
		calls := o.calls.Load()
		select {
		case <-o.lifetime.Done():
			return
		case <-o.kick:
		case <-timer.C:
			if o.calls.Load() != calls {
				if nap = min(2*nap, longestNap); o.glance() {
					nap = shortestNap
				}
				continue
			}
		}
		o.resting.Store(true)
		if o.mu.TryLock() {
			o.resting.Store(false)
			if !o.serve() {
				return
			}
			nap = max(nap/2, shortestNap)
			continue
		}
		select {
		case <-o.lifetime.Done():
		case <-o.resume:
			o.resting.Store(false)
		}
	}
}

// glance does what can be done between two calls, and reports whether that was
// anything. Calls that need not wait take no turn, however many of them come.
func (o *Office) glance() (moved bool) {
	if !o.mu.TryLock() {
		return false
	}
	defer o.unlock()
	for o.turn(true) {
		if moved = true; o.wanted.Load() > 0 {
			break
		}
	}
	return moved
}

// serve drives until a caller comes, and reports whether the office still works.
func (o *Office) serve() bool {
	defer o.unlock()
	for o.failure == nil && o.wanted.Load() == 0 {
		if !o.turn(true) {
			o.park()
		}
	}
	return o.failure == nil
}

// turn does what can be done without waiting, and reports whether that was anything.
func (o *Office) turn(sweep bool) (moved bool) {
	if o.heed(); o.failure != nil {
		return false
	}
	if o.count++; o.count%auditEvery == 0 {
		o.audit(false)
	}
	// A rank that is about to sleep must be woken by every link.
	sweep = sweep || o.count%sweepEvery == 0 || o.troubled > 0 || o.Waiter.Bell.Word.Load() != 0
	for i := 0; i < len(o.all) && o.failure == nil; i++ {
		if l := o.all[i]; !l.ended && (sweep || l.local || l.users > 0 || len(l.queue) > 0) {
			moved = o.advance(l) || moved
		}
	}
	// Many sends that wait for one frame must not all be looked at after each frame before it.
	if n := len(o.outgoing); n > 0 && (n <= shortQueue || !moved || o.count%auditEvery == 0) {
		moved = o.dispatch() || moved
	}
	if moved {
		o.Waiter.Moved()
	} else if o.troubled > 0 && o.failure == nil {
		return o.judge()
	}
	return moved
}
