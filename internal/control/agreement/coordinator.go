package agreement

import (
	"maps"
	"slices"
)

// A report is what a rank tells the coordinator: its note, and the ranks that it considers Silent.
type report struct {
	note   string
	silent []int
}

// collect records a message of the ballot that this rank coordinates, as a report or as a confirmation.
func (s *State) collect(from int, m Message) {
	if s.reports == nil {
		s.reports, s.confirmed = map[int]report{}, map[int]bool{}
	}
	if m.Present && s.voters == nil {
		s.reports[from] = report{m.Note, m.Fates.Ranks(Silent)}
	}
	if m.Latest != nil && m.Latest.Ballot == s.own.Ballot && m.Fates.knowsEndsOf(s.own.Fates) {
		s.confirmed[from] = true
	}
}

// unheard lists the ranks whose report, or confirmation, is missing.
func (s *State) unheard() []int {
	return slices.DeleteFunc(s.own.Fates.Ranks(Present), func(rank int) bool {
		if s.voters != nil {
			return rank == s.rank || s.confirmed[rank] || s.voters[rank] != Present
		}
		_, hasReported := s.reports[rank]
		return rank == s.rank || hasReported
	})
}

func (s *State) propose() {
	s.voters = s.chooseVoters()
	if !s.voters.isQuorum() {
		s.fail(s.voters)
		return
	}
	p := Proposal{Fates: s.voters, Notes: s.notes()}
	if s.own.Latest != nil {
		p = *s.own.Latest
	}
	p.Ballot = s.own.Ballot
	s.hearOf(&p)
}

// chooseVoters picks a set of ranks that can all reach each other. While any voter considers another Silent,
// it drops the rank that the most voters consider Silent. On a tie it drops the higher rank.
func (s *State) chooseVoters() Fates {
	voters, accusers := slices.Clone(s.own.Fates), make([]int, len(s.own.Fates))
	accuse := func(accuser, change int) {
		for _, rank := range s.reports[accuser].silent {
			accusers[rank] += change
		}
	}
	for _, rank := range voters.Ranks(Present) {
		accuse(rank, +1)
	}
	for {
		worst := s.rank
		for rank, fate := range voters {
			if fate == Present && accusers[rank] >= accusers[worst] {
				worst = rank
			}
		}
		if accusers[worst] == 0 {
			return voters
		}
		voters[worst] = Silent
		accuse(worst, -1)
		accusers[worst] = 0
	}
}

func (s *State) notes() []Note {
	first := map[string]Note{}
	for _, rank := range slices.Backward(s.voters.Ranks(Present)) {
		text := s.reports[rank].note
		if rank == s.rank {
			text = s.own.Note
		}
		first[text] = Note{rank, text}
	}
	return slices.SortedFunc(maps.Values(first), func(a, b Note) int { return a.Rank - b.Rank })
}

func (s *State) decide() {
	counted := slices.Clone(s.voters)
	for rank, fate := range s.own.Fates {
		if fate >= Ended || !s.confirmed[rank] {
			counted[rank] = max(counted[rank], fate)
		}
	}
	if !counted.isQuorum() {
		s.fail(counted)
		return
	}
	decision := *s.own.Latest
	decision.Decided = true
	s.hearOf(&decision)
}
