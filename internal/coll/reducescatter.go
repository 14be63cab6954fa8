package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
)

// chooseReduceScatter plans for the methods in allreduce.go, with each block's owner as its only receiver.
// It serves ReduceScatterV too, whose blocks keep their own lengths all the way.
func (r *round) chooseReduceScatter(in *Inputs) {
	limit := in.smallLimit(smallCopy, config.MaxSmall)
	if in.Distributed() {
		limit /= 4 // the small method sends all blocks to every node, where a ring sends each node only its own
	}
	r.choose(in, limit, func(*round, message) (*inter.Algorithm, string) { return inter.Ring, whyRing })
}
