package comm

import (
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

// Message carries out a program's sends and receives, and returns when all are done. Any number of goroutines may call it.
func (c *Comm) Message(ctx context.Context, kind call.Kind, tag int, ops ...p2p.Op) error {
	if err := c.admit(ctx, kind, tag, ops); err != nil {
		return err
	}
	return c.Transfer(ctx, kind, ops...)
}

// StartMessage is Message without the wait.
func (c *Comm) StartMessage(ctx context.Context, kind call.Kind, tag int, ops ...p2p.Op) *Request {
	if err := c.admit(ctx, kind, tag, ops); err != nil {
		return endedRequest(err)
	}
	for i := range ops {
		makeRoomToOverlap(len(ops[i].Data))
	}
	return c.StartTransfer(ctx, kind, ops...)
}

// admit checks ops and sets their tag. A bad argument breaks the communicator, or the peer would wait for ever.
func (c *Comm) admit(ctx context.Context, kind call.Kind, tag int, ops []p2p.Op) error {
	if c.Size() == 0 {
		return fault.BadArgument(kind, ErrNil)
	}
	err := ErrNilContext
	if ctx != nil {
		err = p2p.Check(c.size, tag, ops)
	}
	if err != nil {
		return c.messageError(kind, c.Failures().Fail(fault.New(fault.Invalid, c.rank, "%w", err)))
	}
	for i := range ops {
		ops[i].Tag = int64(tag)
	}
	return nil
}

// Transfer is Message for operations that are already checked and tagged. A caller may use tags below -1 for its own protocol.
func (c *Comm) Transfer(ctx context.Context, kind call.Kind, ops ...p2p.Op) error {
	c.monitor.noteCall()
	e := c.messages.open()
	if e == nil {
		return c.messageError(kind, fault.ErrClosed)
	}
	return c.messageError(kind, e.Do(ctx, c.path.Provider(), ops...))
}

// StartTransfer is Transfer without the wait.
func (c *Comm) StartTransfer(ctx context.Context, kind call.Kind, ops ...p2p.Op) *Request {
	c.monitor.noteCall()
	e := c.messages.open()
	if e == nil {
		return endedRequest(c.messageError(kind, fault.ErrClosed))
	}
	r := &Request{message: e.Start(ctx, c.path.Provider(), ops...), kind: kind, comm: c}
	if len(ops) == 1 {
		r.status, r.typ = ops[0].Status, ops[0].Type
	}
	return r
}

func (c *Comm) messageError(kind call.Kind, err error) error {
	if err == nil {
		return nil
	}
	if cause, isFault := errors.AsType[*fault.Fault](err); isFault {
		c.monitor.noteFailure(cause)
	}
	return fault.InCall(kind, err)
}
