package control

import (
	"context"
	"errors"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"

	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// A frame is one message on a link: a group's notice or proposal, a loss, or the sender's departure. A frame with none of these is the greeting.
type frame struct {
	Group    ID
	Notice   *failure.Notice     `json:",omitempty"`
	Proposal *agreement.Proposal `json:",omitempty"`
	Loss     *failure.Loss       `json:",omitempty"`
	// Ended, in the greeting, lists the world's ranks that the sender knows have ended. An earlier report may have been lost with a broken link.
	Ended   []int `json:",omitempty"`
	Leaving bool  `json:",omitempty"`
}

// A link is a long-lived connection that carries failure notices. A clean close (FIN, not RST) proves that the peer has ended.
//
// Over TCP a link carries frames one way only, so two ranks have two: each reads its inlet, and writes its outlet.
// When a process is killed, the kernel resets its connections that have unread data, and a reset proves nothing: a firewall can send one.
// An outlet never has unread data, so the kernel sends all that was written to it, and then closes it cleanly.
// A Unix socket cannot be reset by anyone else, and is both inlet and outlet.
//
// An inlet counts only after the greeting, which the peer sends after all its earlier notices. Before the greeting,
// a live peer may hang up, and a failing peer may not yet know to report its failure on this link.
type link struct {
	plane             *Plane
	peer              int // its ID
	conn              net.Conn
	isInlet, isOutlet bool
	greeted, hasLeft  bool       // only its reader uses these
	opened            chan error // gets nil when the greeting arrives, or the error that ended the link before it
	unwatch           func()     // see watchProcess

	mu      sync.Mutex
	backlog []byte // what the kernel had no room for; a goroutine writes it
}

// send never blocks. The frame is in the kernel's socket buffer on return, unless the peer is stopped and that buffer is full.
func (l *link) send(f frame) {
	l.plane.sent.Add(1)
	data, _ := wire.Encode(f) // plain data cannot fail
	l.mu.Lock()
	defer l.mu.Unlock()
	if session, isEncrypted := l.conn.(*wire.Session); isEncrypted {
		records, _ := session.Seal(data) // it fails only once the link has, which its reader reports
		data = slices.Clone(records)
	}
	if len(l.backlog) > 0 {
		l.backlog = append(l.backlog, data...)
		return
	}
	written, err := sys.SendNow(wire.Socket(l.conn).(syscall.Conn), data)
	if err == nil && written < len(data) { // the link's reader reports an error
		l.backlog = data[written:]
		l.plane.spawn(l.writeBacklog)
	}
}

func (l *link) writeBacklog() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for len(l.backlog) > 0 {
		data := l.backlog
		l.mu.Unlock()
		_, _ = wire.Socket(l.conn).Write(data) // it fails only once the link has ended, which its reader reports
		l.mu.Lock()
		l.backlog = l.backlog[len(data):]
	}
}

// link opens the inlet and the outlet to a rank, if they are missing, and waits for the rank's greeting.
func (p *Plane) link(ctx context.Context, peer int) error {
	if hasInlet, _ := p.linksTo(peer); !hasInlet {
		if err := p.openLink(ctx, peer, forInlet); err != nil {
			return err
		}
	}
	if _, hasOutlet := p.linksTo(peer); !hasOutlet {
		return p.openLink(ctx, peer, forOutlet)
	}
	return nil
}

func (p *Plane) openLink(ctx context.Context, peer int, purpose purpose) error {
	conn, err := p.dial(ctx, peer, request{Purpose: purpose})
	if err != nil {
		return err
	}
	l, err := p.attach(ctx, peer, conn, purpose == forInlet)
	if err != nil {
		return err
	}
	if p.spawn(func() { l.listen(p.ctx) }); !l.isInlet {
		return nil
	}
	select {
	case err = <-l.opened:
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (p *Plane) linksTo(peer int) (hasInlet, hasOutlet bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.inlets[peer] > 0, p.outlets[peer] > 0
}

func (p *Plane) isLinked(peer int) bool {
	hasInlet, hasOutlet := p.linksTo(peer)
	return hasInlet && hasOutlet
}

// noteAwaited shows that this rank waits for another, until done is called.
func (p *Plane) noteAwaited(peer int) (done func()) {
	count := func(change int) {
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.awaited[peer] += change; p.awaited[peer] == 0 {
			delete(p.awaited, peer)
		}
	}
	count(+1)
	return func() { count(-1) }
}

// serveLink serves a link that another rank has opened.
func (p *Plane) serveLink(ctx context.Context, r request, conn net.Conn) {
	_ = wire.WatchHost(conn, p.job.Silence) // it fails only on a closed connection, which the next use reports
	l, err := p.attach(ctx, r.From, conn, r.Purpose == forOutlet)
	if err == nil {
		l.listen(ctx)
	} else if IsOwnFailure(err) {
		p.revokeAll(err)
	}
}

// attach turns conn into a link. On an outlet it sends all earlier notices, and then the greeting.
func (p *Plane) attach(ctx context.Context, peer int, conn net.Conn, isInlet bool) (_ *link, err error) {
	local, isLocal := conn.(*net.UnixConn)
	l := &link{plane: p, peer: peer, conn: conn, isInlet: isInlet || isLocal, isOutlet: !isInlet || isLocal, opened: make(chan error, 1), unwatch: func() {}}
	if isLocal {
		err = wire.Within(ctx, conn, func() (err error) {
			l.unwatch, err = watchProcess(local)
			return err
		})
	}
	p.mu.Lock()
	hasWorld := p.groups[p.World().id] != nil
	if err == nil && hasWorld && l.isOutlet {
		p.links[l] = true // register before greet, so that no notice is missed in between
		p.outlets[peer]++
	}
	p.mu.Unlock()
	if err == nil && !hasWorld { // the world is closed, and the notices that say why are gone
		if err = net.ErrClosed; l.isOutlet {
			l.send(frame{Leaving: true})
		}
	}
	if err != nil {
		l.unwatch()
		_ = conn.Close()
		return nil, err
	}
	if l.isOutlet {
		l.greet()
	}
	return l, nil
}

func (l *link) greet() {
	p := l.plane
	p.mu.Lock()
	groups, closed, deaths, leaving := slices.Collect(maps.Values(p.groups)), maps.Clone(p.proposals), p.deaths, p.leaving
	ended := slices.DeleteFunc(slices.Collect(maps.Keys(p.ends)), func(id int) bool { return !p.World().has(id) })
	p.mu.Unlock()
	for id, last := range closed {
		if slices.Contains(last.leftOut, l.peer) {
			l.send(frame{Group: id, Proposal: last.Proposal})
		}
	}
	for _, g := range groups {
		g.passOn(l, g.agreement.latest())
	}
	for _, id := range deaths {
		l.send(frame{Loss: &failure.Loss{Kind: failure.ProcessDied, Rank: id}})
	}
	for _, g := range groups {
		for _, loss := range g.networkLosses() {
			g.tellLoss(l, loss)
		}
		for _, n := range g.Failures.News() {
			g.tell(l, n)
		}
	}
	l.send(frame{Ended: ended})
	if leaving {
		l.send(frame{Leaving: true})
	}
}

// watchProcess exchanges pidfds with the peer, and ends the link when the peer's process ends. The socket
// alone would not show the end while a forked child holds it open.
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
		stop = sys.OnExit(theirs[0], func() { _ = conn.CloseRead() }) // the peer's last frames can still be read
	}
	return stop, err
}

// listen handles a link's frames in order, so a rank's last notice is handled before its death.
func (l *link) listen(ctx context.Context) {
	p := l.plane
	err := wire.Within(ctx, l.conn, func() error {
		for {
			var f frame
			if err := wire.Read(l.conn, wire.MaxFrame, &f); err != nil {
				return err
			}
			l.handle(f)
		}
	})
	_, isLocal := l.conn.(*net.UnixConn)
	hasClosed := isLocal || sys.PeerHasClosed(wire.Socket(l.conn).(syscall.Conn))
	if l.unwatch(); hasClosed {
		_ = l.conn.Close()
	} else {
		wire.Reset(l.conn)
	}
	switch {
	case !l.greeted || ctx.Err() != nil:
	case errors.Is(err, wire.ErrTampered):
		for _, g := range p.allGroups() {
			g.lose(failure.Loss{Kind: failure.Tampered, Rank: l.peer, Observer: p.rank, Error: phrase.Of("%v", err)})
		}
	case hasClosed && !l.hasLeft:
		p.NoteEnd(agreement.Dead, l.peer)
		p.spreadDeath(l.peer)
	}
	l.detach()
	if hasInlet, _ := p.linksTo(l.peer); l.isInlet && !l.greeted {
		l.opened <- err
	} else if ctx.Err() == nil && (!hasClosed || !hasInlet) { // if only the outlet closed, wait for the inlet to show why
		p.relink(l.peer, err)
	}
}

func (l *link) detach() {
	p := l.plane
	p.mu.Lock()
	defer p.mu.Unlock()
	if l.isOutlet {
		delete(p.links, l)
		p.outlets[l.peer]--
	}
	if l.greeted {
		p.inlets[l.peer]--
	}
}

func (l *link) handle(f frame) {
	p := l.plane
	switch g := p.group(f.Group); {
	case f.Loss != nil && f.Loss.Kind == failure.ProcessDied:
		p.spreadDeath(f.Loss.Rank)
	case f.Loss != nil:
		if g != nil {
			g.lose(*f.Loss)
		}
	case f.Notice != nil:
		if g != nil && f.Notice.Fault != nil {
			g.Failures.Hear(failure.Notice{Step: f.Notice.Step, Fault: f.Notice.Fault.Remote()})
		}
	case f.Proposal != nil:
		if g != nil {
			from, _ := g.rank(l.peer) // until the group starts, no rank is known to have ended
			g.updateAgreement(func(s *agreement.State) { s.HearOf(from, f.Proposal) })
		}
	case f.Leaving && l.greeted:
		l.hasLeft = true
		p.NoteEnd(agreement.Dead, l.peer)
	case f.Leaving:
		p.NoteEnd(agreement.Ended, l.peer)
	case !l.greeted:
		p.NoteEnd(agreement.Ended, f.Ended...)
		p.mu.Lock()
		l.greeted = true
		p.inlets[l.peer]++
		p.mu.Unlock()
		l.opened <- nil
	}
}
