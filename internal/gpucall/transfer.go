package gpucall

import (
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A message on the GPU is a rendezvous in messages of the host. The RTS has a tag made from the program's,
// so the host matches it and keeps it in order. Then, for each piece:
//
//	sender                                   receiver
//	                           <--- CTS ---  takes a slot
//	takes a slot, queues a copy  - queued ->  queues a hold and a copy
//	. . . . . . . . . . . . . . . . . . . . . . . . . . . . . . . . . .  the calls go on, and goroutines do the rest
//	waits for the copy           -- data -->  opens the gate, waits for the copy
//
// A stream is held only for work that is queued already, so streams cannot deadlock even in one hardware queue.
// The receiver takes its slot first, so whoever holds one of the sender's can finish.

// A transfer is a Message under way.
type transfer struct {
	*Comm
	Message
	isAlone  bool // its call has no other message
	onStream func(queue func(cuda.Stream) error) error
	broken   <-chan struct{}

	rts    [1]rts
	match  *comm.Request // of the RTS
	status p2p.Status
}

// An rts is a sender's request to send.
type rts struct {
	data     gpu.Span
	number   int64 // the first that the sender has set aside for the steps of this message: the CTS, "queued", and each piece's data
	mapsPeer bool
}

// A cts lets the sender queue one piece.
type cts struct {
	slot       int32
	throughIPC bool
}

// The host's own collectives have tag -1. The tags of RTSs lie below that, and those of the other steps lower still.
const firstRTSTag, firstStepTag = -2, -1 << 32

// begin posts the RTS, or the receive for it.
func (t *transfer) begin(ctx context.Context) {
	op := t.op(t.Sends, 0, raw.Bytes(t.rts[:]))
	if op.Tag = firstRTSTag - int64(t.Tag); t.Sends {
		steps := int64(3 + len(t.Data.Memory())/t.gpu.PieceBytes(false))
		t.rts[0] = rts{t.Data, t.lastStep.Add(steps) - steps, t.gpu.Maps(t.Peer)}
	} else {
		op.Status = &t.status
	}
	t.match = t.core.StartTransfer(ctx, call.SendRecv, op)
}

func (t *transfer) op(sends bool, step int, data []byte) p2p.Op {
	op := p2p.Op{Sends: sends, Peer: t.Peer, Tag: firstStepTag - 2*(t.rts[0].number+int64(step)), Type: kernel.Uint8, Data: data, Subject: t.Message}
	if step == 0 { // it goes the other way, where the receiver numbers its own messages
		op.Tag--
	}
	if t.Sends && t.isAlone {
		op.Subject = loneSend{t.Message}
	}
	return op
}

func (t *transfer) run(ctx context.Context) error {
	if err := t.match.Wait(); err != nil {
		return err
	}
	next := t.sendPiece
	if !t.Sends {
		next, t.Peer = t.receivePiece, t.status.Source
		switch sent := t.rts[0].data; {
		case sent.Count != t.Data.Count || sent.Type != t.Data.Type:
			return fault.New(fault.Mismatch, t.Peer, "rank %d sent %d %v, but rank %d had %v; a receive must have the length and the type of its message",
				phrase.Rank(t.Peer), sent.Count, sent.Type, phrase.Rank(t.core.Rank()), t.Message)
		case t.Peer == t.core.Rank() && receivesOverlap([]Message{{Sends: true, Data: sent}, t.Message}):
			return t.core.Invalid(errors.New("a message to this rank itself overlaps the buffer that receives it: pass buffers that are apart"))
		}
	}
	if t.Data.Count == 0 {
		return t.core.Transfer(ctx, call.SendRecv, t.op(!t.Sends, 0, nil))
	}
	for first, number := 0, 0; first < t.Data.Count; number++ {
		count, err := next(ctx, first, number)
		if first += count; err != nil {
			return err
		}
	}
	return nil
}

func (t *transfer) piece(first int, slot *gpu.Slot, grant cts) gpu.Piece {
	data := t.Data.Part(first, t.Data.Type.Count(t.gpu.PieceBytes(grant.throughIPC)))
	return gpu.Piece{Span: data, Slot: slot, Peer: t.Peer, ThroughIPC: grant.throughIPC, ToSlot: int(grant.slot)}
}

func (t *transfer) sendPiece(ctx context.Context, first, number int) (count int, err error) {
	grant := make([]cts, 1)
	if err := t.core.Transfer(ctx, call.SendRecv, t.op(false, 0, raw.Bytes(grant))); err != nil {
		return 0, err
	}
	slot, err := t.take(ctx, t.gpu.Outbound)
	if err != nil {
		return 0, err
	}
	p := t.piece(first, slot, grant[0])
	t.finish(p, t.gpu.Outbound, func() error {
		if err := t.awaitSignal(p); err != nil {
			return err
		}
		return t.core.Transfer(context.Background(), call.SendRecv, t.op(true, 2+number, p.OnHost()))
	})
	if err := t.onStream(func(s cuda.Stream) error { return t.gpu.QueueSend(p, s) }); err != nil {
		return 0, err
	}
	return p.Count, t.core.Transfer(ctx, call.SendRecv, t.op(true, 1, nil))
}

func (t *transfer) receivePiece(ctx context.Context, first, number int) (count int, err error) {
	slot, err := t.take(ctx, t.gpu.Inbound)
	if err != nil {
		return 0, err
	}
	grant := []cts{{int32(slot.Index), t.rts[0].mapsPeer && t.gpu.Maps(t.Peer)}}
	if err := t.core.Transfer(ctx, call.SendRecv, t.op(true, 0, raw.Bytes(grant)), t.op(false, 1, nil)); err != nil {
		return 0, err
	}
	p := t.piece(first, slot, grant[0])
	t.finish(p, t.gpu.Inbound, func() error {
		if err := t.core.Transfer(context.Background(), call.SendRecv, t.op(false, 2+number, p.OnHost())); err != nil {
			return err
		}
		p.Open()
		return t.awaitSignal(p)
	})
	return p.Count, t.onStream(func(s cuda.Stream) error { return t.gpu.QueueReceive(p, s) })
}

// take waits for a free slot. None comes back after a failure, since its kernel may still run.
func (t *transfer) take(ctx context.Context, slots gpu.Slots) (*gpu.Slot, error) {
	select {
	case slot := <-slots.Free:
		return slot, nil
	case <-ctx.Done():
		return nil, fault.FromContext(ctx, t.core.Rank())
	case <-t.broken:
		return nil, t.brokenBy()
	}
}

// finish is a piece's proxy, which outlasts the call. Like a collective's, it never calls the driver.
func (t *transfer) finish(p gpu.Piece, slots gpu.Slots, body func() error) {
	t.pieces.Go(func() {
		if err := body(); err != nil {
			p.Abandon(false)
			_ = t.fail(err) // the next call, or Wait, returns it
			return
		}
		slots.Free <- p.Slot
	})
}

func (t *transfer) awaitSignal(p gpu.Piece) error {
	return t.poll(func() (bool, error) {
		if p.TakeSignal() {
			return true, nil
		}
		return false, t.brokenBy()
	})
}
