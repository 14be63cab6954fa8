package comm

import (
	"errors"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// fail breaks the communicator, and returns the error that this call and all later ones give.
// The other ranks are told first. They may still finish the rounds that this one has finished.
func (m *monitor) fail(kind call.Kind, err error) error {
	c := m.comm
	completed, _ := m.Completed(c.rank)
	m.round = completed + 1
	f := m.firstCause(err)
	if f.Round == 0 || f.Round > m.round {
		f = f.At(m.round)
	}
	c.group.Publish(f)
	if !fault.IsClosed(err) {
		err = f
	}
	m.failure = fault.InCall(c.front, kind, err)
	return m.failure
}

// firstCause finds the fault of which err may be a mere effect.
func (m *monitor) firstCause(err error) *fault.Fault {
	c := m.comm
	f := fault.From(err, c.rank)
	if link, ok := errors.AsType[*inter.LinkError](err); ok {
		f = c.group.LinkFault(link.Rank, link.Err)
	} else if fault.IsClosed(err) {
		return c.departure()
	} else if f == c.group.Fault() {
		return f
	}
	switch f.Kind {
	case fault.Died, fault.Lost:
		return m.awaitReason(f)
	case fault.Timeout:
		if known := c.group.Fault(); known != nil && known.Round <= m.round {
			return known
		}
	}
	return f
}

// awaitReason returns the reason that a silent peer gave for leaving, or else suspicion.
// Any known failure is such a reason, even one that spares this round here: the
// peer may have seen it sooner, and its notice may have found nobody to pass it on.
func (m *monitor) awaitReason(suspicion *fault.Fault) *fault.Fault {
	group := m.comm.group
	for grace := time.After(control.NoticeGrace); ; {
		if known := group.Fault(); known != nil && (known.Kind != fault.Left || known.Round <= m.round || known.Rank == suspicion.Rank) {
			return known
		}
		select {
		case <-group.Changed:
		case <-grace:
			return suspicion
		}
	}
}
