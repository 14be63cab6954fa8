package shm

import (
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
// This file has the flags and the waits. What each stage does with the data is in the round's Exchange: see prepare.go.
//
// No closing barrier is needed. An envelope is reused two rounds later, and nobody
// gets past a round's signature exchange until everybody has finished the round before. Where there are
// just two ranks, it is reused in the next round, but by the rank that was its only reader.

// envelopeAt is the envelope that a rank writes in one of two turns.
func (n *Node) envelopeAt(rank, turn int) *envelope {
	if n.isPair {
		// Each of two ranks writes the envelope that it last read, whose lines are in its cache.
		return n.envelopes[rank^turn][0]
	}
	return n.envelopes[rank][turn]
}

// envelopeOf is the envelope whose head a rank writes in this round.
func (n *Node) envelopeOf(rank int) *envelope { return n.envelopeAt(rank, int(n.round&1)) }

// payloadTurn is the turn of this round's payloads. Call it once in each round.
func (n *Node) payloadTurn() uint64 {
	if n.isPair && n.plan.Payload > plan.TinyBytes {
		// These lines change hands only in the rounds that use them, or a Barrier would undo the trade.
		n.trades++
		return n.trades & 1
	}
	return n.round & 1
}

// Publish writes this rank's envelope: its signature, with its input if that is piggybacked, or else with where its buffers lie.
func (n *Node) Publish(x *Exchange) {
	n.shared.reset()
	n.schedule = &x.turns[n.payloadTurn()]
	if len(n.Ranks) == 1 {
		return
	}
	p, mine := n.plan, n.envelopeOf(n.me)
	var located uint64
	if (!p.Piggybacked || p.PrefersInPlace) && (n.shared.locate(n.me, n.dst, n.src) || !p.Piggybacked) {
		raw.As[location](mine.tiny)[0] = n.shared.places[n.me]
		n.shared.located, located = true, 1
	} else {
		n.run(&n.schedule.publish)
	}
	head := mine.head()
	head.signature, head.located = p.Call, located
	if n.isOneGroup {
		sys.StoreRelease(&head.round, n.round) // ReadAll wakes the sleepers
	} else {
		n.raise(&head.round, n.round)
	}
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
	for i := range n.schedule.polls {
		poll := &n.schedule.polls[i]
		theirs := n.envelopeOf(poll.rank).head()
		if !spinUntil(n.waiter, &theirs.round, n.round, poll.early) || theirs.signature != n.plan.Call {
			return false
		}
		if poll.late != nil {
			sys.Prefetch(poll.late)
		}
	}
	n.waiter.Moved()
	return true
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
	if p := n.plan; !p.Piggybacked || p.PrefersInPlace {
		if n.readLocations(); n.shared.located {
			return false, nil
		}
	}
	if n.plan.Staged || n.receives() {
		n.run(&n.schedule.deliver)
	}
	return true, nil
}

// FanIn plays this rank's part in the fan-in. On the first leader it returns the
// node's share of the piggybacked data, to be completed in place before Release.
func (n *Node) FanIn() (vector []byte, err error) {
	if len(n.Groups) > 1 && n.index == 0 {
		if err := n.awaitEnvelopes(n.Groups[n.group]); err != nil {
			return nil, err
		}
		n.run(&n.schedule.groupSum)
		head := n.groupEnvelopes[n.group].head()
		head.signature = n.plan.Call
		n.raise(&head.round, n.round)
	}
	if !n.Leads(0) {
		return nil, nil
	}
	if err := n.awaitNode(); err != nil {
		return nil, err
	}
	n.run(&n.schedule.fanIn)
	return n.schedule.vector, nil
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

// Release is how the first leader tells its node that all ranks agree. In a round that sends early,
// it says so only of the node's ranks, and Agree follows.
func (n *Node) Release() {
	n.release.head().signature = n.plan.Call
	n.raise(&n.release.head().round, n.round)
}

// Agree is how the first leader tells its node, after an early Release, that the other nodes agree too.
func (n *Node) Agree() { n.raise(&n.header.agreed.Uint64, n.round) }

// IsAgreed reports whether the first leader has called Agree in this round.
func (n *Node) IsAgreed() bool { return n.reached(&n.header.agreed.Uint64, n.round, n.Leaders[0]) }

// AwaitRelease ends the signature exchange that fans in. It reports whether it delivered the data too.
func (n *Node) AwaitRelease() (delivered bool, err error) {
	if err := n.await(n.release, n.Leaders[0]); err != nil {
		return false, err
	}
	if !n.plan.Piggybacked {
		n.readLocations()
	} else if n.receives() {
		n.run(&n.schedule.deliver)
	}
	return n.plan.Piggybacked, nil
}
