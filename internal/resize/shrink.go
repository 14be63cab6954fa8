package resize

import (
	"cmp"
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/setup"
)

// Shrink gives c a successor of the surviving ranks. The argument after is the failure that led to it, or nil. Shrink may be retried.
func Shrink(ctx context.Context, c Communicator, options *config.Options, after *failure.Shrink) error {
	c.Withdraw()
	r, err := newResize(c, call.Shrink, options)
	if err != nil {
		return err
	}
	r.after = after
	defer context.AfterFunc(ctx, c.Path().Group.Failures.Wake)()
	if c.Path().IsWorld {
		c.Path().Job.Roster.BeginShrink()
	}
	for repeats := 0; ; {
		from := cmp.Or(c.Succession().Next, c)
		d, err := r.decideSuccessor(ctx, from)
		if err != nil {
			return err
		}
		if d.grows { // this rank's Grow failed, so every rank's Grow will: shrink its successor
			continue
		}
		if err = r.setUpSuccessor(ctx); err == nil || ctx.Err() != nil || c.Closing() {
			return err
		}
		if c.Succession().Next.Path().Size() == from.Path().Size() {
			repeats++
		}
		// Another Shrink can leave out a lost rank. But a lack of memory or a bad setting would only fail again.
		if f, _ := errors.AsType[*fault.Fault](err); f == nil || f.Kind == fault.System || f.Kind == fault.Invalid || repeats > setup.MaxRepeats {
			return err
		}
	}
}

// decideSuccessor agrees on the successor of from, which is r's communicator or its present successor.
func (r *resize) decideSuccessor(ctx context.Context, from Communicator) (*decision, error) {
	if from != r.Communicator {
		from.Withdraw()
		r.options.Excluded = nil // they are ranks of r's communicator
	}
	path := r.Path()
	d, err := r.agree(from, func() error {
		if r.Closing() {
			return fault.ErrClosed
		} else if ctx.Err() != nil {
			return fault.FromContext(ctx, path.Rank)
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	if d.fates[from.Path().Rank] != agreement.Present {
		if path.IsWorld {
			path.Job.Listener.Close() // new ranks must find a member
		}
		return nil, fault.New(fault.Timeout, path.Rank, "it was left out: %d of the %d ranks have gone on without it, because it was stopped, "+
			"absent or out of reach for too long (see %s and %s). End this process; a new one can join with %s",
			len(d.fates.Ranks(agreement.Present)), from.Path().Size(), config.Timeout, config.HostTimeout, config.Join)
	}
	err = r.succeed(from, d)
	if from != r.Communicator {
		err = errors.Join(err, from.Release())
	}
	return d, err
}
