package plan

import (
	"math/bits"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// TinyBytes is what fits in one cache line with a flag and a signature.
const TinyBytes = 32

// A Round is one signature exchange, and the data that moves in it or right after it.
// Most calls are one round.
type Round struct {
	// Call is the program's call, which the ranks compare.
	Call call.Signature
	// Signature says how the round's data moves. It differs from Call where one collective is built on another.
	call.Signature
	// Offsets is nil unless the ranks' blocks differ in length. Rank i's is then the elements
	// Offsets[i] to Offsets[i+1] of the long buffer, and Count is the length of the longest.
	Offsets []int

	// Piggybacked says that the data travels in the signature exchange. Otherwise it follows in
	// chunks that take Piece elements from every block, or in proportion from a shorter block.
	Piggybacked bool
	Piece       int
	// Batch is how many chunks a lane has in flight between nodes.
	Batch int
	// Payload is the most bytes that a rank piggybacks.
	Payload int
	// PrefersInPlace says not to piggyback the data after all, if it lies in memory from Alloc.
	PrefersInPlace bool
	// Staged says that the round copies the blocks of a Gather, Scatter or Alltoall through the segment.
	Staged bool
	// Sends and Receives, in a staged round with varying counts, have this rank's block for each rank.
	Sends, Receives [][]byte
	// Wide says that half floats cross the network as float32.
	Wide bool
	// Strided says that an Allgather's pieces cross the network where they lie in dst, a block apart.
	Strided bool
	// InSegment says that even a rank alone on its node sends from the segment, because a device can reach only that.
	InSegment bool

	// The reductions, from the caller's input to its output.
	Partial kernel.Reducer // inputs to a group's sum
	Merge   kernel.Reducer // groups' sums to the node's
	Local   kernel.Reducer // inputs to the node's sum, where there is one group
	Network kernel.Reducer // nodes' sums to the total
	Finish  kernel.Reducer // the total to the output
}

// Chunks is the number of chunks in the message.
func (r *Round) Chunks() int { return (int(r.Count) + r.Piece - 1) / r.Piece }

// Elements is the length of the longer of the round's two buffers, on size ranks.
func (r *Round) Elements(size int) int {
	if r.Offsets != nil {
		return r.Offsets[size]
	}
	return int(r.Count) * r.Kind.Blocks(size)
}

// Bytes is the size of that buffer.
func (r *Round) Bytes(size int) int { return r.Elements(size) * r.Type.Size() }

// SentBytes is the most that one of size ranks gives to the others.
func (r *Round) SentBytes(size int) int {
	blocks := r.Kind.Receivers().Blocks(size)
	if r.Staged { // a rank's block for itself is left out
		blocks = max(1, blocks-1)
	}
	if r.Offsets != nil && blocks > 1 {
		return r.Bytes(size)
	}
	return blocks * r.BlockBytes()
}

// Block returns where a rank's block lies in a buffer that has one for each rank, in elements.
func (r *Round) Block(rank int) (start, length int) {
	if r.Offsets != nil {
		return r.Offsets[rank], r.Offsets[rank+1] - r.Offsets[rank]
	}
	return rank * int(r.Count), int(r.Count)
}

// Scaled takes a position in the longest block to the same fraction of a rank's block, rounded down.
func (r *Round) Scaled(position, rank int) int {
	_, length := r.Block(rank)
	return MulDiv(min(position, int(r.Count)), length, int(r.Count))
}

// ChunkElements bounds the length of a chunk, on size ranks.
func (r *Round) ChunkElements(size int) int {
	if r.Offsets == nil {
		return r.Piece * r.Kind.Blocks(size)
	}
	// Rounding gives each block one element more at most.
	return min(r.Piece*size, MulDiv(r.Piece, r.Elements(size), int(r.Count))+size)
}

// MulDiv is a*b/c, for a result that fits an int though the product may not.
func MulDiv(a, b, c int) int {
	high, low := bits.Mul64(uint64(a), uint64(b))
	quotient, _ := bits.Div64(high, low, uint64(c))
	return int(quotient)
}
