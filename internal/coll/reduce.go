package coll

import "github.com/hiercoll/hiercoll/inter"

// chooseReduce plans for the methods in allreduce.go. Only the root reads every input,
// so the small one serves longer messages than it does for Allreduce.
func (r *round) chooseReduce(in *Inputs) {
	r.choose(in, in.smallLimit(smallCopy/max(1, in.MostLocal-1), 2*smallOversubscribedBudget/in.MostLocal), reduceAlgorithm)
}

// reduceAlgorithm picks a broadcast, which package inter runs backwards.
func reduceAlgorithm(_ *round, m message) (*inter.Algorithm, string) {
	if m.nodes <= 3 || m.bytes >= m.nodes*4*minSlice {
		return inter.Chain, "the message has enough chunks to keep a chain busy, where no node sends a byte twice"
	}
	return inter.Binomial, "the message is too short to keep a chain busy, and a tree takes log N rounds"
}
