package status

import (
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/phrase"
)

// Diagnose completes a Job in which each rank has its identity, and either a Report or a State that says why it has none. It blames
// a rank that does not answer, or else a rank that others wait for now, or else a rank that keeps arriving last.
func Diagnose(job *Job) {
	j := &diagnosis{Job: job, rankOf: map[int]int{}, comms: map[string][]member{}}
	for rank := range job.Ranks {
		row := &job.Ranks[rank]
		j.rankOf[row.ID], row.WaitsFor = rank, []int{}
		if r := row.Report; r != nil {
			row.State, row.Calls, row.WaitingSeconds, row.WaitingShare = Computing, r.Calls, r.Waited.Seconds(), r.Share
			for i, c := range r.Comms {
				j.comms[c.Key] = append(j.comms[c.Key], member{rank, &r.Comms[i]})
			}
		}
	}
	waits := j.findWaits()
	j.findLateness()
	job.Cause, job.Summary = None, "No rank holds the job up."
	_ = j.blameSilent(waits) || j.blameAbsent(waits) || j.blameSlow()
}

type diagnosis struct {
	*Job
	rankOf map[int]int         // by ID
	comms  map[string][]member // by key; only the ranks that have answered
}

type member struct {
	rank int
	*CommReport
}

func (j *diagnosis) blame(rank int, cause Cause, format string, args ...any) bool {
	row := &j.Ranks[rank]
	j.Straggler, j.Cause = &row.Rank, cause
	j.Summary = fmt.Sprintf("Rank %d (pid %d on %s) ", row.Rank, row.PID, row.Host) + fmt.Sprintf(format, args...) + "."
	return true
}

// likewise returns a clause that lists the other ranks that are equally to blame.
func (j *diagnosis) likewise(ranks []int) string {
	if len(ranks) == 0 {
		return ""
	}
	return "; the same goes for " + phrase.Ranks(j.numbers(ranks)).String()
}

func (j *diagnosis) numbers(ranks []int) []int {
	numbers := make([]int, len(ranks))
	for i, rank := range ranks {
		numbers[i] = j.Ranks[rank].Rank
	}
	return numbers
}

func (j *diagnosis) ranksWhere(holds func(rank int) bool) (ranks []int) {
	for rank := range j.Ranks {
		if holds(rank) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// blameSilent names a rank that does not answer. An ended rank may just have finished first, so it is blamed only if a rank waits for it.
func (j *diagnosis) blameSilent(waits []lastingWait) bool {
	texts := map[State]string{
		Unreachable: "its host does not answer", Stopped: "it is stopped or overloaded, and does not answer", Ended: "it has ended",
	}
	for _, state := range []State{Unreachable, Stopped, Ended} {
		ranks := j.ranksWhere(func(rank int) bool {
			isAwaited := func(w lastingWait) bool { return slices.Contains(w.awaited, rank) }
			return j.Ranks[rank].State == state && (state != Ended || slices.ContainsFunc(waits, isAwaited))
		})
		if len(ranks) > 0 {
			return j.blame(ranks[0], Silent, "holds the job up: %s%s", texts[state], j.likewise(ranks[1:]))
		}
	}
	return false
}

func seconds(d time.Duration) string {
	if d < time.Second {
		return fmt.Sprintf("%d ms", d.Milliseconds())
	}
	return fmt.Sprintf("%.1f s", d.Seconds())
}
