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

// ask puts a question to a rank, and reads its answer if that comes within patience.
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

// query is ask that, if no answer comes, spends up to hostPatience finding out whether the rank's host is there.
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

// probe tries a rank's host alone, so the best that it can find is Mute.
//
// The queue of a stopped rank's listener can fill up, and its kernel then ignores new connections. So the rank also
// has a closed port. If only that answers, the host is there: a firewall would have treated both ports alike.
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

// refusesAll knocks several times at once. A firewall that refuses by ICMP does so only about once a second, and drops the rest.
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

// diagnose has ranks of a few other hosts try the host that this one cannot reach.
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
			if testimonies[i].Witness == failure.Answered { // the news must be able to go round the cut
				limited, cancel := wait.WithTimeout(ctx, answerTimeout)
				defer cancel()
				_ = p.link(limited, witness) // without it, the other links have to do
			}
		})
	}
	asking.Wait()
	return &failure.Loss{Kind: failure.Classify(testimonies), Rank: rank, Observer: p.rank, Error: phrase.Of("%v", cause)}
}

// testify has a witness try the host of a rank.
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

// revokeAll is for a rank that cannot take a connection. That may have brought a message, on any communicator.
func (p *Plane) revokeAll(err error) {
	for _, g := range p.allGroups() {
		if g.started.Load() {
			g.Failures.Revoke(fault.From(err, g.Failures.Rank))
		}
	}
}
