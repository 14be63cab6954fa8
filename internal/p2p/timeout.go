package p2p

import (
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// checkGap is the least time between two looks at the timeouts.
const checkGap = 5 * time.Millisecond

// pending lists a link's unfinished sends, or receives, oldest first. Only the oldest is timed, so a look
// at the timeouts costs nothing for each message, and a long queue that drains steadily never times out.
//
// Its clock runs only while a caller waits: see isWaitedFor. It starts again whenever it moves, or one that had begun when the list last grew to a new length.
// Later ones do not count, or a stream of other messages could keep a lost one waiting for ever.
type pending struct {
	oldest, newest *address
	length         int
	awaited        int // how many have a goroutine that sleeps for them

	timed, horizon uint64 // numbers of transfers: one more than the oldest's, and the first that does not count
	moves          uint32 // of the oldest's request, when last seen
	longest        int    // the list, since it had this oldest
	advanced       bool
	idle           time.Duration
	age            time.Duration // like idle, whether or not a caller waits
}

func (a *address) pending() *pending {
	if a.transfer.Sends {
		return &a.link.sends
	}
	return &a.link.receives
}

func (a *address) joinPending() {
	p := a.pending()
	a.older = p.newest
	if a.older == nil {
		p.oldest = a
	} else {
		a.older.newer = a
	}
	p.newest = a
	p.length++
}

func (a *address) leavePending() {
	p := a.pending()
	if a.older == nil {
		p.oldest = a.newer
	} else {
		a.older.newer = a.newer
	}
	if a.newer == nil {
		p.newest = a.older
	} else {
		a.newer.older = a.older
	}
	p.length--
	if a.transfer.request.awaited {
		p.awaited--
	}
	a.older, a.newer, p.advanced = nil, nil, p.advanced || a.transfer.number < p.horizon
}

// moved notes that a transfer has come a step nearer its end.
func (t *transfer) moved() {
	t.request.moves++
	if p := t.addresses[0].pending(); t.number < p.horizon {
		p.advanced = true
	}
}

// markAwaited notes that a goroutine sleeps until r ends. Only such waits are warned of, and shown to other ranks.
func (r *Request) markAwaited() {
	if r.awaited || r.left == 0 {
		return
	}
	r.awaited = true
	for i := range r.transfers {
		for k := 0; k < len(r.transfers[i].addresses) && !r.transfers[i].completed; k++ {
			r.transfers[i].addresses[k].pending().awaited++
		}
	}
}

// isWaitedFor reports whether a caller waits for one of the list. One that has asked a request whether it is done may be polling,
// or blocked on its channel. That counts until the rank begins another call, as one does that only listens for a stop signal.
func (p *pending) isWaitedFor(hasGoneOn bool) bool {
	return p.awaited > 0 || p.oldest.transfer.request.isPolled.Load() && !hasGoneOn
}

// tick adds some time to the oldest's clock. So many transfers have begun on the endpoint.
func (p *pending) tick(passed time.Duration, begun uint64, hasGoneOn bool) {
	t := p.oldest.transfer
	switch {
	case p.timed != t.number+1:
		p.timed, p.longest, p.idle, p.age = t.number+1, 0, 0, 0
	case p.advanced || p.moves != t.request.moves:
		p.idle, p.age = 0, 0
	case p.isWaitedFor(hasGoneOn):
		p.idle, p.age = p.idle+passed, p.age+passed
	default:
		p.idle, p.age = 0, p.age+passed
	}
	p.advanced, p.moves = false, t.request.moves
	if p.length > p.longest {
		p.longest, p.horizon = p.length, begun
	}
}

// checkTimeouts tells the failure model what this rank's messages wait for, and fails if it says so.
func (e *Endpoint) checkTimeouts() {
	e.sinceCheck += e.stopwatch.Lap()
	if e.sinceCheck < checkGap || e.failure != nil {
		return
	}
	passed, failures := e.sinceCheck, e.Group.Failures
	e.sinceCheck = 0
	if len(e.requests) == 0 && e.holdingUpRelay() == nil {
		e.wait.End()
		return
	}
	var worst *pending // one that has timed out, or else the one that has been awaited longest
	var op failure.Operation
	shown := map[*transfer]bool{}
	timeout, calls := failures.Timeout(), failures.CallCount()
	hasGoneOn := calls != e.callsBefore
	e.callsBefore = calls
	if oldest := e.anyone.receives.oldest; oldest != nil {
		if e.checkSenders(oldest.transfer); e.failure != nil {
			return
		}
	}
	for _, l := range append(slices.Clip(e.all), &e.anyone) {
		for _, p := range []*pending{&l.sends, &l.receives} {
			if p.oldest == nil {
				continue
			}
			p.tick(passed, e.transfers, hasGoneOn)
			if l.rank != AnySource {
				failures.Watch(l.rank, p.age)
			}
			if (p.awaited > 0 || timeout > 0 && p.idle >= timeout) && (worst == nil || p.idle > worst.idle) {
				worst = p
			}
			if t := p.oldest.transfer; p.awaited > 0 && !shown[t] {
				shown[t], op.Beside = true, append(op.Beside, failure.Waiting{For: e.awaitedBy(t), Idle: p.idle})
			}
		}
	}
	// A relay holds its senders up, whether or not its own program waits.
	holders := e.holdingUpRelay()
	for _, rank := range holders {
		failures.Watch(rank, wait.FirstSleep)
	}
	if holders != nil {
		op.Beside = append(op.Beside, failure.Waiting{For: holders, Idle: failure.Lasting})
	}
	var idle time.Duration
	if worst != nil {
		e.stalled = worst.oldest.transfer.request
		idle, op.Awaited, op.Subject = worst.idle, e.awaitedBy(worst.oldest.transfer), stalled{worst.oldest.transfer}
	} else if op.Beside == nil {
		e.wait.End()
		return
	}
	if f := e.wait.Stalled(idle, &op); f != nil {
		e.fail(f)
	}
}

// awaitedBy lists the ranks that a transfer waits for.
func (e *Endpoint) awaitedBy(t *transfer) (ranks []int) {
	switch {
	case t.Peer == AnySource:
		return e.possibleSenders()
	case t.arrived:
		return e.holdingUpRelay()
	case t.needsBuffer:
		return e.borrowers(ownBuffers)
	}
	for i := range t.addresses {
		a := &t.addresses[i]
		hasAnswered := t.sentRTS && !t.hasMore() && !t.allQueued && a.link.unanswered[a.seq] != t
		if a.isNeeded() && !hasAnswered {
			ranks = append(ranks, a.link.rank)
		}
	}
	return ranks
}

// stalled words a transfer that waits.
type stalled struct{ *transfer }

func (s stalled) Phrase() phrase.Phrase {
	text := phrase.Of("rank %d had %v", phrase.Rank(s.request.endpoint.Rank), s.transfer)
	if tag, found := s.addresses[0].link.matcher.otherTag(s.Tag); found && !s.Sends && s.Tag >= 0 {
		return phrase.Of("%v, and held its message with tag %d", text, tag) // the receive may have been meant for that
	}
	return text
}

func (t *transfer) Phrase() phrase.Phrase {
	if t.Subject != nil {
		return t.Subject.Phrase()
	}
	what := fmt.Sprintf("%d %v with tag %d", t.Type.Count(len(t.Data)), t.Type, t.Tag)
	switch {
	case t.Tag < 0:
		what = fmt.Sprintf("%d bytes of a collective", len(t.Data))
	case t.Status != nil && t.Status.Allocates:
		what = fmt.Sprintf("any number of %v with tag %d", t.Type, t.Tag)
	case t.Status != nil:
		what = "up to " + what
	}
	if t.Peer == AnySource {
		return phrase.Of("%s to receive from any rank", what)
	}
	if t.Sends {
		return phrase.Of("%s to send to %s", what, phrase.Ranks(append([]int{t.Peer}, t.Others...)))
	}
	return phrase.Of("%s to receive from rank %d", what, phrase.Rank(t.Peer))
}
