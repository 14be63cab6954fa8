package control

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// An ID names a communicator on all of its ranks. The world's is zero.
type ID [16]byte

// An Owner is the communicator that a Group serves. Its methods are called from
// the mesh's goroutines, and never after Leave.
type Owner interface {
	// Wake ends the owner's sleep, if any.
	Wake()
	// Completed is the last round that a rank finished, if shared memory shows that.
	Completed(rank int) (round uint64, known bool)
	// Activity says whether a call is in progress, and whom it last waited for.
	Activity() (inCall bool, awaited []int)
}

// A Group is the control plane of one communicator. Its ranks are the communicator's.
type Group struct {
	// Started is the last round that this rank began. The owner writes it.
	Started atomic.Uint64
	// Changed gets a value when a fault or a parcel arrives.
	Changed chan struct{}

	plane   *Plane
	id      ID
	fault   atomic.Pointer[fault.Fault]
	ctx     context.Context
	cancel  context.CancelFunc
	dialing sync.WaitGroup
	peerState

	// Under the mesh's lock.
	owner   Owner
	rank    int
	members []int       // world ranks
	rankOf  map[int]int // by world rank
	inbox   map[descriptorKey]descriptors
	watched map[int]bool
}

// NewGroup makes a group known, so that it can be sent to. It must be called
// before any other member can Start.
func (m *Plane) NewGroup(id ID) *Group {
	g := &Group{plane: m, id: id, Changed: make(chan struct{}, 1), inbox: map[descriptorKey]descriptors{}, watched: map[int]bool{}}
	g.ctx, g.cancel = context.WithCancel(m.ctx)
	m.mu.Lock()
	defer m.mu.Unlock()
	m.groups[id] = g
	return g
}

// NewChild returns the group of the communicator that g's next round will make.
// Those that one Split makes share an ID, but no rank.
func (g *Group) NewChild() *Group {
	hash := sha256.Sum256(binary.LittleEndian.AppendUint64(g.id[:], g.Started.Load()))
	return g.plane.NewGroup(ID(hash[:]))
}

// Start names the group's members by their world ranks.
func (g *Group) Start(members []int, owner Owner) {
	m := g.plane
	m.mu.Lock()
	defer m.mu.Unlock()
	g.owner, g.members, g.rankOf = owner, members, make(map[int]int, len(members))
	for rank, worldRank := range members {
		g.rankOf[worldRank] = rank
	}
	g.rank = g.rankOf[m.rank]
	if early := g.revoked.Swap(nil); early != nil {
		defer g.revoke(early)
	}
	if early := g.fault.Swap(nil); early != nil {
		g.record(early)
	}
}

// Leave ends the group on this rank.
func (g *Group) Leave() {
	g.cancel()
	g.dialing.Wait()
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	delete(g.plane.groups, g.id)
	for _, p := range g.inbox {
		sys.CloseAll(p.fds)
	}
	for _, request := range g.connectRequests {
		sys.CloseAll(request.FDs)
	}
	g.owner, g.inbox, g.connectRequests = nil, nil, nil
}

// Fault is the known fault with the earliest round, or nil.
func (g *Group) Fault() *fault.Fault { return g.fault.Load() }

// Publish tells all members of f, unless a fault as early is known. When it
// returns, the notice is with the kernel, so this process may exit.
func (g *Group) Publish(f *fault.Fault) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	if g.owner != nil {
		g.revoke(f)
	}
}

// PublishOwn is Publish, for the first round that this rank has not finished.
func (g *Group) PublishOwn(f *fault.Fault) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	if g.owner != nil {
		completed, _ := g.owner.Completed(g.rank)
		g.revoke(f.At(completed + 1))
	}
}

// record keeps f if it is news, and passes it on. The caller holds the mesh's lock.
func (g *Group) record(f *fault.Fault) {
	g.noteGone(f)
	if f.Kind == fault.Died && g.owner != nil {
		// The dead rank may have finished its part of the current round. It cannot
		// have finished one that this rank has not begun.
		round := min(f.Round, g.Started.Load()+1)
		if completed, known := g.owner.Completed(f.Rank); known {
			round = min(round, completed+1)
		}
		f = f.At(round)
	}
	if known := g.fault.Load(); known != nil && known.Round <= f.Round {
		return
	}
	// The neighbours hear first: once the owner sees the fault, the process may exit.
	g.tell(notice{Group: g.id, Fault: f.Remote()})
	g.fault.Store(f)
	g.wake()
}

func (g *Group) tell(n notice) {
	for l := range g.plane.links {
		if _, isMember := g.rankOf[l.peer]; isMember {
			l.send(n)
		}
	}
}

// Wake wakes the owner, unless it has left.
func (g *Group) Wake() {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	g.wake()
}

func (g *Group) wake() {
	select {
	case g.Changed <- struct{}{}:
	default:
	}
	if g.owner != nil {
		g.owner.Wake()
	}
}

func (g *Group) describe(rank int) string {
	process := g.plane.Describe(g.members[rank])
	if g.members[rank] == rank {
		return process
	}
	return fmt.Sprintf("world rank %d, %s", g.members[rank], process)
}

// neighbours are the members that this rank watches: those 1, 4, 16, ... ranks
// on, and the next on its node. As links work both ways, news reaches everyone
// in about log N hops, and goes round ranks that are dead or stopped.
func (g *Group) neighbours() []int {
	size := len(g.members)
	var ranks []int
	for distance := 1; distance < size; distance *= 4 {
		ranks = append(ranks, (g.rank+distance)%size)
	}
	for distance := 1; distance < size; distance++ {
		if rank := (g.rank + distance) % size; g.plane.isLocal(g.members[rank]) {
			if !slices.Contains(ranks, rank) {
				ranks = append(ranks, rank)
			}
			break
		}
	}
	return ranks
}
