package coll

import (
	"errors"
	"math"
)

// A dry run's effort is counted, not timed, so that a call is explained on every machine or on none.
// The unit is one buffer that a copy or a sum would touch. The weights are from profiles of `hiercoll explain`.
const (
	stepEffort    = 10 // a send, a receive or a turn of a wait
	messageEffort = 4  // more, for a message between nodes

	maxEffort     = 1_000_000_000 // about half a minute
	maxRankEffort = maxEffort / 20
	// sampleEffort is what the first ranks may take, before the rest are judged by them.
	sampleEffort = maxEffort / 100
)

var errTooLong = errors.New("the call is too large: the limit for explaining is about 40 million messages or 500 million copies, " +
	"and a twentieth of that on one rank; use fewer ranks or elements")

// A forecast tells from the ranks that have run whether all would take more than maxEffort.
type forecast struct{ ranks, total, most int64 }

func (f *forecast) add(effort int64, size int) error {
	f.ranks, f.total, f.most = f.ranks+1, f.total+effort, max(f.most, effort)
	// The busiest may be a root, which says nothing of the others.
	if others := f.total - f.most; others > sampleEffort && f.most+others*int64(size-1)/(f.ranks-1) > maxEffort {
		return errTooLong
	}
	return nil
}

// scatteringStride returns a step that visits all of size ranks, so that the first few are a fair sample of leaders and others.
func scatteringStride(size int) int {
	for stride := int(float64(size) / math.Phi); ; stride++ {
		divisor := size
		for rest := stride; rest != 0; {
			divisor, rest = rest, divisor%rest
		}
		if divisor == 1 {
			return stride
		}
	}
}
