package status

import (
	"slices"
	"time"
)

// This file finds which ranks each rank is waiting for now, and the rank at the end of those chains.

// lasting is the shortest single wait for which the awaited rank is blamed. Shorter waits count only if they recur: see slow.go.
const lasting = 500 * time.Millisecond

// A lastingWait is the longest wait of one rank.
type lastingWait struct {
	rank    int
	awaited []int
	idle    time.Duration
	// isForArrival says that the awaited ranks have not made the call.
	isForArrival bool
}

// findWaits fills in each rank's current call and the ranks that the call waits for. It returns the lasting waits.
func (j *diagnosis) findWaits() (waits []lastingWait) {
	for rank := range j.Ranks {
		row := &j.Ranks[rank]
		if row.Report == nil {
			continue
		}
		longest := lastingWait{idle: -1}
		consider := func(c *CommReport, call string, length time.Duration, w lastingWait) {
			if w.idle > longest.idle {
				longest, row.State, row.Call, row.Communicator, row.CallSeconds = w, InCall, call, c.Name, length.Seconds()
			}
		}
		for i := range row.Report.Comms {
			c := &row.Report.Comms[i]
			if c.Call != "" {
				consider(c, c.Call, c.InCall, j.waitOfCall(c))
			}
			for _, w := range c.Waits {
				if w.IsMessage && c.Call == "" {
					consider(c, "Send or Recv", w.Idle, lastingWait{awaited: j.ranksOf(w.For), idle: w.Idle})
				}
			}
		}
		if longest.rank = rank; len(longest.awaited) > 0 {
			row.State, row.WaitsFor = Waiting, j.numbers(longest.awaited)
			if longest.idle >= lasting {
				waits = append(waits, longest)
			}
		}
	}
	return waits
}

// waitOfCall names the ranks that have not yet made the collective call c, rather than the leader that c directly waits for.
func (j *diagnosis) waitOfCall(c *CommReport) (w lastingWait) {
	for _, stalled := range c.Waits {
		w.awaited, w.idle = append(w.awaited, j.ranksOf(stalled.For)...), max(w.idle, stalled.Idle)
	}
	if len(c.Waits) == 0 {
		return w
	}
	var absent []int
	for _, m := range j.comms[c.Key] {
		if m.Started < c.Started {
			absent = append(absent, m.rank)
		}
	}
	if len(absent) > 0 {
		w.awaited, w.isForArrival = absent, true
	}
	if c.Size == len(j.Ranks) && len(j.comms[c.Key]) < c.Size {
		if silent := j.ranksWhere(func(rank int) bool { return j.Ranks[rank].Report == nil }); len(silent) > 0 {
			w.awaited = slices.Concat(absent, silent)
		}
	}
	return w
}

func (j *diagnosis) ranksOf(ids []int) (ranks []int) {
	for _, id := range ids {
		if rank, isInWorld := j.rankOf[id]; isInWorld {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// blameAbsent names the rank that the most ranks wait for. It prefers a rank that is not itself waiting.
func (j *diagnosis) blameAbsent(waits []lastingWait) bool {
	waiters, isHeldUp := make([]int, len(j.Ranks)), map[int]bool{}
	for _, w := range waits {
		isHeldUp[w.rank] = true
		for _, rank := range w.awaited {
			waiters[rank]++
		}
	}
	awaited := j.ranksWhere(func(rank int) bool { return waiters[rank] > 0 && j.Ranks[rank].Report != nil })
	if free := slices.DeleteFunc(slices.Clone(awaited), func(rank int) bool { return isHeldUp[rank] }); len(free) > 0 {
		awaited = free
	}
	if len(awaited) == 0 {
		return false
	}
	slices.SortStableFunc(awaited, func(a, b int) int { return waiters[b] - waiters[a] })
	culprit := &j.Ranks[awaited[0]]
	w := waits[slices.IndexFunc(waits, func(w lastingWait) bool { return slices.Contains(w.awaited, awaited[0]) })]
	waiter, deed := &j.Ranks[w.rank], "it is busy elsewhere"
	switch {
	case isHeldUp[awaited[0]]:
		deed = "it waits in " + culprit.Call + " on " + culprit.Communicator + ", so ranks wait for each other, as in a deadlock"
	case w.isForArrival:
		deed = "it has not made the call"
	case culprit.State != Computing:
		deed = "it is in " + culprit.Call + ", but sends nothing"
	}
	others := slices.DeleteFunc(awaited[1:], func(rank int) bool { return waiters[rank] < waiters[awaited[0]] })
	return j.blame(awaited[0], Absent, "holds the job up: rank %d has waited for it for %s in %s on %s, and %s%s",
		waiter.Rank, seconds(w.idle), waiter.Call, waiter.Communicator, deed, j.likewise(others))
}
