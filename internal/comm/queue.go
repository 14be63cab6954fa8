package comm

import (
	"context"
	"errors"
	"runtime"
	"runtime/debug"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A Wait for the newest request within promptWait of its Start shows that the program did no work in between.
	promptWait = 5 * time.Microsecond
	// Requests are deferred after so many such Waits in a row. A program that ever overlaps work with them should not lose by it.
	promptWaitsToDefer = 16
)

var errGoexit = errors.New("the program's function ended its goroutine, as t.Fatal does")

// A queue holds a communicator's started collectives, and has one goroutine at a time run them in order. That is
// a goroutine that waits for one of them, if it comes first, and otherwise the worker, which ends once the queue is empty.
//
// Waking the worker takes several times as long as a short call. So while the program waits
// for its requests as soon as it has started them, a short one is left for its Wait to run: see wait.Deferral.
type queue struct {
	hasEntries atomic.Bool
	lastStart  atomic.Int64 // by wait.Now; 0 once a Wait has come since
	// blockedSince is when the program began to wait for the request blockedOn, which the worker has yet to end.
	blockedOn    atomic.Pointer[Request]
	blockedSince atomic.Int64

	mu            sync.Mutex
	first, last   *entry
	isRunning     bool // some goroutine has the first entry
	isWorkerWoken bool // and has not yet looked at the queue
	newest        *Request
	deferral      wait.Deferral
	promptWaits   int // in a row
	waiters       int // goroutines that sleep in await
}

// An entry is a request in the queue.
type entry struct {
	Request
	next    *entry
	ctx     context.Context
	args    call.Args
	refusal error         // see Refuse
	onGPU   *coll.GPUCall // see StartProxy
	unwatch func() bool   // see watch
}

func (e *entry) bytes() int { return max(len(e.args.Dst), len(e.args.Src)) }

func (q *queue) add(e *entry) {
	q.mu.Lock()
	if q.last == nil {
		q.first = e
		q.hasEntries.Store(true)
	} else {
		// The end of a context that the entry before has too is noticed there.
		if q.last.next = e; e.ctx != nil && (q.last.ctx == nil || q.last.ctx.Done() != e.ctx.Done()) {
			e.unwatch = e.comm.watch(e.ctx)
		}
	}
	if q.last, q.newest = e, &e.Request; q.lastStart.Load() != 0 { // no Wait has come since the last Start
		q.promptWaits = 0
	}
	isWoken := q.findRunner(e)
	q.mu.Unlock()
	if isWoken && runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched() // or the call would begin only when the caller is preempted
	}
	q.lastStart.Store(int64(wait.Now()))
}

// watch breaks the communicator if ctx ends while its call waits for its turn. That ends the calls before it too.
func (c *Comm) watch(ctx context.Context) (stop func() bool) {
	return context.AfterFunc(ctx, func() { c.Failures().Revoke(fault.FromContext(ctx, c.rank)) })
}

// findRunner sees to it that an entry will run, and reports whether it has woken the worker for that.
func (q *queue) findRunner(e *entry) (isWoken bool) {
	if q.promptWaits < promptWaitsToDefer || q.waiters > 0 || e.bytes() > p2p.EagerBytes || e.args.UserOp != nil || e.onGPU != nil {
		return q.wakeWorker()
	}
	q.deferral.Set()
	return false
}

func (q *queue) wakeWorker() (isWoken bool) {
	if isWoken = q.first != nil && !q.isRunning && !q.isWorkerWoken; isWoken {
		q.isWorkerWoken = true
		go q.work()
	}
	return isWoken
}

// hurry wakes the worker if entries wait for nobody, and reports whether it has.
func (q *queue) hurry() (isWoken bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.wakeWorker()
}

// work is the worker.
func (q *queue) work() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.isWorkerWoken = false
	q.runUntil(nil)
}

// runUntil runs the entries until a request has ended, unless another goroutine is doing so. The worker gives nil. It holds mu between entries.
func (q *queue) runUntil(awaited *Request) {
	if q.isRunning {
		return
	}
	q.isRunning = true
	defer func() { // even if the program's function ends this goroutine
		if q.isRunning = false; q.first != nil {
			q.findRunner(q.first)
		}
	}()
	// The program's function must not panic in a goroutine of the program's that only waits.
	for q.first != nil && (awaited == nil || !awaited.hasEnded.Load() && q.first.args.UserOp == nil) {
		q.runFirst(awaited == nil && q.waiters == 0)
	}
}

func (q *queue) runFirst(inBackground bool) {
	e, err := q.first, errGoexit // unless the call returns
	q.mu.Unlock()
	defer func() {
		q.mu.Lock()
		if err == errGoexit { //nolint:errorlint // it is this very value
			err = fault.InCall(e.kind, err)
		}
		if e.err = err; err != nil && e.onGPU != nil { // even if the call was turned away
			e.onGPU.Gate.Abandon(false)
		}
		e.hasEnded.Store(true)
		if e.done != nil {
			close(e.done)
		}
		if q.first = e.next; q.first == nil {
			q.last = nil
			q.hasEntries.Store(false)
		}
		e.next, e.ctx, e.args, e.onGPU = nil, nil, call.Args{}, nil // the program may keep the request
	}()
	if e.unwatch != nil {
		e.unwatch()
	}
	err = e.comm.doNow(e.ctx, e.kind, func() error { return e.run(inBackground) })
}

func (e *entry) run(inBackground bool) (err error) {
	c := e.comm
	if e.refusal != nil {
		return c.Invalid(e.refusal)
	} else if e.onGPU != nil {
		err = c.engine.RunProxy(e.onGPU)
		c.observer.planRan = err == nil
		return err
	}
	c.waiter.Background = inBackground
	defer func() {
		if c.waiter.Background = false; e.args.UserOp == nil {
			return
		} else if value := recover(); value != nil { // the program could not recover it on the worker
			err = fault.New(fault.Aborted, c.rank, "the program's function panicked: %v\n%s", value, debug.Stack())
		}
	}()
	return c.run(&e.args)
}

// await returns once a request has ended.
func (q *queue) await(r *Request) {
	started := time.Duration(q.lastStart.Swap(0))
	if started == 0 && r.hasEnded.Load() {
		return
	}
	q.mu.Lock()
	defer q.mu.Unlock()
	if started != 0 && r == q.newest && wait.Now()-started < promptWait {
		q.promptWaits++
	} else if started != 0 {
		q.promptWaits = 0
	}
	if q.runUntil(r); !r.hasEnded.Load() {
		q.waiters++
		q.mu.Unlock()
		<-q.channelOf(r)
		q.mu.Lock()
		q.waiters--
	}
}

// awaitAll is for a blocking call, whose turn comes after that of all requests.
func (q *queue) awaitAll(ctx context.Context) {
	q.mu.Lock()
	last := q.last
	q.mu.Unlock()
	if last == nil {
		return
	} else if ctx != nil {
		defer last.comm.watch(ctx)()
	}
	q.await(&last.Request)
}

// channelOf returns a channel that is closed when a request has ended. The program counts as waiting for it from now on.
func (q *queue) channelOf(r *Request) chan struct{} {
	q.mu.Lock()
	defer q.mu.Unlock()
	if r.hasEnded.Load() {
		return closedChannel
	} else if r.done == nil {
		r.done = make(chan struct{})
	}
	if q.blockedFor() == 0 {
		q.blockedSince.Store(int64(wait.Now()))
		q.blockedOn.Store(r)
	}
	return r.done
}

// blockedFor is how long the program has been waiting for the worker.
func (q *queue) blockedFor() time.Duration {
	if r := q.blockedOn.Load(); r != nil && !r.hasEnded.Load() {
		return wait.Now() - time.Duration(q.blockedSince.Load())
	}
	return 0
}
