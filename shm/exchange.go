package shm

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// The signature exchange has one of two shapes, fixed by the communicator.
//
// Where all ranks are one group on one node, each writes its envelope (Publish) and then reads all the
// others: one wait (ReadAll). Otherwise the envelopes fan in, through the groups' first ranks, to the node's
// first leader (FanIn). It consults the other nodes, and writes an envelope that releases all (Release, AwaitRelease).
//
// No closing barrier is needed. An envelope is reused two rounds later, and nobody
// gets past a round's signature exchange until everybody has finished the round before. Where there are
// just two ranks, it is reused in the next round, but by the rank that was its only reader.

// envelopeOf is the envelope that a rank writes in this round.
func (n *Node) envelopeOf(rank int) *envelope {
	turn := int(n.round & 1)
	if n.isPair {
		// Each of two ranks writes the envelope that it last read, whose lines are in its cache.
		return n.envelopes[rank^turn][0]
	}
	return n.envelopes[rank][turn]
}

// payloadOf is where a rank piggybacks its data in this round.
func (n *Node) payloadOf(rank int) []byte {
	if bytes := n.plan.Payload; n.isPair && bytes > plan.TinyBytes {
		// These lines change hands only in the rounds that use them, or a Barrier would undo the trade.
		return n.envelopes[rank^(n.trades&1)][0].small[:bytes]
	}
	return n.envelopeOf(rank).payload(n.plan.Payload)
}

// Publish writes this rank's envelope: its signature, with its input if that is piggybacked, or else with where its buffers lie.
func (n *Node) Publish() {
	n.shared.reset()
	if len(n.Ranks) == 1 {
		return
	}
	p, mine := n.plan, n.envelopeOf(n.me)
	if p.Payload > plan.TinyBytes {
		n.trades++
	}
	located := false
	if !p.Piggybacked || p.PrefersInPlace {
		located = n.shared.locate(n.me, n.dst, n.src) || !p.Piggybacked
	}
	if located {
		raw.As[location](mine.tiny)[0] = n.shared.places[n.me]
		n.shared.located, mine.head().located = true, 1
	} else {
		if p.Staged {
			n.publishBlocks()
		} else if n.othersNeedInput() {
			n.meter.Copy(n.payloadOf(n.me), n.src)
		}
		mine.head().located = 0
	}
	mine.head().signature = p.Call
	if n.isOneGroup {
		sys.StoreRelease(&mine.head().round, n.round) // ReadAll wakes the sleepers
	} else {
		n.raise(&mine.head().round, n.round)
	}
}

// othersNeedInput is false for the rank that is alone in summing a small message.
func (n *Node) othersNeedInput() bool {
	if !n.isOneGroup {
		return n.me != n.Leaders[0] || len(n.Groups) > 1
	}
	return n.plan.Kind != call.Reduce || n.me != n.root
}

// await waits for an envelope of the rank writer, and compares its signature with this rank's.
func (n *Node) await(theirs *envelope, writer int) error {
	if err := n.awaitFlag(&theirs.head().round, n.round, writer); err != nil {
		return err
	}
	if theirs.head().signature != n.plan.Call && !n.meter.Dry {
		return fault.Disagreement(n.Ranks[n.me], n.plan.Call, n.Ranks[writer], theirs.head().signature)
	}
	return nil
}

func (n *Node) awaitEnvelopes(ranks []int) error {
	for _, rank := range ranks {
		if rank != n.me {
			if err := n.await(n.envelopeOf(rank), rank); err != nil {
				return err
			}
		}
	}
	return nil
}

// spinOnEnvelopes reports whether all the peers' envelopes came, with this rank's signature, while spinning paid.
func (n *Node) spinOnEnvelopes() bool {
	for rank := range n.Ranks {
		if rank == n.me {
			continue
		}
		var early, late []byte
		if bytes := n.plan.Payload; bytes > plan.TinyBytes && n.readsPayloadOf(rank) {
			if payload := n.payloadOf(rank); bytes <= polledBytes {
				early = payload
			} else if n.plan.Kind.Receivers() != call.Owner || n.isPair && n.plan.Staged { // it is all for this rank
				late = payload[:min(bytes, prefetchBytes)]
			}
		}
		theirs := n.envelopeOf(rank).head()
		if !spinUntil(n.waiter, &theirs.round, n.round, early) || theirs.signature != n.plan.Call {
			return false
		}
		if late != nil {
			sys.Prefetch(late)
		}
	}
	n.waiter.Moved()
	return true
}

func (n *Node) readsPayloadOf(rank int) bool {
	kind := n.plan.Kind
	return (kind.Senders() != call.Root || rank == n.root) && (kind.Receivers() != call.Root || n.me == n.root)
}

// wakeSleepers completes Publish, and must come before this rank sleeps. It is apart because it
// takes a fence, which waits until the envelope has left this core. Polling need not wait for that.
func (n *Node) wakeSleepers() { n.raise(&n.fenced, 0) }

// ReadAll is the signature exchange that does not fan in. It reports whether it delivered the data too.
func (n *Node) ReadAll() (delivered bool, err error) {
	agreed := !n.meter.Dry && n.header.sleepers.Load() == 0 && n.spinOnEnvelopes()
	n.wakeSleepers()
	if !agreed {
		if err := n.awaitEnvelopes(n.everyone); err != nil {
			return false, err
		}
	}
	p := n.plan
	if !p.Piggybacked || p.PrefersInPlace {
		n.readLocations()
		if n.shared.located {
			return false, nil
		}
	}
	switch {
	case p.Staged:
		n.collectBlocks()
	case !n.receives():
	case p.Kind.Reduces():
		offset := 0
		if p.Kind.Receivers() == call.Owner {
			offset, _ = p.Block(n.me)
		}
		n.meter.Apply(&p.Local, append(n.dsts[:0], n.dst), n.inputs(n.everyone, offset*p.Local.InSize, len(n.dst)))
	default:
		n.collect(n.dst)
	}
	return true, nil
}

// input is the input in a rank's envelope.
func (n *Node) input(rank, bytes int) []byte {
	if rank == n.me {
		return n.src
	}
	return n.payloadOf(rank)[:bytes]
}

func (n *Node) inputs(ranks []int, offset, bytes int) [][]byte {
	srcs := n.srcs[:0]
	for _, rank := range ranks {
		srcs = append(srcs, n.input(rank, len(n.src))[offset:offset+bytes])
	}
	return srcs
}

// collect copies the inputs of a collective that reduces nothing to their places in vector.
func (n *Node) collect(vector []byte) {
	size := n.plan.Local.InSize
	if n.plan.Kind.Senders() == call.Root {
		if n.root >= 0 {
			n.meter.Copy(vector, n.input(n.root, n.blockBytes()))
		}
		return
	}
	for index, rank := range n.Ranks {
		_, length := n.plan.Block(rank)
		n.meter.Copy(vector[n.piggybackedStart(n.first+index)*size:], n.input(index, length*size))
	}
}

// piggybackedCount is the number of elements that are piggybacked in this round.
func (n *Node) piggybackedCount() int {
	if !n.plan.Piggybacked {
		return 0
	}
	return n.plan.Elements(n.layout.Size())
}

// FanIn plays this rank's part in the fan-in. On the first leader it returns the
// node's share of the piggybacked data, to be completed in place before Release.
func (n *Node) FanIn() (vector []byte, err error) {
	p, count := n.plan, n.piggybackedCount()
	sums := count > 0 && p.Kind.Reduces()
	if group := n.Groups[n.group]; len(n.Groups) > 1 && n.index == 0 {
		if err := n.awaitEnvelopes(group); err != nil {
			return nil, err
		}
		mine := n.groupEnvelopes[n.group]
		if sums {
			n.meter.Apply(&p.Partial, append(n.dsts[:0], mine.payload(count*p.Partial.OutSize)), n.inputs(group, 0, len(n.src)))
		}
		mine.head().signature = p.Call
		n.raise(&mine.head().round, n.round)
	}
	if !n.Leads(0) {
		return nil, nil
	}
	if err := n.awaitNode(); err != nil || count == 0 {
		return nil, err
	}
	vector = n.release.payload(count * p.Network.InSize)
	switch {
	case !sums:
		n.collect(vector)
	case len(n.Groups) == 1:
		n.meter.Apply(&p.Local, append(n.dsts[:0], vector), n.inputs(n.everyone, 0, len(n.src)))
	default:
		srcs := n.srcs[:0]
		for _, groupEnvelope := range n.groupEnvelopes {
			srcs = append(srcs, groupEnvelope.payload(count*p.Partial.OutSize))
		}
		n.meter.Apply(&p.Merge, append(n.dsts[:0], vector), srcs)
	}
	return vector, nil
}

func (n *Node) awaitNode() error {
	if len(n.Groups) == 1 {
		return n.awaitEnvelopes(n.everyone)
	}
	for g, group := range n.Groups {
		if err := n.await(n.groupEnvelopes[g], group[0]); err != nil {
			return err
		}
	}
	return nil
}

// Release is how the first leader tells its node that all ranks agree.
func (n *Node) Release() {
	n.release.head().signature = n.plan.Call
	n.raise(&n.release.head().round, n.round)
}

// AwaitRelease ends the signature exchange that fans in. It reports whether it delivered the data too.
func (n *Node) AwaitRelease() (delivered bool, err error) {
	if err := n.await(n.release, n.Leaders[0]); err != nil {
		return false, err
	}
	p := n.plan
	if !p.Piggybacked {
		n.readLocations()
		return false, nil
	}
	if !n.receives() {
		return true, nil
	}
	vector, size := n.release.payload(n.piggybackedCount()*p.Finish.InSize), p.Finish.InSize
	switch {
	case p.Kind.Senders() == call.Owner: // it was gathered node by node
		for block, rank := range n.layout.Order {
			start, length := p.Block(rank)
			n.meter.Copy(n.dst[start*size:], vector[n.piggybackedStart(block)*size:][:length*size])
		}
	case p.Kind.Receivers() == call.Owner:
		start, length := p.Block(n.Ranks[n.me])
		n.finish(n.dst, vector[start*size:][:length*size])
	default:
		n.finish(n.dst, vector)
	}
	return true, nil
}

func (n *Node) finish(dst, result []byte) {
	n.meter.Apply(&n.plan.Finish, append(n.dsts[:0], dst), append(n.srcs[:0], result))
}
