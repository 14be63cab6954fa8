package control

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// maxExchanges bounds the connections that a voter has open.
	maxExchanges = 32
	// Most news comes unasked. A rank is asked again after a pause that doubles, and that begins at pausePerRank
	// times the group's size: the coordinator answers all, so each rank's turn comes later in a larger group.
	pausePerRank = 5 * time.Millisecond
	longestPause = 10 * time.Second
	// leastPatience is for a rank that is first asked when the timeout has passed already, as a new coordinator may be.
	leastPatience = 3 * answerTimeout
)

// A voter is one call of Agree. It asks the ranks that the agreement awaits, and judges their silence.
type voter struct {
	*Group
	terms     Terms
	clock     *wait.Clock
	contacts  map[int]*contact // by rank
	answers   chan exchange
	asking    sync.WaitGroup
	open      int // exchanges
	hasWarned bool
}

// A contact is the history of the exchanges with one rank. Its times are the voter's clock's.
type contact struct {
	isOpen                                bool
	version                               int // of the last message that it was sent
	firstAsked, firstRefused, lastPresent time.Duration
	next, pause                           time.Duration
	lastHostAnswer, lastHostSilence       time.Duration
	// A rank that was held up in another call is not to blame for its absence. At the timeout that call is ended, and its time starts anew.
	wasHeldUp, isInterrupted bool
}

// An exchange is what came of sending a rank a message.
type exchange struct {
	rank   int
	reach  failure.Reach
	answer agreementAnswer
	// wasRefused says that only this rank may be out of reach, and not its whole host.
	wasRefused bool
}

// lostHosts has the ID of a rank for each node at either end of a loss of the network.
func (v *voter) lostHosts() map[int]int {
	hosts := map[int]int{}
	for _, loss := range v.networkLosses() {
		for _, id := range []int{loss.Rank, loss.Observer} {
			if loss.Kind != failure.Tampered && !v.plane.isLocal(id) {
				hosts[v.plane.Peer(id).Node] = id
			}
		}
	}
	return hosts
}

// survey tries the hosts that were given up on, since they may be back, or be lost only to some ranks.
func (v *voter) survey(ctx context.Context) agreement.Fates {
	fates := make(agreement.Fates, len(v.Failures.Members))
	var probing sync.WaitGroup
	for _, id := range v.lostHosts() {
		probing.Go(func() {
			if reach, _ := v.plane.probe(ctx, id, probeTimeout); reach == failure.Unreachable {
				for _, rank := range v.ranksOnHostOf(id) {
					fates[rank] = agreement.Silent
				}
			}
		})
	}
	probing.Wait()
	return fates
}

// askDue starts an exchange with each awaited rank that has not had this one's latest message, or not lately.
// It returns the time until the next is due.
func (v *voter) askDue(ctx context.Context, awaited []int, s *agreement.State) (nextDue time.Duration) {
	message, version := s.Message()
	now, firstPause := v.clock.Elapsed(), min(pausePerRank*time.Duration(len(message.Fates)), longestPause)
	nextDue = longestPause
	for _, rank := range awaited {
		if v.open == maxExchanges {
			break
		}
		c := v.contacts[rank]
		if c == nil {
			c = &contact{version: -1, firstAsked: now, lastHostAnswer: now}
			v.contacts[rank] = c
		}
		if c.isOpen {
			continue
		} else if c.version == version && now < c.next {
			nextDue = min(nextDue, c.next-now)
			continue
		}
		if c.pause = min(2*c.pause, max(firstPause, answerTimeout)); c.version != version {
			c.pause = firstPause
		}
		c.isOpen, c.version = true, version
		v.open++
		question := request{Purpose: forAgreement, Group: v.id, Message: &message, Interrupts: c.isInterrupted}
		v.asking.Go(func() {
			e := exchange{rank: rank}
			var err error
			e.reach, err = v.plane.query(ctx, v.idOf(rank), question, answerTimeout+2*firstPause, probeTimeout, &e.answer)
			e.wasRefused = isRefusal(err)
			v.answers <- e
		})
	}
	return nextDue
}

// conclude gives the agreement a rank's answer, or else what its silence means. It runs under the agreement's lock.
func (v *voter) conclude(e exchange, s *agreement.State) {
	c, now := v.contacts[e.rank], v.clock.Elapsed()
	v.open--
	c.isOpen, c.next = false, now+c.pause
	if asked, hasAsked := v.agreement.asked[e.rank]; hasAsked { // a rank that has reported is not asked, but keeps asking
		c.lastPresent = max(c.lastPresent, now-(wait.Now()-asked))
	}
	switch e.reach {
	case failure.Answered:
		c.lastHostAnswer, c.firstRefused = now, 0
		if e.answer.Closed {
			s.HearOf(e.rank, e.answer.Latest)
			s.Learn(agreement.Dead, e.rank)
			return
		}
		if s.Hear(e.rank, e.answer.Message); e.answer.Present {
			c.lastPresent = now
			return
		}
		c.wasHeldUp = c.wasHeldUp || e.answer.IsHeldUp
		if now-c.firstAsked > config.WarnAfter(v.terms.Timeout) { // it must hear if it is left out, even if its neighbours have died
			v.plane.watch(v.idOf(e.rank), 0)
		}
	case failure.Mute:
		c.lastHostAnswer, c.firstRefused = now, 0
	default:
		c.lastHostSilence = now
		v.judgeSilence(e, s)
		return
	}
	if v.terms.Timeout > 0 && slices.Contains(s.Awaited(), e.rank) && c.hasRunOut(now, v.terms.Timeout) {
		s.Learn(agreement.Silent, e.rank)
	}
}

// judgeSilence gives up on a rank whose host has had its time, or that is presumed to have ended together with others.
func (v *voter) judgeSilence(e exchange, s *agreement.State) {
	c, id, now := v.contacts[e.rank], v.idOf(e.rank), v.clock.Elapsed()
	own, _ := s.Message()
	_, isLost := v.lostHosts()[v.plane.Peer(id).Node]
	switch limit := config.HostLimit(v.Failures.HostTimeout, v.terms.Timeout); {
	case v.plane.isKnownEnded(id):
	case e.reach == failure.Ended && len(own.Fates.Ranks(agreement.Ended, agreement.Dead)) > 0:
		if c.firstRefused = cmp.Or(c.firstRefused, now); now-c.firstRefused > failure.Grace { // the proof may be on its way
			s.Learn(agreement.Silent, e.rank)
		}
	case isLost || limit > 0 && now-max(c.lastHostAnswer, c.lastPresent) >= limit:
		if s.Learn(agreement.Silent, e.rank); e.reach == failure.Unreachable && !e.wasRefused {
			s.Learn(agreement.Silent, v.ranksOnHostOf(id)...)
		}
	}
}

// hasRunOut reports whether the rank has had all its time. If not, it is asked again by the end of that.
func (c *contact) hasRunOut(now, timeout time.Duration) bool {
	deadline := max(c.lastPresent+timeout, max(c.firstAsked, c.lastHostSilence)+min(timeout, leastPatience))
	c.next = min(c.next, deadline)
	if now >= deadline && c.wasHeldUp && !c.isInterrupted {
		c.isInterrupted, c.lastPresent = true, now+failure.Grace // the call's end may take so long
		return false
	}
	return now >= deadline
}

// warn names the awaited ranks that are not taking part, once the wait is long.
func (v *voter) warn(awaited []int) {
	now := v.clock.Elapsed()
	if v.hasWarned || now <= config.WarnAfter(v.terms.Timeout) {
		return
	}
	missing := slices.DeleteFunc(awaited, func(rank int) bool {
		c := v.contacts[rank]
		return c == nil || c.lastPresent > 0 && now-c.lastPresent < leastPatience || c.lastPresent == 0 && now-c.firstAsked < answerTimeout
	})
	if v.hasWarned = len(missing) > 0; v.hasWarned {
		v.Failures.Log.Warn(v.Failures.Labels.Sprintf("Shrink is still waiting for %v (%s)", phrase.Ranks(missing), v.Failures.Describe(missing[0])),
			zap.Duration("waited", now.Round(time.Millisecond)), zap.Duration("timeout", v.terms.Timeout))
	}
}
