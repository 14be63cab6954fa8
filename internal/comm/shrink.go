package comm

import (
	"cmp"
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// maxRepeats is how often a set-up is tried again that has failed though no rank is known to have ended.
const maxRepeats = 2

// Shrink returns a communicator of the ranks that are left, in c's place. After an error it may be called again.
func (c *Comm) Shrink(ctx context.Context, options *config.Options) (*Comm, error) {
	switch {
	case c.Size() == 0:
		return nil, nilError(call.Shrink)
	case ctx == nil:
		return nil, LocalError(call.Shrink, ErrNilContext)
	}
	c.awaitTurn(ctx, c.newest.Load())
	if state := c.gate.enter(); state != idle {
		return nil, c.turnAway(call.Shrink, state)
	}
	c.monitor.signature = call.Signature{Kind: call.Shrink}
	c.engine.Waiter.BeginCall()
	c.engine.Phases.Begin(call.Shrink)
	err := c.shrink(ctx, options)
	if c.Closing() {
		err = fault.ErrClosed
	}
	err = fault.InCall(c.front, call.Shrink, err)
	c.monitor.failure = cmp.Or(c.monitor.failure, err)
	c.engine.Phases.End(call.Shrink.String(), nil, err)
	c.gate.leave()
	if err != nil {
		return nil, err
	}
	return c.handOver(call.Shrink)
}

func (c *Comm) shrink(ctx context.Context, options *config.Options) error {
	c.withdraw()
	r, err := c.newResize(call.Shrink, options)
	if err != nil {
		return err
	}
	defer context.AfterFunc(ctx, c.Failures().Wake)()
	if c.isWorld {
		c.job.roster.BeginShrink()
	}
	if last := c.job.lastFailure.Load(); last != nil && (c.Failures().Revoked() || c.newFailure() != nil) {
		r.after = &failure.Shrink{Culprit: last.culprit, Cause: last.cause.Remote().Text}
	}
	for repeats := 0; ; {
		from := cmp.Or(c.next.comm, c)
		d, err := c.decideSuccessor(ctx, r, from)
		if err != nil {
			return err
		}
		if d.grows { // this rank's Grow has failed, so all the others' must
			continue
		}
		if err = c.setUpSuccessor(ctx, call.Shrink); err == nil || ctx.Err() != nil || c.Closing() {
			return err
		}
		if c.next.comm.Size() == from.Size() {
			repeats++
		}
		// A rank's loss is mended by leaving it out. A lack of memory or a bad setting would only strike again.
		if f, _ := errors.AsType[*fault.Fault](err); f == nil || f.Kind == fault.System || f.Kind == fault.Invalid || repeats > maxRepeats {
			return err
		}
	}
}

// decideSuccessor makes c's successor that of from, which is c or its present successor.
func (c *Comm) decideSuccessor(ctx context.Context, r *resize, from *Comm) (*decision, error) {
	if from != c {
		from.withdraw()
		r.options.Excluded = nil // they are c's ranks
	}
	d, err := from.agree(r, func() error {
		if c.Closing() {
			return fault.ErrClosed
		} else if ctx.Err() != nil {
			return fault.FromContext(ctx, c.rank)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if d.fates[from.rank] != agreement.Present {
		if c.isWorld {
			c.job.listener.Close() // new ranks must find a member
		}
		return nil, fault.New(fault.Timeout, c.rank, "it was left out: %d of the %d ranks have gone on without it, because it was stopped, "+
			"absent or out of reach for too long (see %s and %s). End this process; a new one can join with %s",
			len(d.fates.Ranks(agreement.Present)), from.Size(), config.Timeout, config.HostTimeout, config.Join)
	}
	c.next.comm, err = from.succeed(r, d)
	if from != c {
		err = errors.Join(err, from.release())
	}
	return d, err
}

// withdraw ends this rank's part in the communicator, as Close does: the calls of others fail only if they still need it.
func (c *Comm) withdraw() {
	c.messages.stop()
	c.Failures().Depart(c.departureBy("called Shrink", "that"))
	c.messages.release()
}
