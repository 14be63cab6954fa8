// Package tcp is the Transport over TCP. The calling goroutine reads and writes
// the sockets itself: Go's poller would add two thread switches to every message.
//
// The package is the engine of package hier and may change in any release.
package tcp

import (
	"fmt"
	"time"

	"github.com/hiercoll/hiercoll/inter"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// bytesPerKey is how much an encrypted socket carries in one direction. TLS 1.3 rates AES-GCM for 390 GB
// under one key (RFC 8446, section 5.5), and short records use that up faster. crypto/tls cannot change
// keys, so the data then moves to a new socket. Both ends count the same bytes, and so move at the same point.
var bytesPerKey int64 = 64 << 30

type transport struct {
	group   *control.Group
	channel string
	width   int           // connections to each peer; see stripes.go
	peers   map[int]*peer // by rank
}

type peer struct {
	rank               int
	connections        []*connection
	sending, receiving stripes
}

// A connection's two directions begin on one socket.
type connection struct {
	first   socket
	out, in direction
}

type direction struct {
	*socket
	stem     string // of its later sockets' names
	carried  int64  // bytes, under its socket's key
	moves    int    // to a new socket
	previous *socket
}

type socket struct {
	name      string
	fd        sys.FD // NoFD while it is being made
	encrypted *encryptedLink
}

// New returns the Transport of a channel, whose name tells its sockets from the group's others. Each link is opened on its first use.
func New(group *control.Group, channel string) inter.Transport {
	return &transport{group: group, channel: channel, width: 1, peers: map[int]*peer{}}
}

func (t *transport) Send(w *wait.Waiter, to int, data []byte) (int, error) {
	p := t.peer(to)
	return t.stripe(p, &p.sending, data, func(c *connection, b []byte) (int, error) {
		return t.transfer(w, to, &c.out, b, sys.FD.Send, (*encryptedLink).send, sys.Writable)
	})
}

func (t *transport) Recv(w *wait.Waiter, from int, into []byte) (int, error) {
	p := t.peer(from)
	return t.stripe(p, &p.receiving, into, func(c *connection, b []byte) (int, error) {
		return t.transfer(w, from, &c.in, b, sys.FD.Recv, (*encryptedLink).recv, sys.Readable)
	})
}

// RoundTrip is the shortest that the kernel has seen to a rank that this one has exchanged messages with.
func (t *transport) RoundTrip(rank int) time.Duration {
	return t.peer(rank).connections[0].first.fd.RoundTrip()
}

func (t *transport) peer(rank int) *peer {
	p := t.peers[rank]
	if p == nil {
		p = &peer{rank: rank}
		t.peers[rank] = p
	}
	return p
}

// connect requests the first so many connections to a peer, and returns them.
func (t *transport) connect(p *peer, count int) []*connection {
	for len(p.connections) < count {
		name := fmt.Sprint(t.channel, "/", len(p.connections))
		c := &connection{first: t.request(p.rank, name)}
		c.out = direction{socket: &c.first, stem: fmt.Sprint(name, "/from ", t.group.Failures.Rank)}
		c.in = direction{socket: &c.first, stem: fmt.Sprint(name, "/from ", p.rank)}
		p.connections = append(p.connections, c)
	}
	return p.connections[:count]
}

func (t *transport) request(rank int, name string) socket {
	t.group.RequestSocket(rank, name)
	return socket{name: name, fd: sys.NoFD}
}

func (t *transport) transfer(w *wait.Waiter, rank int, d *direction, b []byte,
	move func(sys.FD, []byte) (int, error), moveEncrypted func(*encryptedLink, []byte) (int, error), ready int16,
) (n int, err error) {
	if d.fd == sys.NoFD {
		err = t.collect(rank, d.socket)
	}
	switch {
	case d.fd == sys.NoFD:
	case d.encrypted == nil:
		n, err = move(d.fd, b)
	default:
		n, err = moveEncrypted(d.encrypted, b[:min(int64(len(b)), bytesPerKey-d.carried)])
		if d.carried += int64(n); d.carried == bytesPerKey {
			t.renew(rank, d)
		}
	}
	if err != nil {
		return 0, &inter.LinkError{Rank: rank, Err: err}
	}
	if n < len(b) && d.fd != sys.NoFD {
		w.OnSocket(d.fd, ready)
	}
	return n, nil
}

// collect takes a socket that has been requested, if it is ready.
func (t *transport) collect(rank int, s *socket) error {
	fd, session, err := t.group.Socket(rank, s.name)
	if s.fd = fd; fd == sys.NoFD {
		return err
	}
	t.group.TrackSocket(fd, rank)
	if session != nil {
		s.encrypted = newEncryptedLink(fd, session)
	}
	// BBR paces a burst as if it were a stream. Reno needs no privilege, and
	// where even it is refused the system's choice is only slower.
	_ = fd.SetCongestionControl("reno")
	return nil
}

// renew moves a direction to a new socket. The old one may still hold data, so it stays open until the next time.
func (t *transport) renew(rank int, d *direction) {
	if t.close(d.previous); d.moves > 0 { // the first socket serves the other direction too
		d.previous = d.socket
	}
	d.moves++
	next := t.request(rank, fmt.Sprint(d.stem, "/", d.moves))
	d.socket, d.carried = &next, 0
}

func (t *transport) close(sockets ...*socket) {
	for _, s := range sockets {
		if s != nil && s.fd != sys.NoFD {
			t.group.CloseSocket(s.fd)
			s.fd = sys.NoFD
		}
	}
}

func (t *transport) Close() {
	for _, p := range t.peers {
		for _, c := range p.connections {
			t.close(&c.first, c.out.socket, c.out.previous, c.in.socket, c.in.previous)
		}
	}
	clear(t.peers)
}
