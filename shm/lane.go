package shm

// LaneMemory is the part of the segment in which a lane's chunks cross the
// network. It holds no flag and no rank's input, so other nodes may write to it.
func (n *Node) LaneMemory(lane int) []byte { return n.results[lane] }
