package plan

import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

// A Way is how the blocks of a Gather, Scatter, Alltoall or prefix sum travel.
type Way uint8

// The ways.
const (
	Carried  Way = iota // all of them ride in one Allgather or Bcast, which is the opening too
	Combined            // in messages, of which one goes between any two nodes
	Direct              // in messages from rank to rank
)

// Switch points. They are estimates, from those of the other collectives.
const (
	// Carrying moves blocks to ranks that don't want them, and saves a second wait. These bound all blocks together.
	carriedLocal   = 4 << 10
	carriedCrowded = 32 << 10
	carriedNetwork = 64 << 10
	// Combining copies each block four more times, and saves a packet for each.
	combinedBlock = 2 << 10
	// A giver's blocks ride in its post up to here. Past it, laying out and picking up gain by overlapping.
	stagedSmall = 32 << 10
	// workingBytes bounds what a rank sets aside.
	workingBytes = 8 << 20
)

// WayOf chooses the way of a call.
func WayOf(s call.Signature, l *Layout) Way {
	block, limit := int(s.Count)*s.Type.Size(), carriedLocal
	blocks, held := l.Size(), l.Size()
	if s.Kind == call.Alltoall {
		blocks, held = blocks*blocks, held*l.MostLocal
	}
	if l.Distributed() {
		limit = carriedNetwork
	} else if l.Nodes[0].Oversubscribed {
		limit = carriedCrowded
	}
	switch {
	case block <= limit/blocks:
		return Carried
	case !s.Kind.Reduces() && l.Distributed() && l.MostLocal > 1 && block <= combinedBlock && 4*held*block <= workingBytes:
		return Combined
	}
	return Direct
}

// Stages reports whether a call's blocks pass through the segment of its one node, whatever its Way.
func Stages(s call.Signature, l *Layout) bool {
	if s.Kind < call.Gather || s.Kind > call.Alltoall || s.Count == 0 || l.Distributed() || l.Size() == 1 {
		return false
	}
	return len(l.Nodes[0].Groups) == 1 || WayOf(s, l) != Carried // an opening that fans in has no room for them
}

func (p *Plan) chooseDeal(l *Layout, settings *config.Values) {
	node, width := &l.Nodes[0], p.Kind.Receivers().Count(l.Size())*p.Type.Size()
	given, limit := int(p.Count)*width, stagedSmall
	if node.Oversubscribed {
		limit = config.MaxSmall
	}
	p.Piggybacked = len(node.Groups) == 1 && given <= orElse(settings.Small, limit)
	p.Why, p.Local = "all ranks share one node, so each picks its blocks up from the segment", kernel.New(kernel.Sum, p.Type, p.Type, 1)
	p.Piece = min(int(p.Count), max(1, orElse(settings.Chunk, copyChunk(node, given))/width))
}

// copyChunk cuts even a short message in several, since its readers are idle until the first has been written.
func copyChunk(node *Node, bytes int) int {
	if node.Oversubscribed { // but each chunk costs a turn on the core
		return min(networkChunk, max(localChunk, bytes/8))
	}
	return min(localChunk, max(2*minSlice, bytes/8&^63))
}

// AlltoallLap is the bytes of each block that a direct Alltoall moves at a time.
func AlltoallLap(ranks int) int { return max(4<<10, workingBytes/ranks&^63) }
