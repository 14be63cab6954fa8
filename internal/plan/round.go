package plan

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// TinyBytes is what fits beside the signature in a flag's 128 bytes.
const TinyBytes = 96

// A Round is one signature exchange, and the data that moves in it or right after it.
// Most calls are one round.
type Round struct {
	// Call is the program's call, which the ranks compare.
	Call call.Signature
	// Signature says how the round's data moves. It differs from Call where one collective is built on another.
	call.Signature

	// Piggybacked says that the data travels in the signature exchange. Otherwise
	// it follows in chunks that take Piece elements from every block.
	Piggybacked bool
	Piece       int
	// PrefersInPlace says not to piggyback the data after all, if it lies in memory from Alloc.
	PrefersInPlace bool
	// Staged says that the round copies the blocks of a Gather, Scatter or Alltoall through the segment.
	Staged bool
	// Wide says that half floats cross the network as float32.
	Wide bool
	// Strided says that an Allgather's pieces cross the network where they lie in dst, a block apart.
	Strided bool

	// The reductions, from the caller's input to its output.
	Partial kernel.Reducer // inputs to a group's sum
	Merge   kernel.Reducer // groups' sums to the node's
	Local   kernel.Reducer // inputs to the node's sum, where there is one group
	Network kernel.Reducer // nodes' sums to the total
	Finish  kernel.Reducer // the total to the output
}

// Chunks is the number of chunks in the message.
func (r *Round) Chunks() int { return (int(r.Count) + r.Piece - 1) / r.Piece }
