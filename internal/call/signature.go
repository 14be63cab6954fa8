package call

import (
	"cmp"
	"fmt"
	"slices"
	"structs"

	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/phrase"
)

// A Signature is what all ranks of a call must agree on. It crosses shared
// memory and the network as it lies in memory.
type Signature struct {
	_     structs.HostLayout
	Count int64 // elements of Type in one block; with varying counts, in the longest
	Root  int16
	// Folded is the size of the program's own elements, in AllreduceFunc. That call's Type is Uint8.
	Folded ElementSize
	Kind   Kind
	Type   kernel.Type
	Op     kernel.Op
	OnGPU  bool
}

// An ElementSize holds a number of bytes from 1 to MaxElementBytes.
type ElementSize uint16

// SizeOfElement returns the ElementSize of so many bytes.
func SizeOfElement(bytes int) ElementSize { return ElementSize(bytes - 1) }

// Bytes is the reverse of SizeOfElement.
func (s ElementSize) Bytes() int { return int(s) + 1 }

// SignatureBytes is the size of a Signature. It has no padding, so two compare as plain memory.
const SignatureBytes = 16

// BlockBytes is the size of one block.
func (s Signature) BlockBytes() int { return int(s.Count) * s.Type.Size() }

// Bytes is the size of the longer of the call's two buffers, on size ranks.
func (s Signature) Bytes(size int) int { return s.BlockBytes() * s.Kind.Blocks(size) }

// Lengths returns the bytes in a rank's output and input, on size ranks.
func (s Signature) Lengths(size int) (dst, src int) {
	return s.BlockBytes() * s.Kind.Senders().Blocks(size), s.BlockBytes() * s.Kind.Receivers().Blocks(size)
}

// Includes reports whether a rank is ever among a party of the call.
func (s *Signature) Includes(p Party, rank int) bool { return p != Root || rank == int(s.Root) }

// InPlace returns the output and input of a rank's call that works in place on whole, the longer of the two.
func (s Signature) InPlace(rank int, whole []byte) (dst, src []byte) {
	switch senders, receivers := s.Kind.Senders(), s.Kind.Receivers(); {
	case senders == Owner && receivers != Owner:
		return whole, whole[s.InPlaceOffset(rank):][:s.BlockBytes()]
	case receivers == Owner && senders != Owner:
		return whole[-s.InPlaceOffset(rank):][:s.BlockBytes()], whole
	}
	return whole, whole
}

// InPlaceOffset is how many bytes after a rank's output its input starts, if the call works in place.
func (s Signature) InPlaceOffset(rank int) int {
	switch senders, receivers := s.Kind.Senders(), s.Kind.Receivers(); {
	case senders == Owner && receivers != Owner:
		return rank * s.BlockBytes()
	case receivers == Owner && senders != Owner:
		return -rank * s.BlockBytes()
	}
	return 0
}

// Neighbours says from whom a rank receives in a pattern of messages, or -1, and to whom it sends.
//
//	PingPong   each rank of the first half and its like in the second; an odd one out is its own partner
//	SendRecv   a ring
//	Multicast  from the root to all others
func (s Signature) Neighbours(rank, size int) (from int, to []int) {
	switch half := size / 2; {
	case s.Kind == SendRecv:
		return (rank + size - 1) % size, []int{(rank + 1) % size}
	case s.Kind == PingPong && rank == 2*half:
		return rank, []int{rank}
	case s.Kind == PingPong:
		return (rank + half) % (2 * half), []int{(rank + half) % (2 * half)}
	case rank != int(s.Root):
		return int(s.Root), nil
	}
	for other := range size {
		if other != rank {
			to = append(to, other)
		}
	}
	return -1, to
}

func (s Signature) String() string { return s.Phrase().String() }

// Phrase writes the call as in "Reduce(8 int32, Sum, root 1)".
func (s Signature) Phrase() phrase.Phrase {
	text, end := fmt.Sprintf("%v(%d %v", s.Kind, s.Count, s.Type), ")"
	switch {
	case s.Kind >= NumKinds: // it came from a damaged peer
		return phrase.Of("%v", s.Kind)
	case s.Kind == AllreduceFunc:
		return phrase.Of("%v(%d elements of %d bytes)", s.Kind, s.Count/int64(s.Folded.Bytes()), s.Folded.Bytes())
	case s.Kind.Is(Varying) || s.Kind == ShareFrom:
		text = fmt.Sprintf("%v(%v", s.Kind, s.Type)
	case s.Kind.Blocks(2) > 1:
		text += " a rank"
	case s.Kind.Senders() == Nobody && !s.Kind.Is(Pattern) && s.Kind != Alloc && s.Kind != Share:
		return phrase.Of("%v", s.Kind)
	}
	if s.Kind.Reduces() {
		text += ", " + s.Op.String()
	}
	if s.OnGPU {
		end = ", on a GPU)"
	}
	if s.Kind.Rooted() {
		return phrase.Of("%s, root %d%s", text, phrase.Rank(s.Root), end)
	}
	return phrase.Of("%s%s", text, end)
}

// OddAndUsual returns the first rank whose value differs from that of most ranks, or -1, and the first that has that value.
func OddAndUsual[T cmp.Ordered](values []T) (odd, usual int) {
	median := slices.Sorted(slices.Values(values))[len(values)/2] // the majority's, if there is one
	return slices.IndexFunc(values, func(value T) bool { return value != median }), slices.Index(values, median)
}
