package p2p

import (
	"cmp"
	"slices"
)

// pieceBytes lets other frames, such as the CTS of the opposite message, pass between the pieces of a long one.
const pieceBytes = 1 << 20

// A transfer is an Op under way.
type transfer struct {
	Op
	request   *Request
	number    uint64    // counts the endpoint's transfers
	addresses []address // in order of node
	only      [1]address
	completed bool
	// node is a receive's place among those posted, or a send's among those that wait for their next step.
	node node[transfer]

	// Of a send.
	waiting, needsBuffer bool // it is in a queue; that is the endpoint's needBuffer
	asked, sentRTS       bool // asked is for credit
	ctsCount             int
	queued               int  // bytes
	allQueued            bool // so is its last frame
	unsettled            int  // frames that are not yet written, or not yet passed on
	// Of a receive: its data has come, and it waits only for this rank to relay other messages.
	arrived bool
}

// An address is one of the ranks of a transfer.
type address struct {
	transfer     *transfer
	link         *link
	seq          uint32   // a message's number among those that the rank gets from this one
	unwritten    int      // the transfer's frames in the link's queue
	older, newer *address // see pending
}

// isNeeded reports whether the transfer cannot end without this rank.
func (a *address) isNeeded() bool {
	t := a.transfer
	return !t.completed && !t.arrived && (!t.Sends || !t.allQueued || a.unwritten > 0 || a.link.unanswered[a.seq] == t)
}

// sender is what a link keeps for sending.
type sender struct {
	nextSeq uint32
	credit
	eagerBytes int  // the longest message that may go to this rank alone before its receive has begun
	asking     bool // for credit
	// blocked has the sends that wait for the link to come up, or for credit.
	blocked queue[transfer]
	// unanswered has the sends that wait for a CTS, or for a relay to say that it is done.
	unanswered map[uint32]*transfer
	borrowed   [bounceBuffers]bool // the peer has yet to read these buffers of this rank's
}

func (l *link) expectAnswer(seq uint32, t *transfer) {
	if l.unanswered == nil {
		l.unanswered = map[uint32]*transfer{}
	}
	l.unanswered[seq] = t
}

func (l *link) answered(seq uint32) *transfer {
	defer delete(l.unanswered, seq)
	return l.unanswered[seq]
}

// address gives a transfer the links to its ranks, and reports whether the endpoint still works.
func (e *Endpoint) address(t *transfer) bool {
	if t.Peer == AnySource {
		t.addresses = append(t.only[:0], address{link: e.oldestSender(t.Tag)})
		t.Peer = t.addresses[0].link.rank
	} else {
		t.addresses = append(t.only[:0], address{link: e.link(t.Peer)})
	}
	for _, rank := range t.Others {
		t.addresses = append(t.addresses, address{link: e.link(rank)})
	}
	if e.failure != nil {
		return false
	}
	if len(t.Others) > 0 {
		slices.SortFunc(t.addresses, func(a, b address) int { return cmp.Compare(e.NodeOf[a.link.rank], e.NodeOf[b.link.rank]) })
	}
	for i := range t.addresses {
		t.addresses[i].transfer = t
		t.addresses[i].joinPending()
	}
	return true
}

func (e *Endpoint) beginSend(t *transfer) {
	if works := e.address(t); !works {
		return
	}
	for i := range t.addresses {
		a := &t.addresses[i]
		a.seq = a.link.nextSeq
		a.link.nextSeq++
		if a.link.ended {
			e.fail(e.peerGoneFault(a.link, t))
			return
		}
	}
	if e.ready.isEmpty() {
		e.step(t)
	} else { // later sends must not take the credit that earlier ones wait for
		t.waitIn(&e.ready)
	}
}

// hasMore reports whether a send has frames to queue, and waits for no CTS.
func (t *transfer) hasMore() bool {
	return !t.allQueued && (!t.sentRTS || t.ctsCount == len(t.addresses))
}

// waitIn puts a send that has more to do in the queue for what it needs next. So no send is looked at in vain.
func (t *transfer) waitIn(q *queue[transfer]) {
	if !t.waiting && t.hasMore() {
		t.waiting = true
		q.push(t, &t.node)
	}
}

// dispatch takes each send that can go a step further, and reports whether there was one.
func (e *Endpoint) dispatch() (moved bool) {
	for e.failure == nil && !e.needBuffer.isEmpty() && e.freeBuffer(ownBuffers) != nil {
		e.step(e.needBuffer.pop())
		moved = true
	}
	var ready queue[transfer] // those that become ready meanwhile wait for the next turn
	ready.pushAll(&e.ready)
	for e.failure == nil && !ready.isEmpty() {
		e.step(ready.pop())
		moved = true
	}
	return moved
}

// step queues a send's next frame, or has it wait for what that needs.
func (e *Endpoint) step(t *transfer) {
	t.waiting, t.needsBuffer = false, false
	switch {
	case !t.sentRTS:
		e.sendFirstFrame(t)
	case len(t.addresses) > 1:
		e.emit(t, rendezvousData, t.Data[t.queued:min(t.queued+EagerBytes, len(t.Data))])
		t.waitIn(&e.ready)
	default: // settle has the next piece follow
		e.emit(t, rendezvousData, t.Data[t.queued:min(t.queued+pieceBytes, len(t.Data))])
	}
}

// sendFirstFrame sends a message eagerly if it is short and there is credit, and otherwise its RTS.
// Credit comes back only with the peer's frames, so a send that lacks it asks once.
func (e *Endpoint) sendFirstFrame(t *transfer) {
	for i := range t.addresses {
		if l := t.addresses[i].link; !l.up || l.gone != nil || l.asking && t.asked {
			t.waitIn(&l.blocked)
			return
		}
	}
	isShort, hasCredit := len(t.Data) <= EagerBytes || len(t.addresses) == 1 && len(t.Data) <= t.addresses[0].link.eagerBytes, true
	for i := 0; i < len(t.addresses) && isShort; i++ {
		l := t.addresses[i].link
		hasCredit = hasCredit && l.credit.isLeft()
		if !l.credit.isLeft() && !t.asked && !l.asking {
			l.asking = true
			e.push(l, &frame{header: header{kind: creditRequest}})
		}
	}
	switch {
	case isShort && hasCredit:
		e.emit(t, eagerData, t.Data)
	case isShort && !t.asked:
		t.asked = true
		e.sendFirstFrame(t)
	default:
		t.sentRTS = true
		for i := range t.addresses {
			t.addresses[i].link.expectAnswer(t.addresses[i].seq, t)
		}
		e.emit(t, rts, nil)
	}
}

// emit queues the frames that take body to all of a send's ranks, or has the send wait for a bounce buffer.
func (e *Endpoint) emit(t *transfer, k kind, body []byte) {
	f := frame{body: body, address: &t.addresses[0], header: header{
		kind: k, length: int64(len(t.Data)), tag: t.Tag, typ: t.Type, origin: int32(e.Rank), seq: t.addresses[0].seq,
		bytes: uint32(len(body)), last: k != rts && t.queued+len(body) == len(t.Data),
	}}
	if len(t.addresses) > 1 && k != rts {
		f.source = e.freeBuffer(ownBuffers)
		if f.source == nil {
			t.needsBuffer = true
			t.waitIn(&e.needBuffer)
			return
		}
		f.body = f.source.memory[:copy(f.source.memory, body)]
	}
	for i := 0; i < len(t.addresses) && k == eagerData; i++ {
		t.addresses[i].link.spent += creditFor(len(body))
	}
	t.queued, t.allQueued = t.queued+len(body), f.last
	t.unsettled++
	if len(t.addresses) == 1 {
		e.push(t.addresses[0].link, &f)
	} else {
		e.sendToAll(t, f)
		e.settle(t)
	}
}

// settle counts one thing that a send waited for: a frame that has been written, or a relay that is done.
func (e *Endpoint) settle(t *transfer) {
	t.moved()
	t.unsettled--
	switch {
	case t.unsettled > 0:
	case t.allQueued:
		e.complete(t)
	case t.sentRTS:
		t.waitIn(&e.ready)
	}
}

func (e *Endpoint) countCTS(t *transfer) {
	t.moved()
	t.ctsCount++
	t.waitIn(&e.ready)
}
