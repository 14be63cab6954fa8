package control

import (
	"context"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// An ID names a communicator on all of its ranks. The first world's is zero.
type ID [16]byte

// A Group is the control plane of one communicator. Its ranks are the communicator's.
type Group struct {
	Failures *failure.Detector
	// Epoch counts the Shrinks and Grows that led to this group.
	Epoch int

	plane   *Plane
	id      ID
	ctx     context.Context
	cancel  context.CancelFunc
	dialing sync.WaitGroup

	started      atomic.Bool
	rankOf       map[int]int // by ID; set by Start
	usesMessages atomic.Bool
	calls        atomic.Pointer[func() *call.Log] // see ShowCalls
	delivered    chan struct{}                    // gets a value when descriptors arrive
	agreement    sharedAgreement

	// Under the plane's lock.
	inbox           map[descriptorKey]descriptors
	connectRequests []ConnectRequest
	losses          []failure.Loss // lost hosts and links, but not deaths
	givenUp         map[int]bool   // the nodes that this rank has stopped waiting for
	sockets         map[sys.FD]int // see TrackSocket
}

// NewGroup registers a group, so that this rank can receive its control messages. It must be called
// before any other member can call Start.
func (p *Plane) NewGroup(id ID) *Group {
	g := &Group{plane: p, id: id, delivered: make(chan struct{}, 1), inbox: map[descriptorKey]descriptors{}, givenUp: map[int]bool{}, sockets: map[sys.FD]int{}}
	g.Failures = failure.NewDetector((*network)(g), &p.waits)
	g.ctx, g.cancel = context.WithCancel(p.ctx)
	g.agreement.changed, g.agreement.asked = make(chan struct{}, 1), map[int]time.Duration{}
	p.mu.Lock()
	defer p.mu.Unlock()
	p.groups[id] = g
	return g
}

// NewChild returns the group of the communicator that g's next round will make.
// The children of one Split share an ID, which is safe because they have no rank in common.
func (g *Group) NewChild() *Group {
	hash := sha256.Sum256(binary.LittleEndian.AppendUint64(g.id[:], g.Failures.Started.Load()))
	child := g.plane.NewGroup(ID(hash[:]))
	child.Epoch = g.Epoch
	return child
}

// SuccessorID names the group that takes g's place in Shrink or Grow. There is only ever one.
func (g *Group) SuccessorID() ID {
	hash := sha256.Sum256(g.id[:])
	return ID(hash[:])
}

// Secret returns a key for one purpose, which the group's ranks share and no other group has.
func (g *Group) Secret(purpose string) wire.Key {
	return g.plane.job.Key.Derive("group", string(g.id[:]), strconv.Itoa(g.idOf(0)), purpose)
}

// IP is the address at which a rank listens.
func (g *Group) IP(rank int) netip.Addr { return g.plane.Peer(g.idOf(rank)).ip() }

// Start sets the group's members, and applies the deaths and losses that are already known.
func (g *Group) Start(setup failure.Setup) {
	g.rankOf = make(map[int]int, len(setup.Members))
	for rank, id := range setup.Members {
		g.rankOf[id] = rank
	}
	g.Failures.Start(setup)
	g.updateAgreement(func(s *agreement.State) { s.Start(setup.Rank, len(setup.Members)) })
	g.started.Store(true)
	g.plane.mu.Lock()
	deaths := g.plane.deaths
	g.plane.mu.Unlock()
	for _, id := range deaths {
		g.noteDeath(id)
	}
	for _, loss := range g.networkLosses() {
		g.spreadLoss(loss)
	}
}

// rank translates an ID to a rank of the group. Before Start, no ID is a member.
func (g *Group) rank(id int) (rank int, isMember bool) {
	if g.started.Load() {
		rank, isMember = g.rankOf[id]
	}
	return rank, isMember
}

func (g *Group) has(id int) bool {
	_, isMember := g.rank(id)
	return isMember
}

// Leave ends the group on this rank.
func (g *Group) Leave() {
	g.cancel()
	g.Failures.Stop()
	g.dialing.Wait()
	last := lastProposal{Proposal: g.agreement.latest()}
	if last.Proposal != nil && g.started.Load() {
		for _, rank := range last.Fates.Ranks(agreement.Silent) {
			last.leftOut = append(last.leftOut, g.idOf(rank))
		}
	}
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	delete(g.plane.groups, g.id)
	if last.Proposal != nil {
		g.plane.proposals[g.id] = last
	}
	for _, d := range g.inbox {
		sys.CloseAll(d.fds)
	}
	for _, request := range g.connectRequests {
		sys.CloseAll(request.FDs)
	}
	g.inbox, g.connectRequests = nil, nil
}

func (g *Group) idOf(rank int) int { return g.Failures.Members[rank] }

// Connect opens the links to this rank's neighbours that do not exist yet.
func (g *Group) Connect(ctx context.Context) error {
	for _, rank := range g.neighbours() {
		if err := g.plane.Link(ctx, g.idOf(rank)); err != nil {
			return g.Unreachable(rank, err)
		}
	}
	return nil
}

// SpreadFailure is for a rank that fails before Connect is done. It briefly tries to open its missing links, which carry the
// cause. Otherwise a neighbour might find this rank gone and never learn why.
func (g *Group) SpreadFailure() {
	ctx, cancel := wait.WithTimeout(g.ctx, failure.Grace)
	defer cancel()
	var dialing sync.WaitGroup
	for _, rank := range g.neighbours() {
		dialing.Go(func() { _ = g.plane.link(ctx, g.idOf(rank)) }) // the neighbour may have gone too
	}
	dialing.Wait()
}

// Awaited lists the members with which this rank is opening a link or passing descriptors, for any group.
func (g *Group) Awaited() (ranks []int) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	for peer := range g.plane.awaited {
		if rank, isMember := g.rankOf[peer]; isMember {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// Unreachable returns the fault for a failed connection to a member. It blames this rank if a local resource ran out.
// A fault that blames the member is only a suspicion: failure.Detector.Confirm finds the cause.
func (g *Group) Unreachable(rank int, err error) *fault.Fault {
	if IsOwnFailure(err) {
		return fault.From(err, g.Failures.Rank)
	} else if errors.Is(err, wire.ErrTampered) {
		return g.Failures.TamperedLink(rank, g.Failures.Rank, err)
	}
	return fault.New(fault.Lost, rank, "rank %d cannot reach it (%s): %w; if it is still running, "+
		"check the firewall, or choose the network with HIER_IFACE", phrase.Rank(g.Failures.Rank), g.Failures.Describe(rank), err)
}

// neighbours are the members that this rank always links to: those 1, 4, 16, ... ranks ahead, and the next on its node.
// Links work both ways, so a notice reaches all ranks in about log N hops, even around dead or stopped ranks.
// In a small group all ranks of different nodes are linked, so that even a single survivor has proof of every death.
func (g *Group) neighbours() []int {
	size := len(g.Failures.Members)
	at := func(distance int) int { return (g.Failures.Rank + size + distance) % size }
	var ranks, remote []int
	hasRemote := size <= smallGroup
	for distance := 1; distance < size; distance *= 4 {
		ranks, hasRemote = append(ranks, at(distance)), hasRemote || g.isRemote(at(distance)) || g.isRemote(at(-distance))
	}
	for distance := 2; size <= smallGroup && distance <= size/2; distance++ {
		if g.isRemote(at(distance)) {
			ranks = append(ranks, at(distance))
		}
	}
	for rank := 0; rank < size && !hasRemote; rank++ {
		if g.isRemote(rank) {
			remote = append(remote, rank)
		}
	}
	if remote != nil { // a whole node may die at once, so each rank needs a witness on another
		ranks = append(ranks, remote[g.Failures.Rank%len(remote)])
	}
	if rank, exists := g.nextOnNode(); exists {
		ranks = append(ranks, rank)
	}
	return slices.Compact(slices.Sorted(slices.Values(ranks)))
}

const smallGroup = 9

func (g *Group) isRemote(rank int) bool { return !g.plane.isLocal(g.idOf(rank)) }

// nextOnNode is the member of this node that follows this rank, leaving out those that have ended.
func (g *Group) nextOnNode() (rank int, exists bool) {
	size := len(g.Failures.Members)
	for distance := 1; distance < size; distance++ {
		if rank = (g.Failures.Rank + distance) % size; !g.isRemote(rank) && !g.plane.isKnownEnded(g.idOf(rank)) {
			return rank, true
		}
	}
	return 0, false
}

func (g *Group) tell(l *link, n failure.Notice) {
	if _, isMember := g.rankOf[l.peer]; isMember {
		l.send(frame{Group: g.id, Notice: &failure.Notice{Step: n.Step, Fault: n.Fault.Remote()}})
	}
}
