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

// A descriptors is descriptors that wait for the communicator's goroutine to collect them.
type descriptors struct {
	fds  []sys.FD
	note uint64
	err  error
}

type descriptorKey struct {
	from    int // in the world
	purpose purpose
	tag     uint64 // of forDescriptors
	channel string // of forData
}

func detachSocket(conn *net.TCPConn) descriptors {
	fd, err := sys.Detach(conn)
	if err != nil {
		return descriptors{err: err}
	}
	return descriptors{fds: []sys.FD{fd}}
}

func (m *Plane) deliver(id ID, key descriptorKey, p descriptors) {
	m.mu.Lock()
	defer m.mu.Unlock()
	g := m.groups[id]
	if g == nil {
		sys.CloseAll(p.fds)
		return
	}
	if _, taken := g.inbox[key]; taken {
		sys.CloseAll(p.fds)
		return
	}
	g.inbox[key] = p
	g.wake()
}

func (g *Group) collect(key descriptorKey) (descriptors, bool) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	p, arrived := g.inbox[key]
	if key.purpose == forDescriptors {
		delete(g.inbox, key)
	} else if arrived {
		g.inbox[key] = descriptors{err: p.err} // the entry stays, for expectSocket to see
	}
	return p, arrived
}

// SendDescriptors passes copies of fds, and a note, to a rank of this node.
func (g *Group) SendDescriptors(ctx context.Context, to int, tag, note uint64, fds []sys.FD) error {
	conn, err := g.plane.dial(ctx, g.members[to], request{Purpose: forDescriptors, Group: g.id, Tag: tag, Note: note})
	if err == nil {
		defer conn.Close()
		err = sys.SendFDs(conn.(*net.UnixConn), fds...)
	}
	if err != nil {
		return g.unreachable(to, err)
	}
	return nil
}

// RecvDescriptors waits for the SendParcel of a rank. The caller owns the descriptors.
func (g *Group) RecvDescriptors(ctx context.Context, from int, tag uint64) (note uint64, fds []sys.FD, err error) {
	for {
		if p, arrived := g.collect(descriptorKey{g.members[from], forDescriptors, tag, ""}); arrived {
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

// RequestSocket starts making the TCP connection of a named channel to a peer, which must
// request it too. The lower rank dials. The owner is woken when Socket has it.
func (g *Group) RequestSocket(peer int, channel string) {
	key := descriptorKey{g.members[peer], forData, 0, channel}
	g.dialing.Go(func() {
		if peer < g.rank {
			g.expectSocket(key)
			return
		}
		conn, err := g.plane.dial(g.ctx, key.from, request{Purpose: forData, Group: g.id, Channel: channel})
		p := descriptors{err: err}
		if err == nil {
			p = detachSocket(conn.(*net.TCPConn))
		}
		g.plane.deliver(g.id, key, p)
	})
}

// expectSocket ends the wait for a peer that died before it dialled.
func (g *Group) expectSocket(key descriptorKey) {
	for gone := error(nil); wire.Sleep(g.ctx, lookEvery) == nil; {
		g.plane.mu.Lock()
		_, arrived := g.inbox[key]
		g.plane.mu.Unlock()
		if arrived {
			return
		}
		if gone != nil { // one look later, in case it dialled just before it ended
			g.plane.deliver(g.id, key, descriptors{err: gone})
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
func (g *Group) Socket(peer int, channel string) (sys.FD, error) {
	p, _ := g.collect(descriptorKey{g.members[peer], forData, 0, channel})
	if len(p.fds) == 0 {
		return sys.NoFD, p.err
	}
	return p.fds[0], nil
}
