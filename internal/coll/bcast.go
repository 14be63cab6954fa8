package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/multicast"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// chooseBcast plans for the methods in allreduce.go, with the root as the only sender.
func (r *round) chooseBcast(in *Inputs) {
	r.choose(in, in.smallLimit(smallCopy, config.MaxSmall), bcastAlgorithm)
}

func bcastAlgorithm(r *round, m message) (*inter.Algorithm, string) {
	algorithm, why := reduceAlgorithm(r, m)
	if algorithm == inter.Binomial && m.slice >= minSlice {
		return inter.ScatterAllgather, "the message is too short to keep a chain busy, but long enough to divide"
	}
	return algorithm, why
}

// byMulticast has no steps: the root's leader sends each chunk once, to all. Some switches
// flood it to every port, so only a setting chooses it.
var byMulticast = &inter.Algorithm{Name: "multicast"}

// SetMulticast closes the lanes' multicast channels, and takes over one for each lane that this rank leads, or none.
func (e *Engine) SetMulticast(channels []*multicast.Channel) {
	for i := 0; e.levels != nil && i < len(e.levels.lanes); i++ {
		lane := &e.levels.lanes[i]
		if lane.multicast != nil {
			lane.multicast.Close()
		}
		if lane.multicast = nil; channels != nil {
			lane.multicast = channels[i]
		}
	}
}

// ForgoMulticast has the plans use the lanes' links instead. It must come before the first Bcast.
func (e *Engine) ForgoMulticast() { e.inputs.MulticastFailed = true }

// crossByMulticast is crossLarge for that algorithm.
func (e *Engine) crossByMulticast(l *levels, r *round) (moved bool, err error) {
	root := l.layout.NodeOf[r.Root]
	for _, lane := range l.lanes {
		chunk, ready := l.node.Outbound(lane.index)
		advanced, done := ready, ready
		if ready && !e.meter.Dry {
			if advanced, done, err = lane.multicast.Bcast(e.waiter, root, chunk, l.node.IsLastOutbound(lane.index)); err != nil {
				return false, err
			}
		}
		if done {
			l.node.CompleteOutbound(lane.index)
			l.node.ReleaseOutbound(lane.index)
		}
		if done && root == l.layout.NodeOf[l.rank] {
			e.meter.Messages++
			e.meter.BytesSent += int64(len(chunk))
		}
		moved = moved || advanced
	}
	return e.phases.Mark(trace.Network, moved), nil
}
