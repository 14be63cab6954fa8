// Package control is a rank's control plane. It answers calls from other ranks,
// hands over sockets and segments, and spreads the news of failures.
//
// It runs in goroutines of its own, so it works while the program computes. None
// of it is on the path of a healthy collective.
package control

import (
	"context"
	"encoding/hex"
	"errors"
	"fmt"
	"net"
	"path/filepath"
	"strconv"
	"sync"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/plan"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// requestTimeout bounds the short talk that follows a handshake.
const requestTimeout = 30 * time.Second

// A Peer is what all ranks know about one rank of the world.
type Peer struct {
	plan.Member
	Addr string // its TCP listener
	Host string // for display only: names say nothing of who shares a machine
	PID  int
	// Process is equal for ranks that are goroutines of one process, and Machine for those under one kernel.
	Process, Machine string
	RDMA             bool // its machine has an active RDMA port
}

// A Job is what a rank learns first at start-up.
type Job struct {
	Key wire.Key
	// SocketDir is where the ranks of a node meet, if not in the abstract namespace.
	SocketDir string
}

// Socket is the address of one of the job's Unix sockets. It does not reveal the key.
func (j Job) Socket(name ...string) string {
	file := "hiercoll-" + hex.EncodeToString(j.Key.Derive(append(name, "socket")...)[:12])
	if j.SocketDir == "" {
		return "@" + file
	}
	dir, _ := filepath.Abs(j.SocketDir) // on failure, listening fails and says so
	return filepath.Join(dir, file)
}

// keyOf binds a handshake to one rank, so that no other can answer for it.
func (j Job) keyOf(rank int) wire.Key { return j.Key.Derive("rank", strconv.Itoa(rank)) }

type purpose uint8

const (
	forWatching    purpose = iota // a lasting link that carries notices; see watch.go
	forData                       // a socket for a lane's data
	forDescriptors                // descriptors follow
	forStatus                     // the answer is a Status
	forConnect                    // see knock.go
)

// A request says why a rank calls.
type request struct {
	From    int // in the world
	Purpose purpose
	Group   ID
	Tag     uint64
	Note    uint64
	// Channel names a socket for data. In a connect request, it names the provider to use.
	Channel string
}

// A Plane is one rank's end of the control plane.
type Plane struct {
	// Peers describes every rank. It is set once, before any Group starts.
	Peers []Peer

	job     Job
	rank    int
	servers []*wire.Server
	events  chan event
	ctx     context.Context
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	groups  map[ID]*Group
	links   map[*link]bool
	dialing map[int]int // links being opened, by peer
}

// Listen starts a rank's mesh, listening on ip. It returns the world's Group,
// which exists from the first so that no early notice is lost, and the TCP address.
func Listen(job Job, rank int, ip string) (m *Plane, world *Group, addr string, err error) {
	m = New(job, rank)
	world = m.NewGroup(ID{})
	for _, address := range []string{net.JoinHostPort(ip, "0"), job.Socket(strconv.Itoa(rank))} {
		server, err := wire.Listen(address)
		if err != nil {
			m.Close()
			return nil, nil, "", err
		}
		m.servers = append(m.servers, server)
		wire.Serve(server, job.keyOf(rank), m.answer, func(err error) { m.enqueue(event{peer: rank, err: err}) })
	}
	m.running.Go(m.dispatch)
	return m, world, m.servers[0].Addr().String(), nil
}

// New returns a mesh that nobody can reach, for a world of one rank.
func New(job Job, rank int) *Plane {
	m := &Plane{job: job, rank: rank, events: make(chan event, maxEvents), groups: map[ID]*Group{}, links: map[*link]bool{}, dialing: map[int]int{}}
	m.ctx, m.cancel = context.WithCancel(context.Background())
	return m
}

// Close ends every link and goroutine.
func (m *Plane) Close() {
	m.cancel()
	for _, server := range m.servers {
		server.Close()
	}
	m.running.Wait()
}

// Describe names a rank's process, for people.
func (m *Plane) Describe(rank int) string {
	return fmt.Sprintf("pid %d on %s", m.Peers[rank].PID, m.Peers[rank].Host)
}

func (m *Plane) isLocal(rank int) bool { return m.Peers[rank].Node == m.Peers[m.rank].Node }

func (m *Plane) dial(ctx context.Context, rank int, r request) (net.Conn, error) {
	address := m.Peers[rank].Addr
	if m.isLocal(rank) && r.Purpose != forData {
		address = m.job.Socket(strconv.Itoa(rank))
	}
	r.From = m.rank
	return wire.Dial(ctx, address, m.job.keyOf(rank), r)
}

func (m *Plane) answer(ctx context.Context, conn net.Conn, r request) {
	if r.Purpose == forWatching {
		m.watch(ctx, r.From, conn)
		return
	}
	defer conn.Close()
	_ = conn.SetDeadline(time.Now().Add(requestTimeout))
	p := descriptors{note: r.Note}
	switch conn := conn.(type) {
	case *net.TCPConn:
		if r.Purpose == forData {
			p = detachSocket(conn)
		}
	case *net.UnixConn:
		if r.Purpose == forDescriptors || r.Purpose == forConnect {
			p.err = wire.Within(ctx, conn, func() (err error) {
				p.fds, err = sys.RecvFDs(conn)
				return err
			})
		}
	}
	if r.Purpose == forStatus {
		_ = wire.Write(conn, m.status(r.Group)) // the caller takes silence for an answer too
		return
	}
	if r.Purpose == forConnect {
		_ = wire.Write(conn, m.answerConnect(ctx, r, p)) // likewise
		return
	}
	m.deliver(r.Group, descriptorKey{r.From, r.Purpose, r.Tag, r.Channel}, p)
}

// unreachable is the Fault of a member that cannot be dialled, unless the cause lies on this side.
func (g *Group) unreachable(rank int, err error) *fault.Fault {
	if IsOwnFailure(err) {
		return fault.From(err, g.rank)
	}
	return fault.New(fault.Lost, rank, "rank %d cannot reach it (%s): %w; if it is still running, "+
		"check the firewall, or choose the network with HIER_IFACE", g.rank, g.describe(rank), err)
}

// IsOwnFailure reports whether err comes from this process's limits, not from a peer or the network.
func IsOwnFailure(err error) bool {
	for _, own := range ownFailures {
		if errors.Is(err, own) {
			return true
		}
	}
	return false
}

var ownFailures = []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS}
