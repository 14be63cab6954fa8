package p2p

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	checkGap = 5 * time.Millisecond
	// inquiryTimeout is how long a rank has to say what it is doing, before it counts as stopped.
	inquiryTimeout = time.Second
	// retransmitTimeout is how long a dead rank's lost packets may still be sent again.
	retransmitTimeout = 15 * time.Second
)

// idleTimer is how long a job has gone without moving.
type idleTimer struct {
	moved, checked bool
	idle           time.Duration
	warned         bool
	culprit        chan control.Absence // non-nil once the timeout has passed
}

// monitor is an office as its own wait.Monitor. A failure ends the driver's job, and so its wait.
type monitor Endpoint

func (m *monitor) Check() error {
	o := (*Endpoint)(m)
	if request := o.current; request.left > 0 && request.ctx.Err() != nil {
		o.fail(fault.FromContext(request.ctx, o.Rank))
	}
	return o.failure
}

func (m *monitor) Stalled(idle time.Duration, _ []int) error {
	o := (*Endpoint)(m)
	if idle >= wait.FirstSleep {
		o.watchContext(o.current)
	}
	o.checkRequests(false)
	return o.failure
}

// watchContext is for a job whose context the driver may not look at.
func (o *Endpoint) watchContext(request *Request) {
	if request.unwatch == nil && request.ctx.Done() != nil {
		request.unwatch = context.AfterFunc(request.ctx, o.Wake)
	}
}

// readControlEvents takes in the news of the control plane.
func (o *Endpoint) readControlEvents() {
	if breach := o.Group.Revoked(); breach != nil {
		o.failRequests(breach)
	}
	if o.failure != nil || !o.news.Load() {
		return
	}
	o.news.Store(false)
	if !o.block.isOpen() {
		if err := o.openControlBlock(); err != nil {
			o.fail(fault.From(err, o.Rank))
			return
		}
	}
	for _, request := range o.Group.TakeConnectRequests() {
		o.acceptConnect(request)
	}
	for _, l := range o.all {
		if l.gone == nil {
			if l.gone = o.Group.Gone(l.rank); l.gone != nil {
				o.suspect(l)
			}
		}
	}
	o.checkRequests(true)
}

// suspect starts the last look at a link whose peer has gone, or whose Transport has failed.
func (o *Endpoint) suspect(l *link) {
	if l.quietSince.IsZero() {
		o.troubled++
	}
	l.quietSince = time.Now()
}

// endSilentLinks ends the links on which nothing more can come, and fails the jobs that needed them.
// It follows a turn in which no link moved, so whatever a rank sent before it went has been read.
func (o *Endpoint) endSilentLinks() (changed bool) {
	for _, l := range o.all {
		if l.ended || l.quietSince.IsZero() || !l.isOver() {
			continue
		}
		if l.gone == nil {
			l.gone = o.Group.LinkFault(l.rank, l.cause)
		}
		for _, request := range o.requests {
			for i := range request.transfers {
				if t := &request.transfers[i]; t.needs(l) {
					o.fail(o.peerGoneFault(l, t))
					return true
				}
			}
		}
		o.endLink(l)
		changed = true
	}
	return changed
}

func (l *link) isOver() bool {
	switch quiet := time.Since(l.quietSince) > control.NoticeGrace; {
	case l.gone == nil: // the reason takes another route
		return quiet
	case l.local || l.readFailed || l.gone.Kind == fault.Lost:
		return true
	default: // a connected peer's last bytes come before the link's end, which a forked child can hold off
		return quiet && !l.saidHello || l.gone.Kind == fault.Died && time.Since(l.quietSince) > retransmitTimeout
	}
}

// peerGoneFault is the fault of a transfer whose peer has gone.
func (o *Endpoint) peerGoneFault(l *link, t *transfer) *fault.Fault {
	if l.gone.Kind != fault.Left {
		return l.gone
	}
	return fault.New(fault.Left, l.rank, "it closed the communicator or ended, while rank %d had %v; "+
		"each message must be sent and received before Close", o.Rank, t)
}

func (t *transfer) String() string {
	what := fmt.Sprintf("%d %v with tag %d", t.Type.Count(len(t.Data)), t.Type, t.Tag)
	if t.Tag < 0 {
		what = fmt.Sprintf("%d bytes of a collective", len(t.Data))
	}
	if t.Sends {
		return fmt.Sprintf("%s to send to %s", what, fault.Ranks(append([]int{t.Peer}, t.Others...)))
	}
	return fmt.Sprintf("%s to receive from rank %d", what, t.Peer)
}

// checkRequests looks at every job's context and patience.
func (o *Endpoint) checkRequests(urgent bool) {
	passed := time.Since(o.lastCheck)
	if passed < checkGap && !urgent {
		return
	}
	o.lastCheck = time.Now()
	var awaited []int
	for i := 0; i < len(o.requests); i++ {
		request := o.requests[i]
		if request.ctx.Err() != nil {
			o.fail(fault.FromContext(request.ctx, o.Rank))
			return
		}
		if request.moved || !request.checked {
			request.idleTimer = idleTimer{checked: true}
		} else {
			request.idle += min(passed, time.Second) // time for which this process was suspended is nobody else's fault
		}
		if request.awaited {
			ranks, _ := request.awaitedRanks()
			awaited = append(awaited, ranks...)
		}
		o.checkTimeout(request)
	}
	if awaited != nil && o.failure == nil {
		o.awaiting.Store(&awaited)
	}
}

// awaitedRanks returns the ranks that a job waits for, and its first unfinished transfer.
func (j *Request) awaitedRanks() (ranks []int, first *transfer) {
	for i := len(j.transfers) - 1; i >= 0; i-- {
		if t := &j.transfers[i]; !t.completed {
			if first = t; t.arrived {
				ranks = append(ranks, j.endpoint.owedTo()...)
			}
			for _, a := range t.addresses {
				if accepted := t.sentRTS && !t.hasMore() && !t.allQueued && a.link.unanswered[a.seq] != t; t.needs(a.link) && !accepted {
					ranks = append(ranks, a.link.rank)
				}
			}
		}
	}
	return ranks, first
}

// checkTimeout warns of a long wait, and ends one that outlasts the timeout.
func (o *Endpoint) checkTimeout(request *Request) {
	if request.idle < config.WarnAfter(o.Timeout) {
		return
	}
	ranks, first := request.awaitedRanks()
	what, idle := first.String(), request.idle
	if request.awaited && !request.warned {
		request.warned = true
		o.inquire(ranks, func(a control.Absence) {
			o.Log.Warn("still waiting: "+a.Text, zap.String("message", what), zap.Duration("waited", idle.Round(time.Millisecond)))
		})
	}
	if o.Timeout > 0 && idle >= o.Timeout && request.culprit == nil {
		culprit := make(chan control.Absence, 1)
		request.culprit = culprit
		o.inquire(ranks, func(a control.Absence) { culprit <- a })
	}
	select {
	case a := <-request.culprit:
		o.fail(fault.New(fault.Timeout, a.Rank, "after %v in which rank %d had %s%s, %s (or raise %s)",
			o.Timeout, o.Rank, what, first.otherTag(), a.Text, config.Timeout))
	default:
	}
}

// otherTag names a message that a receive may have been meant for.
func (t *transfer) otherTag() string {
	if !t.Sends && t.Tag >= 0 {
		for _, e := range t.addresses[0].link.unexpected {
			if e.tag >= 0 && e.tag != t.Tag {
				return fmt.Sprintf(", and held its message with tag %d", e.tag)
			}
		}
	}
	return ""
}

// inquire finds who holds up a job, which goes on waiting meanwhile.
func (o *Endpoint) inquire(ranks []int, report func(control.Absence)) {
	o.helpers.Go(func() {
		if absence := o.Group.FindAbsent(o.lifetime, math.MaxUint64, ranks, inquiryTimeout); o.lifetime.Err() == nil {
			if absence.Rank == fault.NoRank && slices.Contains(ranks, o.Rank) {
				absence = control.Absence{Rank: o.Rank, Text: "it waits for itself; use SendRecv, or start the receive before the send"}
			}
			report(absence)
			o.Wake()
		}
	})
}
