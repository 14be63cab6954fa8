package control

import (
	"errors"
	"net"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
)

// A ConnectRequest says that a rank wants to exchange messages with this one.
type ConnectRequest struct {
	Rank     int
	Provider string
	FDs      []sys.FD // whoever takes the request owns them
}

// UsesMessages reports whether this rank has sent a connect request, or received one.
func (g *Group) UsesMessages() bool { return g.usesMessages.Load() }

// TakeConnectRequests returns the requests that have come since it was last called.
func (g *Group) TakeConnectRequests() (requests []ConnectRequest) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	requests, g.connectRequests = g.connectRequests, nil
	return requests
}

// RequestConnect sends a connect request in the background. It takes over fds, which are for a rank of this node.
func (g *Group) RequestConnect(rank int, provider string, fds []sys.FD) {
	g.usesMessages.Store(true)
	g.dialing.Go(func() {
		var accepted bool
		err := g.plane.persist(g.ctx, g.idOf(rank), 0, func() (err error) {
			accepted, err = g.request(rank, provider, fds)
			return err
		})
		sys.CloseAll(fds)
		switch {
		case accepted || g.ctx.Err() != nil:
		case IsOwnFailure(err):
			g.Failures.Revoke(fault.From(err, g.Failures.Rank))
		case err == nil || errors.Is(err, errEnded):
			g.Failures.NoteEnd(rank)
		default:
			g.Failures.Suspect(g.Unreachable(rank, err))
		}
	})
}

func (g *Group) request(rank int, provider string, fds []sys.FD) (accepted bool, err error) {
	conn, err := g.plane.dial(g.ctx, g.idOf(rank), request{Purpose: forConnect, Group: g.id, Channel: provider})
	if err != nil {
		return false, err
	}
	defer conn.Close()
	err = wire.Within(g.ctx, conn, func() error {
		if local, isLocal := conn.(*net.UnixConn); isLocal {
			if err := sys.SendFDs(local, fds...); err != nil {
				return err
			}
		}
		return wire.Read(conn, wire.MaxFrame, &accepted)
	})
	return accepted, err
}

// answerConnect queues a connect request. It returns false if the group has not started or is closed on this rank.
func (p *Plane) answerConnect(r request, d descriptors) (accepted bool) {
	p.mu.Lock()
	g := p.groups[r.Group]
	accepted = g != nil && g.started.Load()
	if accepted && d.err == nil {
		g.connectRequests = append(g.connectRequests, ConnectRequest{g.rankOf[r.From], r.Channel, d.fds})
		g.usesMessages.Store(true)
	}
	p.mu.Unlock()
	switch {
	case !accepted:
		sys.CloseAll(d.fds)
	case IsOwnFailure(d.err): // any other error says that the caller has gone
		g.Failures.Revoke(fault.From(d.err, g.Failures.Rank))
	default:
		g.Failures.Wake()
	}
	return accepted
}
