package control

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/cpulist"
	"github.com/hiercoll/hiercoll/internal/sys/host"
)

// A Peer is what all ranks know about one rank of the job.
type Peer struct {
	host.Place
	ID         int
	Node       int    // equal for ranks that can share memory
	Label      string // its HIER_NODE
	CPUs       string // those that it may run on
	Addr       string // its TCP listener
	ClosedPort uint16 // at the same address; see probe
	Host       string // for display only: names say nothing of who shares a machine
	PID        int
	// Process is equal for ranks that are goroutines of one process, and Machine for those under one kernel.
	Process, Machine string
	RDMA             bool // its machine has an active RDMA port
}

func (p *Peer) ip() netip.Addr {
	address, _ := netip.ParseAddrPort(p.Addr) // a rank that is alone has none
	return address.Addr().Unmap()
}

// stranger stands for a rank that this rank never met, because it joined and left earlier. Notices may still name its ID.
var stranger = Peer{ID: -1, Node: -1}

// AddPeers makes ranks known. The members of a Group must be known before it starts.
func (p *Plane) AddPeers(added []*Peer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	peers := slices.Clone(*p.peers.Load())
	for _, peer := range added {
		for len(peers) <= peer.ID {
			peers = append(peers, &stranger)
		}
		peers[peer.ID] = peer
	}
	p.peers.Store(&peers)
}

// Peer describes the rank with an ID.
func (p *Plane) Peer(id int) *Peer {
	if peers := *p.peers.Load(); id >= 0 && id < len(peers) {
		return peers[id]
	}
	return &stranger
}

// Peers describes the ranks with some IDs.
func (p *Plane) Peers(ids []int) []*Peer {
	peers := make([]*Peer, len(ids))
	for i, id := range ids {
		peers[i] = p.Peer(id)
	}
	return peers
}

// Describe names a rank's process, for people.
func (p *Plane) Describe(id int) string {
	return fmt.Sprintf("pid %d on %s", p.Peer(id).PID, p.Peer(id).Host)
}

// Name returns the text for an ID in messages. Until the first Shrink or Grow, IDs equal world ranks, and are shown as such.
func (p *Plane) Name(id int) string {
	if p.World().id == (ID{}) {
		return "world rank " + strconv.Itoa(p.job.Labels.Rank(id))
	}
	return "ID " + strconv.Itoa(id)
}

func (p *Plane) isLocal(id int) bool { return p.Peer(id).Node == p.Peer(p.rank).Node }

// CanPassDescriptors reports whether this rank can pass descriptors to another, which two ranks of one node must be able to do.
func (p *Plane) CanPassDescriptors(ctx context.Context, id int) bool {
	// There is no group of that ID, so the rank drops what it gets.
	conn, err := wire.Dial(ctx, p.job.Socket(strconv.Itoa(id)), p.job.keyOf(id), request{From: p.rank, Purpose: forDescriptors, Group: ID{1}})
	if err != nil {
		return false
	}
	defer conn.Close()
	return sys.SendFDs(conn.(*net.UnixConn)) == nil
}

// Members describes a world's ranks for the planner. A rank is oversubscribed if the ranks on its machine outnumber their allowed CPUs.
func Members(world []*Peer) []plan.Member {
	ranks, cpus, counted := map[string]int{}, map[string]map[int]bool{}, map[[2]string]bool{}
	for _, peer := range world {
		if ranks[peer.Machine]++; ranks[peer.Machine] == 1 {
			cpus[peer.Machine] = map[int]bool{}
		}
		if set := [2]string{peer.Machine, peer.CPUs}; !counted[set] {
			counted[set] = true
			own, _ := cpulist.Parse(peer.CPUs) // a rank with an unknown CPU list adds no CPUs
			for _, cpu := range own {
				cpus[peer.Machine][cpu] = true
			}
		}
	}
	members := make([]plan.Member, len(world))
	for rank, peer := range world {
		members[rank] = plan.Member{Place: peer.Place, Node: peer.Node, Oversubscribed: ranks[peer.Machine] > len(cpus[peer.Machine])}
	}
	return members
}
