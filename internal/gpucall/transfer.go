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
// so the host matches it and keeps it in order. Then, until all its pieces are queued:
//
//	sender                                     receiver
//	                             <--- CTS ---  takes the slots that are free
//	takes slots, queues copies    - queued ->  queues a hold and a copy for each piece
//	. . . . . . . . . . . . . . . . . . . . .  the calls go on, and a goroutine for each piece does the rest
//	waits for the copy            -- data -->  opens the gate, waits for the copy
//
// A stream is held only for work that is queued already, so streams cannot deadlock even in one hardware queue.
// The receiver takes its slots first, so whoever holds one of the sender's can finish.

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

	numQueued, numPieces int // the elements and the pieces so far
}

// An rts is a sender's request to send.
type rts struct {
	data     gpu.Span
	number   int64 // the first that the sender has set aside for the steps of this message: the CTS, "queued", and each piece's data
	mapsPeer bool
}

// A cts lets the sender queue a piece for each of some of the receiver's slots.
type cts struct {
	slots      [gpu.NumSlots]uint8
	count      uint8
	throughIPC bool
}

// A queued answers a cts.
type queued struct {
	pieces int
	// lastMet numbers a collective that may lie before those on the sender's GPU, and wait there for the
	// receiver's part. The receiver's own thread is about to queue that, and a hold must not get in its way.
	lastMet int64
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
	next := t.sendPieces
	if !t.Sends {
		next, t.Peer = t.receivePieces, t.status.Source
		switch sent := t.rts[0].data; {
		case sent.Count != t.Data.Count || sent.Type != t.Data.Type:
			return fault.MessageDiffers(t.Peer, "rank %d sent %d %v, but rank %d had %v; a receive must have the length and the type of its message",
				phrase.Rank(t.Peer), sent.Count, sent.Type, phrase.Rank(t.core.Rank()), t.Message)
		case t.Peer == t.core.Rank() && receivesOverlap([]Message{{Sends: true, Data: sent}, t.Message}):
			return t.core.Invalid(errors.New("a message to this rank itself overlaps the buffer that receives it: pass buffers that are apart"))
		}
	}
	if t.Data.Count == 0 {
		return t.core.Transfer(ctx, call.SendRecv, t.op(!t.Sends, 0, nil))
	}
	for t.numQueued < t.Data.Count {
		if err := next(ctx); err != nil {
			return err
		}
	}
	return nil
}

func (t *transfer) sendPieces(ctx context.Context) error {
	grant := make([]cts, 1)
	if err := t.core.Transfer(ctx, call.SendRecv, t.op(false, 0, raw.Bytes(grant))); err != nil {
		return err
	}
	slots, err := t.take(ctx, t.gpu.Outbound, int(grant[0].count))
	if err != nil {
		return err
	}
	if err := t.queuePieces(slots, grant[0], t.gpu.QueueSend, func(p gpu.Piece, data p2p.Op) error {
		if err := t.awaitSignal(p); err != nil {
			return err
		}
		return t.core.Transfer(context.Background(), call.SendRecv, data)
	}); err != nil {
		return err
	}
	return t.core.Transfer(ctx, call.SendRecv, t.op(true, 1, raw.Bytes([]queued{{len(slots), t.lastMet.Load()}})))
}

func (t *transfer) receivePieces(ctx context.Context) error {
	grant, answer := []cts{{throughIPC: t.rts[0].mapsPeer && t.gpu.Maps(t.Peer)}}, make([]queued, 1)
	slots, err := t.take(ctx, t.gpu.Inbound, 1+(t.Data.Count-t.numQueued-1)/t.Data.Type.Count(t.gpu.PieceBytes(grant[0].throughIPC)))
	if err != nil {
		return err
	}
	for i, slot := range slots {
		grant[0].slots[i], grant[0].count = uint8(slot.Index), uint8(1+i)
	}
	if err := t.core.Transfer(ctx, call.SendRecv, t.op(true, 0, raw.Bytes(grant)), t.op(false, 1, raw.Bytes(answer))); err != nil {
		return err
	}
	if err := t.poll(func() (bool, error) { return t.lastQueued.Load() >= answer[0].lastMet, t.brokenBy() }); err != nil {
		return err
	}
	for _, unused := range slots[answer[0].pieces:] {
		unused.Release()
	}
	return t.queuePieces(slots[:answer[0].pieces], grant[0], t.gpu.QueueReceive, func(p gpu.Piece, data p2p.Op) error {
		if err := t.core.Transfer(context.Background(), call.SendRecv, data); err != nil {
			return err
		}
		p.Open()
		return t.awaitSignal(p)
	})
}

// take waits for one slot, and adds those that are free, up to a number. None comes back after a failure, since its kernel may still run.
func (t *transfer) take(ctx context.Context, from gpu.Slots, most int) (slots []*gpu.Slot, err error) {
	select {
	case slot := <-from.Free:
		slots = append(slots, slot)
	case <-ctx.Done():
		return nil, fault.FromContext(ctx, t.core.Rank())
	case <-t.broken:
		return nil, t.brokenBy()
	}
	for len(slots) < most {
		select {
		case slot := <-from.Free:
			slots = append(slots, slot)
		default:
			return slots, nil
		}
	}
	return slots, nil
}

// queuePieces puts the next pieces in some slots. Each has a proxy, which outlasts the call and never calls the driver.
func (t *transfer) queuePieces(slots []*gpu.Slot, grant cts, queue func(gpu.Piece, cuda.Stream) error, proxy func(gpu.Piece, p2p.Op) error) error {
	return t.onStream(func(stream cuda.Stream) error {
		for i, slot := range slots {
			p := gpu.Piece{Span: t.Data.Part(t.numQueued, t.Data.Type.Count(t.gpu.PieceBytes(grant.throughIPC))),
				Slot: slot, Peer: t.Peer, ThroughIPC: grant.throughIPC, ToSlot: int(grant.slots[i])}
			data := t.op(t.Sends, 2+t.numPieces, p.OnHost())
			t.numQueued, t.numPieces = t.numQueued+p.Count, t.numPieces+1
			t.pieces.Add(1)
			go func() {
				defer t.pieces.Add(-1)
				if err := proxy(p, data); err != nil {
					p.Abandon(false)
					_ = t.fail(err) // the next call, or Wait, returns it
					return
				}
				p.Release()
			}()
			if err := queue(p, stream); err != nil {
				return err
			}
		}
		return nil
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
