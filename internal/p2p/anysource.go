package p2p

import (
	"math"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// AnySource is the Peer of a receive from any rank. It is not -1, which a slip in a program's arithmetic gives too easily.
//
// Such a receive waits on the link Endpoint.anyone. Once a message has matched it, it moves to that message's link.
const AnySource = math.MinInt32

// oldestSender returns the link whose unexpected message with a tag came first, or else the link anyone.
func (e *Endpoint) oldestSender(tag int64) *link {
	from, first := &e.anyone, uint64(math.MaxUint64)
	for _, l := range e.all {
		if m := l.matcher.unexpected.peek(tag); m != nil && m.arrival < first {
			from, first = l, m.arrival
		}
	}
	return from
}

// moveTo makes a receive from AnySource one from the rank of l.
func (t *transfer) moveTo(l *link) {
	a := &t.addresses[0]
	a.leavePending()
	a.link, t.Peer = l, l.rank
	a.joinPending()
	if t.request.awaited {
		l.receives.awaited++
	}
}

// possibleSenders lists the other ranks from which a message may still come.
func (e *Endpoint) possibleSenders() (ranks []int) {
	for rank := range e.NodeOf {
		if rank != e.Rank && e.silencedBy(rank) == nil {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// silencedBy returns why a rank has gone, once all that it sent has been read.
func (e *Endpoint) silencedBy(rank int) *fault.Fault {
	if l := e.links[rank]; e.Group.Failures.Limit() == nil || l != nil && !l.ended {
		return nil
	}
	return e.Group.Failures.Gone(rank)
}

// checkSenders fails a receive from AnySource if a rank has failed, since the message may have
// been that one's to send. Ranks that have closed the communicator fail it only when none is left.
func (e *Endpoint) checkSenders(t *transfer) {
	senders := e.possibleSenders()
	for rank := range e.NodeOf {
		if gone := e.silencedBy(rank); gone != nil && (gone.Kind != fault.Left || gone.Because != nil) {
			e.fail(gone)
			return
		}
	}
	for _, rank := range senders {
		e.Group.Failures.Watch(rank, e.anyone.receives.idle)
	}
	if len(senders) == 0 && len(e.NodeOf) > 1 {
		e.fail(fault.New(fault.Left, (e.Rank+1)%len(e.NodeOf), "it and all other ranks closed the communicator, called Shrink or ended, while rank %d had %v; "+
			"each message must be sent and received before Close", phrase.Rank(e.Rank), t))
	}
}
