package p2p

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

var headerBytes = raw.SizeOf[header]()

// tryFastPath carries out an eager message between ranks of one node without making a Request of
// it, which takes longer than a short message does. It serves only the plainest case:
// an endpoint with nothing else to do, and a peer that is prompt. If it returns false,
// the message has not begun.
func (e *Endpoint) tryFastPath(ctx context.Context, op *Op) bool {
	if len(op.Others) > 0 || op.Status != nil || len(op.Data) > EagerBytes {
		return false
	}
	e.readControlEvents()
	if e.failure != nil || len(e.requests) > 0 || e.troubled > 0 || ctx.Err() != nil {
		return false
	}
	if e.recent == nil || e.recent.rank != op.Peer {
		e.recent = e.links[op.Peer]
	}
	switch l := e.recent; {
	case l == nil || !l.local || !l.up || l.ended || len(l.queue) > 0:
		return false
	case op.Sends:
		return e.sendFast(l, op)
	default:
		return e.receiveFast(l, op)
	}
}

func (e *Endpoint) sendFast(l *link, op *Op) bool {
	cost := creditFor(len(op.Data))
	var h [1]header // filled in where it lies: copying a literal would wait for its last byte to be stored
	h[0].kind, h[0].length, h[0].tag, h[0].typ, h[0].origin = eagerData, int64(len(op.Data)), op.Tag, op.Type, int32(e.Rank)
	h[0].seq, h[0].freed, h[0].bytes, h[0].last = l.nextSeq, l.freed, uint32(len(op.Data)), true
	if !l.credit.isLeft() {
		return false
	}
	if works := e.reserveRing(l, len(op.Data)); !works {
		return false
	}
	if isWritten := l.out.WriteCell(raw.Bytes(h[:]), op.Data); !isWritten {
		return false
	}
	l.nextSeq, l.spent = l.nextSeq+1, l.spent+cost
	return true
}

func (e *Endpoint) receiveFast(l *link, op *Op) bool {
	// Now and then a Request must look at the other links, or they would starve.
	e.fastReceives++
	if e.fastReceives%sweepEvery == 0 {
		return false
	}
	if !l.matcher.unexpected.isEmpty() || len(l.matcher.early) > 0 || l.stage != itsHeader || len(l.rest) != headerBytes {
		return false
	}
	if !l.in.SpinForCell(&e.Waiter, headerBytes, len(op.Data)) {
		return false
	}
	head, body := l.in.PeekCell(headerBytes)
	h := &raw.As[header](head)[0]
	if h.kind != eagerData || h.route != inline || h.seq != l.matcher.nextSeq || h.tag != op.Tag || h.typ != op.Type ||
		h.length != int64(len(op.Data)) || len(body) != len(op.Data) {
		return false
	}
	kernel.Copy(op.Data, body)
	l.refunded, l.matcher.nextSeq, l.freed = h.freed, l.matcher.nextSeq+1, l.freed+creditFor(len(body))
	l.in.DropCell()
	return true
}
