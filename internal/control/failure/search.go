package failure

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
)

// This file names ranks by their IDs, since a rank may be held up on another communicator.

// maxDetour bounds the ranks that a search asks only in case one of them is stopped.
const maxDetour = 64

// A Reach says whether a rank answered a query, and if not, why.
type Reach uint8

// The reaches.
const (
	Answered    Reach = iota
	Mute              // its host answers, and the process does not
	Ended             // the process has ended; see control.Plane.hasEnded for what shows that
	Unreachable       // its host does not answer, or a firewall refuses on its behalf
)

// A Report is a rank's answer to "what are you waiting for?", asked about one communicator.
type Report struct {
	Reach Reach
	// Loss says what has become of an Unreachable rank.
	Loss *Loss `json:"-"`
	// Closed says that the rank has closed the communicator, or called Shrink. Otherwise Started is the last round that it began on it.
	Closed  bool
	Started uint64
	// InCall says that the rank is in a collective on the communicator, perhaps running a callback of the program between two rounds.
	InCall bool
	Waits  []Waiting
	// Shrinks are the communicators that the rank is shrinking after a failure.
	Shrinks []Shrink `json:",omitempty"`
	// SawOutage says that data to or from the rank may still be held up by a silent host: see NoteOutage.
	SawOutage bool `json:",omitempty"`
}

// Lasting is the Idle of a wait of unknown length. A search always treats such a wait as long.
const Lasting = time.Duration(math.MaxInt64)

// A Waiting is one operation that makes no progress.
type Waiting struct {
	For  []int
	Idle time.Duration
	// Round and Call are set only for a collective of the communicator in question.
	Round uint64
	Call  call.Signature
}

// A holdup is a way in which a rank can delay an operation. A search blames the lowest value that it finds.
type holdup uint8

const (
	unreachable holdup = iota
	ended
	stopped
	absent  // it has not made the call, and is not itself held up
	blocked // it has not made the call, and waits for something that in turn waits for the call
	slow    // it has made the call, and waits for nobody, or for itself
	numHoldups
)

// findings are the ranks that a search has found, for each holdup.
type findings struct {
	ranks     [numHoldups][]int
	loss      *Loss       // of the first unreachable rank
	from      map[int]int // who waits for each rank that was asked
	edges     []edge      // the long waits
	sawOutage bool        // some rank's report had SawOutage
}

// An edge is one rank's wait for another.
type edge struct {
	from, to int
	round    uint64 // 0 unless it is a collective of the communicator in question
}

// search follows the chain of waits from this rank's operation, until it reaches ranks that wait for nobody
// or do not answer. So it names the real culprit, and not a leader that only waits for the culprit.
//
// A short wait, such as a goroutine's receive of heartbeats, does not excuse a rank that has not made the call.
// The search follows short waits last, and only to look for ranks that do not answer. It treats this rank's
// other waits in the same way, since they may delay the operation indirectly.
func search(self int, own Waiting, others []Waiting, ask func(ranks []int) []Report) findings {
	s := searcher{ask: ask, lasting: own.Idle / 4, findings: findings{from: map[int]int{self: self}}}
	for _, w := range others {
		s.recent = append(s.recent, edgesOf(self, w)...)
	}
	next := edgesOf(self, own)
	for len(next) > 0 && s.first() > absent {
		s.edges = append(s.edges, next...)
		next = s.visit(next, true)
	}
	for asked := 0; len(s.recent) > 0 && asked < maxDetour && s.first() > stopped; asked += len(next) {
		next, s.recent = s.recent[:min(len(s.recent), maxDetour)], nil
		s.visit(next, false)
	}
	return s.findings
}

type searcher struct {
	findings
	ask     func(ranks []int) []Report
	lasting time.Duration // the least idle time of a long wait
	recent  []edge        // the short waits, which are followed last
}

func edgesOf(rank int, w Waiting) (edges []edge) {
	for _, awaited := range w.For {
		edges = append(edges, edge{rank, awaited, w.Round})
	}
	return edges
}

// first returns the lowest holdup that was found, or numHoldups if there is none.
func (f *findings) first() (found holdup) {
	for found < numHoldups && len(f.ranks[found]) == 0 {
		found++
	}
	return found
}

// visit queries the ranks that the edges point to, and returns those ranks' long waits.
// Unless mayBlame is set, it looks only for ranks that do not answer.
func (s *searcher) visit(edges []edge, mayBlame bool) (next []edge) {
	var ranks []int
	var fresh []edge
	for _, e := range edges {
		if _, seen := s.from[e.to]; !seen {
			s.from[e.to], ranks, fresh = e.from, append(ranks, e.to), append(fresh, e)
		}
	}
	for i, report := range s.ask(ranks) {
		rank, round := fresh[i].to, fresh[i].round
		isHeldUp, waitsForItself, hasBegun := false, false, report.InCall || round > 0 && report.Started >= round
		for _, w := range report.Waits {
			hasBegun = hasBegun || round > 0 && w.Round > 0
			if mayBlame && (w.Round > 0 || w.Idle >= s.lasting) {
				isHeldUp, next = true, append(next, edgesOf(rank, w)...)
				waitsForItself = waitsForItself || slices.Contains(w.For, rank) // as when it waits for its GPU
			} else {
				s.recent = append(s.recent, edgesOf(rank, w)...)
			}
		}
		found := numHoldups
		s.sawOutage = s.sawOutage || report.SawOutage
		switch {
		case report.Reach == Unreachable:
			found, s.loss = unreachable, cmp.Or(s.loss, report.Loss)
		case report.Reach == Ended:
			found = ended
		case report.Reach == Mute:
			found = stopped
		case !mayBlame:
		case hasBegun && (!isHeldUp || waitsForItself):
			found = slow
		case !isHeldUp:
			found = absent
		case round > 0 && !hasBegun:
			found = blocked
		}
		if found != numHoldups {
			s.ranks[found] = append(s.ranks[found], rank)
		}
	}
	return next
}
