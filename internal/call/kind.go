// Package call describes a call: what kind it is, what all ranks must agree on, and what
// its arguments must be like. Every front, for the host and for GPUs, checks by these rules.
package call

import "fmt"

// Kind is which function is called.
type Kind uint8

// The kinds. Their numbers cross the network, but
// their order means nothing: the table below says what each kind is.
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
	New
	PickDevice
	Free
	Register
	Unregister
	ReduceScatterV
	Shrink
	Grow
	Recover
	// Refused stands for a call of PyTorch's that has raised an error on this rank, so that no rank waits for it.
	Refused
	NumKinds
)

// A Class is a set of kinds that the code treats alike. Classes can be combined with |.
type Class uint8

// The classes.
const (
	Pipelined Class = 1 << iota // collectives that go through the three levels in chunks
	Blockwise                   // collectives in which each block has one sender and one receiver
	Prefix                      // prefix sums
	NoData                      // the barrier
	Varying                     // collectives with a count for each rank
	UserOp                      // the reduction with the program's own function
	Pattern                     // patterns of messages that bench measures

	Collective = Pipelined | Blockwise | Prefix | NoData | Varying | UserOp
	Measurable = Pipelined | Blockwise | Prefix | NoData | Pattern
)

// A Party is the ranks that send, or that receive, one element of a collective.
// Where everyone sends an element, it is reduced. Otherwise it is copied.
type Party uint8

// The parties.
const (
	Nobody Party = iota
	Everyone
	Root
	Owner // the vector has a block for each rank, and this is the block's rank
)

var kinds = [NumKinds]struct {
	name               string
	class              Class
	senders, receivers Party
	equalCounts        Kind     // of a Varying kind
	algorithms         []string // between nodes, of a Pipelined kind
}{
	Allreduce:      {"Allreduce", Pipelined, Everyone, Everyone, 0, []string{"linear", "reduce-bcast", "recursive-doubling", "rabenseifner", "ring", "pairwise"}},
	Reduce:         {"Reduce", Pipelined, Everyone, Root, 0, []string{"linear", "binomial", "chain", "pairwise"}},
	Bcast:          {"Bcast", Pipelined, Root, Everyone, 0, []string{"linear", "binomial", "chain", "scatter-allgather", "pairwise", "multicast"}},
	Allgather:      {"Allgather", Pipelined, Owner, Everyone, 0, []string{"linear", "recursive-doubling", "ring", "pairwise"}},
	ReduceScatter:  {"ReduceScatter", Pipelined, Everyone, Owner, 0, []string{"linear", "ring", "pairwise"}},
	Barrier:        {"Barrier", NoData, Nobody, Nobody, 0, nil},
	Gather:         {"Gather", Blockwise, Owner, Root, 0, nil},
	Scatter:        {"Scatter", Blockwise, Root, Owner, 0, nil},
	Alltoall:       {"Alltoall", Blockwise, Owner, Owner, 0, nil},
	Scan:           {"Scan", Prefix, Everyone, Everyone, 0, nil},
	Exscan:         {"Exscan", Prefix, Everyone, Everyone, 0, nil},
	GatherV:        {"GatherV", Varying, Owner, Root, Gather, nil},
	ScatterV:       {"ScatterV", Varying, Root, Owner, Scatter, nil},
	AlltoallV:      {"AlltoallV", Varying, Owner, Owner, Alltoall, nil},
	AllgatherV:     {"AllgatherV", Varying, Owner, Everyone, Allgather, nil},
	ReduceScatterV: {"ReduceScatterV", Varying, Everyone, Owner, ReduceScatter, nil},
	AllreduceFunc:  {"AllreduceFunc", UserOp, Everyone, Everyone, 0, nil},
	PingPong:       {"PingPong", Pattern, Nobody, Nobody, 0, nil},
	SendRecv:       {"SendRecv", Pattern, Nobody, Nobody, 0, nil},
	Multicast:      {"Multicast", Pattern, Root, Everyone, 0, nil},

	Send: {name: "Send"}, Recv: {name: "Recv"},
	Init: {name: "Init"}, Dup: {name: "Dup"}, Split: {name: "Split"}, SplitType: {name: "SplitType"}, Shrink: {name: "Shrink"}, Grow: {name: "Grow"},
	Recover: {name: "Recover"}, Refused: {name: "a collective that refused its arguments"},
	Alloc: {name: "Alloc"}, Share: {name: "Share"}, ShareFrom: {name: "ShareFrom", senders: Root, receivers: Everyone},
	New: {name: "New"}, PickDevice: {name: "PickDevice"}, Free: {name: "Free"}, Register: {name: "Register"}, Unregister: {name: "Unregister"},
}

// Kinds lists the kinds of a class.
func Kinds(class Class) (list []Kind) {
	for k := range NumKinds {
		if k.Is(class) {
			list = append(list, k)
		}
	}
	return list
}

func (k Kind) String() string {
	if k >= NumKinds {
		return fmt.Sprintf("call(%d)", uint8(k))
	}
	return kinds[k].name
}

// Is reports whether k is in a class.
func (k Kind) Is(class Class) bool { return kinds[k].class&class != 0 }

// Senders is who sends an element.
func (k Kind) Senders() Party { return kinds[k].senders }

// Receivers is who receives an element.
func (k Kind) Receivers() Party { return kinds[k].receivers }

// Algorithms names the algorithms between nodes that a setting may force for k.
func (k Kind) Algorithms() []string { return kinds[k].algorithms }

// WithEqualCounts is Gather for GatherV, and so on. Other kinds stay as they are.
func (k Kind) WithEqualCounts() Kind {
	if k.Is(Varying) {
		return kinds[k].equalCounts
	}
	return k
}

// SharesCounts reports whether k has varying counts that every rank is given.
func (k Kind) SharesCounts() bool { return k.Is(Varying) && k.WithEqualCounts().Is(Pipelined) }

// Reduces reports whether k combines elements.
func (k Kind) Reduces() bool { return k.Senders() == Everyone }

// Terms is how many ranks' inputs make up a rank's result, in a Scan or an Exscan.
func (k Kind) Terms(rank int) int {
	if k == Exscan {
		return rank
	}
	return rank + 1
}

// Rooted reports whether k has a root.
func (k Kind) Rooted() bool { return k.Senders() == Root || k.Receivers() == Root }

// Blocks is the number of blocks in the longer of k's two buffers, on size ranks.
func (k Kind) Blocks(size int) int { return max(k.Senders().Blocks(size), k.Receivers().Blocks(size)) }

// Blocks is the number of blocks in a buffer that has one for each of p's owners, on size ranks.
func (p Party) Blocks(size int) int {
	if p == Owner {
		return size
	}
	return 1
}
