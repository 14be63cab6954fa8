// Package control is a rank's control plane. It answers requests from other ranks,
// hands over sockets and segments, and spreads failure notices.
//
// It runs in goroutines of its own, so it works while the program computes. None
// of it is on the path of a healthy collective.
//
// The Plane names ranks by their IDs, which last: a rank's number at Init, or a fresh one if it joined later.
package control

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/ports"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

type purpose uint8

const (
	forInlet       purpose = iota // a link on which the dialling rank reads notices; see link.go
	forOutlet                     // a link on which the dialling rank writes notices
	forData                       // a socket for a lane's data
	forDescriptors                // descriptors follow
	forReport                     // the answer is a failure.Report
	forProbe                      // the answer says whether the host of the rank in Tag can be reached
	forConnect                    // see connect.go
	forAgreement                  // see agree.go
	forStatus                     // see status.go
	forCalls                      // the answer is a call.Log
)

// A request opens each control connection, and says what the dialling rank wants.
type request struct {
	From    int // its ID
	Purpose purpose
	Group   ID
	Tag     uint64
	Note    uint64
	// Channel names a socket for data. In a connect request, it names the provider to use.
	Channel string
	// A forAgreement request has a Message. With Interrupts set, the receiver also fails its calls that are blocked on the group's members.
	Message    *agreement.Message `json:",omitempty"`
	Interrupts bool               `json:",omitempty"`
}

// A Plane is one rank's end of the control plane.
type Plane struct {
	job        Job
	rank       int
	servers    []*wire.Server
	closedPort sys.FD                  // see probe
	claims     [2]*ports.Claim         // of the TCP listener and of closedPort
	peers      atomic.Pointer[[]*Peer] // by ID; a writer holds mu, and replaces the whole list
	world      atomic.Pointer[Group]
	reporter   atomic.Pointer[Reporter]
	waits      failure.Waits
	ctx        context.Context
	cancel     context.CancelFunc
	running    sync.WaitGroup
	losing     sync.Mutex   // see spreadDeath
	isSetUp    atomic.Bool  // see NoteSetUp
	sent       atomic.Int64 // see Sent

	// mu is held only briefly, and never while another lock is taken.
	mu        sync.Mutex
	groups    map[ID]*Group
	links     map[*link]bool
	inlets    map[int]int            // greeted links that this rank reads, by peer
	outlets   map[int]int            // links that it writes, by peer
	broken    map[int]bool           // peers whose links have broken, and are not yet made anew
	awaited   map[int]int            // see Group.Awaited
	watchers  map[int]*watcher       // by peer
	outages   map[int]bool           // the nodes whose silence has been warned of
	deaths    []int                  // in the order heard
	ends      map[int]agreement.Fate // of the ranks that have died or closed their world
	leaving   bool                   // see Depart
	proposals map[ID]lastProposal    // of each closed group that had one
	// See wasSuspended.
	lastAwake   time.Duration
	suspendedIn ID
	suspendedAt uint64
}

// Listen starts a rank's control plane, listening on ip. It fills in how other ranks reach it.
func Listen(job Job, own *Peer, world ID, ip string) (p *Plane, err error) {
	p = New(job, own.ID, world)
	job.removeStaleSockets()
	if err := p.bind(own, ip); err != nil {
		p.Close()
		return nil, err
	}
	for _, server := range p.servers {
		wire.Serve(server, job.keyOf(own.ID), p.answer, p.revokeAll)
	}
	p.spawn(func() {
		for wire.Sleep(p.ctx, suspensionTime) == nil {
			p.wasSuspended()
		}
	})
	return p, nil
}

// bind takes this rank's TCP listener, its Unix socket and its closed port.
func (p *Plane) bind(own *Peer, ip string) (err error) {
	var server *wire.Server
	if server, p.claims[0], err = p.job.Ports.Listen(ip); err != nil {
		return err
	}
	p.servers, own.Addr = append(p.servers, server), server.Addr().String()
	if server, err = wire.Listen(p.job.Socket(strconv.Itoa(own.ID))); err != nil {
		return err
	}
	p.servers = append(p.servers, server)
	p.claims[1], err = p.job.Ports.Pick(func(port uint16) (err error) {
		p.closedPort, own.ClosedPort, err = sys.ReservePort(own.ip(), port)
		return err
	})
	return err
}

// New returns a control plane that nobody can reach, for a world of one rank.
func New(job Job, rank int, world ID) *Plane {
	job.Silence = cmp.Or(job.Silence, wire.SilentAfter)
	p := &Plane{
		job: job, rank: rank, closedPort: sys.NoFD, lastAwake: wait.Now(), groups: map[ID]*Group{}, links: map[*link]bool{}, inlets: map[int]int{}, outlets: map[int]int{},
		broken: map[int]bool{}, awaited: map[int]int{}, watchers: map[int]*watcher{}, outages: map[int]bool{},
		ends: map[int]agreement.Fate{}, proposals: map[ID]lastProposal{},
	}
	p.ctx, p.cancel = context.WithCancel(context.Background())
	p.peers.Store(new([]*Peer))
	p.SetWorld(p.NewGroup(world))
	return p
}

// Sent counts the requests and the frames on links that this rank has sent.
func (p *Plane) Sent() int64 { return p.sent.Load() }

// World is the group of all ranks. It is created with the Plane, so that no early notice is lost.
func (p *Plane) World() *Group { return p.world.Load() }

// SetWorld names the group that has taken the world's place.
func (p *Plane) SetWorld(g *Group) {
	p.world.Store(g)
	p.mu.Lock()
	defer p.mu.Unlock()
	maps.DeleteFunc(p.broken, func(peer int, _ bool) bool { return p.watchers[peer] == nil }) // the new world's members have reached each other
}

// Depart tells the linked ranks that this rank is about to close, so that they do not mistake the closed links for a crash.
func (p *Plane) Depart() {
	p.mu.Lock()
	p.leaving = true
	p.mu.Unlock()
	for _, l := range p.allLinks() {
		l.send(frame{Leaving: true})
	}
}

// Close ends every link and goroutine.
func (p *Plane) Close() {
	p.mu.Lock()
	p.cancel()
	p.closedPort.Close()
	p.closedPort = sys.NoFD
	p.mu.Unlock()
	for _, server := range p.servers {
		server.Close()
	}
	for _, claim := range p.claims {
		claim.Release()
	}
	p.running.Wait()
}

// spawn runs work in a goroutine that Close waits for. After Close, work must end at once.
func (p *Plane) spawn(work func()) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.ctx.Err() == nil {
		p.running.Go(work)
	} else {
		go work()
	}
}

func (p *Plane) group(id ID) *Group {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.groups[id]
}

func (p *Plane) allGroups() []*Group {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Values(p.groups))
}

func (p *Plane) allLinks() []*link {
	p.mu.Lock()
	defer p.mu.Unlock()
	return slices.Collect(maps.Keys(p.links))
}

func (p *Plane) dial(ctx context.Context, rank int, r request) (net.Conn, error) {
	r.From = p.rank
	p.sent.Add(1)
	address, dialer := p.Peer(rank).Addr, wire.Dialer{IsForData: r.Purpose == forData}
	if r.Purpose == forInlet || r.Purpose == forOutlet {
		dialer.Silence = p.job.Silence
	}
	if p.isLocal(rank) && !dialer.IsForData {
		address = p.job.Socket(strconv.Itoa(rank))
	}
	return dialer.Dial(ctx, address, p.job.keyOf(rank), r)
}

// answer serves one request. It sets no deadline: the caller has proved its key, and may be stopped for any time.
func (p *Plane) answer(ctx context.Context, conn net.Conn, r request) {
	if r.Purpose == forInlet || r.Purpose == forOutlet {
		p.serveLink(ctx, r, conn)
		return
	}
	defer conn.Close()
	d := descriptors{note: r.Note}
	if _, isTCP := wire.Socket(conn).(*net.TCPConn); isTCP && r.Purpose == forData {
		d = detachSocket(conn)
	} else if !isTCP && (r.Purpose == forDescriptors || r.Purpose == forConnect) {
		d.err = wire.Within(ctx, conn, func() (err error) {
			d.fds, err = sys.RecvFDs(conn.(*net.UnixConn))
			return err
		})
	}
	var answer any
	switch r.Purpose {
	case forReport:
		var detector *failure.Detector
		if g := p.group(r.Group); g != nil {
			detector = g.Failures
		}
		answer = p.waits.Report(detector)
	case forProbe:
		answer = p.answerProbe(ctx, r.Tag)
	case forConnect:
		answer = p.answerConnect(r, d)
	case forStatus:
		answer = p.ownReport()
	case forCalls:
		answer = p.answerCalls(r.Group)
	case forAgreement:
		answer = p.answerAgreement(r)
	default:
		p.deliver(r.Group, descriptorKey{r.From, r.Purpose, r.Tag, r.Channel}, d)
		return
	}
	_ = wire.Within(ctx, conn, func() error { return wire.Write(conn, answer) }) // the caller handles a missing answer
}

// IsOwnFailure reports whether err comes from this process's limits, not from a peer or the network.
func IsOwnFailure(err error) bool {
	return slices.ContainsFunc(ownFailures, func(own error) bool { return errors.Is(err, own) })
}

var ownFailures = []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.ENOBUFS, syscall.ETOOMANYREFS, wire.ErrNoKey}
