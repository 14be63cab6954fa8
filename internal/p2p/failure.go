package p2p

import (
	"context"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file ends requests for what the failure model, or their contexts, have to say.

// monitor is an Endpoint as its own wait.Monitor. A failure ends the request of the goroutine that waits, and so its wait.
type monitor Endpoint

func (m *monitor) Check() error {
	e := (*Endpoint)(m)
	e.checkContext(e.current)
	return e.failure
}

func (m *monitor) Stalled(idle time.Duration, _ []int) error {
	e := (*Endpoint)(m)
	if idle > 0 {
		e.current.markAwaited()
	}
	if idle >= wait.FirstSleep {
		e.watchContext(e.current)
	}
	e.checkTimeouts()
	return e.failure
}

func (e *Endpoint) checkContext(r *Request) {
	if r.left > 0 && r.ctx.Err() != nil {
		e.fail(fault.FromContext(r.ctx, e.Rank))
	}
}

// watchContext is for a request whose caller no longer looks at its context itself.
func (e *Endpoint) watchContext(r *Request) {
	if r.left > 0 && r.unwatch == nil && r.ctx.Done() != nil {
		r.unwatch = context.AfterFunc(r.ctx, func() {
			e.canceledMu.Lock()
			e.canceled = append(e.canceled, r)
			e.canceledMu.Unlock()
			e.Wake()
		})
	}
}

// fail breaks the communicator for a cause that this rank has found.
func (e *Endpoint) fail(f *fault.Fault) {
	if e.failure == nil {
		e.failRequests(e.Group.Failures.Fail(f))
	}
}

// failRequests ends every request, now and for good. No caller's buffer is touched again.
func (e *Endpoint) failRequests(cause error) {
	if e.failure == nil {
		e.failure = cause
	}
	for len(e.requests) > 0 {
		e.finish(e.requests[0], e.failure)
	}
	e.wait.End()
}

// readControlEvents takes in the news of the control plane.
func (e *Endpoint) readControlEvents() {
	// A collective that the failed rank had finished may finish here too, and it may need the links.
	if failures := e.Group.Failures; failures.Revoked() && e.failure == nil && !failures.IsFinishing() {
		e.failRequests(failures.Cause())
	}
	if e.failure == nil && e.news.Load() {
		e.news.Store(false)
		e.readNews()
	}
}

func (e *Endpoint) readNews() {
	if !e.block.isOpen() {
		if err := e.openControlBlock(); err != nil {
			e.fail(fault.From(err, e.Rank))
			return
		}
	}
	for _, request := range e.Group.TakeConnectRequests() {
		e.acceptConnect(request)
	}
	for i := 0; i < len(e.all) && e.Group.Failures.Limit() != nil; i++ {
		if l := e.all[i]; l.gone == nil {
			l.gone, l.quiet = e.Group.Failures.Gone(l.rank), wait.Stopwatch{}
			if l.gone != nil {
				e.troubled++
			}
		}
	}
	e.canceledMu.Lock()
	canceled := e.canceled
	e.canceled = nil
	e.canceledMu.Unlock()
	for _, r := range canceled {
		e.checkContext(r)
	}
}

// endSilentLinks ends the links on which nothing more can come, and fails if a request needed one.
// It follows a turn in which no link moved, so whatever a rank sent before it went has been read.
func (e *Endpoint) endSilentLinks() (changed bool) {
	for _, l := range e.all {
		if l.ended || l.gone == nil || !l.isOver() {
			continue
		}
		for _, p := range []*pending{&l.sends, &l.receives} {
			for a := p.oldest; a != nil; a = a.newer {
				if a.isNeeded() {
					e.fail(e.peerGoneFault(l, a.transfer))
					return true
				}
			}
		}
		e.endLink(l)
		changed = true
	}
	return changed
}

// isOver reports whether a peer that has gone can have no more bytes on their way.
func (l *link) isOver() bool {
	if l.local || l.readFailed || l.gone.Kind == fault.Lost {
		return true
	}
	// A connected peer's last bytes come before the link's end, which a forked child can hold off.
	quiet := l.quiet.Elapsed()
	return quiet > failure.Grace && !l.saidHello || quiet > failure.LateData && l.gone.Kind == fault.Died
}

// peerGoneFault is the fault of a transfer whose peer has gone.
func (e *Endpoint) peerGoneFault(l *link, t *transfer) *fault.Fault {
	if l.gone.Kind != fault.Left || l.gone.Because != nil {
		return l.gone
	}
	return fault.New(fault.Left, l.rank, "it closed the communicator, called Shrink or ended, while rank %d had %v; "+
		"each message must be sent and received before Close", phrase.Rank(e.Rank), t)
}
