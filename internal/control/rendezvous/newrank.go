package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// searchTime is how long a new rank looks for a member that listens. With none, the job has ended or has not begun.
const searchTime = 10 * time.Second

// errDropped says that a member hung up on a new rank, which may try again: another may listen in its place.
var errDropped = errors.New("the member hung up")

func joinKey(c *config.Config) wire.Credential {
	return wire.Credential{Key: wire.Key(c.Token), Encrypt: c.Encrypt}.For("join")
}

// joinRunningJob waits at one of the job's members until the program there calls Grow.
func (p *participant) joinRunningJob(ctx context.Context, iface *Interface, setupErr error) (*World, error) {
	if setupErr == nil && p.config.Join == nil {
		setupErr = fmt.Errorf("%s is %s but %s is not set: set it as it is on the job's ranks", config.Rank, config.NewRank, config.Join)
	}
	if setupErr != nil {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", setupErr)
	}
	limited, cancel := p.limit(ctx, false)
	defer cancel()
	defer wait.AfterFunc(config.WarnAfter(p.config.Timeout), func() {
		p.log.Warn("Init is still waiting for the job to call Grow", zap.Strings("at", p.config.Join))
	})()
	for {
		conn, err := p.findMember(limited)
		if err != nil && ctx.Err() == nil {
			return nil, err
		}
		var world *World
		if err == nil {
			world, err = p.joinThrough(limited, conn, iface)
			_ = conn.Close()
		}
		switch {
		case err == nil:
			return world, nil
		case ctx.Err() != nil:
			return nil, fault.FromContext(ctx, fault.NoRank)
		case limited.Err() != nil:
			return nil, fault.New(fault.Timeout, fault.NoRank, "the job runs, but has not called Grow within %v; "+
				"check that its program does, or raise %s", p.config.Timeout, config.Timeout)
		case !errors.Is(err, errDropped):
			f := *fault.From(err, fault.NoRank)
			f.Rank = fault.NoRank // it has none yet
			return nil, &f
		}
	}
}

func (p *participant) findMember(ctx context.Context) (net.Conn, error) {
	where, clock, last := strings.Join(p.config.Join, " or "), wait.StartClock(), context.DeadlineExceeded
	defer clock.Stop()
	for pause := time.Millisecond; ; pause = min(2*pause, maxRetryWait) {
		conn, err := dialAny(ctx, wire.Dialer{Silence: wire.SilentAfter}, p.config.Join, joinKey(p.config))
		switch {
		case err == nil || control.IsOwnFailure(err):
			return conn, err
		case errors.Is(err, wire.ErrVersion):
			return nil, fault.New(fault.Mismatch, fault.NoRank, "%w", err)
		case (errors.Is(err, wire.ErrRefused) || errors.Is(err, wire.ErrStranger)) && clock.Elapsed() > failureGrace:
			return nil, fault.New(fault.Invalid, fault.NoRank, "looking for the job at %s: %s; give this process the job's %s and %s, and each job its own port",
				where, oneLine(err), config.Token, config.Join)
		case ctx.Err() == nil:
			last = err
		}
		if clock.Elapsed() > searchTime || wire.Sleep(ctx, pause) != nil {
			return nil, fault.New(fault.Timeout, fault.NoRank, "no rank of a job answers at %s (%s); "+
				"the job has ended, or has not started, or its ranks lack %s", where, oneLine(last), config.Join)
		}
	}
}

func (p *participant) joinThrough(ctx context.Context, conn net.Conn, iface *Interface) (*World, error) {
	roundTrip := func(ctx context.Context, message, reply any) error {
		if exchange(ctx, conn, message, reply) != nil {
			return errDropped
		}
		return nil
	}
	var in invitation
	if err := roundTrip(ctx, hello{Who: p.who(), Settings: p.config.Given.JobWide()}, &in); err != nil {
		return nil, err
	} else if in.Fault != nil {
		return nil, in.Fault
	}
	p.Rank, p.Launcher = in.ID, config.Join
	if _, isGiven := in.Settings[config.Timeout]; !isGiven { // this rank's own timeout applied only to its wait for Grow
		in.Settings[config.Timeout] = config.Entry{Text: config.Find(config.Timeout).Default, Source: "the job"}
	}
	return p.settle(ctx, &in, iface, cmp.Or(localIP(conn), in.IP), func(ctx context.Context, c card) (t table, err error) {
		err = roundTrip(ctx, c, &t)
		return t, err
	})
}
