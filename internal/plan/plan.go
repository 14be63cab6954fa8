// Package plan decides how a collective runs. Every decision is a pure function
// of facts that all ranks agreed on at start-up, so all ranks decide alike.
package plan

import (
	"math/bits"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// TinyBytes is what fits beside the signature in a flag's 128 bytes.
const TinyBytes = 96

// Switch points, measured with `hiercoll bench` under HIER_SMALL and HIER_CHUNK.
const (
	// In the small method each rank reads every input, so ranks times bytes is what counts.
	smallNodeBudget = 24 << 10
	// Ranks that share cores gain more from waiting once than from dividing the work.
	smallCrowdedBudget = 512 << 10
	// In Bcast, Allgather and ReduceScatter, each rank reads one message's length however many ranks there are.
	smallCopy = 32 << 10
	// Between nodes, a leader sums all of its node's small inputs alone.
	smallLeaderBudget = 512 << 10
	// From here on, memory from Alloc is worth the second wait that using it in place costs.
	minInPlace = 4 << 10

	localChunk   = 256 << 10
	networkChunk = 512 << 10
	// A step that moves less than minSlice costs more in latency than in bytes.
	minSlice = 8 << 10
	// pairwise keeps a link to every node, on every lane.
	maxPairwiseNodes = 16
)

// A Plan is how one call runs.
type Plan struct {
	call.Signature
	// Piggybacked says that the data travels in the opening exchange. Otherwise it
	// follows in chunks that take Piece elements from every block.
	Piggybacked bool
	Piece       int
	// PrefersInPlace says that data which rides should not, if it lies in memory from Alloc.
	PrefersInPlace bool
	// Staged says that the round itself moves the blocks of a Gather, Scatter or Alltoall.
	Staged bool
	// Algorithm is the step between nodes, if there is one. Linear runs on the Flat layout.
	Algorithm *inter.Algorithm
	Why       string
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

// Choose fills in the plan for a call.
func (p *Plan) Choose(signature call.Signature, l *Layout, settings *config.Values) {
	p.Signature, p.Algorithm, p.Wide, p.Strided, p.PrefersInPlace = signature, nil, false, false, false
	if p.Staged = Stages(signature, l); p.Staged {
		p.chooseDeal(l, settings)
		return
	}
	if p.Kind >= call.NumDataKinds || p.Count == 0 {
		p.Piggybacked, p.Why = true, "there is no data, so the opening exchange is all"
		if l.Distributed() {
			p.Algorithm = inter.RecursiveDoubling
		}
		p.Network.InSize = 0
		return
	}
	nodes, bytes := len(l.Nodes), p.Bytes(l.Size())
	forced := settings.Algorithms[p.Kind].For(bytes)
	switch {
	case l.Size() == 1:
		p.Piggybacked, p.Why = true, "one rank only copies its input"
	case settings.Linear || forced == inter.Linear:
		nodes = l.Size()
		p.Piggybacked, p.Algorithm, p.Why = false, inter.Linear, "a setting forces it"
	case nodes == 1:
		p.chooseLocal(l, settings, forced)
	case forced != nil:
		p.Piggybacked, p.Algorithm, p.Why = false, forced, "a setting forces it"
	default:
		p.chooseDistributed(l, settings)
	}
	ordered := settings.Reproducible && p.Kind.Reduces() && p.Op.Rounds() && !p.Type.IsInteger()
	if ordered && nodes > 1 {
		p.keepOrder(l)
	}
	p.Wide = p.needsWide(nodes, p.Algorithm) || ordered && nodes > 1 && p.Type.IsHalf()
	// An Allgather that carries another call may have no dst.
	p.Strided = p.Caller() == call.Allgather && p.Algorithm == inter.Ring && l.MostLocal == 1
	p.chooseReducers(l, nodes, ordered)
	p.choosePiece(l, settings, nodes)
}

// smallLimit is the longest message that rides among the ranks of one node.
func smallLimit(kind call.Kind, node *Node) int {
	ranks := len(node.Ranks)
	spread, crowded := smallCopy, config.MaxSmall
	switch kind {
	case call.Allreduce:
		spread, crowded = smallNodeBudget/ranks, smallCrowdedBudget/ranks
	case call.Reduce: // only the root reads every input
		spread, crowded = smallCopy/(ranks-1), 2*smallCrowdedBudget/ranks
	}
	if node.Oversubscribed {
		return min(config.MaxSmall, max(smallCopy, crowded))
	}
	return max(TinyBytes, spread)
}

func (p *Plan) chooseLocal(l *Layout, settings *config.Values, forced *inter.Algorithm) {
	node := &l.Nodes[0]
	limit, bytes := smallLimit(p.Kind, node), p.Bytes(l.Size())
	if p.Type.IsHalf() && len(node.Groups) > 1 {
		bytes *= 2 // groups' sums are float32
	}
	p.Piggybacked = bytes <= orElse(settings.Small, limit)
	p.PrefersInPlace = p.Piggybacked && bytes >= minInPlace && len(node.Groups) == 1 && !node.Oversubscribed
	switch {
	case forced != nil:
		p.Why = "all ranks share one node, so the forced algorithm has no step between nodes to take"
	case p.Piggybacked:
		p.Why = "all ranks share one node, and the message is small enough to ride in the opening exchange"
	default:
		p.Why = "all ranks share one node, and the message is large enough to divide among them"
	}
}

func (p *Plan) chooseDistributed(l *Layout, settings *config.Values) {
	nodes, bytes := len(l.Nodes), p.Bytes(l.Size())
	rounds := bits.Len(uint(nodes - 1))
	limit := orElse(settings.Small, min(config.MaxSmall/rounds, smallLeaderBudget/l.MostLocal))
	if p.Kind == call.ReduceScatter && settings.Small == config.Auto {
		limit /= 4 // all blocks ride to every node, where a ring sends each node only its own
	}
	if p.Type.IsHalf() {
		limit = min(limit, config.MaxSmall/2) // sums may be float32
	}
	if p.Piggybacked = bytes <= limit; p.Piggybacked {
		p.Algorithm = inter.RecursiveDoubling
		p.Why = "the message is small enough to ride in the opening exchange, in log N rounds"
		return
	}
	slice := min(bytes, orElse(settings.Chunk, networkChunk)) / nodes
	chainFills := bytes >= nodes*4*minSlice
	switch {
	case p.Kind.Rooted() && (nodes <= 3 || chainFills):
		p.Algorithm, p.Why = inter.Chain, "the message has enough chunks to keep a chain busy, where no node sends a byte twice"
	case p.Kind == call.Bcast && slice >= minSlice:
		p.Algorithm, p.Why = inter.ScatterAllgather, "the message is too short to keep a chain busy, but long enough to divide"
	case p.Kind.Rooted():
		p.Algorithm, p.Why = inter.Binomial, "the message is too short to keep a chain busy, and a tree takes log N rounds"
	case p.Kind == call.Allreduce && slice < minSlice && nodes > 3:
		p.Algorithm, p.Why = inter.Rabenseifner, "a ring's slices would be too short to pay for its 2(N-1) rounds"
	case p.Kind == call.Allgather && slice < minSlice && nodes > 3:
		p.Algorithm, p.Why = inter.RecursiveDoubling, "a ring's slices would be too short to pay for its N-1 rounds"
	case p.Kind == call.Allreduce && nodes <= maxPairwiseNodes && p.needsWide(nodes, inter.Ring) && !p.needsWide(nodes, inter.Pairwise):
		p.Algorithm, p.Why = inter.Pairwise, "it sends as few bytes as a ring, and does not round half floats at every hop"
	case p.Kind == call.Allreduce && bytes <= networkChunk && nodes == 2:
		p.Algorithm, p.Why = inter.RecursiveDoubling, "two nodes can swap one chunk whole: as few bytes as a ring sends, in one round"
	case p.Kind == call.Allreduce && bytes <= networkChunk && bits.OnesCount(uint(nodes)) == 1:
		p.Algorithm, p.Why = inter.Rabenseifner, "on a power of two of nodes it sends one chunk in as few bytes as a ring, and fewer rounds"
	default:
		p.Algorithm, p.Why = inter.Ring, "the message is large, and a ring sends the fewest bytes"
	}
}

// needsWide reports whether half floats must cross the network as float32: when
// partial sums would be rounded hop by hop, or may overflow though the result does not.
func (p *Plan) needsWide(nodes int, a *inter.Algorithm) bool {
	if nodes == 1 || !p.Type.IsHalf() || !p.Kind.Reduces() || !p.Op.Rounds() {
		return false
	}
	return p.Op != kernel.Sum && p.Type == kernel.Float16 || nodes > 2 && a != inter.Pairwise
}

func (p *Plan) chooseReducers(l *Layout, nodes int, ordered bool) {
	size := l.Size()
	if !p.Kind.Reduces() { // its Op may be that of a call that it carries
		size = 1
	}
	partial, wire := p.Type, p.Type
	if p.Type.IsHalf() && p.Kind.Reduces() && p.Op.Rounds() {
		partial = kernel.Float32
	}
	if p.Wide {
		wire = kernel.Float32
	}
	localDivisor, finalDivisor := size, 1
	if nodes > 1 {
		localDivisor, finalDivisor = 1, size
	}
	p.Partial = kernel.New(p.Op, p.Type, partial, 1)
	p.Merge = kernel.New(p.Op, partial, wire, localDivisor)
	p.Local = kernel.New(p.Op, p.Type, wire, localDivisor)
	p.Network = kernel.New(p.Op, wire, wire, 1)
	p.Finish = kernel.New(p.Op, wire, p.Type, finalDivisor)
	if ordered {
		p.Local = kernel.NewTree(p.Op, p.Type, wire, localDivisor, nil)
		p.Network = kernel.NewTree(p.Op, wire, wire, 1, l.Starts)
	}
}

func (p *Plan) choosePiece(l *Layout, settings *config.Values, nodes int) {
	chunk := networkChunk
	switch {
	case nodes == 1 && (l.Nodes[0].Oversubscribed || p.Kind == call.Bcast):
		chunk = copyChunk(&l.Nodes[0], p.Bytes(l.Size()))
	case nodes == 1:
		chunk = localChunk
	case p.Algorithm == inter.Chain && nodes > 2:
		chunk = min(chunk, max(4*minSlice, p.Bytes(l.Size())/(4*nodes)))
	}
	// A chunk must fit its slots even where its sums are wider than its inputs.
	widest := p.Kind.Blocks(l.Size()) * p.Partial.OutSize
	if p.Strided { // it needs no slot
		widest = p.Type.Size()
	}
	p.Piece = min(int(p.Count), max(1, orElse(settings.Chunk, chunk)/widest))
}

// Chunks is the number of chunks in the message.
func (p *Plan) Chunks() int { return (int(p.Count) + p.Piece - 1) / p.Piece }

func orElse(setting, automatic int) int {
	if setting == config.Auto {
		return automatic
	}
	return setting
}
