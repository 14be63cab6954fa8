package coll

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// foldChunk is what a large AllreduceFunc takes at a time.
const foldChunk = 1 << 20

var sliced = route{
	Choice{"large", "each rank folds one slice of every chunk, between an Alltoall and an Allgather"},
	Choice{"alltoall-allgather", "the program's function must see the ranks' elements in rank order"},
	Choice{"varies", "the Alltoall and the Allgather choose their own"},
}

// chooseAllreduceFunc picks one of two methods. Both fold in rank order. The plan counts bytes, and its Root is an element's size.
func (p *Plan) chooseAllreduceFunc(in *Inputs) {
	if in.canPiggyback(p.Signature) {
		p.useAllgather(in, p.Count, foldWhole)
	} else {
		p.useRoute(in, &sliced, foldSlices)
	}
}

// foldWhole gives every rank all the inputs, and each folds them.
func foldWhole(e *Engine, p *Plan, dst, src []byte) error {
	all := e.scratch(outerRecvScratch, e.inputs.Size()*len(src))
	err := e.runRound(p, all, src)
	if err == nil {
		e.Meter.Copy(dst, e.foldBlocks(p, all, len(src), len(src)))
	}
	return err
}

// foldSlices sends each rank one slice of every input to fold, and gathers the results.
func foldSlices(e *Engine, p *Plan, dst, src []byte) error {
	ranks, element := e.inputs.Size(), int(p.Root)
	err := e.runRound(p, nil, nil)
	for chunk := max(1, foldChunk/ranks/element) * element * ranks; len(src) > 0 && err == nil; {
		length := min(chunk, len(src))
		slice := (length/element + ranks - 1) / ranks * element
		padded, all := e.scratch(outerSendScratch, ranks*slice), e.scratch(outerRecvScratch, ranks*slice)
		e.Meter.Copy(padded, src[:length])
		step := call.Signature{Kind: call.Alltoall, Type: kernel.Uint8, Count: int64(slice)}
		if err := e.RunStep(p.Signature, step, all, padded); err != nil {
			return err
		}
		step.Kind = call.Allgather
		err = e.RunStep(p.Signature, step, padded, e.foldBlocks(p, all, slice, max(0, min(slice, length-e.rank*slice))))
		e.Meter.Copy(dst, padded[:length])
		dst, src = dst[length:], src[length:]
	}
	return err
}

// foldBlocks folds the first used bytes of every rank's block into the first block, and returns that.
func (e *Engine) foldBlocks(p *Plan, all []byte, block, used int) []byte {
	for rank := 1; rank < e.inputs.Size() && !e.Meter.Dry; rank++ {
		e.userOp(all[:used], all[rank*block:][:used])
	}
	e.Meter.Operations += int64(e.inputs.Size()-1) * int64(used/int(p.Root))
	return all[:block]
}
