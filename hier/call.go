package hier

import (
	"context"
	"errors"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/fault"
)

const nilContext = "the context is nil: pass context.Background() if there is no other"

const noticeGrace = control.NoticeGrace

var errNoReturn = errors.New("the call panicked")

// call runs body as one call of the communicator.
func (c *Comm) call(ctx context.Context, kind call.Kind, body func() error) (err error) {
	if err := c.enter(ctx, kind); err != nil {
		return err
	}
	err = errNoReturn
	defer func() { err = c.leave(kind, err) }() // even in a panic, or a deferred Close would wait for ever
	return body()
}

// enter begins a call. Unless it fails, leave must follow.
func (c *Comm) enter(ctx context.Context, kind call.Kind) error {
	if c.Size() == 0 {
		return nilError(kind)
	}
	if previous := c.newest.Load(); previous != nil {
		c.awaitTurn(ctx, previous)
	}
	return c.admit(ctx, kind)
}

// admit is enter, for a call whose turn has come.
func (c *Comm) admit(ctx context.Context, kind call.Kind) error {
	switch c.gate.enter() {
	case closed:
		return closedError(kind)
	case calling:
		f := fault.New(fault.Invalid, c.rank, "two goroutines called the communicator at once; give each its own, from Dup")
		c.group.Publish(f.At(c.group.Started.Load() + 1))
		return callError(kind, f)
	}
	if err := c.monitor.failure; err != nil {
		c.gate.leave()
		return err
	}
	c.monitor.ctx, c.monitor.round = ctx, c.group.Started.Load()+1
	if ctx == nil {
		return c.leave(kind, c.invalid(nilContext))
	}
	c.phases.Begin()
	return nil
}

// leave ends a call, and returns its error.
func (c *Comm) leave(kind call.Kind, err error) error {
	if err != nil {
		err = c.fail(kind, err)
	}
	c.calls++
	if c.observing {
		c.callEnded(kind, err)
	}
	c.monitor.forgetContext()
	c.gate.leave()
	return err
}

// invalid is the fault of this rank's bad argument.
func (c *Comm) invalid(format string, args ...any) error {
	return fault.New(fault.Invalid, c.rank, format, args...)
}

// fail breaks the communicator. The other ranks are told before the error is returned.
func (c *Comm) fail(kind call.Kind, err error) error {
	m := &c.monitor
	f := c.cause(err)
	if f.Round == 0 || f.Round > m.round {
		f = f.At(m.round)
	}
	c.group.Publish(f)
	if m.failure = callError(kind, f); errors.Is(err, errClosing) {
		m.failure = closedError(kind)
	}
	return m.failure
}

// cause finds the first cause of a failure, of which err may be a mere effect.
func (c *Comm) cause(err error) *fault.Fault {
	f := fault.From(err, c.rank)
	if link, ok := errors.AsType[*inter.LinkError](err); ok {
		f = c.group.LinkFault(link.Rank, link.Err)
	} else if errors.Is(err, errClosing) {
		return c.departure()
	} else if f == c.group.Fault() {
		return f
	}
	switch f.Kind {
	case fault.Died, fault.Lost:
		return c.explainSilence(f)
	case fault.Timeout:
		if known := c.group.Fault(); known != nil && known.Round <= c.monitor.round {
			return known
		}
	}
	return f
}

// explainSilence returns the reason that a peer gave for leaving, or else suspicion.
// Any known failure is such a reason, even one that spares this round here: the
// peer may have seen it sooner, and its notice may have found nobody to pass it on.
func (c *Comm) explainSilence(suspicion *fault.Fault) *fault.Fault {
	for grace := time.After(noticeGrace); ; {
		if known := c.group.Fault(); known != nil && (known.Kind != fault.Left || known.Round <= c.monitor.round || known.Rank == suspicion.Rank) {
			return known
		}
		select {
		case <-c.group.Changed:
		case <-grace:
			return suspicion
		}
	}
}
