package coll

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/plan"
)

var combined = route{
	inMessages,
	Choice{"combined", "the blocks are small, so two nodes exchange them in one message"},
	Choice{"1 a node", "the first leader of each node sends and receives for it; where the call has a root, that does so for its own node"},
}

// exchangeCombined is a method of Gather, Scatter and Alltoall. One rank of each node collects the node's
// blocks, exchanges them with the other nodes' and passes on what it received. So two nodes exchange
// one message, however many ranks they have.
func exchangeCombined(e *Engine, p *Plan, dst, src []byte) error {
	if err := e.runRound(p, nil, nil); err != nil {
		return err
	}
	layout, block := e.inputs.Layout, p.BlockBytes()
	home := layout.NodeOf[e.rank]
	if leader := p.leaderOf(layout, home); leader != e.rank {
		e.send(leader, src)
		if err := e.flush(); err != nil { // before the receive, since dst may be src
			return err
		}
		e.recv(leader, dst)
		return e.flush()
	}
	sendersOn := func(node int) []int { return p.ranksOn(layout, node, p.Kind.Senders()) }
	receiversOn := func(node int) []int { return p.ranksOn(layout, node, p.Kind.Receivers()) }
	senders, receivers := sendersOn(home), receiversOn(home)
	dstBytes, srcBytes := p.Lengths(layout.Size())
	outBytes, inBytes := len(senders)*srcBytes, len(receivers)*dstBytes
	out, in := e.scratch(sendScratch, 2*outBytes), e.scratch(recvScratch, 2*inBytes)
	srcs, leaving, dsts, arriving := out[:outBytes], out[outBytes:], in[:inBytes], in[inBytes:]

	// 1. Collect the inputs of this node's senders.
	for i, sender := range senders {
		if sender == e.rank {
			e.meter.Copy(srcs[i*srcBytes:], src)
		} else {
			e.recv(sender, blockOf(srcs, i, srcBytes))
		}
	}
	if err := e.flush(); err != nil {
		return err
	}

	// 2. Exchange with each node. A message has its blocks sender by sender, and then receiver by receiver.
	rest := arriving
	for node := range layout.Nodes {
		theirs := receiversOn(node)
		sent, received := leaving[:len(senders)*len(theirs)*block], rest[:len(sendersOn(node))*len(receivers)*block]
		leaving, rest = leaving[len(sent):], rest[len(received):]
		for i := range len(senders) * len(theirs) {
			e.meter.Copy(sent[i*block:], blockOf(srcs[i/len(theirs)*srcBytes:], blockIndex(p.Kind.Receivers(), theirs[i%len(theirs)]), block))
		}
		if node == home {
			e.meter.Copy(received, sent)
		} else {
			e.recv(p.leaderOf(layout, node), received)
			e.send(p.leaderOf(layout, node), sent)
		}
	}
	if err := e.flush(); err != nil {
		return err
	}

	// 3. Sort what arrived into the outputs of this node's receivers, and pass those on.
	for node := range layout.Nodes {
		for _, sender := range sendersOn(node) {
			for i := range receivers {
				e.meter.Copy(dsts[i*dstBytes+blockIndex(p.Kind.Senders(), sender)*block:], arriving[:block])
				arriving = arriving[block:]
			}
		}
	}
	for i, receiver := range receivers {
		if receiver == e.rank {
			e.meter.Copy(dst, blockOf(dsts, i, dstBytes))
		} else {
			e.send(receiver, blockOf(dsts, i, dstBytes))
		}
	}
	return e.flush()
}

// leaderOf is the root on its own node, and elsewhere the first leader.
func (p *Plan) leaderOf(layout *plan.Layout, node int) int {
	if p.Kind.Rooted() && layout.NodeOf[p.Root] == node {
		return int(p.Root)
	}
	return layout.Nodes[node].Ranks[layout.Nodes[node].Leaders[0]]
}

// ranksOn returns the ranks of a node that are in a party, which is the owners or the root.
func (p *Plan) ranksOn(layout *plan.Layout, node int, party call.Party) []int {
	ranks := layout.Nodes[node].Ranks
	if party == call.Owner {
		return ranks
	}
	if i, found := slices.BinarySearch(ranks, int(p.Root)); found {
		return ranks[i : i+1]
	}
	return nil
}

// blockIndex is where the block of a rank in a party lies. If the party is the root, there is only that block.
func blockIndex(party call.Party, rank int) int {
	if party == call.Root {
		return 0
	}
	return rank
}
