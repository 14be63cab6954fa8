package plan

import "github.com/hiercoll/hiercoll/internal/call"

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
	} else if l.Nodes[0].Crowded {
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

// AlltoallLap is the bytes of each block that a direct Alltoall moves at a time.
func AlltoallLap(ranks int) int { return max(4<<10, workingBytes/ranks&^63) }
