package shm

import (
	"sort"

	"github.com/hiercoll/hiercoll/internal/call"
)

// Chunk k of a message holds the k-th piece of every block, with the blocks in node order, so
// that each node's pieces are next to each other. A message with one block is simply cut into
// pieces. This file says where an element lies in a chunk, and where in the caller's buffer.

// sliceAlign keeps two ranks' slices out of one cache line, whatever the type.
const sliceAlign = 64

// A run is elements of a chunk that are next to each other in the caller's buffers too.
type run struct {
	at, length int // in the chunk
	inBlock    int // where it starts in its block
	block      int // an index into layout.Order
}

func (r run) in(slot []byte, size int) []byte { return slot[r.at*size:][:r.length*size] }

// unevenPieces is where the pieces of one chunk start, where blocks differ in length.
type unevenPieces struct {
	from, to int   // the chunk's part of the longest block; to is 0 if starts is out of date
	starts   []int // by block, and then the chunk's length
	byNode   []int // see NodeStarts
}

// pieceStarts returns where each block's piece starts, in the chunk that has the elements from..to of the longest.
func (n *Node) pieceStarts(from, to int) []int {
	u := &n.uneven
	if u.from != from || u.to != to {
		u.from, u.to, u.starts = from, to, append(u.starts[:0], 0)
		for block, rank := range n.layout.Order {
			u.starts = append(u.starts, u.starts[block]+n.plan.Scaled(to, rank)-n.plan.Scaled(from, rank))
		}
	}
	return u.starts
}

// pieceLength is what chunk k holds of the longest block.
func (n *Node) pieceLength(k int) int { return min(n.plan.Piece, int(n.plan.Count)-k*n.plan.Piece) }

// pieceStart is where a block's piece starts in chunk k.
func (n *Node) pieceStart(k, block int) int {
	if p := n.plan; p.Offsets != nil {
		return n.pieceStarts(k*p.Piece, (k+1)*p.Piece)[block]
	}
	return block * n.pieceLength(k)
}

func (n *Node) chunkLength(k int) int { return n.pieceStart(k, n.pipeline.blocks) }

// ownPiece is the part of chunk k that comes from this rank's block.
func (n *Node) ownPiece(k int) (from, to int) {
	block := 0
	if n.pipeline.blocks > 1 {
		block = n.first + n.me
	}
	return n.pieceStart(k, block), n.pieceStart(k, block+1)
}

// piggybackedStart is pieceStart for a message that is piggybacked, and so goes whole.
func (n *Node) piggybackedStart(block int) int {
	if n.plan.Offsets != nil {
		return n.pieceStarts(0, int(n.plan.Count))[block]
	}
	return block * int(n.plan.Count)
}

// NodeStarts is inter.Problem.Starts for chunk k, or for the piggybacked data.
func (n *Node) NodeStarts(k int) []int {
	if n.plan.Offsets == nil {
		return n.layout.Starts
	}
	u := &n.uneven
	u.byNode = u.byNode[:0]
	for _, block := range n.layout.Starts {
		if n.plan.Piggybacked {
			u.byNode = append(u.byNode, n.piggybackedStart(block))
		} else {
			u.byNode = append(u.byNode, n.pieceStart(k, block))
		}
	}
	return u.byNode
}

// runAt returns the run of chunk k that starts at an element and goes to end at most.
func (n *Node) runAt(k, at, end int) run {
	p := n.plan
	switch {
	case n.pipeline.blocks == 1:
		return run{at: at, length: end - at, inBlock: k*p.Piece + at}
	case p.Offsets == nil:
		piece := n.pieceLength(k)
		return run{at: at, length: min(end-at, piece-at%piece), inBlock: k*p.Piece + at%piece, block: at / piece}
	}
	starts := n.pieceStarts(k*p.Piece, (k+1)*p.Piece)
	block := sort.SearchInts(starts, at+1) - 1
	return run{at: at, length: min(end, starts[block+1]) - at, inBlock: p.Scaled(k*p.Piece, n.layout.Order[block]) + at - starts[block], block: block}
}

// slice is the part of chunk k that the index-th of so many ranks works on.
func (n *Node) slice(k, index, ranks int) (from, to int) {
	length := n.chunkLength(k)
	if n.pipeline.blocks > 1 {
		return length * index / ranks, length * (index + 1) / ranks
	}
	units := (length + sliceAlign - 1) / sliceAlign
	return min(length, units*index/ranks*sliceAlign), min(length, units*(index+1)/ranks*sliceAlign)
}

// inBuffer returns a run's part of a buffer that belongs to one of party.
func (n *Node) inBuffer(buffer []byte, party call.Party, r run) []byte {
	start, size := 0, n.plan.Local.InSize
	if n.pipeline.blocks > 1 && party != call.Owner {
		start, _ = n.plan.Block(n.layout.Order[r.block])
	}
	return buffer[(start+r.inBlock)*size:][:r.length*size]
}
