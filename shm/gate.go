package shm

import (
	"math"
	"time"

	"github.com/hiercoll/hiercoll/internal/plan"
)

// In a call on GPU memory, the segment carries no data. Each rank says there where its
// buffers lie, and how many of the round's gates its stream has reached: see plan.Windows.

// AllGates is what a rank has reached once its call is done. Where the counts vary, others may have more gates.
const AllGates = math.MaxUint32

// ShowPlaces comes before the round's signature exchange.
func (n *Node) ShowPlaces(places plan.Places) { n.flags[n.me].places.Places = places }

// Places returns what each of Ranks has shown. It comes after that exchange, and before this rank reaches a gate.
func (n *Node) Places() []plan.Places {
	all := make([]plan.Places, len(n.Ranks))
	for i := range all {
		all[i] = n.flags[i].places.Places
	}
	return all
}

// ReachGate announces that this rank's stream has done all its work before a gate. They count from 1.
func (n *Node) ReachGate(gate uint32) { n.raise(&n.flags[n.me].gates.Uint64, n.round<<32|uint64(gate)) }

// AllHaveReached reports whether the node's ranks have announced a gate.
func (n *Node) AllHaveReached(gate uint32) bool {
	for rank := range n.Ranks {
		if !n.reached(&n.flags[rank].gates.Uint64, n.round<<32|uint64(gate), rank) {
			return false
		}
	}
	return true
}

// SetAccessing says whether this rank's kernels may be using the peers' own buffers, as in fence.go. It reports
// whether all ranks are still in the call. If not, kernels must not begin, and those that have ended may have read anything.
func (n *Node) SetAccessing(isAccessing bool) (isIntact bool) {
	if accessing := &n.flags[n.me].accessing; isAccessing {
		accessing.Store(1)
	} else {
		accessing.Store(0)
	}
	return n.header.failed.Load() == 0
}

// FenceGPUs returns once no kernel of the node uses a peer's buffers, after a failure. Its argument reports whether this
// rank's have ended. A kernel takes milliseconds, and ends even if its process is stopped or dead and cannot say so.
func (n *Node) FenceGPUs(haveEnded func() bool) {
	n.header.failed.Store(1)
	deadline := time.Now().Add(fenceTimeout / 2)
	for _, rank := range append([]int{n.me}, n.everyone...) {
		for ; n.flags[rank].accessing.Load() != 0 && time.Now().Before(deadline); time.Sleep(fencePoll) {
			if rank == n.me && haveEnded() {
				n.SetAccessing(false)
			}
		}
	}
}
