package comm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

// Message carries out a program's sends and receives, and returns when all are done. Any number of goroutines may call it.
func (c *Comm) Message(ctx context.Context, kind call.Kind, tag int, ops ...p2p.Op) error {
	e, err := c.admitMessage(ctx, kind, tag, ops)
	if err != nil {
		return err
	}
	return c.messageError(kind, e.Do(ctx, c.network.name, ops...))
}

// StartMessage is Message without the wait.
func (c *Comm) StartMessage(ctx context.Context, kind call.Kind, tag int, ops ...p2p.Op) *Request {
	e, err := c.admitMessage(ctx, kind, tag, ops)
	if err != nil {
		return endedRequest(err)
	}
	for i := range ops {
		makeRoomToOverlap(len(ops[i].Data))
	}
	r := &Request{message: e.Start(ctx, c.network.name, ops...), kind: kind, comm: c}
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
		c.noteFailure(cause)
	}
	return fault.InCall("hier", kind, err)
}

// admitMessage gives ops their tag. A bad argument breaks the communicator, or the peer would wait in vain.
func (c *Comm) admitMessage(ctx context.Context, kind call.Kind, tag int, ops []p2p.Op) (*p2p.Endpoint, error) {
	if c.Size() == 0 {
		return nil, nilError(kind)
	}
	if err := c.checkMessage(ctx, tag, ops); err != nil {
		return nil, c.messageError(kind, c.Failures().Fail(fault.New(fault.Invalid, c.rank, "%w", err)))
	}
	c.noteCall()
	for i := range ops {
		ops[i].Tag = int32(tag)
	}
	if e := c.messages.open(); e != nil {
		return e, nil
	}
	return nil, c.messageError(kind, fault.ErrClosed)
}

func (c *Comm) checkMessage(ctx context.Context, tag int, ops []p2p.Op) error {
	switch {
	case ctx == nil:
		return ErrNilContext
	case tag < 0 || tag > math.MaxInt32:
		return fmt.Errorf("%d is not a tag: use 0 to %d", tag, math.MaxInt32)
	case len(ops) == 2 && call.ExtentOf(ops[0].Data).Overlaps(call.ExtentOf(ops[1].Data)):
		return call.ErrOverlap
	}
	for i := range ops {
		if err := c.checkPeer(ops[i].Peer); err != nil && (ops[i].Sends || ops[i].Peer != p2p.AnySource) {
			return err
		}
		if others := ops[i].Others; len(others) > 0 {
			return c.checkTargets(append([]int{ops[i].Peer}, others...))
		}
	}
	return nil
}

func (c *Comm) checkPeer(rank int) error {
	if rank < 0 || rank >= c.Size() {
		return fmt.Errorf("%d is not a rank of this communicator: use 0 to %d", rank, c.Size()-1)
	}
	return nil
}

func (c *Comm) checkTargets(ranks []int) error {
	if len(ranks) > p2p.MaxTargets {
		return fmt.Errorf("%d targets are more than the limit of %d: use Bcast, or several calls", len(ranks), p2p.MaxTargets)
	}
	slices.Sort(ranks)
	for i, rank := range ranks[1:] {
		if rank == ranks[i] {
			return fmt.Errorf("rank %d is among the targets twice: name each once", rank)
		}
	}
	return errors.Join(c.checkPeer(ranks[0]), c.checkPeer(ranks[len(ranks)-1]))
}
