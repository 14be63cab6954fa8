package gpucomm

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// In an IPC domain the receiver copies from the sender's GPU. If it maps the sender's buffer, the message is one
// piece. Otherwise the sender copies piece after piece to the two halves of its staging memory for that receiver.
//
//	sender                                      receiver
//	                              <-- CTS ----
//	[copy to a half], record sent  -- piece -->  wait for sent, copy, record received
//	                              <-- reply --
//	wait for received              -- end ---->
//
// A wait counts the records made before it, so a host message lies between each record and its wait, and another
// before the next record. The end tells the receiver that the sender has not failed, and so keeps its buffer as it is.
// Neither host waits for a GPU.

// linkEvents are what one rank records for one other.
type linkEvents [2]cuda.Event

const (
	sent     = iota // the piece is there to be copied
	received        // it has been copied
)

// An ipcLink is this rank's end of the messages to and from one rank of its domain.
type ipcLink struct {
	// turn is held by a send. That keeps other messages off the receiver's end too.
	turn              pool[struct{}]
	outbound, inbound cuda.Stream
	own, theirs       linkEvents
	halves            [2]cuda.Ptr // in this rank's staging buffer, as offsets
}

// A piece says where the next bytes lie on the sender. With no bytes, it is the end.
type piece struct {
	place
	bytes int64
}

// ipcPieceBytes divides the messages' part of the staging buffer among the other ranks of a domain.
func (l *layout) ipcPieceBytes(ranks int) int {
	return roundDown(messageChunks*l.chunkBytes/(2*max(1, ranks-1)), gpukernel.Word)
}

func (c *Comm) openIPCLink(rank int) (err error) {
	l := &ipcLink{turn: make(pool[struct{}], 1)}
	l.turn.put(struct{}{})
	if l.outbound, err = c.newLinkStream(); err != nil {
		return err
	}
	if l.inbound, err = c.newLinkStream(); err != nil {
		return err
	}
	c.links.ipc[rank] = l
	if rank == c.rank {
		for i := 0; err == nil && i < len(l.own); i++ {
			l.own[i], err = c.newEvent()
		}
		l.theirs = l.own
		return err
	}
	p, other := c.peers, c.localIndexOf[rank]
	l.own, l.theirs = p.ranks[p.localIndex].links[other], p.ranks[other].links[p.localIndex]
	nth := other - oneIf(other > p.localIndex)
	for half := range l.halves {
		l.halves[half] = cuda.Ptr(stagingChunks*c.chunkBytes + (2*nth+half)*c.ipcPieceBytes(len(p.ranks)))
	}
	return nil
}

func (t *transfer) sendThroughIPC(ctx context.Context, l *ipcLink) error {
	turn, err := l.turn.take(ctx, t.rank)
	if err != nil {
		return err
	}
	defer l.turn.put(turn)
	next := make([]piece, 1)
	for at, half := 0, 0; at < t.Data.bytes(); at, half = at+int(next[0].bytes), 1-half {
		err := t.queue(l.outbound, func() (err error) {
			if next[0], err = t.offer(l, at, half); err != nil {
				return err
			}
			if err := t.driver.Record(l.own[sent], l.outbound); err != nil || at == 0 {
				return err
			}
			// This is for the piece before, whose half the next will fill. So the two ranks' copies overlap.
			return t.driver.WaitFor(l.outbound, l.theirs[received])
		})
		if err != nil {
			return err
		}
		if err := t.world.Transfer(ctx, call.SendRecv, t.forward(raw.Bytes(next)), t.reply()); err != nil {
			return err
		}
	}
	if err := t.queue(l.outbound, func() error { return t.driver.WaitFor(l.outbound, l.theirs[received]) }); err != nil {
		return err
	}
	next[0] = piece{}
	return t.world.Transfer(ctx, call.SendRecv, t.forward(raw.Bytes(next)))
}

// offer returns the piece that begins so many bytes into the message, and queues its copy to a half if it needs one.
func (t *transfer) offer(l *ipcLink, at, half int) (piece, error) {
	switch {
	case t.Peer == t.rank:
		return piece{place{offset: t.Data.Start}, int64(t.Data.bytes())}, nil
	case t.mapped:
		return piece{t.place, int64(t.Data.bytes())}, nil
	}
	p := piece{place{staging, l.halves[half]}, int64(min(t.ipcPieceBytes(len(t.peers.ranks)), t.Data.bytes()-at))}
	return p, t.driver.Copy(t.peers.staging+p.offset, t.Data.Start.Plus(at), int(p.bytes), l.outbound)
}

func (t *transfer) receiveThroughIPC(ctx context.Context, l *ipcLink) error {
	next := make([]piece, 1)
	for at := 0; ; at += int(next[0].bytes) {
		if err := t.world.Transfer(ctx, call.SendRecv, t.reply(), t.forward(raw.Bytes(next))); err != nil || next[0].bytes == 0 {
			return err
		}
		err := t.queue(l.inbound, func() error {
			if err := t.driver.WaitFor(l.inbound, l.theirs[sent]); err != nil {
				return err
			}
			return cmp.Or(t.fetch(next[0], at, l.inbound), t.driver.Record(l.own[received], l.inbound))
		})
		if err != nil {
			return err
		}
	}
}

// fetch queues the copy of a piece to its place in the message.
func (t *transfer) fetch(p piece, at int, stream cuda.Stream) error {
	t.mappings.RLock()
	defer t.mappings.RUnlock()
	from := p.offset
	if t.Peer != t.rank {
		base, isMapped := t.peers.ranks[t.localIndexOf[t.Peer]].memory[p.registration]
		if !isMapped {
			return t.invalid("rank %d called Free or Unregister on memory that it was sending: let the send return first", phrase.Rank(t.Peer))
		}
		from += base
	} else if (Span{from, t.Data.Count, t.Data.Type}).extent().Overlaps(t.Data.extent()) {
		return t.invalid("a message to this rank itself overlaps the buffer that receives it: pass buffers that are apart")
	}
	return t.driver.Copy(t.Data.Start.Plus(at), from, int(p.bytes), stream)
}
