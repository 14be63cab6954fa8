package gpucall

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// A Message is one send or receive. The Peer of a receive may be p2p.AnySource.
type Message struct {
	Sends     bool
	Peer, Tag int
	Data      gpu.Span
}

// Exchange makes any number of sends and receives at once, after the work queued on a stream and before later
// work there. Each is queued once its peer has made the matching call, whatever the others do. Those with the same
// peer and tag are matched in the order listed. Any number of goroutines may call it, also beside a collective.
func (c *Comm) Exchange(ctx context.Context, kind call.Kind, messages []Message, stream cuda.Stream) error {
	return c.meet(kind, func() error {
		err := c.fail(c.gpu.Within(func() error { return c.admitMessages(ctx, messages, stream) })) // or the peers would wait in vain
		if err == nil {
			err = c.exchange(ctx, messages, stream)
		}
		if err != nil && c.closing.Load() { // whatever a peer has done since is an effect of that
			err = fault.ErrClosed
		}
		return fault.InCall(kind, err)
	})
}

func (c *Comm) admitMessages(ctx context.Context, messages []Message, stream cuda.Stream) error {
	if ctx == nil {
		return c.core.Invalid(comm.ErrNilContext)
	}
	for _, m := range messages {
		name := "the buffer to receive into"
		if m.Sends {
			name = "the buffer to send"
		}
		if err := p2p.Check(c.core.Size(), m.Tag, []p2p.Op{{Sends: m.Sends, Peer: m.Peer}}); err != nil {
			return c.core.Invalid(err)
		} else if _, err := c.gpu.Inspect(name, m.Data); err != nil {
			return err
		}
	}
	if receivesOverlap(messages) {
		return c.core.Invalid(errors.New("a buffer to receive into overlaps another of the call: pass buffers that are apart"))
	}
	return c.gpu.RefuseCapture(stream)
}

// receivesOverlap reports whether some receive shares a byte with any other message.
func receivesOverlap(messages []Message) bool {
	var sentUpTo, receivedUpTo cuda.Ptr
	for _, m := range slices.SortedFunc(slices.Values(messages), func(a, b Message) int { return cmp.Compare(a.Data.Start, b.Data.Start) }) {
		switch {
		case m.Data.Count == 0:
		case m.Data.Start < receivedUpTo || !m.Sends && m.Data.Start < sentUpTo:
			return true
		case m.Sends:
			sentUpTo = max(sentUpTo, m.Data.End())
		default:
			receivedUpTo = m.Data.End()
		}
	}
	return false
}

// exchange begins the transfers in order, and lets each go on in a goroutine. They hand their work
// for the stream to the caller's, since a stream's handle may mean another stream on another thread.
func (c *Comm) exchange(ctx context.Context, messages []Message, stream cuda.Stream) (err error) {
	work, ended := make(chan func()), make(chan error)
	broken := make(chan struct{})
	check := time.NewTicker(10 * time.Millisecond)
	defer check.Stop()
	onStream := func(queue func(cuda.Stream) error) error {
		queued := make(chan error, 1)
		work <- func() { queued <- c.gpu.Within(func() error { return queue(stream) }) }
		return <-queued
	}
	for _, m := range messages {
		t := &transfer{Comm: c, Message: m, isAlone: len(messages) == 1, onStream: onStream, broken: broken}
		t.begin(ctx)
		go func() { ended <- c.fail(t.run(ctx)) }() // which ends the others
	}
	for left := len(messages); left > 0; {
		select {
		case queue := <-work:
			queue()
		case <-check.C:
			if c.brokenBy() != nil {
				check.Stop()
				close(broken)
			}
		case own := <-ended:
			err, left = cmp.Or(err, own), left-1
		}
	}
	return err
}

// Phrase describes the message, for errors.
func (m Message) Phrase() phrase.Phrase {
	what := fmt.Sprintf("%d %v with tag %d", m.Data.Count, m.Data.Type, m.Tag)
	switch {
	case m.Sends:
		return phrase.Of("%s to send to rank %d", what, phrase.Rank(m.Peer))
	case m.Peer == p2p.AnySource:
		return phrase.Of("%s to receive from any rank", what)
	}
	return phrase.Of("%s to receive from rank %d", what, phrase.Rank(m.Peer))
}

// A loneSend words a Send that waits for its receive. NCCL's users expect to send first and receive afterwards, as in a group.
type loneSend struct{ Message }

func (s loneSend) Phrase() phrase.Phrase {
	return phrase.Of("%v (a Send waits for its Recv, so ranks that send to each other need SendRecv)", s.Message)
}
