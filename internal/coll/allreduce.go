package coll

import (
	"math/bits"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// Allreduce has two methods, small and large, and both go through the same three levels.
// Reduce, Bcast, Allgather and ReduceScatter use them too. They differ only in who sends
// an element and who receives it, and in the limits and algorithms that their files choose.

// Switch points, measured with `hiercoll bench` under HIER_SMALL and HIER_CHUNK.
const (
	// In the small method each rank reads every input, so ranks times bytes is what counts.
	smallNodeBudget = 24 << 10
	// Ranks that share cores gain more from waiting once than from dividing the work.
	smallOversubscribedBudget = 512 << 10
	// pairwise keeps a link to every node, on every lane.
	maxPairwiseNodes = 16
)

func (r *round) chooseAllreduce(in *Inputs) {
	r.choose(in, in.smallAllreduceLimit(), allreduceAlgorithm)
}

func (in *Inputs) smallAllreduceLimit() int {
	return in.smallLimit(in.orSmallPair(smallNodeBudget/in.MostLocal), smallOversubscribedBudget/in.MostLocal)
}

func allreduceAlgorithm(r *round, m message) (*inter.Algorithm, string) {
	switch {
	case m.slice < minSlice && m.nodes > 3:
		return inter.Rabenseifner, "a ring's slices would be too short to pay for its 2(N-1) rounds"
	case m.nodes <= maxPairwiseNodes && r.needsWide(m.nodes, inter.Ring) && !r.needsWide(m.nodes, inter.Pairwise):
		return inter.Pairwise, "it sends as few bytes as a ring, and does not round half floats at every hop"
	case m.bytes <= networkChunk && m.nodes == 2:
		return inter.RecursiveDoubling, "two nodes can swap one chunk whole: as few bytes as a ring sends, in one round"
	case m.bytes <= networkChunk && bits.OnesCount(uint(m.nodes)) == 1:
		return inter.Rabenseifner, "on a power of two of nodes it sends one chunk in as few bytes as a ring, and fewer rounds"
	}
	return inter.Ring, whyRing
}

// small is the signature exchange that starts every round, with a small message piggybacked
// on it. It ends only if all ranks make the same call, and reports whether it delivered the data.
func (e *Engine) small(l *levels, r *round) (delivered bool, err error) {
	l.node.Publish(&r.exchange)
	if l.layout.IsOneGroup() {
		return l.node.ReadAll() // each rank sums all the inputs itself
	}

	// 1. Inside the node, the first leader sums the ranks' inputs.
	sum, err := l.node.FanIn()
	if err != nil {
		return false, err
	}
	if l.node.Leads(0) {
		// 2. Between nodes, the first leaders complete the sum.
		if err := e.crossSmall(l, r, sum); err != nil {
			return false, err
		}
		l.node.Release()
	}

	// 3. Inside the node again, each rank copies the result out.
	if delivered, err = l.node.AwaitRelease(); r.sendsEarly && err == nil {
		err = e.sendEarly(l, r) // the first chunks of a large message need not wait for the other nodes' signatures
	}
	return delivered, err
}

// large moves a message that small did not deliver. It goes in chunks, so the levels overlap:
// while one chunk crosses the network, the next is reduced and the one before is copied out.
func (e *Engine) large(l *levels, r *round) error {
	if !r.sendsEarly {
		l.startChunks(r)
	}
	for l.node.Busy() {
		// 1. Inside the node, each rank sums its slice of a chunk.
		reduced := e.phases.Mark(trace.Reduce, l.node.Reduce())

		// 2. Between nodes, the leader of the chunk's lane completes it.
		crossed, err := e.crossLarge(l, r)
		if err != nil {
			return err
		}

		// 3. Inside the node again, each rank copies the result out.
		fannedOut := e.phases.Mark(trace.FanOut, l.node.FanOut())

		if err := e.waiter.Turn(reduced || crossed || fannedOut); err != nil {
			return err
		}
	}
	return nil
}
