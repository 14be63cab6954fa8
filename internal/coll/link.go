package coll

import (
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// This file fits a plan to the link between the hosts. What was measured differs from run to run, and the bits of
// a sum must not. So the rest of the planner fixes the order of a sum, and nothing here changes that order.

const (
	// messageTime is about what one more message costs a leader.
	messageTime = 10 * time.Microsecond
	maxBatch    = 64
)

// MostPeers is about the most leaders that a lane sends long messages to.
func MostPeers(l *plan.Layout, settings *config.Values) int {
	if settings.UsesLinear() {
		return l.Size() - 1
	} else if settings.Reproducible || settings.ForcesAlgorithm() {
		return len(l.Nodes) - 1
	}
	return min(len(l.Nodes)-1, maxPairwiseNodes)
}

// isFar reports whether a message to every node costs less than one more wait for the link.
func (in *Inputs) isFar() bool {
	nodes := len(in.Nodes)
	return nodes > 1 && nodes <= maxPairwiseNodes && in.Link.RoundTrip/2 > time.Duration(nodes)*messageTime
}

// exchangeAlgorithm is that of the signature exchange. It must not depend on the call, on which the ranks may disagree.
func (in *Inputs) exchangeAlgorithm() *inter.Algorithm {
	if in.isFar() && len(in.Nodes) > 2 {
		return inter.AllPairs
	}
	return inter.RecursiveDoubling
}

// saveRounds changes the algorithm to one with fewer rounds, where the link's delay would take longer than the data.
func (r *round) saveRounds(in *Inputs, m message) {
	oneWay := in.Link.BytesIn(in.Link.RoundTrip / 2)
	switch {
	case !in.isFar() || r.algorithm == inter.Linear:
	case m.nodes == 2:
		if r.Kind == call.Allreduce && r.algorithm == inter.Ring {
			r.algorithm, r.why = inter.RecursiveDoubling, "the link has delay, and two nodes can swap each chunk whole, in one round"
		}
	case r.fitsAllPairs(in, m, oneWay):
		r.Piggybacked, r.algorithm = true, inter.AllPairs
		r.why = "the link has delay, so the message is piggybacked on a signature exchange of one round"
	case r.algorithm != inter.Pairwise && (r.Piggybacked || m.bytes < 2*m.nodes*oneWay):
		r.Piggybacked, r.order, r.algorithm = false, r.algorithm, inter.Pairwise
		r.why = "the link's delay is longer than a slice of the message takes, so it goes straight to each node"
	}
}

// fitsAllPairs reports whether a message is best sent whole to every node, given the bytes that the link holds one way.
func (r *round) fitsAllPairs(in *Inputs, m message, oneWay int) bool {
	if in.Settings.Small != config.Auto {
		return r.Piggybacked
	}
	limit := min(config.MaxSmall, smallLeaderBudget/in.MostLocal)
	if r.Kind != call.Allgather { // the extra copies must take less time than the round that they save
		limit = min(limit, max(minSlice, oneWay/(m.nodes-2)))
	}
	return m.bytes <= limit && (r.Piggybacked || !r.Kind.Reduces())
}

// chooseBatch gives each lane enough chunks in flight that one round of them fills the link, if it has the slots.
func (r *round) chooseBatch(in *Inputs, slots int) {
	slot := r.ChunkElements(in.Size()) * r.Network.InSize
	inRound, most := slot/len(in.Nodes), min(slots, maxBatch)
	if r.algorithm == inter.Pairwise || r.algorithm == inter.Chain {
		inRound = slot / 2
	}
	window, batch := in.Link.Window()/in.Lanes, 1
	if r.codec != nil { // one chunk is packed while another is on the wire
		inRound, batch = r.codec.PackedBytes(inRound/r.Network.InSize), 2
	}
	if window > inRound/8 {
		batch += divideUp(window, max(1, inRound))
	}
	// Equal batches leave no short one at the end, which would wait for the link in every round.
	chunks := divideUp(r.Chunks(), in.Lanes)
	r.Batch = divideUp(chunks, divideUp(chunks, max(1, min(batch, most))))
}

func divideUp(a, b int) int { return (a + b - 1) / b }
