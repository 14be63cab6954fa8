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

// This file checks what has happened to a single rank, before the rank is blamed.

const (
	// watchAfter is how long a rank waits for a peer before it opens a control link to the peer. So every peer
	// that delays data is watched, and healthy peers cost no descriptor.
	watchAfter = time.Second
	// watchLocalAfter is watchAfter for a peer on this node. A link to that peer matters only if all its neighbours are stopped.
	watchLocalAfter = 5 * time.Second
	// voteTimeout is how long OutVote waits for the voters to make their call.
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

// Watch opens a control link to a rank that has been awaited for long, so that this rank learns if that rank ends.
// It opens the link sooner if notices may not reach this rank through its neighbours.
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

// mayMissNews reports whether departed ranks, which forward no notices, may cut this rank off. The links route around a single death.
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

// NoteEnd records that a rank was found gone. It first waits up to the Grace period for a notice with the real reason.
func (d *Detector) NoteEnd(rank int) {
	if !d.awaitNews(rank, Grace) {
		d.update(func(s *State) []Notice { return s.Remove(d.withRound(d.ended(rank))) })
	}
}

// awaitNews waits up to limit to learn that a rank has gone, and reports whether it did.
func (d *Detector) awaitNews(rank int, limit time.Duration) bool {
	ctx, cancel := wait.WithTimeout(d.lifetime, limit)
	defer cancel()
	return d.await(ctx, func(s *State) bool { return s.Gone(rank) != nil })
}

// Suspect finds out, in the background, why the link to suspicion.Rank has broken. Either that rank turns out to be gone,
// or the communicator is revoked. The cause is then a lost host, a cut link, a timeout, or suspicion itself.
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
			case report.Reach == Unreachable && report.Loss != nil: // do not wait for the host: the broken link's data is lost anyway
				if !d.awaitNews(rank, proofTime) {
					report.Loss.Error = suspicion.Text
					d.Lose(*report.Loss)
				}
				return
			case d.awaitNews(rank, Grace):
				return
			case report.Reach != Mute:
				d.Revoke(suspicion)
			case d.Timeout() > 0 && clock.Elapsed() > d.Timeout(): // until then, the stopped rank may resume and report a Close
				d.Revoke(fault.New(fault.Timeout, rank, "after %v, rank %d (%s) %s (or raise %s), and its link has broken: %s",
					d.Timeout(), phrase.Rank(rank), d.Describe(rank), holdupTexts[stopped], phrase.Timeout, suspicion.Text))
			}
		}
	})
}

// Confirm calls Suspect and waits for the result. It returns the fault that the call should pass to Fail.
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

// AnySilent reports whether any of the ranks is stopped or unreachable.
func (d *Detector) AnySilent(ctx context.Context, ranks []int) bool {
	reports := d.askAll(ctx, d.byID(Waiting{For: ranks}).For)
	return slices.ContainsFunc(reports, func(r Report) bool { return r.Reach == Mute || r.Reach == Unreachable })
}

// OutVote picks the culprit of a mismatch between two ranks' calls. It asks a few other ranks what they called
// in the same round, and blames the rank whose call gets fewer votes.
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
