package agreement

import "slices"

// maxTurns bounds how often a rank skips each coordinator. With several links cut, the ballots could otherwise rotate for ever.
const maxTurns = 4

// A State is one rank's part in an agreement. Until Start it only keeps the proposals that it hears of.
type State struct {
	rank       int
	own        Message
	hasEntered bool
	passedOver int
	noQuorum   Fates // why this rank has failed, if it has
	version    int

	// The coordinator's records of its current ballot.
	reports   map[int]report
	voters    Fates // set with its proposal
	confirmed map[int]bool
}

// Start sets this rank's number and the communicator's size.
func (s *State) Start(rank, size int) { s.rank, s.own.Fates = rank, make(Fates, size) }

// Message returns the message to send to other ranks, and a version that changes whenever the message does.
func (s *State) Message() (m Message, version int) { return s.own, s.version }

// Latest is the latest proposal that this rank knows. When it changes, the caller must forward it before sending anything else.
func (s *State) Latest() *Proposal { return s.own.Latest }

// Outcome returns the decision, or else the fates that showed there is no quorum. Both are nil while the agreement is open.
func (s *State) Outcome() (decision *Proposal, noQuorum Fates) {
	if s.isDecided() {
		return s.own.Latest, nil
	}
	return nil, s.noQuorum
}

func (s *State) isDecided() bool  { return s.own.Latest != nil && s.own.Latest.Decided }
func (s *State) isOpen() bool     { return s.own.Present && s.noQuorum == nil && !s.isDecided() }
func (s *State) coordinator() int { return s.own.Ballot % len(s.own.Fates) }

// Enter makes this rank take part, with the fates that it already knows.
// If the rank has entered before, it moves to the next ballot and forgets which ranks it had found Silent.
func (s *State) Enter(note string, fates Fates) {
	if s.hasEntered {
		s.follow(s.own.Ballot + 1)
	}
	fates = slices.Clone(fates)
	for _, rank := range s.own.Fates.Ranks(Ended, Dead) {
		fates[rank] = s.own.Fates[rank]
	}
	fates[s.rank] = Present
	s.own.Present, s.own.Note, s.own.Fates, s.noQuorum = true, note, fates, nil
	s.hasEntered, s.passedOver = true, 0
	s.version++
	s.advance()
}

// Leave makes this rank absent again.
func (s *State) Leave() {
	s.own.Present = false
	s.version++
}

// Learn records the fate of some ranks.
func (s *State) Learn(fate Fate, ranks ...int) {
	s.learn(fate, ranks...)
	s.advance()
}

func (s *State) learn(fate Fate, ranks ...int) {
	isNew := func(rank int) bool { return rank != s.rank && fate > s.own.Fates[rank] }
	if !slices.ContainsFunc(ranks, isNew) {
		return
	}
	s.own.Fates = slices.Clone(s.own.Fates) // earlier messages share the old slice
	for _, rank := range ranks {
		if !isNew(rank) {
			continue
		}
		if fate >= Ended && s.own.Fates[rank] < Ended { // the voters must confirm again, knowing of this end
			clear(s.confirmed)
		}
		s.own.Fates[rank] = fate
	}
	s.version++
}

// HearOf takes in a proposal that another rank has passed on.
func (s *State) HearOf(from int, p *Proposal) {
	s.hearFrom(from, p)
	s.advance()
}

// hearFrom treats a decision from an ended rank as only a proposal, because the other ranks may be deciding again without that rank.
func (s *State) hearFrom(from int, p *Proposal) {
	if p != nil && p.Decided && from < len(s.own.Fates) && s.own.Fates[from] >= Ended {
		undecided := *p
		undecided.Decided, p = false, &undecided
	}
	s.hearOf(p)
}

func (s *State) hearOf(p *Proposal) {
	if known := s.own.Latest; p != nil && !s.isDecided() && (known == nil || p.Decided || p.Ballot > known.Ballot) {
		s.own.Latest = p
		s.version++
		s.follow(p.Ballot)
	}
}

// Hear takes in another rank's message.
func (s *State) Hear(from int, m Message) {
	s.hearFrom(from, m.Latest)
	s.learn(Dead, m.Fates.Ranks(Dead)...)
	s.learn(Ended, m.Fates.Ranks(Ended)...)
	s.follow(m.Ballot)
	switch {
	case m.Ballot < s.own.Ballot:
	case m.NoQuorum != nil && m.NoQuorum[s.rank] == Present && s.isOpen():
		s.noQuorum = m.NoQuorum
	case m.NoQuorum != nil: // the coordinator's count left this rank out, so the next ballot may succeed
		s.passedOver++
		s.follow(s.own.Ballot + 1)
	case s.coordinator() == s.rank && s.isOpen(): // reports from before Enter could be stale by then
		s.collect(from, m)
	}
	s.advance()
}

// follow moves to a ballot if it is a later one.
func (s *State) follow(ballot int) {
	if ballot > s.own.Ballot {
		s.own.Ballot, s.own.NoQuorum, s.reports, s.voters, s.confirmed = ballot, nil, nil, nil, nil
		s.version++
	}
}

// Awaited lists the ranks that this rank must keep querying, until they give the answer that it needs or are no longer Present.
func (s *State) Awaited() (ranks []int) {
	if !s.isOpen() {
		return nil
	}
	if s.coordinator() == s.rank {
		return s.unheard()
	}
	// If one coordinator was silent, the next may be too. Query one more rank for each Silent one, so that their timeouts overlap.
	fates, wanted := s.own.Fates, 1+s.own.Fates.count()[Silent]
	for rank := s.coordinator(); rank != s.rank && len(ranks) < wanted; rank = (rank + 1) % len(fates) {
		if fates[rank] == Present {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// advance takes the steps that are due.
func (s *State) advance() {
	if !s.isOpen() {
		return
	}
	for s.own.Fates[s.coordinator()] != Present {
		if s.own.Fates[s.coordinator()] == Silent {
			s.passedOver++
		}
		s.follow(s.own.Ballot + 1)
	}
	if n := s.own.Fates.count(); n[Present] <= n[Silent] || s.passedOver > maxTurns*len(s.own.Fates) {
		s.fail(s.own.Fates)
	}
	for s.isOpen() && s.coordinator() == s.rank && len(s.unheard()) == 0 {
		if s.voters == nil {
			s.propose()
		} else {
			s.decide()
		}
	}
}

func (s *State) fail(counted Fates) {
	s.noQuorum = counted
	if s.coordinator() == s.rank {
		s.own.NoQuorum = counted
		s.version++
	}
}
