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
	// Most updates arrive without a query. A rank is queried again after a pause that starts at pausePerRank times the group's size
	// and doubles. It grows with the size because the coordinator must answer every rank.
	pausePerRank = 5 * time.Millisecond
	longestPause = 10 * time.Second
	// leastPatience is the least time to answer for a rank that is first queried after the timeout has passed, such as a new coordinator.
	leastPatience = 3 * answerTimeout
)

// A voter is the state of one call of Agree. It queries the ranks that the agreement awaits, and decides when to give up on them.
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

// A contact is the history of the exchanges with one rank. Its times are read from voter.clock.
type contact struct {
	isOpen                                bool
	version                               int // of the last message that it was sent
	firstAsked, firstRefused, lastPresent time.Duration
	next, pause                           time.Duration
	lastHostAnswer, lastHostSilence       time.Duration
	// A rank that is blocked in another call is not to blame for its absence. At the timeout that call is failed, and the timeout restarts.
	wasHeldUp, isInterrupted bool
}

// An exchange is the result of sending a rank one agreement message.
type exchange struct {
	rank   int
	reach  failure.Reach
	answer agreementAnswer
	// wasRefused says that only this rank may be out of reach, and not its whole host.
	wasRefused bool
}

// lostHosts maps each other node that is at either end of a network loss to the ID of one of its ranks.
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

// survey probes the lost hosts again, since they may be back, or be lost only to some ranks. Ranks on unreachable hosts are Silent.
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

// askDue queries each awaited rank that lacks this rank's latest message, or whose pause is over.
// It returns the time until the next query is due.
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
	if asked, hasAsked := v.agreement.asked[e.rank]; hasAsked { // a rank that has reported is not queried, so its own queries show that it is present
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
		if now-c.firstAsked > config.WarnAfter(v.terms.Timeout) { // link to it, so it learns if it is left out even if its neighbours died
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

// judgeSilence marks a rank Silent if its host is lost or past the host timeout, or if it is presumed to have ended together with others.
func (v *voter) judgeSilence(e exchange, s *agreement.State) {
	c, id, now := v.contacts[e.rank], v.idOf(e.rank), v.clock.Elapsed()
	own, _ := s.Message()
	_, isLost := v.lostHosts()[v.plane.Peer(id).Node]
	switch limit := v.Failures.HostLimitUnder(v.terms.Timeout); {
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

// hasRunOut reports whether the rank's deadline has passed. It also schedules the next query for no later than the deadline.
func (c *contact) hasRunOut(now, timeout time.Duration) bool {
	deadline := max(c.lastPresent+timeout, max(c.firstAsked, c.lastHostSilence)+min(timeout, leastPatience))
	c.next = min(c.next, deadline)
	if now >= deadline && c.wasHeldUp && !c.isInterrupted {
		c.isInterrupted, c.lastPresent = true, now+failure.Grace // allow time for the interrupted call to fail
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
