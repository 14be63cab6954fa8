package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/multicast"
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

// advanceByMulticast is advance for that algorithm.
func (e *Engine) advanceByMulticast(lane *lane) (moved bool, err error) {
	if lane.completed == lane.chunks || !lane.IsReady(lane.completed) {
		return false, nil
	}
	chunk, moved, done := lane.Chunk(lane.completed), true, true
	if !e.meter.Dry {
		if moved, done, err = lane.multicast.Bcast(e.waiter, chunk.Root, chunk.Buffer, lane.completed+1 == lane.chunks); err != nil {
			return false, err
		}
	}
	if done {
		lane.completed++
		lane.levels.node.CompleteOutbound(lane.index)
	}
	if done && chunk.Root == chunk.Me {
		e.meter.Messages++
		e.meter.BytesSent += int64(len(chunk.Buffer))
	}
	return moved, nil
}
