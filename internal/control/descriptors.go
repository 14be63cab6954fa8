package control

import (
	"context"
	"io"
	"math/rand/v2"
	"net"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// lookEvery is how often a rank that waits for a peer to dial checks whether the peer has gone.
const lookEvery = 100 * time.Millisecond

// descriptors are sockets or memory that have arrived, and wait for the communicator's goroutine to collect them.
type descriptors struct {
	fds     []sys.FD
	session *wire.Session // of an encrypted socket
	note    uint64
	err     error
}

type descriptorKey struct {
	from    int // its ID
	purpose purpose
	tag     uint64 // of forDescriptors
	channel string // of forData
}

func detachSocket(conn net.Conn) descriptors {
	fd, err := sys.Detach(wire.Socket(conn).(*net.TCPConn))
	if err != nil {
		return descriptors{err: err}
	}
	session, _ := conn.(*wire.Session)
	return descriptors{fds: []sys.FD{fd}, session: session}
}

func (p *Plane) deliver(id ID, key descriptorKey, d descriptors) {
	p.mu.Lock()
	g, isTaken := p.groups[id], true
	if g != nil {
		_, isTaken = g.inbox[key]
	}
	if !isTaken {
		g.inbox[key] = d
	}
	p.mu.Unlock()
	if isTaken {
		sys.CloseAll(d.fds)
		return
	}
	select {
	case g.delivered <- struct{}{}:
	default:
	}
	g.Failures.Wake()
}

func (g *Group) collect(key descriptorKey) (descriptors, bool) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	d, arrived := g.inbox[key]
	if key.purpose == forDescriptors {
		delete(g.inbox, key)
	} else if arrived {
		g.inbox[key] = descriptors{err: d.err} // the entry stays, for expectSocket to see
	}
	return d, arrived
}

// ShareMemfd is collective over some ranks of one node. The first of them creates a memfd and the eventfds, and
// passes them to the others with a random id. The caller owns the descriptors.
func (g *Group) ShareMemfd(ctx context.Context, ranks []int, label string, size, events int) (id uint64, fds []sys.FD, err error) {
	tag := g.Failures.Started.Load()
	if g.Failures.Rank != ranks[0] {
		id, fds, err = g.recvDescriptors(ctx, ranks[0], tag)
		if err == nil && len(fds) != 1+events {
			err = phrase.Errorf("rank %d passed %d descriptors, not %d", phrase.Rank(ranks[0]), len(fds), 1+events)
		}
	} else {
		id, fds = rand.Uint64()|1, slices.Repeat([]sys.FD{sys.NoFD}, 1+events)
		fds[0], err = sys.NewMemfd(label, size)
		for i := 1; err == nil && i <= events; i++ {
			fds[i], err = sys.NewEvent()
		}
		for i := 1; err == nil && i < len(ranks); i++ {
			err = g.sendDescriptors(ctx, ranks[i], tag, id, fds)
		}
	}
	if err != nil {
		sys.CloseAll(fds)
		return 0, nil, err
	}
	return id, fds, nil
}

// sendDescriptors passes copies of fds, and a note, to a rank of this node.
func (g *Group) sendDescriptors(ctx context.Context, to int, tag, note uint64, fds []sys.FD) error {
	defer g.plane.noteAwaited(g.idOf(to))()
	conn, err := g.plane.dial(ctx, g.idOf(to), request{Purpose: forDescriptors, Group: g.id, Tag: tag, Note: note})
	if err == nil {
		defer conn.Close()
		err = sys.SendFDs(conn.(*net.UnixConn), fds...)
	}
	if err != nil {
		return g.Unreachable(to, err)
	}
	return nil
}

// recvDescriptors waits for the sendDescriptors of a rank. The caller owns the descriptors.
func (g *Group) recvDescriptors(ctx context.Context, from int, tag uint64) (note uint64, fds []sys.FD, err error) {
	defer g.plane.noteAwaited(g.idOf(from))()
	for {
		if d, arrived := g.collect(descriptorKey{g.idOf(from), forDescriptors, tag, ""}); arrived {
			if d.err != nil {
				return 0, nil, g.Unreachable(from, d.err)
			}
			return d.note, d.fds, nil
		}
		select {
		case <-g.delivered:
		case <-ctx.Done():
			return 0, nil, ctx.Err()
		}
	}
}

// RequestSocket starts making a named channel's TCP connection to a peer, which must request it too.
// The lower rank dials. The communicator is woken when Socket can return the connection.
func (g *Group) RequestSocket(peer int, channel string) {
	key := descriptorKey{g.idOf(peer), forData, 0, channel}
	g.dialing.Go(func() {
		if peer < g.Failures.Rank {
			g.expectSocket(peer, key)
			return
		}
		var conn net.Conn
		err := g.plane.persist(g.ctx, key.from, 0, func() (err error) {
			conn, err = g.plane.dial(g.ctx, key.from, request{Purpose: forData, Group: g.id, Channel: channel})
			return err
		})
		d := descriptors{err: err}
		if err == nil {
			d = detachSocket(conn)
		}
		g.plane.deliver(g.id, key, d)
	})
}

// expectSocket waits for a peer to dial. If the peer has gone without dialling, it delivers io.EOF in place of the socket.
func (g *Group) expectSocket(peer int, key descriptorKey) {
	for gone := false; wire.Sleep(g.ctx, lookEvery) == nil; gone = g.Failures.Gone(peer) != nil {
		g.plane.mu.Lock()
		_, arrived := g.inbox[key]
		g.plane.mu.Unlock()
		if arrived {
			return
		}
		if gone { // acted on one poll late, in case the peer dialled just before it ended
			g.plane.deliver(g.id, key, descriptors{err: io.EOF})
			return
		}
	}
}

// Socket returns the socket of a RequestSocket, or NoFD if it is not ready. If there is a session, all data must go through it.
func (g *Group) Socket(peer int, channel string) (sys.FD, *wire.Session, error) {
	d, _ := g.collect(descriptorKey{g.idOf(peer), forData, 0, channel})
	if len(d.fds) == 0 {
		return sys.NoFD, nil, d.err
	}
	return d.fds[0], d.session, nil
}
