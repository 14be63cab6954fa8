package coll

import "github.com/hiercoll/hiercoll/internal/call"

// chooseScatter picks one of Scatter's four methods. blockwise.go has the limits, which Gather and Alltoall share.
func (p *Plan) chooseScatter(in *Inputs) {
	switch {
	case in.canStage(p.Signature):
		// On one node, the root copies the blocks into the segment, and each rank copies its own out.
		p.round.chooseStaged(in)
	case in.canPiggyback(p.Signature):
		p.run = scatterByBcast
		p.round.Kind, p.round.Count = call.Bcast, p.Count*int64(in.Size())
		p.round.chooseBcast(in)
	case in.canCombine(p.Signature):
		// The root sends each node's blocks to its leader as one message, and the leader passes them on.
		p.useRoute(in, &combined, exchangeCombined)
	default:
		p.useRoute(in, &direct, scatterDirect)
	}
}

// scatterByBcast piggybacks all blocks on the signature exchange. Each rank keeps its own.
func scatterByBcast(e *Engine, p *Plan, dst, src []byte) error {
	all := src
	if e.rank != int(p.Root) {
		all = e.scratch(recvScratch, p.Bytes(e.inputs.Size()))
	}
	err := e.runRound(p, all, src)
	if err == nil {
		e.meter.Copy(dst, blockOf(all, e.rank, len(dst)))
	}
	return err
}

// scatterDirect has the root send each rank its block.
func scatterDirect(e *Engine, p *Plan, dst, src []byte) error {
	if err := e.runRound(p, nil, nil); err != nil {
		return err
	}
	if e.rank != int(p.Root) {
		e.recv(int(p.Root), dst)
		return e.flush()
	}
	for distance := 1; distance < e.inputs.Size(); distance++ {
		to := e.after(distance)
		e.send(to, blockOf(src, to, len(dst)))
	}
	err := e.flush()
	if err == nil {
		e.meter.Copy(dst, blockOf(src, e.rank, len(dst)))
	}
	return err
}
