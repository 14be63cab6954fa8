package comm

import (
	"cmp"
	"context"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/resize"
	"github.com/hiercoll/hiercoll/internal/setup"
)

// Shrink returns a communicator of the surviving ranks, which replaces c. It is the only collective that works on a broken communicator.
func (c *Comm) Shrink(ctx context.Context, options *config.Options) (*Comm, error) {
	switch {
	case c.Size() == 0:
		return nil, fault.BadArgument(call.Shrink, ErrNil)
	case ctx == nil:
		return nil, fault.BadArgument(call.Shrink, ErrNilContext)
	}
	c.queue.awaitAll(ctx)
	if state := c.gate.enter(); state != idle {
		return nil, c.turnAway(call.Shrink, state)
	}
	c.monitor.Sign(call.Signature{Kind: call.Shrink})
	c.waiter.BeginCall()
	c.observer.phases.Begin(call.Shrink)
	err := resize.Shrink(ctx, resizable{c}, options, c.monitor.reasonToShrink())
	if c.Closing() {
		err = fault.ErrClosed
	}
	err = fault.InCall(call.Shrink, err)
	c.monitor.failure = cmp.Or(c.monitor.failure, err)
	c.observer.phases.End(call.Shrink.String(), nil, c.observer.text(err))
	c.gate.leave()
	if err != nil {
		return nil, err
	}
	return c.handOver(call.Shrink)
}

// Grow returns a new world that replaces c and includes the ranks waiting to join. If no rank is waiting, it returns c.
func (c *Comm) Grow(ctx context.Context, options *config.Options) (*Comm, error) {
	grew := false
	if err := c.Do(ctx, call.Grow, func() (err error) {
		grew, err = resize.Grow(resizable{c}, options)
		return err
	}); err != nil {
		return nil, err
	} else if !grew {
		return c, nil
	}
	return c.handOver(call.Grow)
}

// handOver closes c and returns its successor. Like Close, it must run outside the gate, after the Shrink or Grow has left it.
func (c *Comm) handOver(kind call.Kind) (next *Comm, err error) {
	err = fault.ErrClosed // if Close comes first, it releases the successor too
	c.closeOnce.Do(func() {
		successor, job := c.next.Next.(resizable).Comm, c.path.Job
		if err = nil; c.path.IsWorld {
			c.family.world.Store(successor)
			job.Plane.SetWorld(successor.path.Group)
			job.Roster.Enter(successor.path.Group.Epoch, successor.size)
		} else {
			err = c.family.adopt(successor)
		}
		c.family.forget(c)
		if err == nil {
			next, c.next.Next = successor, nil
			resize.LogHandOver(kind, c.path, next.path)
		}
		if released := c.release(); released != nil {
			c.path.Log.Warn("the old communicator's memory could not be released", zap.Error(released))
		}
	})
	return next, fault.InCall(kind, err)
}

// A resizable adapts a Comm to the resize.Communicator interface.
type resizable struct{ *Comm }

func (c resizable) Succession() *resize.Succession { return &c.next }
func (c resizable) Release() error                 { return c.release() }

func (c resizable) Withdraw() {
	c.messages.stop()
	c.Failures().Depart(c.monitor.departure("called Shrink", "that"))
	c.messages.release()
}

func (c resizable) NewSuccessor(b setup.Blueprint) resize.Communicator {
	next := c.family.newComm(b)
	next.naming.lineage = c.naming.lineage
	next.naming.given.Store(c.naming.given.Load())
	return resizable{next}
}

func (c resizable) SetUp(ctx context.Context, kind call.Kind) error {
	return c.setUpAlone(ctx, kind, call.Signature{Kind: kind}, nil)
}
