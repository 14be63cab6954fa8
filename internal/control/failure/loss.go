package failure

import (
	"math"
	"slices"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// A LossKind says what the job has lost.
type LossKind uint8

// The kinds of loss.
const (
	ProcessDied LossKind = iota // Rank's process ended without closing its world
	HostDown                    // Rank's host answers nobody
	LinkCut                     // Rank's host and Observer's do not reach each other, but a third reaches both
	CutOff                      // Observer's host reaches no other
	Tampered                    // what Observer got from Rank over TLS had been changed
)

// A Loss is the failure of a process, a host or a link. It names ranks by their IDs. A death applies to all of the rank's communicators
// at once. Each communicator gives up on a silent host separately, since their timeouts may differ.
type Loss struct {
	Kind           LossKind
	Rank, Observer int
	// Error is what Observer's connection to Rank ended with.
	Error phrase.Phrase
}

// A Testimony is the result of asking a witness, a rank on a third host, to probe a silent host.
type Testimony struct {
	// Witness says whether the witness answered. Reached says whether it could reach the silent host.
	Witness Reach
	Reached bool
}

// Classify says why a host is silent. With no witness, a cut link cannot be told from a dead host, and counts as HostDown.
func Classify(testimonies []Testimony) LossKind {
	unreachable := 0
	for _, t := range testimonies {
		if t.Witness == Answered && t.Reached {
			return LinkCut
		} else if t.Witness == Unreachable {
			unreachable++
		}
	}
	if unreachable > 0 && unreachable == len(testimonies) {
		return CutOff
	}
	return HostDown
}

// unknownRound is the round of a rank's end until withRound sets the first round that the rank cannot finish.
const unknownRound = math.MaxUint64

const checkNetwork = "check the network and its firewalls, choose another with HIER_IFACE, or raise HIER_HOST_TIMEOUT"

// faultOf turns a loss into this communicator's fault, or nil if no member is affected. Every observer names the same
// culprit: the lowest rank on the lost host. For a cut link, it is the higher of the two hosts' lowest ranks.
func (d *Detector) faultOf(l Loss) *fault.Fault {
	there, here := d.ranksOnHostOf(l.Rank), d.ranksOnHostOf(l.Observer)
	if l.Kind == HostDown && d.network.NodeOf(l.Rank) == d.network.NodeOf(d.Members[d.Rank]) {
		l.Kind, here = CutOff, there
	}
	switch rank, isMember := d.rankOf[l.Rank]; {
	case l.Kind == ProcessDied && isMember:
		return fault.New(fault.Died, rank, "its process (%s) ended without closing the communicator; "+
			"see its output, or the kernel's log if it was killed", d.Describe(rank)).At(unknownRound)
	case l.Kind == HostDown && len(there) > 0:
		f := fault.New(fault.Lost, there[0], "its host stopped answering (%s): %s; %s", d.describeHost(there), l.Error, checkNetwork)
		f.Ranks = there
		return f
	case l.Kind == Tampered && isMember && slices.Contains(d.Members, l.Observer):
		return d.TamperedLink(rank, d.rankOf[l.Observer], phrase.Errorf("%v", l.Error))
	case l.Kind == CutOff && len(here) > 0 && len(here) < len(d.Members):
		return fault.New(fault.Cut, here[0], "its host (%s) is cut off from the others: %s; %s", d.describeHost(here), l.Error, checkNetwork)
	case l.Kind == LinkCut && len(here) > 0 && len(there) > 0:
		if here[0] > there[0] {
			here, there = there, here
		}
		return fault.New(fault.Cut, there[0], "the link between two hosts is cut, though both answer a third: (%s) and (%s): %s; %s",
			d.describeHost(here), d.describeHost(there), l.Error, checkNetwork)
	}
	return nil
}

// TamperedLink is the fault of an encrypted link whose data has been changed.
func (d *Detector) TamperedLink(from, to int, err error) *fault.Fault {
	return fault.New(fault.Cut, from, "on the link from rank %d (%s) to rank %d (%s), %w; the network is faulty, or someone alters its packets",
		phrase.Rank(from), d.Describe(from), phrase.Rank(to), d.Describe(to), err)
}

func (d *Detector) ranksOnHostOf(id int) (ranks []int) {
	for rank, member := range d.Members {
		if d.network.NodeOf(member) == d.network.NodeOf(id) {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

func (d *Detector) describeHost(ranks []int) phrase.Phrase {
	return phrase.Of("%s, %s", phrase.Ranks(ranks), d.Describe(ranks[0]))
}

// ended returns the fault for a rank that has gone without this rank learning why.
func (d *Detector) ended(rank int) *fault.Fault {
	return fault.New(fault.Left, rank, "its process (%s) ended, or closed the communicator, before this call was done; "+
		"see its output, or if it still runs, check the firewall", d.Describe(rank)).At(unknownRound)
}
