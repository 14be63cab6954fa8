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

// A Knock says that a rank wants to exchange messages with this one.
type Knock struct {
	Rank int
	Note uint64
	FDs  []sys.FD // whoever collects the knock owns them
}

// A door is what a group knows for the sake of messages. They belong to no round,
// so the earliest fault says too little: a rank that has gone matters only to those
// who wait for it, and a failed call to everyone, whenever it happened.
type door struct {
	knocked atomic.Bool
	breach  atomic.Pointer[fault.Fault]

	// Under the mesh's lock.
	knocks []Knock
	ended  map[int]*fault.Fault // by rank
}

// Knocked reports whether this rank has knocked at another's door, or another at its.
func (g *Group) Knocked() bool { return g.knocked.Load() }

// Breach is the cause of the first call known to have failed on any rank, or nil.
func (g *Group) Breach() *fault.Fault { return g.breach.Load() }

// Knocks returns the knocks that have come since it was last called.
func (g *Group) Knocks() (knocks []Knock) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	knocks, g.knocks = g.knocks, nil
	return knocks
}

// Gone says why a rank is no longer there, or is nil. It is sure to learn that
// only of the ranks that this one has knocked at.
func (g *Group) Gone(rank int) *fault.Fault {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	return g.ended[rank]
}

// Knock starts watching a rank, and tells it so. It takes over fds, which are for a rank of this node.
func (g *Group) Knock(rank int, note uint64, fds []sys.FD) {
	g.knocked.Store(true)
	g.dialing.Go(func() {
		defer sys.CloseAll(fds)
		welcome, err := g.knock(rank, note, fds)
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
			g.mesh.mu.Lock()
			defer g.mesh.mu.Unlock()
			g.noteGone(f)
		}
	})
}

func (g *Group) knock(rank int, note uint64, fds []sys.FD) (welcome bool, err error) {
	if err := g.mesh.link(g.ctx, g.members[rank]); err != nil {
		return false, g.unreachable(rank, err)
	}
	conn, err := g.mesh.dial(g.ctx, g.members[rank], request{Purpose: forKnock, Group: g.id, Note: note})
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

// answerKnock reports whether the group is still here. If so, the caller will hear when it leaves.
func (m *Mesh) answerKnock(ctx context.Context, r request, p parcel) (welcome bool) {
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
		g.recordBreach(fault.From(p.err, g.rank).At(g.Started.Load()))
	} else if p.err == nil { // otherwise the caller has gone, which its link shows
		g.knocks = append(g.knocks, Knock{g.rankOf[r.From], r.Note, p.fds})
		g.knocked.Store(true)
		g.wake()
	}
	return true
}

// Depart is Publish for a rank that closes the communicator, which breaks nothing by itself.
func (g *Group) Depart(f *fault.Fault) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	if g.owner == nil {
		return
	}
	if g.noteGone(f); g.Knocked() { // even if it is no news to collectives
		g.tell(notice{Group: g.id, Fault: f.Remote()})
	}
	g.record(f)
}

// report is Publish for the end of a rank, which likewise breaks nothing.
func (g *Group) report(f *fault.Fault) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	g.record(f)
}

// recordBreach is record, for the cause of a failed call. The caller holds the mesh's lock.
func (g *Group) recordBreach(f *fault.Fault) {
	first := g.Breach() == nil
	if first {
		g.tell(notice{Group: g.id, Fault: f.Remote(), Breach: true})
	}
	if g.record(f); first {
		g.breach.Store(f)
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
	if g.ended[f.Rank] = f; g.Knocked() {
		g.wake()
	}
}
