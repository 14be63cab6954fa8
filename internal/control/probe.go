package control

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file finds out why a rank does not answer.

const (
	// answerTimeout is how long a rank has to answer, before it counts as stopped.
	answerTimeout = time.Second
	// probeTimeout is how long a host has to accept a connection. It allows for one lost packet.
	probeTimeout = 1500 * time.Millisecond
	maxWitnesses = 3
)

// ask sends a request to a rank, and waits up to patience for the answer.
func (p *Plane) ask(ctx context.Context, rank int, r request, patience time.Duration, answer any) error {
	limited, cancel := wait.WithTimeout(ctx, patience)
	defer cancel()
	conn, err := p.dial(limited, rank, r)
	if err != nil {
		return err
	}
	defer conn.Close()
	return wire.Within(limited, conn, func() error { return wire.Read(conn, wire.MaxTable, answer) })
}

// query is ask, but if no answer comes it spends up to hostPatience probing the rank's host.
func (p *Plane) query(ctx context.Context, rank int, r request, patience, hostPatience time.Duration, answer any) (failure.Reach, error) {
	switch err := p.ask(ctx, rank, r, patience, answer); {
	case err == nil:
		return failure.Answered, nil
	case p.hasEnded(rank, err):
		return failure.Ended, err
	case IsOwnFailure(err) || ctx.Err() != nil:
		return failure.Mute, err
	}
	return p.probe(ctx, rank, hostPatience)
}

// probe checks only the rank's host, not its process. So it returns Mute, never Answered, if the host is up.
//
// A stopped rank's listen queue can fill up, and its kernel then ignores new connections. So each rank also reserves a closed port.
// If the listener times out but the closed port refuses, the host is up: a firewall would have treated both ports alike.
func (p *Plane) probe(ctx context.Context, rank int, limit time.Duration) (failure.Reach, error) {
	peer := p.Peer(rank)
	if p.isLocal(rank) {
		return failure.Mute, nil
	}
	err := knock(ctx, peer.Addr, limit)
	switch {
	case errors.Is(err, syscall.ETIMEDOUT) && refusesAll(ctx, netip.AddrPortFrom(peer.ip(), peer.ClosedPort).String(), limit/2):
		return failure.Mute, err
	case err != nil && p.hasEnded(rank, err):
		return failure.Ended, err
	case err == nil || wire.HungUp(err) || IsOwnFailure(err) || ctx.Err() != nil: // a reset is the host's answer for a process that is ending
		return failure.Mute, err
	}
	return failure.Unreachable, err
}

// refusesAll reports whether several simultaneous connections are all refused. A firewall sends only about one ICMP refusal a second.
func refusesAll(ctx context.Context, address string, limit time.Duration) bool {
	errs := make([]error, 4)
	var knocking sync.WaitGroup
	for i := range errs {
		knocking.Go(func() { errs[i] = knock(ctx, address, limit) })
	}
	knocking.Wait()
	return !slices.ContainsFunc(errs, func(err error) bool { return !isRefusal(err) })
}

func knock(ctx context.Context, address string, limit time.Duration) error {
	conn, err := wire.Connect(ctx, address, limit)
	if err == nil {
		_ = conn.Close()
	}
	return err
}

// diagnose finds out why this rank cannot reach a rank's host, by asking witnesses on a few other hosts to probe it.
func (p *Plane) diagnose(ctx context.Context, rank int, cause error) *failure.Loss {
	var witnesses []int
	world, seen := p.World(), map[int]bool{p.Peer(rank).Node: true, p.Peer(p.rank).Node: true}
	ids := world.Failures.Members
	for distance := 1; distance < len(ids) && len(witnesses) < maxWitnesses; distance++ {
		other := ids[(world.Failures.Rank+distance)%len(ids)]
		if node := p.Peer(other).Node; !seen[node] && !p.isKnownEnded(other) {
			seen[node], witnesses = true, append(witnesses, other)
		}
	}
	testimonies := make([]failure.Testimony, len(witnesses))
	var asking sync.WaitGroup
	for i, witness := range witnesses {
		asking.Go(func() {
			testimonies[i] = p.testify(ctx, witness, rank)
			if testimonies[i].Witness == failure.Answered { // link to the witness, so that notices can bypass the cut
				limited, cancel := wait.WithTimeout(ctx, answerTimeout)
				defer cancel()
				_ = p.link(limited, witness) // without it, the other links have to do
			}
		})
	}
	asking.Wait()
	return &failure.Loss{Kind: failure.Classify(testimonies), Rank: rank, Observer: p.rank, Error: phrase.Of("%v", cause)}
}

// testify asks a witness to probe the host of a rank.
func (p *Plane) testify(ctx context.Context, witness, rank int) (t failure.Testimony) {
	t.Witness, _ = p.query(ctx, witness, request{Purpose: forProbe, Tag: uint64(rank)}, probeTimeout+answerTimeout, probeTimeout, &t.Reached)
	return t
}

// answerProbe reports whether this rank reaches the host of another.
func (p *Plane) answerProbe(ctx context.Context, rank uint64) bool {
	if p.Peer(int(rank)) == &stranger {
		return false
	}
	reach, _ := p.probe(ctx, int(rank), probeTimeout)
	return reach != failure.Unreachable
}

// revokeAll revokes every communicator when this rank cannot accept a connection: the connection may have been for any of them.
func (p *Plane) revokeAll(err error) {
	for _, g := range p.allGroups() {
		if g.started.Load() {
			g.Failures.Revoke(fault.From(err, g.Failures.Rank))
		}
	}
}
