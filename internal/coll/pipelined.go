package coll

import (
	"math/bits"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/shm"
)

// This file has the planning that Allreduce, Reduce, Bcast, Allgather and ReduceScatter share.

// Switch points, measured with `hiercoll bench` under HIER_SMALL and HIER_CHUNK.
const (
	// In Bcast, Allgather and ReduceScatter, each rank reads one message's length however many ranks there are.
	smallCopy = 32 << 10
	// Two ranks that both send trade their envelopes, and so write to lines that are in their caches already.
	smallPair = 64 << 10
	// Even on the largest node, two cache lines are not worth dividing.
	minSmall = 128
	// Between nodes, a leader sums all of its node's small inputs alone.
	smallLeaderBudget = 512 << 10
	// Using buffers from Alloc in place costs a second wait. That pays from 3/8 of the small limit, but never below minInPlace.
	minInPlace = 4 << 10

	localChunk   = 256 << 10
	networkChunk = 512 << 10
	// A step that moves less than minSlice costs more in latency than in bytes.
	minSlice = 8 << 10
)

const (
	whyRing   = "the message is large, and a ring sends the fewest bytes"
	whyForced = "a setting forces it"

	whyPiggybackedOnOneNode = "all ranks share one node, and the message is small enough to piggyback on the signature exchange"
)

// A message is what the algorithm between nodes is chosen by. A slice is one node's share of a chunk.
type message struct{ nodes, bytes, slice int }

type algorithmRule func(*round, message) (algorithm *inter.Algorithm, why string)

// smallLimit is the longest message to piggyback, given a collective's limits for one
// node: where each rank has a core, and where they share cores.
func (in *Inputs) smallLimit(ownCores, sharedCores int) int {
	switch {
	case in.Distributed():
		return min(config.MaxSmall/bits.Len(uint(len(in.Nodes)-1)), smallLeaderBudget/in.MostLocal)
	case in.oversubscribed():
		return min(config.MaxSmall, max(smallCopy, sharedCores))
	}
	return max(minSmall, ownCores)
}

// orSmallPair is the limit for ranks with their own cores, in a collective where all ranks send to all.
func (in *Inputs) orSmallPair(limit int) int {
	if in.Size() == 2 {
		return smallPair
	}
	return limit
}

// choose picks the small method up to smallLimit bytes. Past it, it picks the large one, with the rule's algorithm.
func (r *round) choose(in *Inputs, smallLimit int, rule algorithmRule) {
	if r.Count == 0 {
		r.chooseBarrier(in)
		return
	}
	r.algorithm = nil
	nodes, bytes, smallLimit := len(in.Nodes), r.Bytes(in.Size()), orElse(in.Settings.Small, smallLimit)
	m := message{nodes, bytes, min(bytes, orElse(in.Settings.Chunk, networkChunk)) / nodes}
	forced := in.forced(r.Kind, bytes)
	switch {
	case in.Size() == 1:
		r.Piggybacked, r.why = true, "one rank only copies its input"
	case nodes > 1 && in.compresses(r, bytes):
		r.chooseCompressed(in, m, forced)
	case in.Settings.Linear || forced == inter.Linear:
		nodes, r.algorithm, r.why = in.Size(), inter.Linear, whyForced
	case nodes == 1:
		r.chooseOnOneNode(in, bytes, smallLimit, forced != nil)
	case forced == byMulticast && in.MulticastFailed:
		r.algorithm, r.why = rule(r, m)
		r.why = "multicast failed its trial, and " + r.why
	case forced != nil:
		r.algorithm, r.why = forced, whyForced
	case bytes <= smallLimit && (!r.Type.IsHalf() || !r.Kind.Reduces() || bytes <= config.MaxSmall/2): // sums of halves may be float32
		r.Piggybacked, r.algorithm = true, inter.RecursiveDoubling
		r.why = "the message is small enough to piggyback on the signature exchange, in log N rounds"
	default:
		r.algorithm, r.why = rule(r, m)
	}
	ordered := in.Settings.Reproducible && r.Kind.Reduces() && r.Op.Rounds() && !r.Type.IsInteger()
	if ordered && nodes > 1 {
		r.keepOrder(in)
	}
	r.Wide = r.needsWide(nodes, r.algorithm) || r.Type.IsHalf() && (ordered && nodes > 1 || r.codec != nil)
	if nodes > 1 && forced == nil && r.codec == nil {
		r.saveRounds(in, m)
	}
	isOwnAlgorithm := r.algorithm == inter.Linear || r.algorithm == byMulticast
	r.sendsEarly = in.Distributed() && !r.Piggybacked && !in.Registered && !isOwnAlgorithm
	// The root of a Reduce does better in its dst, from which it sends little or nothing.
	r.InSegment = in.Registered && r.Kind != call.Reduce && !isOwnAlgorithm && r.codec == nil
	// In the Allgather that a Gather is built on, most ranks have no dst.
	r.Strided = r.Kind == call.Allgather && (r.algorithm == inter.Ring || r.algorithm == inter.Pairwise) && in.MostLocal == 1 && !r.InSegment && r.Offsets == nil && r.Call.Kind.Receivers() != call.Root
	r.chooseReducers(in, nodes, ordered)
	r.choosePiece(in, nodes, bytes)
	if r.Batch = 1; r.sendsEarly {
		slots := maxBatch
		if !r.Strided {
			slots = in.LaneBytes / shm.SlotBytes(r.ChunkElements(in.Size())*r.Network.InSize)
		}
		r.chooseBatch(in, slots)
	}
}

// forced returns the algorithm that a setting forces for a message, or nil.
func (in *Inputs) forced(kind call.Kind, bytes int) *inter.Algorithm {
	name := in.Settings.Algorithms[kind].For(bytes)
	if name == byMulticast.Name {
		return byMulticast
	}
	return inter.Find(name)
}

func (r *round) chooseOnOneNode(in *Inputs, bytes, smallLimit int, isForced bool) {
	if r.Type.IsHalf() && !in.IsOneGroup() {
		bytes *= 2 // groups' sums are float32
	}
	r.Piggybacked = bytes <= smallLimit
	r.PrefersInPlace = r.Piggybacked && bytes >= max(minInPlace, smallLimit*3/8) && in.IsOneGroup() && !in.oversubscribed()
	switch {
	case isForced:
		r.why = "all ranks share one node, so the forced algorithm has no step between nodes to take"
	case r.Piggybacked:
		r.why = whyPiggybackedOnOneNode
	default:
		r.why = "all ranks share one node, and the message is large enough to divide among them"
	}
}

// keepOrder changes a plan between nodes to one that follows the tree of a reproducible sum (see kernel.NewTree).
func (r *round) keepOrder(in *Inputs) {
	nodes := len(in.Nodes)
	// Recursive doubling is the tree, where the nodes are one of its levels.
	isLevel := nodes == 2 || bits.OnesCount(uint(nodes)) == 1 && nodes*in.MostLocal == in.Size()
	if !r.Piggybacked || !isLevel {
		r.Piggybacked, r.algorithm = false, inter.Pairwise
		r.why = "reproducible sums need every node's partial sum in one place, to be added in a fixed order"
	}
}

// needsWide reports whether half floats must cross the network as float32: when
// partial sums would be rounded hop by hop, or may overflow though the result does not.
func (r *round) needsWide(nodes int, a *inter.Algorithm) bool {
	if nodes == 1 || !r.Type.IsHalf() || !r.Kind.Reduces() || !r.Op.Rounds() {
		return false
	}
	return r.Op != kernel.Sum && r.Type == kernel.Float16 || nodes > 2 && a != inter.Pairwise
}

func (r *round) chooseReducers(in *Inputs, nodes int, ordered bool) {
	partial, wire := r.Type, r.Type
	if r.Type.IsHalf() && r.Kind.Reduces() && r.Op.Rounds() {
		partial = kernel.Float32
	}
	if r.Wide {
		wire = kernel.Float32
	}
	localDivisor, finalDivisor := in.Size(), 1 // only Avg divides
	if nodes > 1 {
		localDivisor, finalDivisor = 1, in.Size()
	}
	r.Partial = kernel.New(r.Op, r.Type, partial, 1)
	r.Merge = kernel.New(r.Op, partial, wire, localDivisor)
	r.Local = kernel.New(r.Op, r.Type, wire, localDivisor)
	r.Network = kernel.New(r.Op, wire, wire, 1)
	r.Finish = kernel.New(r.Op, wire, r.Type, finalDivisor)
	if ordered {
		r.Local = kernel.NewTree(r.Op, r.Type, wire, localDivisor, nil)
		r.Network = kernel.NewTree(r.Op, wire, wire, 1, in.Starts)
	}
}

func (r *round) choosePiece(in *Inputs, nodes, bytes int) {
	chunk := networkChunk
	switch {
	case nodes == 1 && (in.oversubscribed() || r.Kind == call.Bcast):
		chunk = in.copyChunk(r.Kind, bytes)
	case nodes == 1 && r.Kind == call.Reduce: // the root is idle until the first chunk has been written
		chunk = min(localChunk, max(4*minSlice, bytes/2&^63))
	case nodes == 1:
		chunk = localChunk
	case r.algorithm == inter.Chain && nodes > 2:
		chunk = min(chunk, max(4*minSlice, bytes/(4*nodes)))
	}
	// A chunk must fit its slots even where its sums are wider than its inputs.
	elements, count := orElse(in.Settings.Chunk, chunk)/r.Partial.OutSize, int(r.Count)
	switch {
	case r.Strided: // it needs no slot
		r.Piece = elements
	case r.Offsets != nil: // each block's piece may be rounded up
		r.Piece = plan.MulDiv(max(0, elements-in.Size()), count, r.Elements(in.Size()))
	default:
		r.Piece = elements / r.Kind.Blocks(in.Size())
	}
	r.Piece = min(count, max(1, r.Piece))
}

// copyChunk cuts even a short message in several, since its readers are idle until the first has been written.
func (in *Inputs) copyChunk(kind call.Kind, bytes int) int {
	if in.oversubscribed() { // but each chunk costs a turn on the core
		return min(networkChunk, max(localChunk, bytes/8))
	}
	if kind == call.Bcast || kind == call.Gather {
		return min(4*minSlice, max(minSlice, bytes/4&^63))
	}
	return min(localChunk/2, max(4*minSlice, bytes/4&^63))
}
