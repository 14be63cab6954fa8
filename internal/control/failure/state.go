package failure

import (
	"cmp"
	"slices"

	"github.com/hiercoll/hiercoll/internal/fault"
)

// A Step says what a Notice announces.
type Step uint8

// The steps.
const (
	Departed Step = iota // a rank has closed the communicator
	Proposed             // a call has failed, and this may be the cause
	Decided              // this is the cause
)

// A Notice is what a rank tells the members that it has links to. A receiver forwards the notice if it learns something from it.
type Notice struct {
	Step  Step
	Fault *fault.Fault
}

// A State is what one rank knows of a communicator's failures. Each method
// that changes it returns the notices to send. Hearing a notice twice does no harm.
type State struct {
	// Rank is this rank, and Size is the communicator's size.
	Rank, Size int

	gone       map[int]*fault.Fault // by rank
	firstDeath *fault.Fault
	departure  *fault.Fault // the earliest
	proposal   *fault.Fault // the first in the order of precedes, with the earliest round of any proposal
	choice     *fault.Fault // the cause that this rank has announced, if it is the deciding rank
	cause      *fault.Fault
	limit      *fault.Fault
}

// Limit is the fault with the earliest round, or nil. That round and later ones cannot finish.
func (s *State) Limit() *fault.Fault { return s.limit }

// Revoked reports whether a call is known to have failed, on any rank.
func (s *State) Revoked() bool { return s.proposal != nil }

// Cause is the error that all ranks report, or nil if that is not decided.
func (s *State) Cause() *fault.Fault { return s.cause }

// Gone says why a rank is no longer there, or is nil.
func (s *State) Gone(rank int) *fault.Fault { return s.gone[rank] }

// Propose reports that a call of this rank has failed with f. If another failure is known, only f's round counts.
func (s *State) Propose(f *fault.Fault) []Notice {
	if s.proposal != nil {
		return s.merge(s.proposal.At(f.Round))
	}
	own := *f
	own.Origin = s.Rank
	return s.merge(&own)
}

// Remove records the end of f.Rank and of all f.Ranks. It sends no notice of the end, because the control plane spreads that.
func (s *State) Remove(f *fault.Fault) []Notice {
	s.remove(f)
	return s.arbitrate(nil)
}

// Hear takes in another rank's notice, or this rank's own departure.
func (s *State) Hear(n Notice) (tell []Notice) {
	switch f := n.Fault; {
	case n.Step == Proposed:
		return s.merge(f)
	case n.Step == Decided && s.cause == nil:
		s.cause = f
		return append(s.merge(f), n)
	case n.Step == Departed:
		s.remove(f)
		// Forward only the earliest departure, or Close would take O(ranks²) messages. After a decided failure, later departures do not matter.
		isEarliest := s.departure == nil || cmp.Or(cmp.Compare(f.Round, s.departure.Round), cmp.Compare(f.Rank, s.departure.Rank)) < 0
		if isEarliest {
			s.departure = f
		}
		if isMoot := s.cause != nil && f.Round >= s.proposal.Round; !isMoot && (isEarliest || f.Rank == s.Rank) {
			tell = append(tell, n)
		}
	}
	return s.arbitrate(tell)
}

// Settle decides the cause without the deciding rank, by taking the best proposal. It is called when the Grace period is over.
func (s *State) Settle() []Notice {
	if s.proposal == nil || s.cause != nil {
		return nil
	}
	s.cause = cmp.Or(s.choice, s.proposal)
	return []Notice{{Decided, s.cause}}
}

// News returns the notices that bring the peer of a new link up to date.
func (s *State) News() []Notice {
	all := []Notice{{Proposed, s.proposal}, {Decided, cmp.Or(s.cause, s.choice)}, {Departed, s.departure}, {Departed, s.gone[s.Rank]}}
	return slices.DeleteFunc(all, func(n Notice) bool { return n.Fault == nil || n.Step == Departed && n.Fault.Kind != fault.Left })
}

func (s *State) remove(f *fault.Fault) {
	if s.gone == nil {
		s.gone = map[int]*fault.Fault{}
	}
	for _, rank := range append([]int{f.Rank}, f.Ranks...) {
		if known := s.gone[rank]; known != nil {
			continue
		}
		s.gone[rank] = f
		if s.firstDeath == nil && f.Kind != fault.Left {
			s.firstDeath = f
		}
	}
	s.lowerLimit(f)
}

func (s *State) lowerLimit(f *fault.Fault) {
	if s.limit == nil || f.Round < s.limit.Round {
		s.limit = f
	}
}

// merge takes in a proposal.
func (s *State) merge(f *fault.Fault) (tell []Notice) {
	merged := f
	switch known := s.proposal; {
	case known == nil:
	case s.cause == nil && precedes(f, known) && (f.Rank != known.Rank || !slices.Equal(f.Text, known.Text)): // many ranks propose one death
		merged = f.At(min(f.Round, known.Round))
	case f.Round < known.Round:
		merged = known.At(f.Round)
	default:
		return nil
	}
	s.proposal = merged
	s.lowerLimit(merged)
	return s.arbitrate([]Notice{{Proposed, merged}})
}

// arbitrate chooses the cause, if this is the lowest remaining rank. The choice is final only when another rank echoes it: if this
// rank was stopped, the others have settled on a cause without it, and their notice arrives before the echo.
func (s *State) arbitrate(tell []Notice) []Notice {
	switch {
	case s.proposal == nil || s.cause != nil || s.gone[s.Rank] != nil:
		return tell
	case len(s.gone) == s.Size-1: // there is nobody else
		return append(tell, s.Settle()...)
	case s.choice != nil || slices.Contains(s.proposal.Ranks, s.Rank):
		return tell
	}
	for rank := range s.Rank {
		if s.gone[rank] == nil {
			return tell
		}
	}
	s.choice = s.proposal
	return append(tell, Notice{Decided, s.choice})
}

// precedes orders proposals, so that a likely cause comes before a fault that may be its effect.
func precedes(a, b *fault.Fault) bool {
	order := map[fault.Kind]int{fault.Died: 1, fault.Cut: 2, fault.Lost: 3, fault.Timeout: 4, fault.Left: 5}
	return cmp.Or(cmp.Compare(order[a.Kind], order[b.Kind]), cmp.Compare(a.Origin, b.Origin)) < 0
}
