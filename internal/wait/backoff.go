package wait

import "time"

// Measured with benchmarks/run; docs/performance.md has the cases.
const (
	// maxSpins lasts about 2 µs: longer than a peer with a core of its own takes
	// to answer, and no longer than a switch to one that shares this core.
	maxSpins = 100
	// A yield that takes longer than switchTime ran another thread.
	switchTime = 2 * time.Microsecond
	// A slow kernel can look the same, so one wait in so many spins anyway.
	respinEvery = 32
	// A yield that takes longer than sliceTime lost the core for a time slice.
	// In a pipeline, the peers on this core may rightly take longer than that.
	sliceTime         = 600 * time.Microsecond
	pipelineSliceTime = 1500 * time.Microsecond

	// A wait yields for maxYielding at most, and for less after waits that had to sleep anyway.
	maxYielding  = time.Millisecond
	maxShortfall = 5 // halvings of maxYielding

	// A lost slice is forgiven if yielding had gone well for calmFactor times as long.
	calmFactor = 4
	// After a lost slice, the next waits do not yield: none the first time, and
	// then firstRest, growing fourfold up to longestRest.
	firstRest   = 4
	longestRest = 4096
)

// A Backoff learns which ways of waiting pay on this core.
//
// Spinning pays only while the awaited rank runs elsewhere, and a yield that ran
// another thread shows that it may not. Yielding pays among threads that soon
// yield back. Beside one that computes, each yield gives away a whole time
// slice, whereas a sleeper runs as soon as it is woken.
//
// The rest from yielding is counted in waits, not in time. So a short disturbance
// costs only a few sleeps, and a lasting one only a few slices.
type Backoff struct {
	// UnderQuota is set under a CPU quota, which yielding uses up as fast as working does.
	UnderQuota bool

	sharesCore bool
	waits      int // that spinning did not end
	shortfall  int
	// A signature exchange waits for the peers' programs, and a pipeline only for their share of the work.
	exchange, pipeline record
}

// A record is how yielding has fared.
type record struct {
	calmSince time.Duration // when the current run of prompt yields began, or 0
	resting   int           // waits that are still not to yield
	nextRest  int
}

func (b *Backoff) record(pipelining bool) *record {
	if pipelining {
		return &b.pipeline
	}
	return &b.exchange
}

func (b *Backoff) spins() int {
	if b.sharesCore && b.waits%respinEvery != 0 {
		return 0
	}
	return maxSpins
}

func (b *Backoff) yields(waited time.Duration, pipelining bool) bool {
	if b.UnderQuota {
		b.shortfall = maxShortfall
	}
	return b.record(pipelining).resting == 0 && waited < maxYielding>>b.shortfall
}

func (b *Backoff) yielded(start, end time.Duration, pipelining bool) {
	r, took := b.record(pipelining), end-start
	b.sharesCore = took > switchTime
	if r.calmSince == 0 {
		r.calmSince = start
	}
	if took < sliceTime || pipelining && took < pipelineSliceTime {
		return
	}
	if start-r.calmSince > calmFactor*took {
		r.nextRest = 0
	}
	*r = record{resting: r.nextRest, nextRest: min(longestRest, max(firstRest, 4*r.nextRest))}
}

func (b *Backoff) ended(slept bool, idle time.Duration, pipelining bool) {
	r := b.record(pipelining)
	r.resting = max(0, r.resting-1)
	b.waits++
	if slept && idle > maxYielding {
		b.shortfall = min(maxShortfall, b.shortfall+1)
	} else {
		b.shortfall = max(0, b.shortfall-1)
	}
}
