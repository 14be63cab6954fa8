package main

import (
	"cmp"
	"math/bits"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/cli/bench"
)

// sizeBudget is the most that the timed calls at one size should take on shaped links, so that six sizes take 3 to 6 s.
const sizeBudget = 750 * time.Millisecond

// expected is roughly how long a call and the barrier before it take on shaped links.
func (r *race) expected(size int) time.Duration {
	mbit := float64(delayedMbit)
	if r.capped {
		mbit = capMbit
	}
	// Each of the two takes log2(hosts) steps of half a round trip.
	steps := bits.Len(uint(len(r.ranksByNode) - 1))
	return time.Duration(steps)*r.roundTrip + time.Duration(r.wireBits(size)/mbit*float64(time.Microsecond))
}

// calls is the number of timed calls at a size.
func (r *race) calls(size int) int {
	if !r.isShaped() {
		return cmp.Or(r.againstFloor, bench.Iterations(size))
	}
	for _, calls := range []int{150, 35, 9} { // few, since hiercoll starts anew for each
		if time.Duration(calls)*r.expected(size) <= sizeBudget {
			return calls
		}
	}
	return 3
}

// pyTorchCalls is fewer than calls, since Gloo's take milliseconds. On shaped links every library's do.
func (r *race) pyTorchCalls(size int) int {
	calls := r.calls(size)
	if r.isShaped() {
		return calls
	}
	return max(min(calls, 5), calls/8)
}

// warmups is the number of untimed calls, which is the same at all sizes.
func (r *race) warmups() int {
	switch {
	case r.againstFloor > 0:
		return 1
	case r.isShaped():
		return min(5, max(2, r.calls(slices.Max(r.sizes))/4))
	}
	return 5
}
