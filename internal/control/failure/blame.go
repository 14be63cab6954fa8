package failure

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// inquire finds, in the background, which rank holds an operation up. It then calls report with the timeout fault and the
// reason for the wait. The fault is nil if a network outage explains the wait.
func (d *Detector) inquire(idle time.Duration, op *Operation, report func(f *fault.Fault, why phrase.Phrase)) {
	own, subject, ownFault := d.byID(Waiting{For: op.Awaited, Idle: idle, Round: op.Round}), op.Call.Phrase(), op.OwnFault
	timeout := cmp.Or(op.Timeout, d.Timeout())
	if op.Subject != nil {
		subject = phrase.Of("which %v", op.Subject)
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	if !d.running {
		return
	}
	d.helpers.Go(func() {
		d.inquiring.Lock()
		found := search(d.Members[d.Rank], own, d.waits.Report(d).Waits, func(ranks []int) []Report { return d.askAll(d.lifetime, ranks) })
		d.findCut(&found)
		d.inquiring.Unlock()
		if d.lifetime.Err() != nil {
			return
		}
		b := d.blame(&found, own.For, ownFault)
		f := fault.New(fault.Timeout, b.culprit, "after %v in %s, %s (or raise %s)", timeout, subject, b.why, phrase.Timeout)
		f.Ranks, f.Outsider = b.mute, b.outsider
		if d.isExcused(&found, idle, timeout) {
			f = nil
		}
		report(f, b.why)
		d.Wake()
	})
}

// isExcused reports whether an outage lets a wait go on past its timeout. It gives up on a host that is silent beyond the host timeout.
func (d *Detector) isExcused(found *findings, idle, timeout time.Duration) bool {
	if found.loss == nil {
		return found.first() > stopped && (found.sawOutage || d.waits.sawOutage())
	}
	if limit := d.HostLimitUnder(timeout); limit > 0 && idle >= max(limit, timeout) {
		d.network.GiveUp(*found.loss)
		return false
	}
	d.waits.NoteOutage(idle)
	return true
}

// findCut looks for a cut link between two other hosts. The ranks at both ends still answer this rank, so they would only seem slow.
func (d *Detector) findCut(found *findings) {
	if found.first() <= stopped {
		return
	}
	here, tried := d.network.NodeOf(d.Members[d.Rank]), map[[2]int]bool{}
	var loss atomic.Pointer[Loss]
	var trying sync.WaitGroup
	for _, e := range found.edges {
		from, to := d.network.NodeOf(e.from), d.network.NodeOf(e.to)
		if pair := [2]int{min(from, to), max(from, to)}; from != to && from != here && to != here && !tried[pair] && len(tried) < maxAsking {
			tried[pair] = true
			trying.Go(func() {
				if d.network.IsCutOffFrom(d.lifetime, e.from, e.to) {
					loss.Store(&Loss{Kind: LinkCut, Rank: e.to, Observer: e.from, Error: phrase.Of("no connection could be made")})
				}
			})
		}
	}
	trying.Wait()
	found.loss = loss.Load()
}

func (d *Detector) askAll(ctx context.Context, ranks []int) []Report {
	reports, slots := make([]Report, len(ranks)), make(chan struct{}, maxAsking)
	var asking sync.WaitGroup
	for i, rank := range ranks {
		slots <- struct{}{}
		asking.Go(func() {
			reports[i] = d.network.Ask(ctx, rank)
			<-slots
		})
	}
	asking.Wait()
	return reports
}

var holdupTexts = [numHoldups]string{
	unreachable: "did not answer, and neither did its host; " + checkNetwork,
	ended:       "has ended; see its output",
	stopped:     "did not answer, though its host does; the process is stopped or overloaded",
	absent:      "did not make the call; check that every rank makes it",
	blocked:     "did not make the call, and waits for a message or on another communicator; check the order of its calls",
	slow:        "made the call, but no data came; check that ranks do not wait for each other's messages, and then its own work, its load, and the network and its MTU",
}

// A blame is a search's findings in the communicator's own ranks.
type blame struct {
	culprit  int
	why      phrase.Phrase
	mute     []int // the members that did not answer
	outsider *int  // see fault.Fault
}

func (d *Detector) blame(found *findings, awaited []int, ownFault string) blame {
	if found.loss != nil {
		if f := d.faultOf(*found.loss); f != nil {
			return blame{culprit: f.Rank, mute: f.Ranks, why: phrase.Of("rank %d did not answer: %s", phrase.Rank(f.Rank), f.Text)}
		}
	}
	others := slices.DeleteFunc(slices.Clone(awaited), func(rank int) bool { return rank == d.Members[d.Rank] })
	kind := found.first()
	switch {
	case kind > stopped && ownFault != "":
		return blame{culprit: d.Rank, why: phrase.Of("%s", ownFault)}
	case kind < numHoldups:
		others = found.ranks[kind]
	case len(others) == 0 && len(awaited) > 0:
		return blame{culprit: d.Rank, why: phrase.Of("it waits for itself; use SendRecv, or start the receive before the send")}
	case len(others) == 0:
		return blame{culprit: d.Rank, why: phrase.Of("it waits for no other rank; check its files, its load and its memory")}
	default: // the ranks wait for each other
		kind = slow
	}
	var members []int
	for _, id := range others {
		if rank, isMember := d.rankOf[id]; isMember {
			members = append(members, rank)
		}
	}
	if members == nil {
		return d.blameOutsider(found, others[0], holdupTexts[kind])
	}
	slices.Sort(members)
	b := blame{culprit: members[0], why: phrase.Of("%s (%s) %s", phrase.Ranks(members), d.Describe(members[0]), holdupTexts[kind])}
	if kind <= stopped {
		b.mute = members
	}
	return b
}

// blameOutsider handles a culprit outside this communicator. It names the member whose wait leads to that outsider.
func (d *Detector) blameOutsider(found *findings, outsider int, text string) blame {
	culprit, isMember := 0, false
	for id := outsider; !isMember; id = found.from[id] {
		culprit, isMember = d.rankOf[id]
	}
	return blame{culprit: culprit, outsider: &outsider, why: phrase.Of("rank %d waits on another communicator for %s (%s), which %s",
		phrase.Rank(culprit), d.network.Name(outsider), d.network.Describe(outsider), text)}
}
