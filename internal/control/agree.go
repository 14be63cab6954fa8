package control

import (
	"context"
	"sync"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file connects a group's agreement to the network. The Plane answers other ranks' requests at any time,
// even outside Shrink. Agree sends this rank's own requests while the program waits for the outcome.

const (
	// lookForHeldEvery is the first interval at which endHeldCalls checks this rank's stalled calls.
	lookForHeldEvery = 50 * time.Millisecond
	// retryPause is how long a rank that has found no majority waits, before it tries the silent hosts again.
	retryPause = time.Second
)

// A lastProposal is kept after its group is closed, because the ranks that were left out may not have received it yet.
type lastProposal struct {
	*agreement.Proposal
	leftOut []int // their IDs
}

// A sharedAgreement is an agreement.State that any goroutine may use.
type sharedAgreement struct {
	mu      sync.Mutex
	state   agreement.State
	changed chan struct{}
	// asked is when each rank last sent this rank its agreement message, by wait.Now.
	asked map[int]time.Duration
	// wanted is when another rank last queried this rank while this rank was not in the agreement. It is 0 unless endHeldCalls is running.
	wanted time.Duration
}

func (a *sharedAgreement) wake() {
	select {
	case a.changed <- struct{}{}:
	default:
	}
}

func (a *sharedAgreement) latest() *agreement.Proposal {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.state.Latest()
}

// updateAgreement changes the state. It writes a new proposal to every member's link before another goroutine can see the change.
func (g *Group) updateAgreement(change func(*agreement.State)) {
	a := &g.agreement
	a.mu.Lock()
	defer a.mu.Unlock()
	before := a.state.Latest()
	if change(&a.state); a.state.Latest() != before {
		for _, l := range g.plane.allLinks() {
			g.passOn(l, a.state.Latest())
		}
		a.wake()
	}
}

func (g *Group) passOn(l *link, p *agreement.Proposal) {
	if g.has(l.peer) && p != nil {
		l.send(frame{Group: g.id, Proposal: p})
	}
}

// An agreementAnswer is a rank's reply: its agreement message, or Closed if it has closed the communicator without a decision.
type agreementAnswer struct {
	agreement.Message
	Closed bool
	// IsHeldUp says that the rank is blocked on a member in some other call, perhaps on the same stopped rank that Shrink waits for.
	IsHeldUp bool
}

func (p *Plane) answerAgreement(r request) (answer agreementAnswer) {
	p.mu.Lock()
	g, last := p.groups[r.Group], p.proposals[r.Group].Proposal
	p.mu.Unlock()
	if g == nil {
		return agreementAnswer{Message: agreement.Message{Latest: last}, Closed: last == nil || !last.Decided}
	}
	g.updateAgreement(func(s *agreement.State) {
		if from, isMember := g.rank(r.From); isMember && r.Message != nil {
			s.Hear(from, *r.Message)
			g.agreement.asked[from] = wait.Now()
		}
		if answer.Message, _ = s.Message(); !answer.Present && g.started.Load() {
			if g.agreement.wanted == 0 {
				p.spawn(g.endHeldCalls)
			}
			g.agreement.wanted = wait.Now()
		}
	})
	g.agreement.wake()
	for _, d := range p.waits.Awaiting(g.has) {
		if answer.IsHeldUp = true; r.Interrupts {
			d.Revoke(fault.New(fault.Timeout, fault.NoRank, "the call was still waiting when other ranks (%s) had waited in Shrink for %s; call Shrink too",
				p.Describe(r.From), config.Timeout))
		}
	}
	return answer
}

// endHeldCalls breaks a deadlock: other ranks wait in Shrink for this rank, while this rank waits for them on another communicator.
func (g *Group) endHeldCalls() {
	for began := wait.Now(); wire.Sleep(g.ctx, min(max(lookForHeldEvery, (wait.Now()-began)/4), answerTimeout)) == nil && g.isStillWanted(); {
		for _, d := range g.plane.waits.Awaiting(g.has) {
			if d == g.Failures {
				continue
			}
			for _, id := range d.RevokeIfHeldBy(g.ctx, g.Key()) { // they may be deadlocked too, and only a query starts their endHeldCalls
				if g.has(id) && id != g.plane.rank {
					_ = g.plane.ask(g.ctx, id, request{Purpose: forAgreement, Group: g.id}, answerTimeout, new(agreementAnswer)) // answer unused
				}
			}
		}
	}
}

func (g *Group) isStillWanted() (is bool) {
	g.updateAgreement(func(s *agreement.State) {
		own, _ := s.Message()
		if is = !own.Present && wait.Now()-g.agreement.wanted < 2*longestPause; !is {
			g.agreement.wanted = 0
		}
	})
	return is
}

// Terms are one rank's inputs to an agreement.
type Terms struct {
	Note string
	// Timeout bounds the wait for a stopped or absent rank, and the wait for a majority. Zero means no limit.
	Timeout time.Duration
	// Excluded are the ranks that the program says will not take part. They count as dead.
	Excluded []int
	// After is the failure that has led to a Shrink, if one has.
	After *failure.Shrink
	// Check returns an error if the wait must end. Woken gets a value when the result of Check may have changed.
	Check func() error
	Woken <-chan struct{}
}

// Agree takes part in the group's agreement and returns the decision, which may leave this rank out. After an error it may be called again.
func (g *Group) Agree(terms Terms) (*agreement.Proposal, error) {
	if terms.After != nil {
		terms.After.Group = g.Key()
		defer g.plane.waits.NoteShrink(*terms.After)()
	}
	ctx, cancel := context.WithCancel(g.ctx)
	v := &voter{Group: g, terms: terms, clock: wait.StartClock(), contacts: map[int]*contact{}, answers: make(chan exchange, maxExchanges)}
	defer func() {
		g.updateAgreement((*agreement.State).Leave)
		cancel()
		v.asking.Wait()
		v.clock.Stop()
	}()
	for pause := time.Duration(0); ; pause = retryPause {
		decision, noQuorum, err := v.vote(ctx, pause)
		switch {
		case noQuorum == nil:
			return decision, err
		case terms.Timeout > 0 && v.clock.Elapsed() >= terms.Timeout:
			return nil, noQuorumFault(noQuorum)
		case pause == 0:
			g.Failures.Log.Warn(g.Failures.Labels.Sprintf("Shrink has no majority, and keeps trying until %s has passed, because %v did not answer",
				config.Timeout, phrase.Ranks(noQuorum.Ranks(agreement.Silent))), zap.Duration("timeout", terms.Timeout))
		}
		g.updateAgreement((*agreement.State).Leave)
	}
}

// vote enters the agreement after a pause, and stays until there is a decision or no quorum.
func (v *voter) vote(ctx context.Context, pause time.Duration) (decision *agreement.Proposal, noQuorum agreement.Fates, err error) {
	surveyed := make(chan agreement.Fates, 1)
	v.asking.Go(func() {
		_ = wire.Sleep(ctx, pause) // survey checks the context
		surveyed <- v.survey(ctx)
	})
	for hasEntered := false; ; {
		var awaited []int
		var nextDue time.Duration
		ends := v.knownEnds()
		v.updateAgreement(func(s *agreement.State) {
			s.Learn(agreement.Dead, append(ends[agreement.Dead], v.terms.Excluded...)...)
			s.Learn(agreement.Ended, ends[agreement.Ended]...)
			decision, noQuorum = s.Outcome()
			awaited = s.Awaited()
			nextDue = v.askDue(ctx, awaited, s)
		})
		if decision != nil || noQuorum != nil && hasEntered {
			return decision, noQuorum, nil
		} else if err := v.terms.Check(); err != nil {
			return nil, nil, err
		}
		v.warn(awaited)
		// If the ranks linked to a dead rank died with it, only its own node can prove its death. So link to the next rank of this node.
		if rank, exists := v.nextOnNode(); exists && !v.plane.isLinked(v.idOf(rank)) && !v.plane.wasSuspended() {
			v.plane.watch(v.idOf(rank), 0)
		}
		select {
		case fates := <-surveyed:
			hasEntered = true
			v.updateAgreement(func(s *agreement.State) { s.Enter(v.terms.Note, fates) })
		case e := <-v.answers:
			v.updateAgreement(func(s *agreement.State) { v.conclude(e, s) })
		case <-v.agreement.changed:
		case <-v.terms.Woken:
		case <-time.After(min(nextDue, answerTimeout)):
		}
	}
}

// knownEnds lists the members that are proved to have ended, indexed by fate.
func (g *Group) knownEnds() (ranks [agreement.Dead + 1][]int) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	for id, fate := range g.plane.ends {
		if rank, isMember := g.rank(id); isMember {
			ranks[fate] = append(ranks[fate], rank)
		}
	}
	return ranks
}

func noQuorumFault(counted agreement.Fates) *fault.Fault {
	present, missing := counted.Ranks(agreement.Present), counted.Ranks(agreement.Silent, agreement.Ended)
	if len(present) > len(missing) {
		return fault.New(fault.Cut, fault.NoRank, "the ranks cannot agree on a majority, because several cannot reach each other; check the network")
	}
	return fault.New(fault.Cut, fault.NoRank, "there is no majority: only %d of the %d ranks that may be alive are here, and %s did not answer. "+
		"Those may have gone on alone, so this side must not; end this process, or check the network and call Shrink again",
		len(present), len(present)+len(missing), phrase.Ranks(missing))
}
