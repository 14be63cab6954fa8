package gpucomm

import (
	"cmp"
	"context"
	"fmt"
	"math"
	"slices"
	"sync"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A message on the GPU is a rendezvous in messages of the world. The sender's RTS has the program's
// tag, so the world matches it and keeps it in order. The receiver checks it and answers with a CTS.
// Then the data moves, through IPC (message_ipc.go) or through pinned memory (message_pinned.go).
//
// A stream only ever waits for work that was queued before the wait, so streams cannot deadlock.

// A Message is one send or receive. The Peer of a receive may be p2p.AnySource.
type Message struct {
	Sends     bool
	Peer, Tag int
	Data      Span
}

// Exchange makes any number of sends and receives at once, after the work queued on a stream and before later
// work there. Each moves once its peer has made the matching call, whatever the others do. Those with the same
// peer and tag are matched in the order listed. Any number of goroutines may call it, also beside a collective.
func (c *Comm) Exchange(ctx context.Context, kind call.Kind, messages []Message, stream cuda.Stream) error {
	return c.enter(kind.String(), func() error {
		c.exchanges.Add(1)
		defer c.exchanges.Add(-1)
		var transfers []*transfer
		err := c.within(func() (err error) {
			if transfers, err = c.admit(ctx, messages); err != nil {
				return err
			}
			return c.checkStream(stream)
		})
		if err != nil {
			err = c.fail(err) // or the peers would wait in vain
		} else {
			err = c.exchange(ctx, transfers, stream)
		}
		if err != nil && c.closing.Load() { // whatever a peer has done since is an effect of that
			err = fault.ErrClosed
		}
		return callError(kind.String(), err)
	})
}

// admit checks a program's messages.
func (c *Comm) admit(ctx context.Context, messages []Message) (transfers []*transfer, err error) {
	if ctx == nil {
		return nil, c.world.Invalid(comm.ErrNilContext)
	}
	for _, m := range messages {
		if err := p2p.Check(c.Size(), m.Tag, []p2p.Op{{Sends: m.Sends, Peer: m.Peer}}); err != nil {
			return nil, c.world.Invalid(err)
		}
		name := "the buffer to receive into"
		if m.Sends {
			name = "the buffer to send"
		}
		at, err := c.locate(name, m.Data)
		if err != nil {
			return nil, err
		}
		transfers = append(transfers, &transfer{Comm: c, Message: m, place: at, mapped: at.registration != staging, alone: len(messages) == 1})
	}
	if receivesOverlap(messages) {
		return nil, c.invalid("a buffer to receive into overlaps another of the call: pass buffers that are apart")
	}
	return transfers, nil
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
			sentUpTo = max(sentUpTo, m.Data.end())
		default:
			receivedUpTo = m.Data.end()
		}
	}
	return false
}

// exchange carries out transfers, between the earlier and the later work on a stream. If one fails, it breaks the communicator.
func (c *Comm) exchange(ctx context.Context, transfers []*transfer, stream cuda.Stream) error {
	var begun cuda.Event
	err := c.within(func() (err error) {
		if begun, err = c.driver.NewEvent(false); err != nil {
			return err
		}
		for _, t := range transfers {
			t.begun = begun
		}
		return c.driver.Record(begun, stream)
	})
	if err == nil {
		err = runAll(ctx, transfers)
	}
	// After a failure too, what is queued may still use the caller's buffers.
	joinErr := c.within(func() (err error) {
		for _, t := range transfers {
			if t.done != 0 {
				err = cmp.Or(err, c.driver.WaitFor(stream, t.done), c.driver.DestroyEvent(t.done))
			}
		}
		if begun != 0 {
			err = cmp.Or(err, c.driver.DestroyEvent(begun))
		}
		return err
	})
	if err = cmp.Or(err, joinErr); err != nil {
		return c.fail(err)
	}
	return nil
}

// runAll begins the transfers in order, and then lets each go on in a goroutine of its own.
func runAll(ctx context.Context, transfers []*transfer) error {
	for _, t := range transfers {
		t.begin(ctx)
	}
	errs := make([]error, len(transfers))
	var others sync.WaitGroup
	for i, t := range transfers {
		run := func() {
			if err := t.run(ctx); err != nil {
				errs[i] = t.fail(err) // which ends the others
			}
		}
		if i == len(transfers)-1 {
			run()
		} else {
			others.Go(run)
		}
	}
	others.Wait()
	return cmp.Or(errs...)
}

// A transfer is a Message under way.
type transfer struct {
	*Comm
	Message
	place  place // of the data to send
	mapped bool  // the IPC domain's other ranks reach it there
	alone  bool  // its call has no other message

	rts    [1]rts
	match  *comm.Request // of the RTS
	status p2p.Status

	begun cuda.Event // the caller's stream has reached the call
	done  cuda.Event // the work queued so far is done; 0 until there is any
}

// An rts is a sender's request to send.
type rts struct {
	count int64
	id    uint32 // no other send of that rank's has it while this one lasts
	typ   uint32
}

// The host's own collectives have tag -1. Each id has two tags below that of the blocks, one for each direction.
const (
	blockTag = -2
	numIDs   = math.MaxInt32/2 - 1
)

// begin posts the RTS, or the receive for it.
func (t *transfer) begin(ctx context.Context) {
	op := p2p.Op{Sends: t.Sends, Peer: t.Peer, Tag: int32(t.Tag), Type: kernel.Uint8, Data: raw.Bytes(t.rts[:]), Subject: t.Message}
	if t.Sends {
		t.rts[0] = rts{int64(t.Data.Count), t.sendIDs.take(), uint32(t.Data.Type)}
	} else {
		op.Status = &t.status
	}
	t.match = t.world.StartTransfer(ctx, call.SendRecv, op)
}

func (t *transfer) run(ctx context.Context) error {
	if t.Sends {
		defer t.sendIDs.release(t.rts[0].id)
	}
	if err := t.match.Wait(); err != nil {
		return err
	}
	if t.Sends {
		return t.send(ctx)
	}
	t.Peer = t.status.Source
	return t.receive(ctx)
}

func (t *transfer) send(ctx context.Context) error {
	cts := t.reply()
	if t.alone {
		cts.Subject = loneSend{t.Message}
	}
	if err := t.world.Transfer(ctx, call.SendRecv, cts); err != nil || t.Data.Count == 0 {
		return err
	}
	if l := t.links.ipc[t.Peer]; l != nil {
		return t.sendThroughIPC(ctx, l)
	}
	return t.withLink(ctx, t.links.outbound, t.sendThroughHost)
}

func (t *transfer) receive(ctx context.Context) error {
	switch count, typ := int(t.rts[0].count), kernel.Type(t.rts[0].typ); {
	case count != t.Data.Count || typ != t.Data.Type:
		return fault.New(fault.Mismatch, t.Peer, "rank %d sent %d %v, but rank %d had %v; a receive must have the length and the type of its message",
			phrase.Rank(t.Peer), count, typ, phrase.Rank(t.rank), t.Message)
	case count == 0:
		return t.world.Transfer(ctx, call.SendRecv, t.reply())
	}
	if l := t.links.ipc[t.Peer]; l != nil {
		return t.receiveThroughIPC(ctx, l)
	}
	return t.withLink(ctx, t.links.inbound, t.receiveThroughHost)
}

// forward is this rank's end of a host message from the sender to the receiver.
func (t *transfer) forward(data []byte) p2p.Op {
	return p2p.Op{Sends: t.Sends, Peer: t.Peer, Tag: blockTag - 1 - 2*int32(t.rts[0].id), Type: kernel.Uint8, Data: data, Subject: t.Message}
}

// reply is this rank's end of an empty host message the other way. The first is the CTS.
func (t *transfer) reply() p2p.Op {
	op := t.forward(nil)
	op.Sends, op.Tag = !op.Sends, op.Tag-1
	return op
}

// queue runs body, which queues work on a link's stream. That work follows the caller's, and the caller's later work will follow it.
func (t *transfer) queue(stream cuda.Stream, body func() error) error {
	return t.within(func() (err error) {
		if t.done == 0 {
			if t.done, err = t.driver.NewEvent(false); err != nil {
				return err
			}
			if err := t.driver.WaitFor(stream, t.begun); err != nil {
				return err
			}
		}
		return cmp.Or(body(), t.driver.Record(t.done, stream))
	})
}

// Phrase describes the message, for errors.
func (m Message) Phrase() phrase.Phrase {
	what := fmt.Sprintf("%d %v with tag %d", m.Data.Count, m.Data.Type, m.Tag)
	if m.Tag == blockTag {
		what = fmt.Sprintf("%d %v of a collective", m.Data.Count, m.Data.Type)
	}
	switch {
	case m.Sends:
		return phrase.Of("%s to send to rank %d", what, phrase.Rank(m.Peer))
	case m.Peer == p2p.AnySource:
		return phrase.Of("%s to receive from any rank", what)
	}
	return phrase.Of("%s to receive from rank %d", what, phrase.Rank(m.Peer))
}

// A loneSend words a Send that waits for its CTS. NCCL's users expect to send first and receive afterwards, as in a group.
type loneSend struct{ Message }

func (s loneSend) Phrase() phrase.Phrase {
	return phrase.Of("%v (a Send waits for its Recv, so ranks that send to each other need SendRecv)", s.Message)
}

// sendIDs numbers a rank's sends. An id is used again as late as can be, since the receiver may finish after the sender.
type sendIDs struct {
	mu    sync.Mutex
	last  uint32
	inUse map[uint32]bool
}

func (s *sendIDs) take() uint32 {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.inUse == nil {
		s.inUse = map[uint32]bool{}
	}
	for s.last = (s.last + 1) % numIDs; s.inUse[s.last]; {
		s.last = (s.last + 1) % numIDs
	}
	s.inUse[s.last] = true
	return s.last
}

func (s *sendIDs) release(id uint32) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.inUse, id)
}
