// Package gpu moves and sums data on the GPUs of one node. It decides nothing and waits for no other rank:
// package coll plans each call and runs its proxy, and package gpucall has the calls that programs make.
//
// A call is queued whole on the caller's stream (queue.go), with gates at which the stream waits for the proxy (gate.go).
// Messages pass through slots (slot.go). The ranks map each other's staging buffers (peers.go) and registered memory (region.go).
//
// Unless they say otherwise, the methods of a Node must run inside [Node.Within].
package gpu

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Node is one rank's GPU, with all that a communicator keeps there.
type Node struct {
	*device
	rank int
	room int // see plan.GPURoom

	// Gate is that of the collectives.
	Gate *Gate
	// Outbound and Inbound are the slots for messages.
	Outbound, Inbound Slots
	// Wire is pinned memory, and DirectWire the GPU's own. Each is nil until a call may need it.
	Wire, DirectWire []byte
	// HostWaits says that streams cannot write or wait for a value, so that the host does it for them.
	HostWaits bool
	// stream is for set-up.
	stream cuda.Stream
	// lastCall is recorded at the end of each collective, and lastCapture is the capture that it was recorded in, or 0.
	lastCall    cuda.Event
	lastCapture uint64
	// hasStrayWork says that some work may be queued of which Backlog does not know.
	hasStrayWork atomic.Bool

	peers         atomic.Pointer[peers] // nil without IPC
	regions       map[uint64]*Region    // by the allocation's ID
	registrations uint64

	mu       sync.Mutex
	gates    []*Gate
	releases map[any]func() error // of the driver's objects that no other rank has
}

// Open readies the GPU of an ordinal for a rank. It needs no Within.
func Open(ordinal, rank, room int) (n *Node, err error) {
	n = &Node{rank: rank, room: room, regions: map[uint64]*Region{}, releases: map[any]func() error{}}
	if n.device, err = openDevice(ordinal, rank); err != nil {
		return nil, err
	}
	return n, n.Within(func() (err error) {
		if n.stream, err = n.NewStream(); err != nil {
			return err
		}
		if n.lastCall, err = n.Driver.NewEvent(); err != nil {
			return err
		}
		n.own(n.lastCall, func() error { return n.Driver.DestroyEvent(n.lastCall) })
		gates, err := n.newGates(1+2*NumSlots, 0)
		if err != nil {
			return err
		}
		n.Gate = gates[0]
		return n.openSlots(gates[1:])
	})
}

func (n *Node) invalid(format string, args ...any) error {
	return fault.New(fault.Invalid, n.rank, format, args...)
}

func (n *Node) own(object any, release func() error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.releases[object] = release
}

func (n *Node) release(object any) error {
	n.mu.Lock()
	release := n.releases[object]
	delete(n.releases, object)
	n.mu.Unlock()
	return release()
}

// NewStream returns a stream that runs beside all others, and lasts until Free.
func (n *Node) NewStream() (cuda.Stream, error) {
	s, err := n.Driver.NewStream()
	if err == nil {
		n.own(s, func() error { return n.Driver.DestroyStream(s) })
	}
	return s, err
}

// allocPrivate returns device memory that no other rank maps.
func (n *Node) allocPrivate(bytes int) (cuda.Ptr, error) {
	p, err := n.Driver.Alloc(bytes)
	if err == nil {
		n.own(p, func() error { return n.Driver.Free(p) })
	}
	return p, err
}

func (n *Node) allocPinned(bytes int) ([]byte, error) {
	pinned, err := n.Driver.AllocPinned(bytes)
	if err == nil {
		n.own(addressOf(pinned), func() error { return n.Driver.FreePinned(pinned) })
	}
	return pinned, err
}

// OpenWire makes the pinned memory through which collectives leave the GPU.
func (n *Node) OpenWire() (err error) {
	n.Wire, err = n.allocPinned(n.room)
	return err
}

func addressOf(memory []byte) cuda.Ptr { return cuda.Ptr(raw.Address(memory)) }

func (n *Node) isSetUp() (bool, error) { return n.Driver.Done(n.stream) }

// Backlog returns a function that reports whether the collectives and messages queued so far are done. It also reports a kernel's fault.
func (n *Node) Backlog() (isDone func() (bool, error)) {
	signals := map[*Slot]uint64{}
	for _, slot := range slices.Concat(n.Outbound.all, n.Inbound.all) {
		signals[slot] = slot.signals.Load()
	}
	return func() (bool, error) {
		isDone, err := n.isSetUp()
		if isDone && n.lastCapture == 0 {
			isDone, err = n.Driver.Reached(n.lastCall)
		}
		for slot, count := range signals {
			isDone = isDone && slot.hasSignalled(count)
		}
		return isDone, err
	}
}

// HasAbandonedWork reports whether some call that was queued has been abandoned. It needs no Within.
func (n *Node) HasAbandonedWork() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return slices.ContainsFunc(n.gates, (*Gate).hasAbandonedWork)
}

// Free releases all that the rank has, once its Backlog is done. It waits until no other rank maps its memory, however long that takes.
func (n *Node) Free() error {
	if n.hasStrayWork.Load() {
		if err := n.Driver.SynchronizeAll(); err != nil {
			return err
		}
	}
	shared := n.peers.Load()
	err := shared.unmap(n.Driver)
	for _, object := range slices.Collect(maps.Keys(n.releases)) {
		err = cmp.Or(err, n.release(object))
	}
	err = cmp.Or(err, shared.free(n.Driver))
	for _, r := range n.regions {
		if r.IsFromAlloc && err == nil {
			err = n.Driver.Free(r.Base)
		}
	}
	return err
}
