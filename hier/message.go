package hier

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// Send sends buf to the rank to, which must [Recv] it with the same tag, length
// and type. A tag is 0 to 2^31-1. Messages from one rank to another with one tag
// arrive in the order sent.
//
// Send returns once buf may be changed. It does not wait for the receive if the
// message has 64 KiB at most, and that rank holds less than 1 MiB from this one,
// where each message counts 128 bytes more than its length.
//
// Messages involve no other rank. They may be under way on any number of
// goroutines, and beside a collective. One that fails breaks the communicator.
func Send[T Number](ctx context.Context, c *Comm, buf []T, to, tag int) error {
	return sendOrRecv(ctx, c, call.Send, buf, to, tag)
}

// Recv fills buf with the next message from the rank from that has a tag. If its
// length or type is another, the error is [ErrMismatch] and buf is unchanged.
// From may be [AnySource].
func Recv[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) error {
	return sendOrRecv(ctx, c, call.Recv, buf, from, tag)
}

// AnySource stands for the sender in a receive that takes a message from any rank. It gets the
// earliest to arrive with its tag. A message goes to the earliest begun of the receives that it fits.
//
// Such a receive fails if any rank fails while it waits, or if all the others have closed the communicator.
const AnySource = p2p.AnySource

// A Status describes a message that has been received.
type Status struct {
	Source int // the rank that sent it
	Count  int // its elements
}

// RecvUpTo is [Recv] for a message that may be shorter than buf. It leaves the rest of buf unchanged.
func RecvUpTo[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) (Status, error) {
	op := recvUpTo(buf, from)
	if err := c.core().Message(ctx, call.Recv, tag, op); err != nil {
		return Status{Source: -1}, front.Error(err)
	}
	return Status{op.Status.Source, len(raw.As[T](op.Status.Data))}, nil
}

// RecvNew is [Recv] for a message of any length. It returns it in a new slice, with the rank that sent it.
func RecvNew[T Number](ctx context.Context, c *Comm, from, tag int) (data []T, source int, err error) {
	op := recvUpTo[T](nil, from)
	op.Status.Allocates = true
	if err := c.core().Message(ctx, call.Recv, tag, op); err != nil {
		return nil, -1, front.Error(err)
	}
	return raw.As[T](op.Status.Data), op.Status.Source, nil
}

// SendRecv sends src and receives dst at the same time, so ranks that all call it
// in a ring do not wait for each other. The two slices must not overlap.
func SendRecv[T Number](ctx context.Context, c *Comm, dst []T, from int, src []T, to, tag int) error {
	return front.Error(c.core().Message(ctx, call.SendRecv, tag, send(src, to), recv(dst, from)))
}

// Multicast is [Send] to each of up to 1,024 different ranks. It reads buf once,
// and the data crosses the network once for each node that has targets.
//
// Where Send would wait for a receive, the data goes once all the targets have
// begun theirs. A rank that expects several such messages must start them all.
func Multicast[T Number](ctx context.Context, c *Comm, buf []T, to []int, tag int) error {
	return front.Error(c.core().Message(ctx, call.Multicast, tag, p2p.SendToAll(typeOf[T](), raw.Bytes(buf), to)...))
}

// StartSend starts a [Send].
func StartSend[T Number](ctx context.Context, c *Comm, buf []T, to, tag int) *Request {
	return (*Request)(c.core().StartMessage(ctx, call.Send, tag, send(buf, to)))
}

// StartRecv starts a [Recv]. Only the time for which a caller waits for it counts toward the timeout.
func StartRecv[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) *Request {
	return (*Request)(c.core().StartMessage(ctx, call.Recv, tag, recv(buf, from)))
}

// StartRecvUpTo starts a [RecvUpTo]. [Request.Status] describes its message.
func StartRecvUpTo[T Number](ctx context.Context, c *Comm, buf []T, from, tag int) *Request {
	return (*Request)(c.core().StartMessage(ctx, call.Recv, tag, recvUpTo(buf, from)))
}

// StartSendRecv starts a [SendRecv].
func StartSendRecv[T Number](ctx context.Context, c *Comm, dst []T, from int, src []T, to, tag int) *Request {
	return (*Request)(c.core().StartMessage(ctx, call.SendRecv, tag, send(src, to), recv(dst, from)))
}

// StartMulticast starts a [Multicast].
func StartMulticast[T Number](ctx context.Context, c *Comm, buf []T, to []int, tag int) *Request {
	return (*Request)(c.core().StartMessage(ctx, call.Multicast, tag, p2p.SendToAll(typeOf[T](), raw.Bytes(buf), to)...))
}

// sendOrRecv fills in its operation where that is used. Copying a new one would add a tenth to a short message's time.
func sendOrRecv[T Number](ctx context.Context, c *Comm, kind call.Kind, buf []T, peer, tag int) error {
	var ops [1]p2p.Op
	ops[0].Sends, ops[0].Peer, ops[0].Type, ops[0].Data = kind == call.Send, peer, typeOf[T](), raw.Bytes(buf)
	return front.Error(c.core().Message(ctx, kind, tag, ops[:]...))
}

func send[T Number](buf []T, to int) p2p.Op {
	return p2p.Op{Sends: true, Peer: to, Type: typeOf[T](), Data: raw.Bytes(buf)}
}

func recv[T Number](buf []T, from int) p2p.Op {
	return p2p.Op{Peer: from, Type: typeOf[T](), Data: raw.Bytes(buf)}
}

func recvUpTo[T Number](buf []T, from int) p2p.Op {
	op := recv(buf, from)
	op.Status = new(p2p.Status)
	return op
}
