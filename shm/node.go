package shm

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/kernel"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A Node is one rank's side of its node's segment. Ranks are known here by their
// index in the node; a rank alone on its node has a Node too, on private memory.
type Node struct {
	segment
	*plan.Node
	layout   *plan.Layout
	me       int
	first    int   // where the node's ranks start in layout.Order
	everyone []int // 0, 1, 2, ...
	group    int   // which of Groups this rank is in
	index    int   // where in that group

	isOneGroup bool // the layout's

	reserved           need // the first whose pages are not reserved yet
	reservedForBatches int  // bytes of each lane
	hasPeers           bool // AwaitPeers has succeeded
	bells              []wait.Bell
	waiter             *wait.Waiter
	meter              *kernel.Meter

	// The call in progress.
	round     uint64
	trades    uint64        // rounds so far whose payload was not tiny; see payloadTurn
	fenced    atomic.Uint64 // storing to it orders this rank's stores before its loads
	completed uint64        // as in this rank's flags
	plan      *plan.Round
	schedule  *schedule
	dst, src  []byte
	root      int // of a collective that has one; -1 if on another node
	shared    sharedBuffers
	pipeline  pipeline
	uneven    unevenPieces

	dsts, srcs [][]byte // arguments for the kernels, kept to save allocating
}

// NewNode returns rank's side of the zeroed segment in memory. Events has, for
// each rank of the node that may sleep on sockets, the eventfd that wakes it. The
// waiter is given its bell.
func NewNode(memory []byte, l *plan.Layout, rank int, events map[int]sys.FD, w *wait.Waiter, meter *kernel.Meter) *Node {
	n := &Node{layout: l, first: l.Starts[l.NodeOf[rank]], isOneGroup: l.IsOneGroup(), waiter: w, meter: meter}
	n.Node, n.me = locate(l, rank)
	n.segment = carve(memory, l, n.Node, n.me)
	for i, member := range n.Ranks {
		n.everyone = append(n.everyone, i)
		event, polls := events[member]
		if !polls {
			event = sys.NoFD
		}
		n.bells = append(n.bells, wait.Bell{Word: &n.flags[i].bell.Uint32, Event: event, Sleepers: &n.header.sleepers.Uint32})
	}
	for g, group := range n.Groups {
		if index := slices.Index(group, n.me); index >= 0 {
			n.group, n.index = g, index
		}
	}
	if w.Bell.Word == nil {
		w.Bell = n.bells[n.me]
	}
	n.dsts, n.srcs = make([][]byte, 0, len(n.Ranks)+1), make([][]byte, 0, len(n.Ranks))
	n.shared.places = make([]location, len(n.Ranks))
	return n
}

func locate(l *plan.Layout, rank int) (node *plan.Node, index int) {
	node = &l.Nodes[l.NodeOf[rank]]
	index, _ = slices.BinarySearch(node.Ranks, rank)
	return node, index
}

// Index is this rank's place in Ranks.
func (n *Node) Index() int { return n.me }

// Leads reports whether this rank leads a lane.
func (n *Node) Leads(lane int) bool { return n.Leaders[lane] == n.me }

// Reserve reserves the pages of this rank that a round needs, or with nil that any does. So a
// communicator takes memory only as it is used, and a lack of it is an error and not a kill.
func (n *Node) Reserve(p *plan.Round) error {
	if p == nil || !p.Piggybacked {
		return cmp.Or(n.reserve(largeCalls), n.reserveBatches(p))
	}
	switch bytes := 2 * p.Bytes(n.layout.Size()); { // sums of half floats are twice as long
	case bytes <= plan.TinyBytes:
		return n.reserve(tinyCalls)
	case bytes <= shortBytes:
		return n.reserve(shortCalls)
	}
	return n.reserve(smallCalls)
}

// reserveBatches reserves what a round uses of this rank's lanes, beyond the ring that any large call has.
func (n *Node) reserveBatches(p *plan.Round) error {
	if p == nil || p.Batch <= 1 || n.meter.Dry || n.worksInDst(p, p.Kind != call.Reduce) {
		return nil
	}
	slots := n.resultRing(p, p.Chunks())
	if bytes := slots.stride*slots.depth - ringBytes; bytes > n.reservedForBatches {
		for _, rest := range n.own[longLinks] {
			if err := host.Reserve(context.Background(), rest[n.reservedForBatches:bytes]); err != nil {
				return err
			}
		}
		n.reservedForBatches = bytes
	}
	return nil
}

func (n *Node) reserve(needed need) error {
	for ; n.reserved <= needed && !n.meter.Dry; n.reserved++ {
		if err := host.Reserve(context.Background(), n.own[n.reserved]...); err != nil {
			return err
		}
	}
	return nil
}

// AwaitPeers comes after Reserve and before the first round. A page lies on the NUMA node
// of the rank that touches it first, so nobody may poll an envelope that its owner has not reserved.
func (n *Node) AwaitPeers() error {
	if n.hasPeers || n.meter.Dry {
		return nil
	}
	n.raise(&n.flags[n.me].present.Uint64, 1)
	for _, rank := range n.polled() {
		if err := n.awaitFlag(&n.flags[rank].present.Uint64, 1, rank); err != nil {
			return err
		}
	}
	n.hasPeers = true
	return nil
}

// polled lists the ranks whose envelopes this one polls. A long wait for any other would cost a control link to it.
func (n *Node) polled() []int {
	ranks := []int{n.Leaders[0]}
	if n.isOneGroup || len(n.Groups) == 1 && n.Leads(0) || len(n.Groups) > 1 && n.index == 0 {
		ranks = append(ranks, n.Groups[n.group]...)
	}
	for _, group := range n.Groups {
		if n.Leads(0) {
			ranks = append(ranks, group[0])
		}
	}
	return ranks
}

// Complete announces that this rank has finished with its last round, and with any messages that followed it.
func (n *Node) Complete() {
	if n.completed != n.round {
		n.completed = n.round
		sys.StoreRelease(&n.flags[n.me].completed.Uint64, n.round)
	}
}

// Begin starts a round, and completes the one before. A buffer that the call does not use on this rank is nil.
func (n *Node) Begin(round uint64, p *plan.Round, dst, src []byte) {
	n.Complete()
	n.round, n.dst, n.src = round, dst, src
	n.adopt(p)
}

func (n *Node) adopt(p *plan.Round) {
	if n.plan, n.root, n.uneven.to = p, int(p.Root), 0; n.layout.Distributed() {
		index, isHere := slices.BinarySearch(n.Ranks, n.root)
		if n.root = index; !isHere {
			n.root = -1
		}
	}
}

// isOneWay reports whether all of the round's data goes from one rank to one other. Such data is worth streaming.
func (n *Node) isOneWay() bool { return n.isPair && n.plan.Kind.Rooted() }

// put copies this rank's data to the segment.
func (n *Node) put(dst, src []byte) {
	if n.isOneWay() {
		n.meter.Stream(dst, src)
	} else {
		n.meter.Copy(dst, src)
	}
}

// receives is false for a rank that gets nothing. The buffer of a Bcast's root is only read.
func (n *Node) receives() bool {
	return len(n.dst) > 0 && (n.plan.Kind != call.Bcast || n.root != n.me)
}

// End finishes a round's work in the segment, which ended with err, and returns the round's error. From
// then on, neither this rank nor a peer uses the caller's buffers.
func (n *Node) End(err error) error {
	if err != nil || n.shared.located || !n.plan.Piggybacked {
		err = n.endUnusually(err)
	}
	// The kernels' arguments may still point to a small buffer: clearing them would cost more than it frees.
	n.dst, n.src = nil, nil
	return err
}

// endUnusually is the part of End for a round that has failed, or has moved chunks.
func (n *Node) endUnusually(err error) error {
	if err == nil && n.shared.dsts && n.shared.dst.unshared.Load() {
		err = errUnshared // the peers wrote their slices to pages that this rank no longer maps
	}
	if err != nil {
		if fenceErr := n.fence(err); fenceErr != nil {
			err = fault.New(fault.System, n.Ranks[n.me], "%w; a stopped rank may still write to the buffer, so do not use it again: %w", err, fenceErr)
		}
	}
	clear(n.dsts[:cap(n.dsts)])
	clear(n.srcs[:cap(n.srcs)])
	return err
}

// Completed is the last round that a rank finished with, if it is on this node.
// It may be called from any goroutine.
func (n *Node) Completed(rank int) (round uint64, known bool) {
	index, here := slices.BinarySearch(n.Ranks, rank)
	if !here {
		return 0, false
	}
	return n.flags[index].completed.Load(), true
}

// raise announces a count, and wakes those who sleep waiting for this rank.
func (n *Node) raise(flag *atomic.Uint64, count uint64) {
	flag.Store(count)
	if n.header.sleepers.Load() != 0 { // or each flag would cost a look at every bell
		n.ringBells()
	}
}

func (n *Node) ringBells() {
	ringer := wait.LocalRank(n.me)
	for _, bell := range n.bells {
		bell.Ring(ringer)
	}
}

// reached reports whether a flag of the rank writer has come to count. If not, the waiter is told.
func (n *Node) reached(flag *atomic.Uint64, count uint64, writer int) bool {
	if n.meter.Dry {
		n.meter.Pretend(nil)
		return true
	}
	if flag.Load() >= count {
		return true
	}
	n.waiter.OnLocal(writer, n.Ranks[writer])
	return false
}

func (n *Node) awaitFlag(flag *atomic.Uint64, count uint64, writer int) error {
	for !n.reached(flag, count, writer) {
		if err := n.waiter.Idle(); err != nil {
			return err
		}
	}
	n.waiter.Moved()
	return nil
}
