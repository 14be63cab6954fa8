package failure

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file checks up on single ranks, before anyone is blamed.

const (
	// watchAfter is how long a rank waits for another before it links to it. So every link that
	// holds up data is watched, and healthy ones cost no descriptor.
	watchAfter = time.Second
	// watchLocalAfter is that for a rank of this node, whose link only matters if all its neighbours are stopped.
	watchLocalAfter = 5 * time.Second
	// voteTimeout is how long a mismatch waits for other ranks to make their call too.
	voteTimeout = 200 * time.Millisecond
	maxVoters   = 3
	// proofTime is how long the proof of a death may take to come, once the rank's data link has broken.
	proofTime = 3 * time.Second
)

// once runs work in the background, unless it has been started for that rank before.
func (d *Detector) once(started map[int]bool, rank int, work func()) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.running && !started[rank] && rank != d.Rank && d.state.Gone(rank) == nil {
		started[rank] = true
		d.helpers.Go(work)
	}
}

// Watch makes sure that this rank hears what becomes of one that it has awaited for so long.
// It does so sooner where news may not get through.
func (d *Detector) Watch(rank int, idle time.Duration) {
	if idle < wait.FirstSleep || (idle < watchAfter || idle < watchLocalAfter && d.isLocal(rank)) && !d.mayMissNews() {
		return
	}
	d.once(d.watched, rank, func() {
		if d.network.Link(d.lifetime, d.Members[rank]) {
			d.NoteEnd(rank)
		}
	})
}

// mayMissNews reports whether ranks have gone, and so pass no news on. News finds a way round a single death.
func (d *Detector) mayMissNews() bool {
	if d.Limit() == nil {
		return false
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	return len(d.state.gone) != 1 || d.state.firstDeath == nil
}

func (d *Detector) isLocal(rank int) bool {
	return d.network.NodeOf(d.Members[rank]) == d.network.NodeOf(d.Members[d.Rank])
}

// NoteEnd records that a rank was found gone, unless its own reason comes within the Grace period. It waits for that.
func (d *Detector) NoteEnd(rank int) {
	if !d.awaitNews(rank, Grace) {
		d.update(func(s *State) []Notice { return s.Remove(d.withRound(d.ended(rank))) })
	}
}

// awaitNews reports whether it becomes known, within some time, that a rank has gone.
func (d *Detector) awaitNews(rank int, limit time.Duration) bool {
	ctx, cancel := wait.WithTimeout(d.lifetime, limit)
	defer cancel()
	return d.await(ctx, func(s *State) bool { return s.Gone(rank) != nil })
}

// Suspect finds out, in the background, why the link to the rank that suspicion names has broken. Either that rank
// turns out to be gone, or the communicator is revoked: for a lost host or a cut link, or else with suspicion itself.
func (d *Detector) Suspect(suspicion *fault.Fault) {
	rank := suspicion.Rank
	d.once(d.suspected, rank, func() {
		clock := wait.StartClock()
		defer clock.Stop()
		for d.lifetime.Err() == nil && !d.Revoked() {
			switch report := d.network.Ask(d.lifetime, d.Members[rank]); {
			// A refusal may come from a firewall or a wrong address. It shows the rank's end only if a link had been made.
			case report.Closed || report.Reach == Ended && !errors.Is(suspicion, syscall.ECONNREFUSED):
				d.NoteEnd(rank)
				return
			case report.Reach == Unreachable && report.Loss != nil: // what the link has lost would not come back with the host
				if !d.awaitNews(rank, proofTime) {
					report.Loss.Error = suspicion.Text
					d.Lose(*report.Loss)
				}
				return
			case d.awaitNews(rank, Grace):
				return
			case report.Reach != Mute:
				d.Revoke(suspicion)
			case d.Timeout() > 0 && clock.Elapsed() > d.Timeout(): // until then, it may continue and say that it had closed
				d.Revoke(fault.New(fault.Timeout, rank, "after %v, rank %d (%s) %s (or raise %s), and its link has broken: %s",
					d.Timeout(), phrase.Rank(rank), d.Describe(rank), holdupTexts[stopped], phrase.Timeout, suspicion.Text))
			}
		}
	})
}

// Confirm is Suspect for a call that cannot go on. It returns the fault for the call to Fail with.
func (d *Detector) Confirm(ctx context.Context, suspicion *fault.Fault) *fault.Fault {
	if suspicion.Rank == d.Rank || suspicion.Rank == fault.NoRank {
		return suspicion
	}
	d.Suspect(suspicion)
	found := suspicion
	d.await(ctx, func(s *State) bool {
		gone := s.Gone(suspicion.Rank) // it may be the suspicion itself
		found = cmp.Or(gone, suspicion)
		return gone != nil || s.Revoked()
	})
	return found
}

// AnySilent reports whether one of some ranks is stopped, or out of reach.
func (d *Detector) AnySilent(ctx context.Context, ranks []int) bool {
	reports := d.askAll(ctx, d.byID(Waiting{For: ranks}).For)
	return slices.ContainsFunc(reports, func(r Report) bool { return r.Reach == Mute || r.Reach == Unreachable })
}

// OutVote gives a mismatch between two ranks' calls the right culprit: the
// one whose call differs from that of a few other ranks in the same round.
func (w *Wait) OutVote(f *fault.Fault, round uint64) *fault.Fault {
	d, calls := w.Detector, f.Calls
	own := slices.IndexFunc(calls, func(c fault.RankCall) bool { return c.Rank == d.Rank })
	var voters []int
	for rank := 0; rank < len(d.Members) && len(voters) < maxVoters && own >= 0; rank++ {
		if rank != calls[0].Rank && rank != calls[1].Rank {
			voters = append(voters, d.Members[rank])
		}
	}
	if voters == nil {
		return f
	}
	w.publish(0, &Operation{Round: round, Call: calls[own].Signature}) // others may ask this rank too
	ctx, cancel := wait.WithTimeout(d.lifetime, voteTimeout)
	defer cancel()
	for ctx.Err() == nil && !d.Revoked() {
		var votes [2]int
		for _, report := range d.askAll(ctx, voters) {
			for _, theirs := range report.Waits {
				for side := range votes {
					if theirs.Round == round && theirs.Call == calls[side].Signature {
						votes[side]++
					}
				}
			}
		}
		if votes[0] != votes[1] {
			blamed := *f
			if votes[1] > votes[0] {
				blamed.Rank = calls[0].Rank
			}
			return &blamed
		}
		time.Sleep(publishAfter)
	}
	return f
}
