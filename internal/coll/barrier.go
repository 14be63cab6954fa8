package coll

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// chooseBarrier plans a round with no data. The signature exchange (Engine.small) is
// a barrier already: no rank leaves it before all have entered.
func (r *round) chooseBarrier(in *Inputs) {
	r.Round = plan.Round{Call: r.Call, Signature: call.Signature{Kind: call.Barrier}, Piggybacked: true}
	r.algorithm, r.why = nil, "there is no data, so the signature exchange is all"
	if in.Distributed() {
		r.algorithm = in.exchangeAlgorithm()
	}
}
