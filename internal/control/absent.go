package control

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
)

// A status is a rank's answer to "what are you doing on this communicator?".
type status struct {
	Started uint64
	InCall  bool
	Awaited []int
}

func (m *Plane) status(id ID) (s status) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if g := m.groups[id]; g != nil && g.owner != nil {
		s.InCall, s.Awaited = g.owner.Activity()
		s.Started = g.Started.Load()
	}
	return s
}

func (g *Group) ask(ctx context.Context, peer int) (s status, err error) {
	conn, err := g.plane.dial(ctx, peer, request{Purpose: forStatus, Group: g.id})
	if err != nil {
		return s, err
	}
	defer conn.Close()
	return s, wire.Within(ctx, conn, func() error { return wire.Read(conn, wire.MaxFrame, &s) })
}

func (m *Plane) countDial(peer, change int) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.dialing[peer] += change; m.dialing[peer] == 0 {
		delete(m.dialing, peer)
	}
}

// Dialing lists the members that this rank is opening a link to, for any group.
func (g *Group) Dialing() (ranks []int) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	for peer := range g.plane.dialing {
		if rank, isMember := g.rankOf[peer]; isMember {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// An Absence says who holds up a round.
type Absence struct {
	Rank int // the first of them
	Text string
}

// FindAbsent follows who waits for whom, starting with the ranks that this one
// awaits, until it comes to ranks that have not begun the round or do not answer
// within patience. So the culprit is named, and not the leader who waits for it.
func (g *Group) FindAbsent(ctx context.Context, round uint64, awaited []int, patience time.Duration) Absence {
	var silent, elsewhere []int
	seen := map[int]bool{g.rank: true}
	for next := awaited; len(next) > 0 && len(silent)+len(elsewhere) == 0 && ctx.Err() == nil; {
		var mu sync.Mutex
		var asking sync.WaitGroup
		var further []int
		for _, rank := range next {
			if seen[rank] || rank < 0 || rank >= len(g.members) {
				continue
			}
			seen[rank] = true
			asking.Go(func() {
				ctx, cancel := context.WithTimeout(ctx, patience)
				defer cancel()
				s, err := g.ask(ctx, g.members[rank])
				mu.Lock()
				defer mu.Unlock()
				switch {
				case err != nil:
					silent = append(silent, rank)
				case s.InCall:
					further = append(further, s.Awaited...)
				case s.Started < round:
					elsewhere = append(elsewhere, rank)
				}
			})
		}
		asking.Wait()
		next = further
	}
	return g.absence(silent, elsewhere, awaited)
}

func (g *Group) absence(silent, elsewhere, awaited []int) Absence {
	a := Absence{Rank: fault.NoRank}
	var parts []string
	say := func(ranks []int, what string) {
		if ranks = slices.Compact(slices.Sorted(slices.Values(ranks))); len(ranks) == 0 {
			return
		}
		if a.Rank == fault.NoRank {
			a.Rank = ranks[0]
		}
		parts = append(parts, fmt.Sprintf("%s (%s) %s", fault.Ranks(ranks), g.describe(ranks[0]), what))
	}
	say(elsewhere, "did not make the call; check that every rank makes it")
	say(silent, "did not answer; the process is stopped, or its host is cut off or overloaded")
	if len(parts) == 0 {
		others := slices.DeleteFunc(slices.Clone(awaited), func(rank int) bool { return rank == g.rank })
		say(others, "made the call, but no data came; check that ranks do not wait for each other's messages, and then its load and the network")
	}
	a.Text = strings.Join(parts, "; ")
	return a
}
