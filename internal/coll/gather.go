package coll

// chooseGather picks one of Gather's four methods. blockwise.go has the limits, which Scatter and Alltoall share.
func (p *Plan) chooseGather(in *Inputs) {
	switch {
	case in.canStage(p.Signature):
		// On one node, each rank copies its block into the segment, and the root copies it out.
		p.round.chooseStaged(in)
	case in.canPiggyback(p.Signature):
		p.useAllgather(in, p.Count, gatherByAllgather)
		p.round.gathersTo = int(p.Root)
	case in.canCombine(p.Signature):
		// Each node's leader collects its blocks, and sends them to the root as one message.
		p.useRoute(in, &combined, exchangeCombined)
	default:
		p.useRoute(in, &direct, gatherDirect)
	}
}

// gatherByAllgather piggybacks all blocks on the signature exchange. They cross only towards the root's node, and only the root copies them out.
func gatherByAllgather(e *Engine, p *Plan, dst, src []byte) error {
	if e.rank != int(p.Root) {
		// If src were from Alloc, the other ranks would take this one to have a dst there, and write to it.
		own := e.scratch(sendScratch, len(src))
		e.meter.Copy(own, src)
		src = own
	}
	return e.runRound(p, dst, src)
}

// gatherDirect has each rank send its block to the root.
func gatherDirect(e *Engine, p *Plan, dst, src []byte) error {
	if err := e.runRound(p, nil, nil); err != nil {
		return err
	}
	if e.rank != int(p.Root) {
		e.send(int(p.Root), src)
		return e.flush()
	}
	for rank := range e.inputs.Size() {
		if block := blockOf(dst, rank, len(src)); rank == e.rank {
			e.meter.Copy(block, src)
		} else {
			e.recv(rank, block)
		}
	}
	return e.flush()
}
