package control

import (
	"context"
	"net"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// NoticeGrace is how long a rank whose link broke waits to hear why. A peer that
// fails says so before it closes its links, but the notice takes another route.
const NoticeGrace = 500 * time.Millisecond

// A ConnectRequest says that a rank wants to exchange messages with this one.
type ConnectRequest struct {
	Rank     int
	Provider string
	FDs      []sys.FD // whoever collects the knock owns them
}

// A peerState is what a group knows for the sake of messages. They belong to no round,
// so the earliest fault says too little: a rank that has gone matters only to those
// who wait for it, and a failed call to everyone, whenever it happened.
type peerState struct {
	usesMessages atomic.Bool
	revoked      atomic.Pointer[fault.Fault]

	// Under the mesh's lock.
	connectRequests []ConnectRequest
	ended           map[int]*fault.Fault // by rank
}

// UsesMessages reports whether this rank has knocked at another's door, or another at its.
func (g *Group) UsesMessages() bool { return g.usesMessages.Load() }

// Revoked is the cause of the first call known to have failed on any rank, or nil.
func (g *Group) Revoked() *fault.Fault { return g.revoked.Load() }

// TakeConnectRequests returns the knocks that have come since it was last called.
func (g *Group) TakeConnectRequests() (knocks []ConnectRequest) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	knocks, g.connectRequests = g.connectRequests, nil
	return knocks
}

// Gone says why a rank is no longer there, or is nil. It is sure to learn that
// only of the ranks that this one has knocked at.
func (g *Group) Gone(rank int) *fault.Fault {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	return g.ended[rank]
}

// RequestConnect starts watching a rank, and tells it so. It takes over fds, which are for a rank of this node.
func (g *Group) RequestConnect(rank int, provider string, fds []sys.FD) {
	g.usesMessages.Store(true)
	g.dialing.Go(func() {
		defer sys.CloseAll(fds)
		welcome, err := g.request(rank, provider, fds)
		f := fault.New(fault.Left, rank, "it has closed the communicator, or its process (%s) has ended", g.describe(rank))
		switch {
		case welcome:
			return
		case IsOwnFailure(err):
			g.PublishOwn(fault.From(err, g.rank))
			return
		case err != nil && !hasGone(err):
			f = fault.From(err, rank)
		}
		if wire.Sleep(g.ctx, NoticeGrace) == nil {
			g.plane.mu.Lock()
			defer g.plane.mu.Unlock()
			g.noteGone(f)
		}
	})
}

func (g *Group) request(rank int, provider string, fds []sys.FD) (welcome bool, err error) {
	if err := g.plane.link(g.ctx, g.members[rank]); err != nil {
		return false, g.unreachable(rank, err)
	}
	conn, err := g.plane.dial(g.ctx, g.members[rank], request{Purpose: forConnect, Group: g.id, Channel: provider})
	if err == nil {
		defer conn.Close()
		err = wire.Within(g.ctx, conn, func() error {
			if local, ok := conn.(*net.UnixConn); ok {
				if err := sys.SendFDs(local, fds...); err != nil {
					return err
				}
			}
			return wire.Read(conn, wire.MaxFrame, &welcome)
		})
	}
	if err != nil {
		return false, g.unreachable(rank, err)
	}
	return welcome, nil
}

// answerConnect reports whether the group is still here. If so, the caller will hear when it leaves.
func (m *Plane) answerConnect(ctx context.Context, r request, p descriptors) (welcome bool) {
	for began := time.Now(); !m.isLinked(r.From) && time.Since(began) < requestTimeout; {
		if wire.Sleep(ctx, time.Millisecond) != nil {
			break
		}
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	g := m.groups[r.Group]
	if g == nil || g.owner == nil || g.ended[g.rank] != nil {
		sys.CloseAll(p.fds)
		return false
	}
	if IsOwnFailure(p.err) {
		g.revoke(fault.From(p.err, g.rank).At(g.Started.Load()))
	} else if p.err == nil { // otherwise the caller has gone, which its link shows
		g.connectRequests = append(g.connectRequests, ConnectRequest{g.rankOf[r.From], r.Channel, p.fds})
		g.usesMessages.Store(true)
		g.wake()
	}
	return true
}

// Depart is Publish for a rank that closes the communicator, which breaks nothing by itself.
func (g *Group) Depart(f *fault.Fault) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	if g.owner == nil {
		return
	}
	if g.noteGone(f); g.UsesMessages() { // even if it is no news to collectives
		g.tell(notice{Group: g.id, Fault: f.Remote()})
	}
	g.record(f)
}

// report is Publish for the end of a rank, which likewise breaks nothing.
func (g *Group) report(f *fault.Fault) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	g.record(f)
}

// revoke is record, for the cause of a failed call. The caller holds the mesh's lock.
func (g *Group) revoke(f *fault.Fault) {
	first := g.Revoked() == nil
	if first {
		g.tell(notice{Group: g.id, Fault: f.Remote(), Revokes: true})
	}
	if g.record(f); first {
		g.revoked.Store(f)
		g.wake()
	}
}

// noteGone remembers a fault that shows a rank's end. The caller holds the mesh's lock.
func (g *Group) noteGone(f *fault.Fault) {
	if g.ended[f.Rank] != nil || f.Kind != fault.Left && f.Kind != fault.Died && f.Kind != fault.Lost {
		return
	}
	if g.ended == nil {
		g.ended = map[int]*fault.Fault{}
	}
	if g.ended[f.Rank] = f; g.UsesMessages() {
		g.wake()
	}
}
