package comm

import (
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/step"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Errors for calls with a nil argument.
var (
	ErrNilContext = errors.New("the context is nil: pass context.Background() if there is no other")
	ErrNil        = errors.New("the communicator is nil: get one from Init, and note that Split gives none for a negative colour")
)

var errPanicked = errors.New("the call panicked")

// Run makes one collective call.
func (c *Comm) Run(ctx context.Context, a *call.Args) (err error) {
	if c.Size() == 0 || ctx == nil || c.queue.hasEntries.Load() {
		return c.Do(ctx, a.Kind, func() error { return c.run(a) })
	}
	// This is doNow inlined by hand, which saves a small call three levels of function calls.
	if err := c.enter(ctx, a.Kind); err != nil {
		return err
	}
	err = errPanicked
	defer func() { err = c.leave(a.Kind, err) }()
	return c.run(a)
}

// RunOnValue is an in-place Run on the one element at the start of value. It works on a copy in the Comm, so value does not escape to the heap.
func (c *Comm) RunOnValue(ctx context.Context, a *call.Args, value *[2]uint64) error {
	return c.Do(ctx, a.Kind, func() error {
		c.value, a.Dst = *value, raw.Bytes(c.value[:])[:a.Type.Size()]
		a.Src = a.Dst
		defer func() { *value = c.value }()
		return c.run(a)
	})
}

func (c *Comm) run(a *call.Args) error {
	err := c.engine.Run(a)
	c.observer.planRan = err == nil
	return err
}

// Refuse fails a call whose arguments the front has rejected. It breaks the communicator, or the other ranks would wait for ever.
func (c *Comm) Refuse(ctx context.Context, kind call.Kind, cause error) error {
	return c.Do(ctx, kind, func() error { return c.Invalid(cause) })
}

// Do runs body as one call of the communicator, after those that were started before it.
// An error from body breaks the communicator.
func (c *Comm) Do(ctx context.Context, kind call.Kind, body func() error) error {
	if c.Size() == 0 {
		return fault.BadArgument(kind, ErrNil)
	}
	if c.queue.hasEntries.Load() {
		c.queue.awaitAll(ctx)
	}
	return c.doNow(ctx, kind, body)
}

// Steps returns the call in progress. The body given to Do passes it to the functions of package step.
func (c *Comm) Steps() step.Call { return &c.monitor }

// doNow is Do without the wait for earlier requests.
func (c *Comm) doNow(ctx context.Context, kind call.Kind, body func() error) (err error) {
	if err := c.enter(ctx, kind); err != nil {
		return err
	}
	err = errPanicked
	defer func() { err = c.leave(kind, err) }() // even in a panic, or a deferred Close would wait for ever
	if ctx == nil {
		return c.Invalid(ErrNilContext)
	}
	return body()
}

// turnAway returns the error for a call on a communicator that is closed or already in a call. A concurrent call also revokes it.
func (c *Comm) turnAway(kind call.Kind, state gateState) error {
	if state == closed {
		return fault.InCall(kind, fault.ErrClosed)
	}
	return c.RefuseSecondCaller(kind)
}

// RefuseSecondCaller breaks the communicator, since a goroutine has made a collective call while another was in one.
func (c *Comm) RefuseSecondCaller(kind call.Kind) error {
	f := fault.New(fault.Invalid, c.rank, "two goroutines called the communicator at once; give each its own, from Dup or gpuipc.New")
	c.Failures().Revoke(f)
	return fault.InCall(kind, f)
}

func (c *Comm) enter(ctx context.Context, kind call.Kind) error {
	if !c.gate.tryEnter() {
		if state := c.gate.enter(); state != idle {
			return c.turnAway(kind, state)
		}
	}
	if err := c.monitor.failure; err != nil {
		c.gate.leave()
		return err
	}
	c.monitor.ctx, c.monitor.signature = ctx, call.Signature{}
	c.monitor.signature.Kind = kind // apart, or the copy of a literal would wait for its last byte to be stored
	c.monitor.noteCall()
	c.monitor.failures.NoteCollective()
	c.waiter.BeginCall()
	c.observer.phases.Begin(kind)
	return nil
}

func (c *Comm) leave(kind call.Kind, err error) error {
	if err != nil {
		c.waiter.Moved() // ends the wait that the error interrupted
		err = c.monitor.fail(kind, err)
	} else {
		c.engine.Node().Complete()
	}
	c.observer.calls++
	if c.observer.enabled {
		c.observer.record(kind, c.monitor.signature, err)
	}
	c.monitor.endCall()
	c.gate.leave()
	return err
}

// Invalid returns a fault that blames this rank for a bad argument.
func (c *Comm) Invalid(cause error) error { return fault.New(fault.Invalid, c.rank, "%w", cause) }
