package agreement

import "slices"

// A Fate is what one rank knows of another's state. A higher value overrides a lower.
type Fate uint8

// The fates.
const (
	Present Fate = iota // or not known to be otherwise
	Silent              // it did not answer in time, and may be alive
	Ended               // a third party says that it has ended, but its last messages may still be in flight
	Dead                // it has ended or closed the communicator, and all its messages have arrived
)

// Fates holds a Fate for each rank.
type Fates []Fate

// Ranks lists the ranks that have any of the given fates.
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

// knowsEndsOf reports whether every rank that is Ended or Dead in other is also Ended or Dead in f.
func (f Fates) knowsEndsOf(other Fates) bool {
	return !slices.ContainsFunc(other.Ranks(Ended, Dead), func(rank int) bool { return f[rank] < Ended })
}

// isQuorum reports whether the Present ranks may decide. If no rank is Silent there is no partition, so they need no majority.
func (f Fates) isQuorum() bool {
	n := f.count()
	return n[Present] > 0 && n[Silent] == 0 || n[Present] > n[Silent]+n[Ended]
}

// A Note is a rank's input to the agreement. This package does not interpret the text.
type Note struct {
	Rank int
	Text string
}

// A Proposal names the next communicator's ranks: those that are Present. It never changes once it is made.
type Proposal struct {
	Ballot  int // the latest ballot that has proposed it
	Decided bool
	Fates   Fates
	// Notes has each distinct text once, with the lowest rank that gave it.
	Notes []Note
}

// A Message is all that one rank tells another, both as a question and as an answer.
type Message struct {
	Present bool
	Ballot  int
	Note    string
	Fates   Fates
	Latest  *Proposal
	// NoQuorum holds the fates that the coordinator of Ballot counted, if they were no quorum.
	NoQuorum Fates
}
