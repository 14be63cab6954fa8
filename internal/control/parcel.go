package control

import (
	"context"
	"net"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// lookEvery is how often a rank that awaits a socket looks whether its peer still exists.
const lookEvery = 100 * time.Millisecond

// A parcel is descriptors that wait for the communicator's goroutine to collect them.
type parcel struct {
	fds  []sys.FD
	note uint64
	err  error
}

type parcelKey struct {
	from    int // in the world
	purpose purpose
	tag     uint64
}

func laneParcel(conn *net.TCPConn) parcel {
	fd, err := sys.Detach(conn)
	if err != nil {
		return parcel{err: err}
	}
	return parcel{fds: []sys.FD{fd}}
}

func (m *Mesh) deliver(id ID, key parcelKey, p parcel) {
	m.mu.Lock()
	defer m.mu.Unlock()
	g := m.groups[id]
	if g == nil {
		sys.CloseAll(p.fds)
		return
	}
	if _, taken := g.parcels[key]; taken {
		sys.CloseAll(p.fds)
		return
	}
	g.parcels[key] = p
	g.wake()
}

func (g *Group) collect(key parcelKey) (parcel, bool) {
	g.mesh.mu.Lock()
	defer g.mesh.mu.Unlock()
	p, arrived := g.parcels[key]
	if key.purpose == forParcel {
		delete(g.parcels, key)
	} else if arrived {
		g.parcels[key] = parcel{err: p.err} // the entry stays, for expectSocket to see
	}
	return p, arrived
}

// SendParcel passes copies of fds, and a note, to a rank of this node.
func (g *Group) SendParcel(ctx context.Context, to int, tag, note uint64, fds []sys.FD) error {
	conn, err := g.mesh.dial(ctx, g.members[to], request{Purpose: forParcel, Group: g.id, Tag: tag, Note: note})
	if err == nil {
		defer conn.Close()
		err = sys.SendFDs(conn.(*net.UnixConn), fds...)
	}
	if err != nil {
		return g.unreachable(to, err)
	}
	return nil
}

// RecvParcel waits for the SendParcel of a rank. The caller owns the descriptors.
func (g *Group) RecvParcel(ctx context.Context, from int, tag uint64) (note uint64, fds []sys.FD, err error) {
	for {
		if p, arrived := g.collect(parcelKey{g.members[from], forParcel, tag}); arrived {
			if p.err != nil {
				return 0, nil, g.unreachable(from, p.err)
			}
			return p.note, p.fds, nil
		}
		select {
		case <-g.Changed:
		case <-ctx.Done():
			return 0, nil, ctx.Err()
		}
	}
}

// RequestSocket starts making the TCP connection of a lane to a peer, which must
// request it too. The lower rank dials. The owner is woken when Socket has it.
func (g *Group) RequestSocket(peer, lane int) {
	key := parcelKey{g.members[peer], forLane, uint64(lane)}
	g.dialing.Go(func() {
		if peer < g.rank {
			g.expectSocket(key)
			return
		}
		conn, err := g.mesh.dial(g.ctx, key.from, request{Purpose: forLane, Group: g.id, Tag: key.tag})
		p := parcel{err: err}
		if err == nil {
			p = laneParcel(conn.(*net.TCPConn))
		}
		g.mesh.deliver(g.id, key, p)
	})
}

// expectSocket ends the wait for a peer that died before it dialled.
func (g *Group) expectSocket(key parcelKey) {
	for gone := error(nil); wire.Sleep(g.ctx, lookEvery) == nil; {
		g.mesh.mu.Lock()
		_, arrived := g.parcels[key]
		g.mesh.mu.Unlock()
		if arrived {
			return
		}
		if gone != nil { // one look later, in case it dialled just before it ended
			g.mesh.deliver(g.id, key, parcel{err: gone})
			return
		}
		if g.Fault() != nil {
			if _, err := g.ask(g.ctx, key.from); hasGone(err) {
				gone = err
			}
		}
	}
}

// Socket returns the socket of a RequestSocket, or NoFD if it is not ready.
func (g *Group) Socket(peer, lane int) (sys.FD, error) {
	p, _ := g.collect(parcelKey{g.members[peer], forLane, uint64(lane)})
	if len(p.fds) == 0 {
		return sys.NoFD, p.err
	}
	return p.fds[0], nil
}
