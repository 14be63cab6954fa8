package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/p2p"
)

var chained = route{inMessages, Choice{inter.Chain.Name, "the running result passes from rank to rank, in pieces"}, everyRank}

// chooseScan picks one of the three methods of Scan and Exscan. All fold in rank order.
func (p *Plan) chooseScan(in *Inputs) {
	switch r := &p.round; {
	case in.IsOneGroup() && !in.Settings.Linear && p.BlockBytes() <= orElse(in.Settings.Small, in.smallAllreduceLimit()):
		// As in a small Allreduce, each rank publishes its input. It then folds only those that it needs.
		r.Piggybacked, r.Local = true, kernel.New(p.Op, p.Type, p.Type, 1)
		r.algorithm, r.why = nil, whyPiggybackedOnOneNode
	case in.canPiggyback(p.Signature):
		p.useAllgather(in, p.Count, scanByAllgather)
	default:
		p.useRoute(in, &chained, scanInChain)
	}
}

// scanByAllgather gives every rank all the inputs, and each folds those that it needs.
func scanByAllgather(e *Engine, p *Plan, dst, src []byte) error {
	all := e.scratch(recvScratch, e.inputs.Size()*len(src))
	if err := e.runRound(p, all, src); err != nil || len(src) == 0 {
		return err
	}
	e.terms = e.terms[:0]
	for rank := range p.Kind.Terms(e.rank) {
		e.terms = append(e.terms, blockOf(all, rank, len(src)))
	}
	e.fold(kernel.New(p.Op, p.Type, p.Type, len(e.terms)), dst, e.terms...)
	return nil
}

// scanInChain passes the running result from each rank to the next. It goes in pieces, so all ranks soon have work.
func scanInChain(e *Engine, p *Plan, dst, src []byte) error {
	if err := e.runRound(p, nil, nil); err != nil {
		return err
	}
	wide := p.Type
	if p.Type.IsHalf() && p.Op.Rounds() {
		wide = kernel.Float32
	}
	fold := func(in, out kernel.Type, divisor int, dst []byte, srcs ...[]byte) {
		e.fold(kernel.New(p.Op, in, out, divisor), dst, srcs...)
	}
	piece, count, isLast := wide.Count(p2p.EagerBytes), int(p.Count), e.rank+1 == e.inputs.Size()
	for at := 0; at < count; at += piece {
		from, to, bytes := at*p.Type.Size(), min(at+piece, count)*p.Type.Size(), min(piece, count-at)*wide.Size()
		exclusive, inclusive, own := e.scratch(recvScratch, bytes), e.scratch(sendScratch, bytes), src[from:to]
		if wide != p.Type {
			fold(p.Type, wide, 1, inclusive, own)
			own = inclusive
		} else if p.Kind == call.Scan && p.Op != kernel.Avg { // the running result is this rank's too
			inclusive = dst[from:to]
		}
		if e.rank == 0 {
			inclusive = own
		} else {
			e.recv(e.rank-1, exclusive)
			if err := e.flush(); err != nil {
				return err
			}
			fold(wide, wide, 1, inclusive, exclusive, own)
		}
		if !isLast {
			e.send(e.rank+1, inclusive)
		}
		if err := e.flush(); err != nil {
			return err
		}
		result := [][]byte{inclusive}
		if p.Kind == call.Exscan {
			result = [][]byte{exclusive}[:min(1, e.rank)]
		}
		fold(wide, p.Type, p.Kind.Terms(e.rank), dst[from:to], result...)
	}
	return nil
}

// fold combines srcs into dst. The result of none is zeros.
func (e *Engine) fold(r kernel.Reducer, dst []byte, srcs ...[]byte) {
	if len(srcs) > 0 {
		e.meter.Apply(&r, [][]byte{dst}, srcs)
	} else if !e.meter.Dry {
		clear(dst)
	}
}
