package control

import (
	"context"
	"errors"
	"math"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
)

const (
	// A host that answers no keepalive for lostAfter is lost. Only these links are
	// judged so: on a busy data link, a slow reader would look the same.
	lostAfter         = 20 * time.Second
	keepAliveInterval = 2 * time.Second
	// A peer that takes no notice for so long is stopped, with a full buffer.
	noticeTimeout = 200 * time.Millisecond
	// maxEvents lets readers go on reading while a burst of notices is passed on.
	maxEvents = 4096
)

// A notice says that a communicator has broken.
type notice struct {
	Group   ID
	Fault   *fault.Fault
	Revokes bool // a call has failed; see door
}

// A link carries notices to and from one rank. That it ends shows that the rank has.
//
// It counts only once the peer has greeted it, with an empty notice. Until then the
// peer may hang up though it lives, or fail and not know to say so on this link.
type link struct {
	peer    int // in the world
	conn    net.Conn
	mute    bool // a write failed, perhaps half-way
	greeted atomic.Bool
	opened  chan error // gets nil with the greeting, or else what ended the link first
}

func (l *link) send(n notice) {
	if !l.mute {
		_ = l.conn.SetWriteDeadline(time.Now().Add(noticeTimeout))
		frame, _ := wire.Encode(n) // plain data cannot fail
		written, err := l.conn.Write(frame)
		if written == 0 && errors.Is(err, os.ErrDeadlineExceeded) { // it may be this process that was held up
			_ = l.conn.SetWriteDeadline(time.Now().Add(noticeTimeout))
			_, err = l.conn.Write(frame)
		}
		l.mute = err != nil
	}
}

// An event is a notice from peer, or else the error that ended its link.
type event struct {
	peer   int
	notice notice
	err    error
}

// Connect opens the links to this rank's neighbours that do not exist yet.
func (g *Group) Connect(ctx context.Context) error {
	for _, rank := range g.neighbours() {
		if err := g.plane.link(ctx, g.members[rank]); err != nil {
			return g.unreachable(rank, err)
		}
	}
	return nil
}

// SpreadFailure is for a rank that fails before Connect is done. It briefly tries the links
// that it lacks: a neighbour that finds it gone may have nobody else to tell it why.
func (g *Group) SpreadFailure() {
	ctx, cancel := context.WithTimeout(g.ctx, NoticeGrace)
	defer cancel()
	var dialing sync.WaitGroup
	for _, rank := range g.neighbours() {
		dialing.Go(func() { _ = g.plane.link(ctx, g.members[rank]) }) // it may have gone too
	}
	dialing.Wait()
}

// Watch links this rank to ranks that it has long waited for. Neighbours that have
// left pass no news on, so it may not otherwise hear what became of them.
func (g *Group) Watch(ranks []int) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	for _, rank := range ranks {
		if rank == g.rank || g.watched[rank] || g.ctx.Err() != nil {
			continue
		}
		g.watched[rank] = true
		g.dialing.Go(func() {
			switch err := g.plane.link(g.ctx, g.members[rank]); {
			case err == nil || g.ctx.Err() != nil || IsOwnFailure(err):
			case hasGone(err):
				g.report(g.gone(rank))
			default:
				g.report(g.ending(rank, err))
			}
		})
	}
}

// errUngreeted is how a rank that is closing ends a new link.
var errUngreeted = errors.New("it hung up")

// hasGone reports whether a call failed because the rank has ended, or is closing its world.
func hasGone(err error) bool {
	return errors.Is(err, syscall.ECONNREFUSED) || errors.Is(err, syscall.ENOENT) || errors.Is(err, errUngreeted)
}

func (m *Plane) link(ctx context.Context, peer int) error {
	if m.isLinked(peer) {
		return nil
	}
	m.countDial(peer, +1)
	defer m.countDial(peer, -1)
	conn, err := m.dial(ctx, peer, request{Purpose: forWatching})
	if err != nil {
		return err
	}
	if err = m.open(ctx, peer, conn); wire.HungUp(err) {
		return errUngreeted
	}
	return err
}

// open makes a link of a connection that this rank dialled, and waits for the greeting.
func (m *Plane) open(ctx context.Context, peer int, conn net.Conn) error {
	l, stop, err := m.attach(ctx, peer, conn)
	if err != nil {
		return err
	}
	m.running.Go(func() { m.listen(m.ctx, l, stop) })
	select {
	case err = <-l.opened:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (m *Plane) isLinked(peer int) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	for l := range m.links {
		if l.peer == peer && l.greeted.Load() {
			return true
		}
	}
	return false
}

// watch serves a link that another rank opened.
func (m *Plane) watch(ctx context.Context, peer int, conn net.Conn) {
	if l, stop, err := m.attach(ctx, peer, conn); err == nil {
		m.listen(ctx, l, stop)
	} else if IsOwnFailure(err) {
		m.enqueue(event{peer: peer, err: err})
	}
}

// attach makes conn a link, and sends it the greeting and the news so far. stop ends what watches it.
func (m *Plane) attach(ctx context.Context, peer int, conn net.Conn) (l *link, stop func(), err error) {
	stop = func() {}
	switch conn := conn.(type) {
	case *net.TCPConn:
		err = errors.Join(sys.SetUserTimeout(conn, lostAfter),
			conn.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: 2 * keepAliveInterval, Interval: keepAliveInterval}))
	case *net.UnixConn:
		err = wire.Within(ctx, conn, func() (err error) {
			stop, err = watchProcess(conn)
			return err
		})
	}
	m.mu.Lock()
	if err == nil && m.groups[ID{}] == nil {
		err = net.ErrClosed // the world has gone, and with it the news of why
	}
	if err != nil {
		m.mu.Unlock()
		stop()
		_ = conn.Close()
		return nil, nil, err
	}
	defer m.mu.Unlock()
	l = &link{peer: peer, conn: conn, opened: make(chan error, 1)}
	m.links[l] = true
	l.send(notice{})
	for _, g := range m.groups {
		if _, isMember := g.rankOf[peer]; isMember && g.Fault() != nil {
			if revoked := g.Revoked(); revoked != nil {
				l.send(notice{g.id, revoked.Remote(), true})
			}
			l.send(notice{g.id, g.Fault().Remote(), false})
		}
	}
	return l, stop, nil
}

// watchProcess swaps pidfds, and ends the link when the peer's process ends. The
// socket alone would not show that while a forked child holds it open.
func watchProcess(conn *net.UnixConn) (stop func(), err error) {
	stop = func() {}
	var own []sys.FD
	if pidfd, err := sys.OwnPidfd(); err == nil { // before Linux 5.3, the socket has to do
		own = append(own, pidfd)
	}
	defer sys.CloseAll(own)
	if err := sys.SendFDs(conn, own...); err != nil {
		return stop, err
	}
	theirs, err := sys.RecvFDs(conn)
	if len(theirs) > 0 {
		stop = sys.OnExit(theirs[0], func() { _ = conn.CloseRead() }) // what it last sent is still read
	}
	return stop, err
}

func (m *Plane) listen(ctx context.Context, l *link, stop func()) {
	err := wire.Within(ctx, l.conn, func() error {
		for {
			var n notice
			if err := wire.Read(l.conn, wire.MaxFrame, &n); err != nil {
				return err
			}
			if l.greeted.Swap(true) {
				m.enqueue(event{peer: l.peer, notice: n})
			} else {
				l.opened <- nil
			}
		}
	})
	stop()
	_ = l.conn.Close()
	m.mu.Lock()
	delete(m.links, l)
	m.mu.Unlock()
	if l.greeted.Load() {
		m.enqueue(event{peer: l.peer, err: err})
	} else {
		l.opened <- err
	}
}

func (m *Plane) enqueue(e event) {
	select {
	case m.events <- e:
	case <-m.ctx.Done():
	}
}

// dispatch handles events in order, so a rank's last notice counts before its death does.
func (m *Plane) dispatch() {
	for {
		select {
		case e := <-m.events:
			m.handle(e)
		case <-m.ctx.Done():
			return
		}
	}
}

func (m *Plane) handle(e event) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if e.err == nil {
		switch g := m.groups[e.notice.Group]; {
		case g == nil || e.notice.Fault == nil:
		case e.notice.Revokes:
			g.revoke(e.notice.Fault.Remote())
		default:
			g.record(e.notice.Fault.Remote())
		}
		return
	}
	for _, g := range m.groups {
		switch rank, isMember := g.rankOf[e.peer]; {
		case !isMember:
		case IsOwnFailure(e.err): // the caller that was turned away may have had a message
			g.revoke(g.ending(rank, e.err))
		default:
			g.record(g.ending(rank, e.err))
		}
	}
}

// ending is the Fault of a member whose link ended with err.
func (g *Group) ending(rank int, err error) *fault.Fault {
	switch {
	case rank == g.rank || IsOwnFailure(err):
		return fault.From(err, g.rank).At(g.Started.Load())
	case wire.HungUp(err):
		return fault.New(fault.Died, rank, "its process (%s) ended without closing the communicator; "+
			"see its output, or the kernel's log if it was killed", g.describe(rank)).At(math.MaxUint64)
	}
	return fault.New(fault.Lost, rank, "its host stopped answering rank %d (%s): %w; check that host and the network",
		g.rank, g.describe(rank), err)
}

// LinkFault is the Fault of a member whose data link failed with err.
func (g *Group) LinkFault(rank int, err error) *fault.Fault {
	if operation, ok := errors.AsType[*net.OpError](err); ok && operation.Op == "dial" {
		return g.unreachable(rank, err)
	}
	if f := g.ending(rank, err); f.Kind != fault.Died {
		return f
	}
	return g.gone(rank)
}

// gone is the Fault of a member that has ended, if it said why, out of this rank's hearing.
func (g *Group) gone(rank int) *fault.Fault {
	return fault.New(fault.Died, rank, "its process (%s) ended, or closed the communicator, before this call was done; "+
		"see its output", g.describe(rank)).At(math.MaxUint64)
}
