// Package plan describes the hierarchy of a communicator, and one round of a collective
// on it. It is plain data, which package coll chooses and package shm follows.
package plan

import (
	"slices"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

const (
	// autoLeaders is enough cores to fill a 100 Gbit link over TCP.
	autoLeaders = 4
	// A node sums in groups only if they average minGroup ranks. Below that the
	// extra pass moves as many bytes between caches as it saves.
	minGroup = 3
)

// A Member is what all ranks know about one rank.
type Member struct {
	host.Place
	Node           int  // equal for ranks that can share memory
	Oversubscribed bool // its machine has more ranks than CPUs
}

// A Layout is the hierarchy of a communicator.
type Layout struct {
	Nodes []Node
	// Lanes is how many chunks can cross the network side by side.
	Lanes int
	// LaneBytes is the room for one lane's chunks. Only what a call uses of it takes memory.
	LaneBytes int
	// Order lists the ranks node by node; node i has Order[Starts[i]:Starts[i+1]].
	Order, Starts []int
	// NodeOf gives each rank's index in Nodes.
	NodeOf []int
	// MostLocal is the number of ranks on the fullest node.
	MostLocal int
}

// A Node is ranks that share a segment. Groups and Leaders hold indexes into Ranks.
type Node struct {
	Ranks []int
	// Groups partition the ranks by the cache or memory they share. Each sums its
	// own inputs first. GroupedBy says what they share, if there are several.
	Groups    [][]int
	GroupedBy string
	// Leaders has the leader of each lane. The first also leads the signature exchange.
	Leaders        []int
	Oversubscribed bool
}

// RanksAt returns the ranks at some indexes into Ranks.
func (n *Node) RanksAt(indexes []int) []int {
	ranks := make([]int, len(indexes))
	for i, index := range indexes {
		ranks[i] = n.Ranks[index]
	}
	return ranks
}

// Size is the number of ranks.
func (l *Layout) Size() int { return len(l.Order) }

// Distributed reports whether there is a step between nodes.
func (l *Layout) Distributed() bool { return len(l.Nodes) > 1 }

// IsOneGroup reports whether all ranks are on one node and in one group, so that each can read all the others directly.
func (l *Layout) IsOneGroup() bool { return len(l.Nodes) == 1 && len(l.Nodes[0].Groups) == 1 }

// LeadersOf lists the rank that leads a lane on each node.
func (l *Layout) LeadersOf(lane int) []int {
	ranks := make([]int, len(l.Nodes))
	for i, node := range l.Nodes {
		ranks[i] = node.Ranks[node.Leaders[lane]]
	}
	return ranks
}

// NewLayout arranges a communicator's ranks. Without shared memory, each is a node of its own.
func NewLayout(members []Member, settings *config.Values) *Layout {
	keys := Sharers(members, settings)
	if settings.SHM && settings.Reproducible {
		keys = subtrees(members)
	}
	nodes := partition(len(members), func(rank int) int { return keys[rank] })
	l := &Layout{NodeOf: make([]int, len(members)), Starts: []int{0}, LaneBytes: config.MaxChunk}
	for i, ranks := range nodes {
		for _, rank := range ranks {
			l.NodeOf[rank] = i
		}
		l.Order = append(l.Order, ranks...)
		l.Starts = append(l.Starts, len(l.Order))
		l.MostLocal = max(l.MostLocal, len(ranks))
	}
	switch {
	case len(nodes) == 1:
		l.Lanes = 1
	case settings.Leaders == config.Auto:
		l.Lanes = min(l.MostLocal, autoLeaders)
	default:
		l.Lanes = settings.Leaders
	}
	for _, ranks := range nodes {
		l.Nodes = append(l.Nodes, newNode(members, ranks, l.Lanes, !settings.Reproducible))
	}
	return l
}

// MakeRoomForLinks gives the lanes room for as many chunks as a link between hosts may need in flight.
func (l *Layout) MakeRoomForLinks() {
	l.LaneBytes = MaxLaneBytes / l.Lanes / config.MaxChunk * config.MaxChunk
}

// Sharers gives each rank a number that is equal for those that exchange messages through shared memory.
func Sharers(members []Member, settings *config.Values) []int {
	nodeOf := make([]int, len(members))
	for rank, member := range members {
		nodeOf[rank] = rank
		if settings.SHM {
			nodeOf[rank] = member.Node
		}
	}
	return nodeOf
}

// Flat is the layout of the linear algorithms: no hierarchy and one lane.
func Flat(members []Member) *Layout { return NewLayout(members, &config.Values{Leaders: 1}) }

func newNode(members []Member, ranks []int, lanes int, mayGroup bool) Node {
	node := Node{Ranks: ranks}
	places := make([]host.Place, len(ranks))
	for i, rank := range ranks {
		places[i] = members[rank].Place
		node.Oversubscribed = node.Oversubscribed || members[rank].Oversubscribed
	}
	node.Leaders = chooseLeaders(places, lanes)
	if !mayGroup {
		clear(places)
	}
	node.Groups, node.GroupedBy = group(places)
	return node
}

// chooseLeaders takes the ranks near a NIC first. If those lie on several NUMA nodes, the lanes take these in turn,
// however many ranks each has. So every socket's NICs carry data, and a lane stays on one rail from node to node.
func chooseLeaders(places []host.Place, lanes int) (leaders []int) {
	var near, far []int
	for i, place := range places {
		if place.NearNIC {
			near = append(near, i)
		} else {
			far = append(far, i)
		}
	}
	slices.SortStableFunc(near, func(a, b int) int { return places[a].NUMA - places[b].NUMA })
	sockets := partition(len(near), func(i int) int { return places[near[i]].NUMA })
	for lane := range lanes {
		if len(sockets) > 1 {
			socket := sockets[lane%len(sockets)]
			leaders = append(leaders, near[socket[lane/len(sockets)%len(socket)]])
		} else {
			leaders = append(leaders, slices.Concat(near, far)[lane%len(places)])
		}
	}
	return leaders
}

// group splits a node's ranks at the finest level that leaves useful groups.
func group(places []host.Place) (groups [][]int, by string) {
	for _, level := range []struct {
		name string
		key  func(host.Place) host.Place
	}{
		{"L3 cache", func(p host.Place) host.Place { return host.Place{NUMA: p.NUMA, L3: p.L3} }},
		{"NUMA node", func(p host.Place) host.Place { return host.Place{NUMA: p.NUMA} }},
	} {
		groups = partition(len(places), func(i int) host.Place { return level.key(places[i]) })
		if len(groups) > 1 && len(places) >= minGroup*len(groups) {
			if len(groups) == len(partition(len(places), func(i int) int { return places[i].NUMA })) {
				return groups, "NUMA node"
			}
			return groups, level.name
		}
	}
	return partition(len(places), func(int) bool { return true }), ""
}

// partition splits 0..n-1 into the classes of equal keys, in order of first appearance.
func partition[K comparable](n int, key func(int) K) [][]int {
	var classes [][]int
	index := map[K]int{}
	for i := range n {
		k := key(i)
		if _, seen := index[k]; !seen {
			index[k], classes = len(classes), append(classes, nil)
		}
		classes[index[k]] = append(classes[index[k]], i)
	}
	return classes
}
