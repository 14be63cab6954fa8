package agreement

import "slices"

// A Fate is what has become of a rank, as far as another knows. A later one overrides an earlier.
type Fate uint8

// The fates.
const (
	Present Fate = iota // or not known to be otherwise
	Silent              // it was given up on, and may be alive
	Ended               // a witness says that it has ended, but what it last sent may not have come
	Dead                // it has ended or closed the communicator, and all that it had sent came before that news
)

// Fates has one for each rank.
type Fates []Fate

// Ranks lists the ranks that have one of some fates.
func (f Fates) Ranks(fates ...Fate) (ranks []int) {
	for rank, fate := range f {
		if slices.Contains(fates, fate) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (f Fates) count() (counts [Dead + 1]int) {
	for _, fate := range f {
		counts[fate]++
	}
	return counts
}

// knowsEndsOf reports whether f has the end of each rank that other has.
func (f Fates) knowsEndsOf(other Fates) bool {
	return !slices.ContainsFunc(other.Ranks(Ended, Dead), func(rank int) bool { return f[rank] < Ended })
}

// isQuorum reports whether the ranks that are present may decide. If none is silent, there is no other side.
func (f Fates) isQuorum() bool {
	n := f.count()
	return n[Present] > 0 && n[Silent] == 0 || n[Present] > n[Silent]+n[Ended]
}

// A Note is what a rank brought to the agreement. This package does not read it.
type Note struct {
	Rank int
	Text string
}

// A Proposal names the next communicator's ranks: those that are Present. It never changes once it is made.
type Proposal struct {
	Ballot  int // the latest that has repeated it
	Decided bool
	Fates   Fates
	// Notes has each text once, with the first rank that brought it.
	Notes []Note
}

// A Message is all that one rank tells another, both as a question and as an answer.
type Message struct {
	Present bool
	Ballot  int
	Note    string
	Fates   Fates
	Latest  *Proposal
	// NoQuorum is what the coordinator of Ballot has counted, if that was too few.
	NoQuorum Fates
}
