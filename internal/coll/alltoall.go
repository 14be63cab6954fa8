package coll

import "github.com/hiercoll/hiercoll/internal/sys/raw"

// chooseAlltoall picks one of Alltoall's four methods. blockwise.go has the limits, which Gather and Scatter share.
func (p *Plan) chooseAlltoall(in *Inputs) {
	switch {
	case in.canStage(p.Signature):
		// On one node, each rank copies its blocks into the segment, and copies out those meant for it.
		p.round.chooseStaged(in)
	case in.canPiggyback(p.Signature):
		p.useAllgather(in, p.Count*int64(in.Size()), alltoallByAllgather)
	case in.canCombine(p.Signature):
		// Each node's leader collects its blocks, and sends each other leader one message.
		p.useRoute(in, &combined, exchangeCombined)
	default:
		p.useRoute(in, &direct, alltoallDirect)
	}
}

// alltoallByAllgather piggybacks every rank's whole input on the signature exchange. Each rank keeps the blocks meant for it.
func alltoallByAllgather(e *Engine, p *Plan, dst, src []byte) error {
	size, block := e.inputs.Size(), p.BlockBytes()
	all := e.scratch(recvScratch, size*len(src))
	err := e.runRound(p, all, src)
	for sender := 0; sender < size && err == nil; sender++ {
		e.meter.Copy(blockOf(dst, sender, block), blockOf(all, sender*size+e.rank, block))
	}
	return err
}

// alltoallDirect has each rank send each other its block. It moves one piece of every block at a
// time, so that a rank whose dst is its src can set aside what it sends in bounded memory.
func alltoallDirect(e *Engine, p *Plan, dst, src []byte) error {
	size, block := e.inputs.Size(), p.BlockBytes()
	piece, inPlace := min(block, max(4<<10, maxScratchBytes/size&^63)), raw.Address(dst) == raw.Address(src)
	err := e.runRound(p, nil, nil)
	for at := 0; at < block && err == nil; at += piece {
		length := min(piece, block-at)
		for distance := 1; distance < size; distance++ {
			from, to := e.after(size-distance), e.after(distance)
			data := src[to*block+at:][:length]
			if inPlace {
				aside := blockOf(e.scratch(sendScratch, (size-1)*piece), distance-1, length)
				e.meter.Copy(aside, data)
				data = aside
			}
			e.recv(from, dst[from*block+at:][:length])
			e.send(to, data)
		}
		err = e.flush()
	}
	if err == nil {
		e.meter.Copy(blockOf(dst, e.rank, block), blockOf(src, e.rank, block))
	}
	return err
}
