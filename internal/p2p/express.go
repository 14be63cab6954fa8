package p2p

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/shm"
)

var headerBytes = raw.SizeOf[header]()

// tryFastPath carries out a short message between ranks of one node without making a job of
// it, which would take longer than the message does. It serves only the plainest case:
// an office with nothing else to do, and a peer that is prompt. If it returns false,
// the message has not begun.
func (o *Endpoint) tryFastPath(ctx context.Context, p *Op) bool {
	if len(p.Others) > 0 || len(p.Data) > shm.CellBytes {
		return false
	}
	if o.readControlEvents(); o.failure != nil || len(o.requests) > 0 || o.troubled > 0 || ctx.Err() != nil {
		return false
	}
	if o.recent == nil || o.recent.rank != p.Peer {
		o.recent = o.links[p.Peer]
	}
	switch l := o.recent; {
	case l == nil || !l.local || !l.up || l.ended || len(l.queue) > 0:
		return false
	case p.Sends:
		return o.sendFast(l, p)
	default:
		return o.receiveFast(l, p)
	}
}

func (o *Endpoint) sendFast(l *link, p *Op) bool {
	cost := creditFor(len(p.Data))
	h := [1]header{{
		kind: eagerData, length: int64(len(p.Data)), tag: p.Tag, typ: p.Type, origin: int32(o.Rank), seq: l.nextSeq,
		freed: l.freed, bytes: uint32(len(p.Data)), last: true,
	}}
	if l.spent+cost-l.refunded > WindowBytes || !l.out.WriteCell(raw.Bytes(h[:]), p.Data) {
		return false
	}
	l.nextSeq, l.spent = l.nextSeq+1, l.spent+cost
	return true
}

func (o *Endpoint) receiveFast(l *link, p *Op) bool {
	// Now and then a job must look at the other links, or they would starve.
	if o.fastReceives++; o.fastReceives%sweepEvery == 0 {
		return false
	}
	if len(l.unexpected)+len(l.early) > 0 || l.stage != itsHeader || len(l.rest) != headerBytes {
		return false
	}
	for !l.in.HasCell() {
		if !o.Waiter.Spin() {
			return false
		}
	}
	head, body := l.in.PeekCell(headerBytes)
	h := &raw.As[header](head)[0]
	if h.kind != eagerData || h.route != inline || h.seq != l.nextIn || h.tag != p.Tag || h.typ != p.Type ||
		h.length != int64(len(p.Data)) || len(body) != len(p.Data) {
		return false
	}
	copy(p.Data, body)
	l.refunded, l.nextIn, l.freed = h.freed, l.nextIn+1, l.freed+creditFor(len(body))
	l.in.DropCell()
	return true
}
