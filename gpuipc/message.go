package gpuipc

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
)

// Send sends buf to the rank to, which must [Recv] it with the same tag, length
// and type. A tag is 0 to 2^31-1. Messages from one rank to another with one tag
// arrive in the order sent. Later work on the stream may change buf.
//
// Unlike hier.Send it always blocks until the receive has been called, however short
// the message. So ranks that send to each other, or to themselves, need [SendRecv]
// or two goroutines.
//
// Messages involve no other rank. They may be under way on any number of
// goroutines, and beside a collective. One that fails breaks the communicator.
func Send[T hier.Number](ctx context.Context, c *Comm, buf Buffer[T], to, tag int, stream Stream) error {
	return c.exchange(ctx, call.Send, stream, gpucall.Message{Sends: true, Peer: to, Tag: tag, Data: buf.span()})
}

// Recv fills buf with the next message from the rank from that has a tag, for later work
// on the stream. If its length or type is another, the error is [hier.ErrMismatch] and
// buf is unchanged. From may be [hier.AnySource].
func Recv[T hier.Number](ctx context.Context, c *Comm, buf Buffer[T], from, tag int, stream Stream) error {
	return c.exchange(ctx, call.Recv, stream, gpucall.Message{Peer: from, Tag: tag, Data: buf.span()})
}

// SendRecv sends src and receives dst at the same time, so ranks that all call it
// in a ring do not wait for each other. The two buffers must not overlap.
func SendRecv[T hier.Number](ctx context.Context, c *Comm, dst Buffer[T], from int, src Buffer[T], to, tag int, stream Stream) error {
	return c.exchange(ctx, call.SendRecv, stream,
		gpucall.Message{Sends: true, Peer: to, Tag: tag, Data: src.span()}, gpucall.Message{Peer: from, Tag: tag, Data: dst.span()})
}

func (c *Comm) exchange(ctx context.Context, kind call.Kind, stream Stream, messages ...gpucall.Message) error {
	return front.Error(c.core().Exchange(ctx, kind, messages, cuda.Stream(stream)))
}
