package coll

import (
	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// minCompressed keeps short sums exact, such as a loss. They wait for the link's delay, and not for its rate.
const minCompressed = 64 << 10

// compresses reports whether a round's sums are rounded on their way between nodes.
func (in *Inputs) compresses(r *round, bytes int) bool {
	name, t := in.Settings.Compress, r.Type
	isFloat := t == kernel.Float32 || t == kernel.Float64 || t.IsHalf() && name != "bf16" // that would save nothing
	return name != config.Off && isFloat && bytes >= minCompressed && r.Kind.Reduces() && (r.Op == kernel.Sum || r.Op == kernel.Avg)
}

// chooseCompressed picks an algorithm in which one node makes each part's result: see inter/packed.go.
func (r *round) chooseCompressed(in *Inputs, m message, forced *inter.Algorithm) {
	sums := kernel.Float32
	if r.Type == kernel.Float64 {
		sums = r.Type
	}
	r.codec = new(kernel.NewCodec(in.Settings.Compress, sums))
	switch {
	case m.nodes <= maxPairwiseNodes:
		r.algorithm, r.why = inter.Pairwise, "it rounds a compressed value no more than twice"
	case r.Kind == call.Reduce:
		r.algorithm, r.why = reduceAlgorithm(r, m)
	default:
		r.algorithm, r.why = inter.Ring, "there are too many nodes for a link to each, so every hop of a ring rounds the sum"
	}
	if forced != nil && forced != r.algorithm {
		r.why += ", so compression overrides the setting that forces " + forced.Name
	}
}

// Compression is the name of the plan's codec, or empty if its result is exact.
func (p *Plan) Compression() string {
	if p.round.codec == nil {
		return ""
	}
	return p.round.codec.Name
}
