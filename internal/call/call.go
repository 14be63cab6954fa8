// Package call describes a collective call, in the form that ranks compare.
package call

import (
	"fmt"
	"structs"

	"github.com/hiercoll/hiercoll/internal/kernel"
)

// Kind is which collective is called.
type Kind uint8

// The kinds. Their numbers are part of the wire protocol.
const (
	Allreduce Kind = iota
	Reduce
	Bcast
	Allgather
	ReduceScatter
	Barrier
	Gather
	Scatter
	Alltoall
	Scan
	Exscan
	PingPong
	SendRecv
	Multicast
	Alloc
	Init
	Dup
	Split
	SplitType
	Send
	Recv
	GatherV
	ScatterV
	AlltoallV
	AllgatherV
	AllreduceFunc
	Share
	ShareFrom
	NumKinds

	// NumDataKinds counts the kinds whose rounds move data.
	NumDataKinds = Barrier
)

var kindNames = [NumKinds]string{
	"Allreduce", "Reduce", "Bcast", "Allgather", "ReduceScatter", "Barrier",
	"Gather", "Scatter", "Alltoall", "Scan", "Exscan", "PingPong", "SendRecv", "Multicast",
	"Alloc", "Init", "Dup", "Split", "SplitType",
	"Send", "Recv", "GatherV", "ScatterV", "AlltoallV", "AllgatherV", "AllreduceFunc", "Share", "ShareFrom",
}

// CollectiveNames lists the kinds that can be measured and explained, indexed by Kind.
func CollectiveNames() []string { return kindNames[:Multicast+1] }

func (k Kind) String() string {
	if k >= NumKinds {
		return fmt.Sprintf("call(%d)", uint8(k))
	}
	return kindNames[k]
}

// A Party is the ranks that give, or get, one element of a collective.
//
// The collectives differ only in their two parties. Where the giver is Everyone
// the elements are reduced; otherwise they are copied.
type Party uint8

// The parties.
const (
	Nobody Party = iota
	Everyone
	Root
	Owner // the vector has a block for each rank, and this is the block's rank
)

var parties = [NumKinds]struct{ from, to Party }{
	Allreduce:     {Everyone, Everyone},
	Reduce:        {Everyone, Root},
	Bcast:         {Root, Everyone},
	Allgather:     {Owner, Everyone},
	ReduceScatter: {Everyone, Owner},
	Gather:        {Owner, Root},
	Scatter:       {Root, Owner},
	Alltoall:      {Owner, Owner},
	Scan:          {Everyone, Everyone},
	Exscan:        {Everyone, Everyone},
	Multicast:     {Root, Everyone},
}

// Senders is who gives an element.
func (k Kind) Senders() Party { return parties[k].from }

// Receivers is who gets an element.
func (k Kind) Receivers() Party { return parties[k].to }

// Reduces reports whether k combines elements.
func (k Kind) Reduces() bool { return k.Senders() == Everyone }

// Rooted reports whether k has a root.
func (k Kind) Rooted() bool { return k.Senders() == Root || k.Receivers() == Root }

// Blocks is the number of blocks in k's vector on size ranks.
func (k Kind) Blocks(size int) int {
	if k.Senders() == Owner || k.Receivers() == Owner {
		return size
	}
	return 1
}

// A Signature is what all ranks of a call must agree on. It crosses shared
// memory and the network as it lies in memory.
type Signature struct {
	_     structs.HostLayout
	Count int64 // elements in one block
	Root  int32 // for SplitType, the level; for AllreduceFunc, the bytes in an element
	Kind  Kind
	Type  kernel.Type
	Op    kernel.Op
	// For is the user's call, where this round is of another kind. Allreduce never is, so zero means none.
	For Kind
}

// SignatureBytes is the size of a Signature.
const SignatureBytes = 16

// Bytes is the size of the call's whole vector on size ranks.
func (s Signature) Bytes(size int) int { return int(s.Count) * s.Kind.Blocks(size) * s.Type.Size() }

func (s Signature) String() string {
	carried := s.For != 0
	switch s.Kind = s.Caller(); {
	case s.Kind == SplitType:
		return fmt.Sprintf("SplitType(level %d)", s.Root)
	case s.Kind == AllreduceFunc:
		return fmt.Sprintf("%v(%d elements of %d bytes)", s.Kind, s.Count/int64(max(1, s.Root)), s.Root)
	case carried && (s.Kind == GatherV || s.Kind == ScatterV || s.Kind == ShareFrom):
		return fmt.Sprintf("%v(%v, root %d)", s.Kind, s.Type, s.Root)
	case carried && (s.Kind == AlltoallV || s.Kind == AllgatherV):
		return fmt.Sprintf("%v(%v)", s.Kind, s.Type)
	case s.Kind >= NumDataKinds && s.Kind != Alloc && !s.Kind.IsDealt() && s.Count == 0:
		return s.Kind.String()
	}
	text := fmt.Sprintf("%v(%d %v", s.Kind, s.Count, s.Type)
	if carried && s.Kind.Receivers() == Owner {
		text += " in all"
	} else if s.Kind.Blocks(2) > 1 {
		text += " a rank"
	}
	if s.Kind.Reduces() {
		text += ", " + s.Op.String()
	}
	if s.Kind.Rooted() {
		text += fmt.Sprintf(", root %d", s.Root)
	}
	return text + ")"
}
