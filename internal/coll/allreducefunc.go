package coll

import (
	"bytes"
	"encoding/binary"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

const (
	// foldChunk is what a large AllreduceFunc takes at a time.
	foldChunk = 1 << 20
	// A signature has no room for the elements' type. So each rank's block in the
	// first round begins with a hash of it, which also keeps the rest aligned.
	hashBytes = 8
	// shownTypeBytes is the most that an error shows of a type.
	shownTypeBytes = 512
)

var sliced = route{
	Choice{"large", "each rank folds one slice of every chunk, between an Alltoall and an Allgather"},
	Choice{"alltoall-allgather", "the program's function must see the ranks' elements in rank order"},
	Choice{"varies", "the Alltoall and the Allgather choose their own"},
}

// chooseAllreduceFunc picks one of two methods. Both fold in rank order. The plan counts bytes.
func (p *Plan) chooseAllreduceFunc(in *Inputs) {
	if in.canPiggyback(p.Signature) {
		p.useAllgather(in, hashBytes+p.Count, foldWhole)
	} else {
		p.useAllgather(in, hashBytes, foldSlices)
		p.route = &sliced
	}
}

// foldWhole gives every rank all the inputs, and each folds them.
func foldWhole(e *Engine, p *Plan, dst, src []byte) error {
	all, err := e.gatherWithType(p, src)
	if err == nil {
		e.meter.Copy(dst, e.foldBlocks(p, all[hashBytes:], hashBytes+len(src), len(src)))
	}
	return err
}

// foldSlices sends each rank one slice of every input to fold, and gathers the results.
func foldSlices(e *Engine, p *Plan, dst, src []byte) error {
	ranks, element := e.inputs.Size(), p.Folded.Bytes()
	_, err := e.gatherWithType(p, nil)
	for chunk := max(1, foldChunk/ranks/element) * element * ranks; len(src) > 0 && err == nil; {
		length := min(chunk, len(src))
		slice := (length/element + ranks - 1) / ranks * element
		padded, all := e.scratch(outerSendScratch, ranks*slice), e.scratch(outerRecvScratch, ranks*slice)
		e.meter.Copy(padded, src[:length])
		step := call.Signature{Kind: call.Alltoall, Type: kernel.Uint8, Count: int64(slice)}
		if err := e.RunStep(p.Signature, step, all, padded); err != nil {
			return err
		}
		step.Kind = call.Allgather
		e.foldBlocks(p, all, slice, max(0, min(slice, length-e.rank*slice)))
		err = e.RunStep(p.Signature, step, padded, all[:slice])
		e.meter.Copy(dst, padded[:length])
		dst, src = dst[length:], src[length:]
	}
	return err
}

// foldBlocks folds the first used bytes of every rank's block into those of the first block, and returns them.
func (e *Engine) foldBlocks(p *Plan, all []byte, block, used int) []byte {
	for rank := 1; rank < e.inputs.Size() && used > 0 && !e.meter.Dry; rank++ {
		e.userOp.Fold(all[:used], all[rank*block:][:used])
	}
	e.meter.Operations += int64(e.inputs.Size()-1) * int64(used/p.Folded.Bytes())
	return all[:used]
}

// gatherWithType runs the plan's round, and checks that all ranks have one type. It returns each rank's hash and data.
func (e *Engine) gatherWithType(p *Plan, data []byte) (all []byte, err error) {
	own := e.scratch(outerSendScratch, hashBytes+len(data))
	all = e.scratch(outerRecvScratch, e.inputs.Size()*len(own))
	if e.meter.Dry {
		return all, e.runRound(p, all, own)
	}
	binary.NativeEndian.PutUint64(own, e.userOp.Element.Hash)
	e.meter.Copy(own[hashBytes:], data)
	if err := e.runRound(p, all, own); err != nil {
		return nil, err
	}
	for at := 0; at < len(all); at += len(own) {
		if binary.NativeEndian.Uint64(all[at:]) != e.userOp.Element.Hash {
			return nil, e.typeMismatch(p, all, len(own))
		}
	}
	return all, nil
}

// typeMismatch gathers the ranks' types, and returns an error that shows the odd one. All ranks call it, since all have seen every hash.
func (e *Engine) typeMismatch(p *Plan, blocks []byte, block int) error {
	hashes := make([]uint64, e.inputs.Size())
	for rank := range hashes {
		hashes[rank] = binary.NativeEndian.Uint64(blocks[rank*block:])
	}
	own, all := make([]byte, shownTypeBytes), make([]byte, len(hashes)*shownTypeBytes)
	if text := e.userOp.Element.Description; copy(own, text) < len(text) {
		copy(own[len(own)-len("..."):], "...")
	}
	if err := e.RunStep(p.Signature, call.Signature{Kind: call.Allgather, Type: kernel.Uint8, Count: shownTypeBytes}, all, own); err != nil {
		return err
	}
	typeOn := func(rank int) []byte { return bytes.TrimRight(blockOf(all, rank, shownTypeBytes), "\x00") }
	odd, usual := call.OddAndUsual(hashes)
	return fault.New(fault.Mismatch, odd, "in %v, the elements are %q on rank %d but %q on rank %d; give all ranks one type",
		p.Kind, typeOn(odd), phrase.Rank(odd), typeOn(usual), phrase.Rank(usual))
}
