package comm

import (
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// fail breaks the communicator, and returns the error that this call and all later ones give.
func (m *monitor) fail(kind call.Kind, err error) error {
	if m.comm.Closing() { // any other error may only be a peer's reaction to this rank's Close
		err = fault.ErrClosed
	}
	if fault.IsClosed(err) {
		m.programKnows.Store(true)
		m.failures.Revoke(m.closure().Root())
	} else {
		cause := m.failures.Fail(m.firstCause(err))
		m.noteFailure(cause)
		err = cause
	}
	m.failure = fault.InCall(kind, err)
	return m.failure
}

// firstCause finds the root cause of err: a broken link may mean that a rank died, and that death may result from an earlier death.
func (m *monitor) firstCause(err error) *fault.Fault {
	f := fault.From(err, m.Rank())
	if link, ok := errors.AsType[*inter.LinkError](err); ok {
		f = m.Group().Unreachable(link.Rank, link.Err)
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

// A jobFailure records a failed call. It names the culprit by ID, so it is valid on all of the job's communicators.
type jobFailure struct {
	kind    fault.Kind
	text    string
	culprit int // its ID, or fault.NoRank
}

// noteFailure remembers the cause of a failed call, in case the program now closes its other communicators.
func (m *monitor) noteFailure(cause *fault.Fault) {
	path, culprit := m.comm.path, cause.Rank
	if cause.Outsider != nil {
		culprit = *cause.Outsider
	} else if culprit != fault.NoRank {
		culprit = path.IDs[culprit]
	}
	m.comm.family.lastFailure.Store(&jobFailure{cause.Kind, path.Labels.Text(cause.Remote().Text), culprit})
	m.programKnows.Store(true)
	path.Job.Roster.Blame(culprit)
}

// noteCall records that the program has begun a call, so newFailure no longer returns any failure from before it.
func (m *monitor) noteCall() {
	m.failures.NoteCall()
	if last := m.comm.family.lastFailure.Load(); last != m.failureBeforeCall.Load() {
		m.failureBeforeCall.Store(last)
	}
}

// newFailure returns the job's last failure if it happened after the latest call on this communicator began, or else nil.
func (m *monitor) newFailure() *jobFailure {
	if last := m.comm.family.lastFailure.Load(); last != m.failureBeforeCall.Load() {
		return last
	}
	return nil
}

// reasonToShrink returns the failure that led the program to call Shrink, or nil if the communicator is healthy.
func (m *monitor) reasonToShrink() *failure.Shrink {
	if last := m.comm.family.lastFailure.Load(); last != nil && (m.failures.Revoked() || m.newFailure() != nil) {
		return &failure.Shrink{Culprit: last.culprit, Cause: last.text}
	}
	return nil
}

// closure returns the fault that the other ranks get when this rank calls Close.
func (m *monitor) closure() *fault.Fault { return m.departure("closed the communicator", "Close") }

// departure returns the fault that the other ranks get when this rank leaves the communicator. If a call on another communicator has
// failed since the last call here, the fault gives that failure as the reason, so that the other ranks do not blame this rank.
func (m *monitor) departure(deed, function string) *fault.Fault {
	path, job := m.comm.path, m.comm.path.Job
	f := fault.New(fault.Left, path.Rank, "it %s (%s) without making this call; "+
		"all ranks must make the same calls before %s", deed, job.Plane.Describe(job.Rank), function)
	last := m.newFailure()
	if last == nil || m.failures.Revoked() {
		return f
	}
	blamed := ""
	if last.culprit != fault.NoRank {
		blamed = ", caused by " + job.Plane.Name(last.culprit)
	}
	f.Because = fault.New(last.kind, slices.Index(path.IDs, last.culprit),
		"rank %d %s after a call on another had failed%s: %s", phrase.Rank(path.Rank), deed, blamed, last.text)
	if f.Because.Rank == fault.NoRank && last.culprit != fault.NoRank {
		f.Because.Outsider = &last.culprit
	}
	return f
}
