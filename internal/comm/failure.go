package comm

import (
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// fail breaks the communicator, and returns the error that this call and all later ones give.
func (m *monitor) fail(kind call.Kind, err error) error {
	c := m.comm
	if c.Closing() { // whatever a peer has done since is an effect of that
		err = fault.ErrClosed
	}
	if fault.IsClosed(err) {
		c.knowsOfFailure.Store(true)
		m.failures.Revoke(c.departure().Root())
	} else {
		cause := m.failures.Fail(m.investigate(err))
		c.noteFailure(cause)
		err = cause
	}
	m.failure = fault.InCall(c.front, kind, err)
	return m.failure
}

// investigate finds the fault of which err may be a mere effect.
func (m *monitor) investigate(err error) *fault.Fault {
	f := fault.From(err, m.comm.rank)
	if link, ok := errors.AsType[*inter.LinkError](err); ok {
		f = m.comm.group.Unreachable(link.Rank, link.Err)
	}
	switch {
	case m.failures.Revoked():
		return f
	case f.Calls != nil:
		return m.wait.OutVote(f, m.round)
	case f.Kind == fault.Lost:
		f = m.failures.Confirm(m.ctx, f)
	}
	return m.failures.FirstDeath(f)
}

// Failures is the communicator's end of the failure model, for a front that has waits of its own.
func (c *Comm) Failures() *failure.Detector { return c.monitor.failures }

// A jobFailure is a failure on one of a job's communicators.
type jobFailure struct {
	cause   *fault.Fault
	culprit int // its ID, or fault.NoRank
}

// noteFailure remembers the cause of a failed call, in case the program now closes its other communicators.
func (c *Comm) noteFailure(cause *fault.Fault) {
	culprit := cause.Rank
	if cause.Outsider != nil {
		culprit = *cause.Outsider
	} else if culprit != fault.NoRank {
		culprit = c.ids[culprit]
	}
	c.job.lastFailure.Store(&jobFailure{cause, culprit})
	c.knowsOfFailure.Store(true)
	c.job.roster.Blame(culprit)
}

// noteCall shows that the program has gone on after the job's last failure.
func (c *Comm) noteCall() {
	c.Failures().NoteCall()
	if last := c.job.lastFailure.Load(); last != c.failureBeforeCall.Load() {
		c.failureBeforeCall.Store(last)
	}
}

// newFailure is the job's last failure, if that has come since the latest call began here.
func (c *Comm) newFailure() *jobFailure {
	if last := c.job.lastFailure.Load(); last != c.failureBeforeCall.Load() {
		return last
	}
	return nil
}

// departure is what the other ranks hear when this one closes the communicator. If a call on another has
// failed since its last call on this one, that is why it leaves, and they must not blame this rank for it.
func (c *Comm) departure() *fault.Fault {
	return c.departureBy("closed the communicator", "Close")
}

func (c *Comm) departureBy(deed, function string) *fault.Fault {
	f := fault.New(fault.Left, c.rank, "it %s (%s) without making this call; "+
		"all ranks must make the same calls before %s", deed, c.job.Plane.Describe(c.job.Rank), function)
	last := c.newFailure()
	if last == nil || c.Failures().Revoked() {
		return f
	}
	blamed := ""
	if last.culprit != fault.NoRank {
		blamed = ", caused by " + c.job.Plane.Name(last.culprit)
	}
	f.Because = fault.New(last.cause.Kind, slices.Index(c.ids, last.culprit),
		"rank %d %s after a call on another had failed%s: %s", c.rank, deed, blamed, last.cause.Text)
	if f.Because.Rank == fault.NoRank && last.culprit != fault.NoRank {
		f.Because.Outsider = &last.culprit
	}
	return f
}
