package wait

import "time"

// Measured with benchmarks/race; docs/performance.md has the cases.
const (
	// maxSpins lasts about 2 µs: longer than a peer with a core of its own takes
	// to answer, and no longer than a switch to one that shares this core.
	maxSpins = 100
	// A yield that takes longer than switchTime ran another thread.
	switchTime = 2 * time.Microsecond
	// A yield that takes longer than sliceTime lost the core for a time slice.
	sliceTime = 700 * time.Microsecond

	// A wait yields for maxYielding at most, and for less after waits that had to sleep anyway.
	maxYielding  = time.Millisecond
	maxShortfall = 5 // halvings of maxYielding

	// Each lost slice adds sliceScore and each prompt yield takes one away. At
	// hogScore, yields stop for restFactor times the length of the last one.
	sliceScore = 16
	hogScore   = 40
	restFactor = 50
	maxRest    = 250 * time.Millisecond
)

// A Habit learns which ways of waiting pay on this core.
//
// Spinning pays only while the awaited rank runs elsewhere, and a yield that ran
// another thread shows that it may not. Yielding pays among threads that soon
// yield back. Beside one that computes, each yield gives away a whole time
// slice, whereas a sleeper runs as soon as it is woken.
type Habit struct {
	// Rationed is set under a CPU quota, which yielding uses up as fast as working does.
	Rationed bool

	sharesCore bool
	shortfall  int
	score      int
	restUntil  time.Duration
}

func (h *Habit) spins() int {
	if h.sharesCore {
		return 0
	}
	return maxSpins
}

func (h *Habit) yields(now, waited time.Duration) bool {
	if h.Rationed {
		h.shortfall = maxShortfall
	}
	return now >= h.restUntil && waited < maxYielding>>h.shortfall
}

func (h *Habit) yielded(start, end time.Duration) {
	took := end - start
	h.sharesCore = took > switchTime
	if took < sliceTime {
		h.score = max(0, h.score-1)
		return
	}
	if h.score = min(hogScore, h.score+sliceScore); h.score == hogScore {
		h.restUntil = end + min(maxRest, restFactor*took)
	}
}

func (h *Habit) ended(slept bool, idle time.Duration) {
	if slept && idle > maxYielding {
		h.shortfall = min(maxShortfall, h.shortfall+1)
	} else {
		h.shortfall = max(0, h.shortfall-1)
	}
}
