package status

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"time"
)

// This file finds the rank that keeps coming last. No rank leaves a collective before all have entered it. So in each
// round, the one that came last is the one that waited least, and no clocks need be compared.

const (
	// A rank is slow if it arrived last in at least leastRounds rounds, costs the others leastCost of their time, and
	// causes leastPart of all the delay. So if the ranks take turns at being late, no rank is slow.
	leastRounds = 3
	leastCost   = 0.04
	leastPart   = 0.45
)

// findLateness gives each rank its figures from the communicator in which it costs most.
func (j *diagnosis) findLateness() {
	for _, key := range slices.Sorted(maps.Keys(j.comms)) {
		members := j.comms[key]
		if len(members) < 2 || len(members) < members[0].Size {
			continue
		}
		rounds, span := lineUp(members)
		delayed, delay, late := latenessOf(rounds, len(members))
		for i, m := range members {
			// Leave out the rank's longest delay: a single delay, as at start-up, does not make a rank slow.
			part := func(whole time.Duration) float64 {
				return min(1, max(0, float64(late[i].total-late[i].longest)/float64(max(1, whole-late[i].longest))))
			}
			if row := &j.Ranks[m.rank]; cmp.Or(cmp.Compare(part(span), row.CostShare), cmp.Compare(delayed, row.DelayedRounds)) > 0 {
				row.CameLast, row.DelayedRounds, row.CostShare = late[i].cameLast, delayed, part(span)
				row.IsSlow = row.CameLast >= leastRounds && row.CostShare >= leastCost && part(delay) >= leastPart
			}
		}
	}
}

// lineUp returns every member's wait in each round that all their histories cover, and the time that those rounds span.
// It caps each wait at the longest time that any member's program was blocked in that round.
func lineUp(members []member) (rounds map[uint64][]time.Duration, span time.Duration) {
	from, to, span := uint64(0), uint64(math.MaxUint64), time.Duration(math.MaxInt64)
	for _, m := range members {
		from, to, span = max(from, m.History.From), min(to, m.Started), min(span, m.History.Span)
	}
	rounds, blocked := map[uint64][]time.Duration{}, map[uint64]time.Duration{}
	for i, m := range members {
		for k, round := range m.History.Rounds {
			if round >= from && round < to && k < min(len(m.History.Micros), len(m.History.Hidden)) {
				if rounds[round] == nil {
					rounds[round] = make([]time.Duration, len(members))
				}
				rounds[round][i] = time.Duration(m.History.Micros[k]) * time.Microsecond
				blocked[round] = max(blocked[round], rounds[round][i]-time.Duration(m.History.Hidden[k])*time.Microsecond)
			}
		}
	}
	for round, waits := range rounds {
		for i := range waits {
			waits[i] = min(waits[i], blocked[round])
		}
	}
	return rounds, span
}

// A lateness sums how much later a rank arrived than the median of the others. Early arrivals reduce the total.
type lateness struct {
	total, longest time.Duration
	cameLast       int
}

// latenessOf returns each rank's lateness. It also counts the rounds in which most ranks waited long for the last rank, and sums the delays.
func latenessOf(rounds map[uint64][]time.Duration, size int) (delayed int, delay time.Duration, late []lateness) {
	late = make([]lateness, size)
	for _, waits := range rounds {
		sorted := slices.Sorted(slices.Values(waits))
		isDelayed := sorted[size/2]-sorted[0] >= LongWait
		if delay += sorted[size/2] - sorted[0]; isDelayed {
			delayed++
		}
		for i, waited := range waits {
			median := sorted[size/2] // of the other ranks' waits
			if waited >= median {
				median = sorted[size/2-1]
			}
			late[i].total, late[i].longest = late[i].total+median-waited, max(late[i].longest, median-waited)
			if isDelayed && waited == sorted[0] {
				late[i].cameLast++
			}
		}
	}
	return delayed, delay, late
}

func (j *diagnosis) blameSlow() bool {
	slow := j.ranksWhere(func(rank int) bool { return j.Ranks[rank].IsSlow })
	if len(slow) == 0 {
		return false
	}
	slices.SortStableFunc(slow, func(a, b int) int { return cmp.Compare(j.Ranks[b].CostShare, j.Ranks[a].CostShare) })
	row := &j.Ranks[slow[0]]
	return j.blame(slow[0], Slow, "slows the job down: it came last in %d of the %d recent calls that had to wait, which cost the others %.0f%% of their time%s",
		row.CameLast, row.DelayedRounds, 100*row.CostShare, j.likewise(slow[1:]))
}
