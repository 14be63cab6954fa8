package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/config"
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
