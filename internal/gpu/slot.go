package gpu

import (
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
)

// NumSlots is how many pieces of messages a rank may have on their way out, and how many on their way in.
const NumSlots = 16

// A Slot carries one piece of a message at a time, in pinned memory or in the receiver's staging buffer.
type Slot struct {
	*Gate
	Index  int
	Pinned []byte
	home   chan<- *Slot
}

// Release frees a slot that the GPU is done with.
func (s *Slot) Release() { s.home <- s }

// Slots are those of one direction. Any goroutine may take one from Free.
type Slots struct {
	Free chan *Slot
	all  []*Slot
}

func (n *Node) openSlots(gates []*Gate) error {
	bytes := n.PieceBytes(false)
	pinned, err := n.allocPinned(len(gates) * bytes)
	if err != nil {
		return err
	}
	for i, slots := range []*Slots{&n.Outbound, &n.Inbound} {
		slots.Free = make(chan *Slot, NumSlots)
		for index := range NumSlots {
			slots.all = append(slots.all, &Slot{gates[i*NumSlots+index], index, pinned[(i*NumSlots+index)*bytes:][:bytes], slots.Free})
			slots.Free <- slots.all[index]
		}
	}
	return nil
}

// PieceBytes is the most that a slot holds. It needs no Within.
func (n *Node) PieceBytes(throughIPC bool) int {
	if throughIPC {
		return n.room / NumSlots
	}
	return n.room / NumSlots / 4
}

// A Piece is a part of a message, with this rank's slot for it.
type Piece struct {
	Span
	*Slot
	Peer int
	// ThroughIPC has the piece pass through the receiver's staging buffer, at the place of its slot ToSlot.
	ThroughIPC bool
	ToSlot     int
}

// OnHost is what crosses between the hosts. Through IPC that is an empty message, which says that the piece is there.
func (p Piece) OnHost() []byte {
	if p.ThroughIPC {
		return nil
	}
	return p.Pinned[:p.bytes()]
}

func (n *Node) placeOf(p Piece, receiver int) cuda.Ptr {
	if p.ThroughIPC {
		return n.stagingOf(receiver, stagedPieces).Plus(p.ToSlot * n.PieceBytes(true))
	}
	return addressOf(p.Pinned)
}

// QueueSend has the stream copy a piece out, and then signal.
func (n *Node) QueueSend(p Piece, stream cuda.Stream) error {
	q := queue{Node: n, gate: p.Gate, stream: stream}
	q.copy(n.placeOf(p, p.Peer), p.Start, p.Span, !p.ThroughIPC)
	q.signal()
	return q.end()
}

// QueueReceive holds the stream until the piece has come, and has it copy that in and then signal.
func (n *Node) QueueReceive(p Piece, stream cuda.Stream) error {
	q := queue{Node: n, gate: p.Gate, stream: stream}
	q.hold()
	q.copy(p.Start, n.placeOf(p, n.rank), p.Span, !p.ThroughIPC)
	q.poison(0, p.Span)
	q.signal()
	return q.end()
}
