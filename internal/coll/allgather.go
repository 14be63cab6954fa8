package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
)

// chooseAllgather plans for the methods in allreduce.go, with each block's owner as its only sender.
// It serves AllgatherV too, whose blocks keep their own lengths all the way.
func (r *round) chooseAllgather(in *Inputs) {
	r.choose(in, in.smallLimit(in.orSmallPair(smallCopy), config.MaxSmall), allgatherAlgorithm)
}

func allgatherAlgorithm(_ *round, m message) (*inter.Algorithm, string) {
	if m.slice < minSlice && m.nodes > 3 {
		return inter.RecursiveDoubling, "a ring's slices would be too short to pay for its N-1 rounds"
	}
	return inter.Ring, whyRing
}
