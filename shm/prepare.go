package shm

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// An Exchange is all that one rank does with a round's piggybacked data, worked out in advance:
// which bytes go where, and with which kernel. A plan keeps it, so a repeated call only follows it.
type Exchange struct {
	// Payloads are used in turn, so there is a schedule for each of two turns.
	turns [2]schedule
}

// Forget lets go of the program's blocks, which the Exchange of a round with varying counts refers to.
func (x *Exchange) Forget() {
	for turn := range x.turns {
		clear(x.turns[turn].publish.copies)
		clear(x.turns[turn].deliver.copies)
	}
}

// A schedule has a transfer for each stage of exchange.go. Those in which the rank has no part are empty.
type schedule struct {
	publish  transfer // its input, to its envelope
	polls    []poll
	groupSum transfer // its group's inputs, to the group's envelope
	fanIn    transfer // the node's inputs, to vector
	vector   []byte   // in the release envelope
	deliver  transfer // the result, to its output
}

// A poll is the wait for one peer's envelope. Early is fetched along with the flag, and late once that is up.
type poll struct {
	rank        int
	early, late []byte
}

// A transfer is some copies, or one reduction.
type transfer struct {
	copies  []copying
	streams bool // see Node.isOneWay

	reducer *kernel.Reducer // nil if there is none
	output  span
	inputs  [][]byte
	own     span // goes to inputs[ownAt], unless ownAt is negative
	ownAt   int

	zeros bool // the output is all zeros
}

type copying struct{ to, from span }

// A span is some bytes that a transfer reads or writes. If fixed is nil, they are a part of the call's src or dst.
type span struct {
	fixed     []byte
	at, bytes int
}

func fixed(memory []byte) span { return span{fixed: memory, bytes: len(memory)} }

func (s *span) in(buffer []byte) []byte {
	if s.fixed != nil {
		return s.fixed
	}
	return buffer[s.at:][:s.bytes]
}

func (s span) part(at, bytes int) span {
	if s.fixed != nil {
		return fixed(s.fixed[at:][:bytes])
	}
	return span{at: s.at + at, bytes: bytes}
}

// extend adds next to the end of s, if that is where it lies.
func (s span) extend(next span) (_ span, isAdjacent bool) {
	if s.fixed == nil || next.fixed == nil {
		return span{at: s.at, bytes: s.bytes + next.bytes}, s.fixed == nil && next.fixed == nil && s.at+s.bytes == next.at
	} else if cap(s.fixed) < s.bytes+next.bytes || raw.Address(s.fixed)+uintptr(s.bytes) != raw.Address(next.fixed) {
		return s, false
	}
	return fixed(s.fixed[:s.bytes+next.bytes]), true
}

// run carries out a transfer on the buffers of the call in progress.
func (n *Node) run(t *transfer) {
	for i := range t.copies {
		if c := &t.copies[i]; t.streams {
			n.meter.Stream(c.to.in(n.dst), c.from.in(n.src))
		} else {
			n.meter.Copy(c.to.in(n.dst), c.from.in(n.src))
		}
	}
	if t.reducer != nil {
		if t.ownAt >= 0 {
			t.inputs[t.ownAt] = t.own.in(n.src)
		}
		n.dsts = append(n.dsts[:0], t.output.in(n.dst))
		if n.meter.Apply(t.reducer, n.dsts, t.inputs); t.ownAt >= 0 {
			t.inputs[t.ownAt] = nil // or a kept plan would keep the program's array alive
		}
	} else if t.zeros && !n.meter.Dry {
		clear(n.dst)
	}
}

func (t *transfer) reset() { *t = transfer{copies: t.copies[:0], inputs: t.inputs[:0], ownAt: -1} }

// copy adds a copy of from to the start of to. One that continues the last becomes part of that.
func (t *transfer) copy(to, from span) {
	if to = to.part(0, from.bytes); from.bytes == 0 {
		return
	}
	if len(t.copies) > 0 {
		last := &t.copies[len(t.copies)-1]
		longerTo, toContinues := last.to.extend(to)
		if longerFrom, fromContinues := last.from.extend(from); toContinues && fromContinues {
			*last = copying{longerTo, longerFrom}
			return
		}
	}
	t.copies = append(t.copies, copying{to, from})
}

// fold adds an input to the reduction of r into output.
func (t *transfer) fold(r *kernel.Reducer, output, input span) {
	if t.reducer, t.output = r, output; input.fixed == nil {
		t.own, t.ownAt = input, len(t.inputs)
	}
	t.inputs = append(t.inputs, input.fixed)
}

// Prepare fills in the Exchange of a round that is about to begin. It touches no shared memory.
func (n *Node) Prepare(x *Exchange, r *plan.Round) {
	n.adopt(r)
	for turn := range x.turns {
		s := &x.turns[turn]
		for _, t := range []*transfer{&s.publish, &s.groupSum, &s.fanIn, &s.deliver} {
			t.reset()
		}
		p := preparation{n, s, turn}
		s.publish.streams = n.isOneWay()
		if s.vector = nil; n.isOneGroup {
			p.polls()
		}
		switch {
		case !n.plan.Piggybacked || n.plan.Count == 0:
		case n.plan.Staged:
			p.blocks()
		case n.isOneGroup:
			p.input()
			p.readAll()
		default:
			p.input()
			p.fanIn()
			p.afterRelease()
		}
	}
}

// A preparation fills in the schedule of one turn.
type preparation struct {
	*Node
	s    *schedule
	turn int
}

// payloadOf is where a rank piggybacks its data.
func (p preparation) payloadOf(rank int) []byte {
	return p.envelopeAt(rank, p.turn).payload(p.plan.Payload)
}

// inputOf is a rank's input, where this rank can read it. It is empty if that rank sends nothing.
func (p preparation) inputOf(rank int) span {
	elements := p.plan.Elements(p.layout.Size())
	if senders := p.plan.Kind.Senders(); senders == call.Owner {
		_, elements = p.plan.Block(p.Ranks[rank])
	} else if senders == call.Root && rank != p.root {
		elements = 0
	}
	if bytes := elements * p.plan.Local.InSize; rank != p.me {
		return fixed(p.payloadOf(rank)[:bytes])
	}
	return span{bytes: elements * p.plan.Local.InSize}
}

func (p preparation) polls() {
	kind, bytes := p.plan.Kind, p.plan.Payload
	p.s.polls = p.s.polls[:0]
	for rank := range p.Ranks {
		next := poll{rank: rank}
		readsPayload := (kind.Senders() != call.Root || rank == p.root) && (kind.Receivers() != call.Root || p.me == p.root)
		switch {
		case rank == p.me:
			continue
		case bytes <= plan.TinyBytes || !readsPayload || kind.Is(call.Prefix) && rank > p.me:
		case bytes <= polledBytes:
			next.early = p.payloadOf(rank)
		case kind.Receivers() != call.Owner || p.isPair && p.plan.Staged: // it is all for this rank
			next.late = p.payloadOf(rank)[:min(bytes, prefetchBytes)]
		}
		p.s.polls = append(p.s.polls, next)
	}
}

// input publishes this rank's input, unless no other rank reads it.
func (p preparation) input() {
	isRead := p.me != p.Leaders[0] || len(p.Groups) > 1
	if kind := p.plan.Kind; p.isOneGroup {
		isRead = (kind != call.Reduce || p.me != p.root) && (!kind.Is(call.Prefix) || p.me < len(p.Ranks)-1)
	}
	if isRead && len(p.Ranks) > 1 {
		p.s.publish.copy(fixed(p.payloadOf(p.me)), p.inputOf(p.me))
	}
}

// blocks has a sender publish its block for each other receiver, and a receiver take its own from each sender.
func (p preparation) blocks() {
	whole := piece{0, p.blockBytes()}
	blockFor := func(rank int, party call.Party, varying [][]byte) span {
		if varying != nil {
			return fixed(whole.of(varying[rank]))
		}
		first, _ := p.members(party)
		return span{at: (rank - first) * whole.length, bytes: whole.length}
	}
	senders, receivers := p.plan.Kind.Senders(), p.plan.Kind.Receivers()
	for receiver, end := p.members(receivers); receiver < end && p.sendsBlocks(); receiver++ {
		if receiver != p.me {
			p.s.publish.copy(fixed(p.pieceFor(p.payloadOf(p.me), p.me, receiver, whole)), blockFor(receiver, receivers, p.plan.Sends))
		}
	}
	for sender, end := p.members(senders); sender < end && p.receivesBlocks(); sender++ {
		if into := blockFor(sender, senders, p.plan.Receives); sender == p.me {
			p.s.deliver.copy(into, blockFor(p.me, receivers, p.plan.Sends))
		} else {
			p.s.deliver.copy(into, fixed(p.pieceFor(p.payloadOf(sender), sender, p.me, whole)[:into.bytes]))
		}
	}
}

// readAll makes this rank's result from all the envelopes.
func (p preparation) readAll() {
	r, size := p.plan, p.plan.Local.InSize
	if !r.Kind.Reduces() {
		p.collect(&p.s.deliver, span{})
		return
	}
	start, length, terms := 0, int(r.Count), len(p.Ranks)
	if r.Kind.Receivers() == call.Owner {
		start, length = r.Block(p.me)
	} else if r.Kind.Is(call.Prefix) {
		terms = r.Kind.Terms(p.me)
		r.Local, p.s.deliver.zeros = kernel.New(r.Op, r.Type, r.Type, terms), terms == 0
	}
	for rank := range terms {
		p.s.deliver.fold(&r.Local, span{bytes: length * size}, p.inputOf(rank).part(start*size, length*size))
	}
}

// collect copies the inputs of a collective that reduces nothing to their places in vector.
func (p preparation) collect(t *transfer, vector span) {
	for rank := range p.Ranks {
		if input := p.inputOf(rank); p.plan.Kind.Senders() == call.Root {
			t.copy(vector, input)
		} else {
			t.copy(vector.part(p.piggybackedStart(p.first+rank)*p.plan.Local.InSize, input.bytes), input)
		}
	}
}

// fanIn has the first rank of each group sum that, if there are several, and the first leader make the node's share.
func (p preparation) fanIn() {
	r, count := p.plan, p.plan.Elements(p.layout.Size())
	groupSum := func(group int) span { return fixed(p.groupEnvelopes[group].payload(count * r.Partial.OutSize)) }
	if len(p.Groups) > 1 && p.index == 0 && r.Kind.Reduces() {
		for _, rank := range p.Groups[p.group] {
			p.s.groupSum.fold(&r.Partial, groupSum(p.group), p.inputOf(rank))
		}
	}
	if !p.Leads(0) {
		return
	}
	p.s.vector = p.release.payload(count * r.Network.InSize)
	switch vector := fixed(p.s.vector); {
	case !r.Kind.Reduces():
		p.collect(&p.s.fanIn, vector)
	case len(p.Groups) == 1:
		for rank := range p.Ranks {
			p.s.fanIn.fold(&r.Local, vector, p.inputOf(rank))
		}
	default:
		for group := range p.Groups {
			p.s.fanIn.fold(&r.Merge, vector, groupSum(group))
		}
	}
}

// afterRelease takes this rank's result from the release envelope.
func (p preparation) afterRelease() {
	r, size := p.plan, p.plan.Finish.InSize
	vector := fixed(p.release.payload(r.Elements(p.layout.Size()) * size))
	if r.Kind.Senders() == call.Owner { // it was gathered node by node
		for block, rank := range p.layout.Order {
			start, length := r.Block(rank)
			p.s.deliver.copy(span{at: start * size}, vector.part(p.piggybackedStart(block)*size, length*size))
		}
		return
	}
	start, length := 0, int(r.Count)
	if r.Kind.Receivers() == call.Owner {
		start, length = r.Block(p.Ranks[p.me])
	}
	p.s.deliver.fold(&r.Finish, span{bytes: length * r.Finish.OutSize}, vector.part(start*size, length*size))
}
