package run

import (
	"fmt"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/roster"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// This file lets a job go on without some of its ranks, and replaces them. A replacement keeps the
// place of the rank that it stands for: its host, its CPUs, and its number in the launcher's messages.

const (
	// A replacement that is younger than joinTime is taken not to have joined. If only such are left, the
	// job has probably failed as a whole. They will find that out, and for collapseTime are not replaced in their turn.
	joinTime     = time.Second
	collapseTime = time.Minute
	stoppedPoll  = time.Second
	// finishTime is how long ranks may go on that cannot matter any more: too few, or those that were left out of a job that has finished.
	finishTime = 10 * time.Second

	// ElasticHostTimeout is the default of HIER_HOST_TIMEOUT in such a job.
	ElasticHostTimeout = 30 * time.Second
)

// A replacement asks a host to start a new process in the place of a rank.
type replacement struct {
	Rank int
	Join string
}

// A death asks a host to report a rank of another, which is lost, to the ranks that are still in Init.
type death struct {
	Rank int
	Exit exitInfo
}

// noSignal only tells the hosts that no more ranks will start.
const noSignal = syscall.Signal(0)

// goesOnAfter counts the end of a rank or of a host, and reports whether the job can bear it.
func (a *attempt) goesOnAfter(rank int, exit exitInfo) bool {
	if a.MinRanks == 0 || a.slots == nil || rank == noRank && !exit.isHostLost {
		return false
	} else if rank == noRank { // its ranks are counted when it is done
		a.say("%s", exit.Text)
		return true
	}
	if a.noteExit(rank, exit); exit.Status == 0 {
		a.signalAll(sys.Continue) // a stopped rank then finds that it was left out, and ends
		return true
	}
	live, hasCollapsed := a.count(isRunning)+a.count(a.hasFinishedIn), a.noteCollapse(exit)
	switch {
	case a.hasFinished(a.MinRanks):
	case a.failures != nil:
		return false
	case live < a.MinRanks:
		a.say("fewer than %d ranks are left (--min-ranks), so the job fails", a.MinRanks)
		if hasCollapsed && a.collapse != exit {
			a.failures = append(a.failures, a.collapse)
		}
		return false
	case a.replace(rank):
		return true
	case a.count(a.hasFinishedIn) == 0 && !hasCollapsed:
		a.say("%s; the job goes on with %d of %d ranks", exit.Text, live, len(a.slots))
		return true
	}
	a.say("%s", exit.Text)
	return true
}

// replace starts a process in the place of one that has exited, if the job may still take that in.
func (a *attempt) replace(rank int) (isReplaced bool) {
	host := a.hostOf(rank)
	if a.replaced == a.MaxReplacements || a.count(a.hasFinishedIn) > 0 || time.Since(a.collapsedAt) < collapseTime || a.joins[host] == "" {
		return false
	}
	a.replaced++
	a.say("%s; starting replacement %d of %d", a.slots[rank].exit.Text, a.replaced, a.MaxReplacements)
	a.slots[rank] = slot{replacedAt: time.Now()}
	a.runners[host].obey(command{Replace: &replacement{rank, a.joinFrom(host)}})
	return true
}

// noteState takes in what a rank has said of itself.
func (a *attempt) noteState(rank int, state roster.State) {
	if a.sent != 0 {
		return
	}
	if hasNews := a.record(rank, state); hasNews {
		a.review()
	}
	if ends := a.takeEnds(); ends != nil {
		for _, runner := range a.runners {
			runner.obey(command{Ends: ends})
		}
	}
}

// review acts on the ranks that turn out to have left the job, and ends it when nothing that matters runs.
func (a *attempt) review() {
	if a.MinRanks == 0 || a.slots == nil || a.sent != 0 {
		return
	}
	mayReplace := a.failures == nil && a.count(isRunning) > 0 && a.count(a.hasFinishedIn) == 0
	for rank := range a.slots {
		s := &a.slots[rank]
		if isRunning(s) || a.hasFinishedIn(s) {
			continue
		}
		hasJustLeft := s.endedWell() && !s.hasLeft
		if hasJustLeft {
			s.hasLeft, s.exit.Text = true, s.exit.Text+", but the others had not finished"
			a.leavers++
		}
		if isReplaced := mayReplace && a.replace(rank); hasJustLeft && !isReplaced {
			a.say("%s", s.exit.Text)
		}
	}
	hasFinished := a.hasFinished(a.MinRanks)
	if !hasFinished && a.failures == nil && (a.count(isRunning) == 0 || a.mostRanks(a.MaxReplacements) < a.MinRanks) {
		a.failures = []exitInfo{{Status: 1, Text: fmt.Sprintf("fewer than %d ranks were left (--min-ranks) before the job had finished", a.MinRanks)}}
		a.next = time.After(finishTime) // the rest may be about to finish too
	}
	if a.count(isRunning) == 0 {
		a.signalAll(noSignal)
	} else if hasFinished && a.next == nil && a.count(a.mayHaveWork) == 0 {
		a.next = time.After(finishTime)
	}
}

// noteCollapse reports whether a failure has left, or has lately followed one that left, only replacements that cannot have joined.
func (c *census) noteCollapse(exit exitInfo) bool {
	if time.Since(c.collapsedAt) < collapseTime {
		return true
	}
	if c.count(func(s *slot) bool { return isRunning(s) && (s.state.Size > 0 || time.Since(s.replacedAt) > joinTime) }) > 0 {
		return false
	}
	c.collapse, c.collapsedAt = exit, time.Now()
	return true
}

// noteStopped continues the ranks if the others have ended and left only stopped ones, for which the job would wait for ever.
func (a *attempt) noteStopped(rank int) {
	a.slots[rank].stoppedAt = time.Now()
	if a.count(func(s *slot) bool { return isRunning(s) && time.Since(s.stoppedAt) > 2*stoppedPoll }) == 0 && a.count(isRunning) < len(a.slots) {
		a.say("only stopped ranks are left, so they are continued")
		for rank := range a.slots {
			a.slots[rank].stoppedAt = time.Time{}
		}
		a.signalAll(sys.Continue)
	}
}

func (a *attempt) hostOf(rank int) int { return min(a.NodeOf[rank], len(a.runners)-1) }

// joinFrom is the HIER_JOIN of a replacement on a host. That host comes first, since the replacement will listen there in its turn.
func (c *census) joinFrom(host int) string {
	joins := slices.DeleteFunc(slices.Concat(c.joins[host:], c.joins[:host]), func(address string) bool { return address == "" })
	return strings.Join(joins[:min(len(joins), config.MaxJoinAddresses)], ",")
}

// hostEnded counts the ranks that a host has taken with it.
func (a *attempt) hostEnded(host int) {
	if a.MinRanks == 0 || a.slots == nil {
		return
	}
	a.joins[host] = ""
	for rank := range a.slots {
		if isRunning(&a.slots[rank]) && a.hostOf(rank) == host {
			exit := exitInfo{Status: 1, Signal: true, Text: "was lost with host " + a.hostName(host)}
			a.ended(event{Rank: rank, Exit: &exit})
			if other := slices.IndexFunc(a.joins, func(address string) bool { return address != "" }); other >= 0 && rank > 0 && a.latest.Size == 0 {
				a.runners[other].obey(command{Death: &death{rank, exit}})
			}
		}
	}
}

func (a *attempt) hostName(host int) string {
	if len(a.Hosts) == 0 {
		return "localhost"
	}
	return a.Hosts[host]
}
