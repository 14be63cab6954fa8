package gpucomm

import (
	"context"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// local runs body as a call that concerns no other rank.
func (c *Comm) local(name string, body func() error) error {
	return c.enter(name, func() error {
		err := c.within(body)
		if err != nil {
			c.failIfFaulted()
		}
		return callError(name, err)
	})
}

// failIfFaulted breaks the communicator if a kernel of this process has faulted.
// No work runs after that, so the other ranks' streams would wait for ever.
func (c *Comm) failIfFaulted() {
	err := c.within(func() error {
		_, err := c.driver.Done(c.main)
		return err
	})
	if err != nil {
		_ = c.fail(err) // the caller has its own error
	}
}

// collective runs body as a call of the world, which keeps calls in order and breaks if one fails.
func (c *Comm) collective(ctx context.Context, kind call.Kind, body func() error) error {
	return c.enter(kind.String(), func() error {
		err := c.world.Do(ctx, kind, func() error { return c.firstCause(c.within(body)) })
		if err != nil && !fault.IsClosed(err) {
			c.abortSubComms(fault.From(err, c.rank))
		}
		return front.Error(err)
	})
}

func (c *Comm) enter(name string, body func() error) error {
	if c.Size() == 0 {
		return callError(name, fault.New(fault.Invalid, fault.NoRank, "the communicator is nil: get one from New"))
	}
	if !c.life.TryRLock() { // only Close holds it
		return callError(name, fault.ErrClosed)
	}
	defer c.life.RUnlock()
	if c.closing.Load() {
		return callError(name, fault.ErrClosed)
	}
	return body()
}

// inCall reports whether a call that concerns other ranks is in progress.
func (c *Comm) inCall() bool { return c.world.InCall() || c.exchanges.Load() > 0 }

// invalid is the fault of this rank's bad argument.
func (c *Comm) invalid(format string, args ...any) error {
	return fault.New(fault.Invalid, c.rank, format, args...)
}

var front = &fault.Front{Name: "gpuipc", WithRank: func(rank int, err error) error { return &hier.RankError{Rank: rank, Err: err} }}

func callError(name string, err error) error { return front.Error(fault.InCall(name, err)) }

// fail breaks the communicator outside a collective, and returns the first cause.
func (c *Comm) fail(err error) error {
	err = c.firstCause(err)
	if !fault.IsClosed(err) {
		err = c.world.Failures().Fail(fault.From(err, c.rank))
		c.abortSubComms(err)
	}
	return err
}

// abortSubComms ends the calls of ranks that wait in the domain or on a lane. The world tells them why.
func (c *Comm) abortSubComms(cause error) {
	c.domain.Abort(cause)
	c.lane.Abort(cause)
}

// firstCause returns the world's fault in place of an abort that it caused, and otherwise err as this rank's fault.
func (c *Comm) firstCause(err error) error {
	if err == nil || fault.IsClosed(err) {
		return err
	}
	f := fault.From(err, c.rank)
	var stopwatch wait.Stopwatch
	for ; f.Kind == fault.Aborted && stopwatch.Elapsed() < failure.Grace; time.Sleep(time.Millisecond) {
		if known := c.worldFault(); known != nil && known.Kind != fault.Left {
			return known
		}
	}
	if f.Outsider != nil && slices.Contains(c.world.IDs(), *f.Outsider) { // it is one only to a domain or a lane
		f = f.At(0)
		f.Rank, f.Outsider = slices.Index(c.world.IDs(), *f.Outsider), nil
	}
	return f
}

// Abort fails the communicator on every rank.
func (c *Comm) Abort(cause error) {
	if c.Size() > 0 {
		c.world.Abort(cause)
		c.abortSubComms(cause)
	}
}
