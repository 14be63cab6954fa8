package coll

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/shm"
)

// This file has the planning that Gather, Scatter and Alltoall share.

// Switch points. They are estimates, from those of the other collectives.
const (
	// Piggybacking moves blocks to ranks that don't want them, and saves a second wait. These bound all blocks together.
	piggybackLocal          = 4 << 10
	piggybackOversubscribed = 32 << 10
	piggybackNetwork        = 64 << 10
	// Combining copies each block four more times, and saves a packet for each.
	maxCombinedBlock = 2 << 10
	// Up to here, a sender's staged blocks go with its signature. Past it, copying in and out gain by overlapping.
	stagedSmall = 32 << 10
	// In a Gather they gain sooner, since the root copies its own block meanwhile.
	gatherSmall = 12 << 10
	// maxScratchBytes bounds what a rank sets aside.
	maxScratchBytes = 8 << 20
)

var (
	inMessages = Choice{"messages", "after the signature exchange, the data goes in messages, through rings inside a node"}
	everyRank  = Choice{"every rank", "each rank sends its own messages"}
	direct     = route{inMessages, Choice{"direct", "each block goes straight to its rank"}, everyRank}
)

func isAlltoall(s call.Signature) bool { return s.Kind.WithEqualCounts() == call.Alltoall }

// canStage reports whether a call's blocks can pass through the segment of its one node.
// Where that node has several groups, small blocks are better piggybacked.
func (in *Inputs) canStage(s call.Signature) bool {
	return s.Count > 0 && in.Size() > 1 && !in.Distributed() && (in.IsOneGroup() || !in.canPiggyback(s))
}

// canPiggyback reports whether all of a call's blocks are small enough to go to every rank.
func (in *Inputs) canPiggyback(s call.Signature) bool {
	blocks, limit := in.Size(), piggybackLocal
	if isAlltoall(s) {
		blocks *= in.Size()
	}
	if in.Distributed() {
		limit = max(piggybackNetwork, in.smallLimit(0, 0)) // on two nodes, that is more
	} else if in.oversubscribed() {
		limit = piggybackOversubscribed
	}
	return s.BlockBytes() <= limit/blocks
}

// canCombine reports whether a call's blocks are small enough for a leader to hold those of its node.
func (in *Inputs) canCombine(s call.Signature) bool {
	held := in.Size()
	if isAlltoall(s) {
		held *= in.MostLocal
	}
	return in.Distributed() && in.MostLocal > 1 && s.BlockBytes() <= maxCombinedBlock && 4*held*s.BlockBytes() <= maxScratchBytes
}

// chooseStaged plans a round that copies the blocks through the segment. shm/blocks.go does the copying.
func (r *round) chooseStaged(in *Inputs) {
	width, limit := r.Kind.Receivers().Blocks(in.Size())*r.Type.Size(), stagedSmall
	switch {
	case in.oversubscribed():
		limit = config.MaxSmall
	case r.Kind == call.Alltoall:
		limit = in.orSmallPair(limit)
	case r.Kind == call.Gather:
		limit = gatherSmall
	}
	sent := int(r.Count) * width
	r.Staged = true
	r.Piggybacked = in.IsOneGroup() && sent <= orElse(in.Settings.Small, limit)
	r.Piece = min(int(r.Count), max(1, orElse(in.Settings.Chunk, in.copyChunk(r.Kind, sent))/width))
	r.Local = kernel.New(kernel.Sum, r.Type, r.Type, 1)
	r.algorithm, r.why = nil, "all ranks share one node, so each copies its blocks out of the segment"
}

// staged moves the blocks that were too large to go with the signatures.
func (e *Engine) staged(node *shm.Node) (err error) {
	node.StartBlocks()
	for node.Busy() && err == nil {
		err = e.waiter.Turn(e.phases.Mark(trace.FanOut, node.MoveBlocks()))
	}
	return err
}
