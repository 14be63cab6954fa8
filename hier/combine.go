package hier

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
)

// combine has one rank of each node, its agent, collect the node's blocks and swap
// them with the other agents. So two nodes exchange one message, whatever their ranks.
func (d *dealer) combine(s *deal) error {
	home := d.layout.NodeOf[d.rank]
	if agent := d.agent(s, home); agent != d.rank {
		if s.giver(d.rank) >= 0 {
			d.send(agent, s.src)
		}
		if err := d.flush(); err != nil || s.getter(d.rank) < 0 {
			return err
		}
		d.recv(agent, s.dst)
		return d.flush()
	}
	among := func(party call.Party, node int) []int {
		if party == call.Owner {
			return d.layout.Nodes[node].Ranks
		} else if node == d.layout.NodeOf[s.Root] {
			return []int{int(s.Root)}
		}
		return nil
	}
	givers, getters := among(s.Kind.Senders(), home), among(s.Kind.Receivers(), home)
	srcBytes, dstBytes := s.Kind.Receivers().Count(d.layout.Size())*s.block, s.Kind.Senders().Count(d.layout.Size())*s.block
	outBytes, inBytes := len(givers)*srcBytes, len(getters)*dstBytes
	out, in := d.room(outRoom, 2*outBytes), d.room(inRoom, 2*inBytes)
	srcs, leaving, dsts, arriving := out[:outBytes], out[outBytes:], in[:inBytes], in[inBytes:]

	for i, giver := range givers {
		if giver == d.rank {
			d.meter.Copy(srcs[i*srcBytes:], s.src)
		} else {
			d.recv(giver, blockOf(srcs, i, srcBytes))
		}
	}
	if err := d.flush(); err != nil {
		return err
	}

	// What one node has for another lies giver by giver, and then getter by getter.
	rest := arriving
	for node := range d.layout.Nodes {
		theirs := among(s.Kind.Receivers(), node)
		parcel, arrival := leaving[:len(givers)*len(theirs)*s.block], rest[:len(among(s.Kind.Senders(), node))*len(getters)*s.block]
		for i := range len(givers) * len(theirs) {
			d.meter.Copy(parcel[i*s.block:], blockOf(srcs[i/len(theirs)*srcBytes:], s.getter(theirs[i%len(theirs)]), s.block))
		}
		if leaving, rest = leaving[len(parcel):], rest[len(arrival):]; node == home {
			d.meter.Copy(arrival, parcel)
		} else {
			d.recv(d.agent(s, node), arrival)
			d.send(d.agent(s, node), parcel)
		}
	}
	if err := d.flush(); err != nil {
		return err
	}

	for node := range d.layout.Nodes {
		for _, giver := range among(s.Kind.Senders(), node) {
			for i := range getters {
				d.meter.Copy(dsts[i*dstBytes+s.giver(giver)*s.block:], arriving[:s.block])
				arriving = arriving[s.block:]
			}
		}
	}
	for i, getter := range getters {
		if getter == d.rank {
			d.meter.Copy(s.dst, blockOf(dsts, i, dstBytes))
		} else {
			d.send(getter, blockOf(dsts, i, dstBytes))
		}
	}
	return d.flush()
}

// agent is the root on its own node, and elsewhere the first leader.
func (d *dealer) agent(s *deal, index int) int {
	node := &d.layout.Nodes[index]
	if s.Kind.Rooted() && slices.Contains(node.Ranks, int(s.Root)) {
		return int(s.Root)
	}
	return node.Ranks[node.Leaders[0]]
}
