package rendezvous

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
)

const (
	// Rank 0's next address is tried when the last has not answered for stagger.
	stagger      = 250 * time.Millisecond
	maxRetryWait = 250 * time.Millisecond
)

// A guest is the side of a rank other than 0.
type guest struct {
	*attendee
	conn net.Conn
}

// doorKey opens the connection to rank 0. With no token and no store it is no secret.
func (a *attendee) doorKey(secret string) wire.Key {
	return wire.Key(a.config.Token).Derive("start-up", a.Job, secret)
}

// vet refuses another user's process where the key is no secret. Only a Unix socket can tell.
func (a *attendee) vet(conn net.Conn) error {
	local, isLocal := conn.(*net.UnixConn)
	if !isLocal || a.config.Token != "" {
		return nil
	}
	if err := sys.SendFDs(local); err != nil {
		return err
	}
	fds, err := sys.RecvFDs(local)
	sys.CloseAll(fds)
	return err
}

// share passes rank 0's invitation through the launcher's store.
func (a *attendee) share(ctx context.Context, mine invitation) (roots invitation, err error) {
	text, _ := json.Marshal(mine) // strings cannot fail
	shared, err := a.Store.Share(ctx, string(text))
	if err != nil && ctx.Err() != nil {
		return roots, fault.New(fault.Timeout, fault.NoRank,
			"after %v, not all ranks have called Init under %s; check that each does", a.config.Timeout, a.Launcher)
	}
	if err == nil {
		err = json.Unmarshal([]byte(shared), &roots)
	}
	if err == nil && len(roots.IPs) == 0 {
		err = errors.New("rank 0's host has no interface that is up: run `ip link set lo up` there")
	}
	return roots, err
}

// findRoot knocks until rank 0 answers: it may be late, and so may its name. A
// store is read again each time, since it may still hold what an earlier Init left.
func (a *attendee) findRoot(ctx context.Context, _ *Interface) (meeting, error) {
	var status atomic.Value
	status.Store("it has not answered yet")
	warning := time.AfterFunc(config.WarnAfter(a.config.Timeout), func() {
		a.log.Warn("Init is still waiting for rank 0", zap.String("at", cmp.Or(a.Addr, a.Launcher)), zap.Any("cause", status.Load()))
	})
	defer warning.Stop()

	addresses, key := []string{a.Addr}, a.doorKey("")
	var trusted time.Time // from when a refusal cannot be put down to an old invitation
	for pause := time.Millisecond; ; pause = min(2*pause, maxRetryWait) {
		if a.Addr == "" {
			i, err := a.share(ctx, invitation{})
			if err != nil {
				return nil, err
			}
			if next := a.doorKey(i.Secret); !bytes.Equal(next, key) {
				addresses, key, trusted = i.addresses(), next, time.Now().Add(courtesy)
			}
		}
		where := strings.Join(addresses, " or ")
		conn, err := dialAny(ctx, addresses, key)
		switch {
		case err == nil:
			a.door = key
			return &guest{a, conn}, nil
		case control.IsOwnFailure(err):
			return nil, err
		case errors.Is(err, wire.ErrVersion):
			return nil, fault.New(fault.Mismatch, 0, "%w", err)
		case errors.Is(err, wire.ErrRefused) && time.Now().After(trusted), errors.Is(err, wire.ErrStranger) && a.Addr != "":
			return nil, fault.New(fault.Invalid, a.Rank, "looking for rank 0 at %s: %s; give every rank the same %s, "+
				"and each job its own port in %s", where, oneLine(err), config.Token, config.Addr)
		case ctx.Err() == nil:
			status.Store(oneLine(err))
		}
		expired := !a.deadline.IsZero() && time.Now().After(a.deadline)
		if !expired {
			expired = wire.Sleep(ctx, pause) != nil
		}
		if expired {
			return nil, fault.New(fault.Timeout, 0, "rank 0 did not answer at %s within %v (%v); "+
				"check that it runs, and that %s names its host", where, a.config.Timeout, status.Load(), config.Addr)
		}
	}
}

func oneLine(err error) string { return strings.ReplaceAll(err.Error(), "\n", "; ") }

// dialAny returns the first connection that proves key, preferring earlier addresses.
func dialAny(ctx context.Context, addresses []string, key wire.Key) (winner net.Conn, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	type outcome struct {
		conn net.Conn
		err  error
	}
	outcomes := make(chan outcome)
	for i, address := range addresses {
		go func() {
			o := outcome{err: wire.Sleep(ctx, time.Duration(i)*stagger)}
			if o.err == nil {
				o.conn, o.err = wire.Dial(ctx, address, key, struct{}{})
			}
			outcomes <- o
		}()
	}
	for range addresses {
		o := <-outcomes
		switch {
		case o.err != nil:
			err = errors.Join(err, o.err)
		case winner == nil:
			winner = o.conn
			cancel()
		default:
			_ = o.conn.Close()
		}
	}
	if winner != nil {
		return winner, nil
	}
	return nil, err
}

func (g *guest) ownIP() string { return localIP(g.conn) }
func (g *guest) close()        { _ = g.conn.Close() }

func (g *guest) greet(ctx context.Context, h hello) (w welcome, err error) {
	if err := wire.Within(ctx, g.conn, func() error { return g.vet(g.conn) }); err != nil {
		return w, fmt.Errorf("meeting rank 0 at %s: %w; ranks of different users need the same %s", g.Addr, err, config.Token)
	}
	if !g.deadline.IsZero() {
		h.Patience = max(time.Millisecond, time.Until(g.deadline))
	}
	err = g.turn(ctx, h, &w, &w.Fault)
	return w, err
}

func (g *guest) exchange(ctx context.Context, c card) (t table, err error) {
	if err = g.turn(ctx, c, &t, &t.Fault); err == nil && len(t.Peers) != g.Size {
		err = fmt.Errorf("rank 0 described %d ranks, not %d", len(t.Peers), g.Size)
	}
	return t, err
}

func (g *guest) turn(ctx context.Context, message, reply any, refusal **fault.Fault) error {
	err := wire.Within(ctx, g.conn, func() error {
		_ = wire.Write(g.conn, message) // if rank 0 has hung up, it may have said why first
		return wire.Read(g.conn, wire.MaxTable, reply)
	})
	switch {
	case err != nil && ctx.Err() != nil:
		return fault.New(fault.Timeout, 0, "rank 0 stopped answering during Init, for %v; check its process", g.config.Timeout)
	case err != nil:
		return fault.New(fault.Died, 0, "it left during Init (%v); see its output", err)
	case *refusal != nil:
		return (*refusal).Remote()
	}
	return nil
}
