package hier

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// scan gives every rank all the inputs if they are small. Otherwise the running
// result passes from rank to rank, in pieces. Both fold in rank order.
func (d *dealer) scan(s call.Signature, dst, src []byte) (err error) {
	terms := d.rank + 1
	if s.Kind == call.Exscan {
		terms--
	}
	if plan.WayOf(s, d.layout) == plan.Carried {
		err = d.scanCarried(s, terms, dst, src)
	} else if err = d.round(s, nil, nil); err == nil {
		err = d.scanInChain(s, terms, dst, src)
	}
	if err == nil && terms == 0 && !d.meter.Dry {
		clear(dst)
	}
	return err
}

func (d *dealer) scanCarried(s call.Signature, terms int, dst, src []byte) error {
	all := d.room(inRoom, d.layout.Size()*len(src))
	s.Kind, s.For = call.Allgather, s.Kind
	if err := d.round(s, all, src); err != nil || terms == 0 || len(src) == 0 {
		return err
	}
	srcs := make([][]byte, terms)
	for rank := range srcs {
		srcs[rank] = blockOf(all, rank, len(src))
	}
	d.fold(kernel.New(s.Op, s.Type, s.Type, terms), dst, srcs...)
	return nil
}

func (d *dealer) scanInChain(s call.Signature, terms int, dst, src []byte) error {
	wide := s.Type
	if s.Type.IsHalf() && s.Op.Rounds() {
		wide = kernel.Float32
	}
	piece, count := wide.Count(p2p.EagerBytes), int(s.Count)
	for at := 0; at < count; at += piece {
		from, to, bytes := at*s.Type.Size(), min(at+piece, count)*s.Type.Size(), min(piece, count-at)*wide.Size()
		before, with := d.room(inRoom, bytes), d.room(outRoom, bytes)
		if d.fold(kernel.New(s.Op, s.Type, wide, 1), with, src[from:to]); d.rank > 0 {
			d.recv(d.rank-1, before)
			if err := d.flush(); err != nil {
				return err
			}
			d.fold(kernel.New(s.Op, wide, wide, 1), with, before, with)
		}
		if d.rank+1 < d.layout.Size() {
			d.send(d.rank+1, with)
		}
		if err := d.flush(); err != nil {
			return err
		}
		if s.Kind == call.Exscan {
			with = before
		}
		if terms > 0 {
			d.fold(kernel.New(s.Op, wide, s.Type, terms), dst[from:to], with)
		}
	}
	return nil
}

func (d *dealer) fold(r kernel.Reducer, dst []byte, srcs ...[]byte) {
	d.meter.Apply(&r, [][]byte{dst}, srcs)
}
