package hier

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Send sends buf to the rank to, which must [Recv] it with the same tag, length
// and type. A tag is 0 to 2^31-1. Messages from one rank to another with one tag
// arrive in the order sent.
//
// Send returns once buf may be changed. It does not wait for the receive if the
// message has 64 KiB at most, and that rank holds less than 1 MiB from this one.
//
// Messages involve no other rank. They may be under way on any number of
// goroutines, and beside a collective. One that fails breaks the communicator.
func Send[T Number](ctx context.Context, c *Comm, buf []T, to, tag int) error {
	return c.message(ctx, call.Send, tag, part(true, buf, to))
}

// Recv fills buf with the next message from the rank from that has a tag. If its
// length or type is another, the error is [ErrMismatch] and buf is unchanged.
func Recv[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) error {
	return c.message(ctx, call.Recv, tag, part(false, buf, from))
}

// SendRecv sends src and receives dst at the same time, so ranks that all call it
// in a ring do not wait for each other. The two slices must not overlap.
func SendRecv[T Number](ctx context.Context, c *Comm, dst []T, from int, src []T, to, tag int) error {
	return c.message(ctx, call.SendRecv, tag, part(true, src, to), part(false, dst, from))
}

// Multicast is [Send] to each of up to 1,024 different ranks. It reads buf once,
// and the data crosses the network once for each node that has targets.
//
// Where Send would wait for a receive, the data goes once all the targets have
// begun theirs. A rank that expects several such messages must start them all.
func Multicast[T Number](ctx context.Context, c *Comm, buf []T, to []int, tag int) error {
	return c.message(ctx, call.Multicast, tag, partToMany(buf, to)...)
}

// StartSend starts a [Send].
func StartSend[T Number](ctx context.Context, c *Comm, buf []T, to, tag int) *Request {
	return c.startMessage(ctx, call.Send, tag, part(true, buf, to))
}

// StartRecv starts a [Recv].
func StartRecv[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) *Request {
	return c.startMessage(ctx, call.Recv, tag, part(false, buf, from))
}

// StartSendRecv starts a [SendRecv].
func StartSendRecv[T Number](ctx context.Context, c *Comm, dst []T, from int, src []T, to, tag int) *Request {
	return c.startMessage(ctx, call.SendRecv, tag, part(true, src, to), part(false, dst, from))
}

// StartMulticast starts a [Multicast].
func StartMulticast[T Number](ctx context.Context, c *Comm, buf []T, to []int, tag int) *Request {
	return c.startMessage(ctx, call.Multicast, tag, partToMany(buf, to)...)
}

func part[T Number](sends bool, buf []T, peer int) p2p.Op {
	return p2p.Op{Sends: sends, Peer: peer, Type: typeOf[T](), Data: raw.Bytes(buf)}
}

func partToMany[T Number](buf []T, to []int) []p2p.Op {
	if len(to) == 0 {
		return nil
	}
	p := part(true, buf, to[0])
	p.Others = slices.Clone(to[1:])
	return []p2p.Op{p}
}

func (c *Comm) message(ctx context.Context, kind call.Kind, tag int, parts ...p2p.Op) error {
	if err := c.admitMessage(ctx, kind, tag, parts); err != nil {
		return err
	}
	return messageError(kind, c.swap(ctx, parts...))
}

func (c *Comm) startMessage(ctx context.Context, kind call.Kind, tag int, parts ...p2p.Op) *Request {
	if err := c.admitMessage(ctx, kind, tag, parts); err != nil {
		return endedRequest(err)
	}
	o := c.office()
	if o == nil {
		return endedRequest(closedError(kind))
	}
	return &Request{message: o.Start(ctx, c.note(), parts...), kind: kind}
}

// admitMessage gives parts their tag. A bad argument breaks the communicator, or the peer would wait in vain.
func (c *Comm) admitMessage(ctx context.Context, kind call.Kind, tag int, parts []p2p.Op) error {
	if c.Size() == 0 {
		return nilError(kind)
	}
	if err := c.checkMessage(ctx, tag, parts); err != nil {
		f := fault.New(fault.Invalid, c.rank, "%w", err)
		c.group.PublishOwn(f)
		return callError(kind, f)
	}
	for i := range parts {
		parts[i].Tag = int32(tag)
	}
	return nil
}

func (c *Comm) checkMessage(ctx context.Context, tag int, parts []p2p.Op) error {
	switch {
	case ctx == nil:
		return errors.New(nilContext)
	case tag < 0 || tag > math.MaxInt32:
		return fmt.Errorf("%d is not a tag: use 0 to %d", tag, math.MaxInt32)
	case len(parts) == 2 && overlap(parts[0].Data, parts[1].Data):
		return errApart
	}
	for i := range parts {
		if err := c.checkPeer(parts[i].Peer); err != nil {
			return err
		}
		if others := parts[i].Others; len(others) > 0 {
			return c.checkTargets(append([]int{parts[i].Peer}, others...))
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

var errApart = errors.New("dst and src overlap: pass two slices that are apart")

func overlap(a, b []byte) bool {
	offset := int(raw.Address(b) - raw.Address(a))
	return len(a) > 0 && len(b) > 0 && offset < len(a) && offset > -len(b)
}

// sharers gives each rank a number that is equal for those that share memory.
func sharers(members []plan.Member, shm bool) []int {
	nodeOf := make([]int, len(members))
	for rank, member := range members {
		if nodeOf[rank] = rank; shm {
			nodeOf[rank] = member.Node
		}
	}
	return nodeOf
}
