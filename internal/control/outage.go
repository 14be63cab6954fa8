package control

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file waits out a network outage. Data connections survive an outage. A control link times out instead, which reveals the
// outage, and is redialled until the host is back. Each group gives up after its own HIER_HOST_TIMEOUT.

// The pauses between two dials grow from the first to the last.
const firstRedial, lastRedial = 10 * time.Millisecond, 500 * time.Millisecond

// persist repeats a dial until it works, the rank has ended, or no group waits for its host any more.
// The argument silent is how long the host has been silent already.
func (p *Plane) persist(ctx context.Context, peer int, silent time.Duration, dial func() error) error {
	clock := wait.StartClock()
	defer clock.Stop()
	for pause, before := firstRedial, time.Duration(0); ; pause = min(2*pause, lastRedial) {
		err := dial()
		switch {
		case err == nil:
			p.endOutage(peer, silent)
			return nil
		case ctx.Err() != nil || IsOwnFailure(err) || errors.Is(err, net.ErrClosed) || errors.Is(err, wire.ErrTampered):
			return err
		case p.hasEnded(peer, err):
			return fmt.Errorf("%w, or a firewall refuses in its name: %w", errEnded, err)
		}
		reach, _ := p.probe(ctx, peer, probeTimeout)
		now := clock.Elapsed()
		silent, before = silent+min(now-before, wire.SilentAfter), now // capped: a longer dial was waiting for a stopped process
		if reach != failure.Unreachable {
			silent = 0
		}
		if isAwaited := p.bearSilence(ctx, peer, silent, err); !isAwaited {
			return err
		}
		_ = wire.Sleep(ctx, pause) // the next dial checks the context
	}
}

// Link makes sure that there are links to a rank. It waits for a silent host.
func (p *Plane) Link(ctx context.Context, peer int) error {
	if p.isLinked(peer) {
		return nil
	}
	defer p.noteAwaited(peer)()
	return p.persist(ctx, peer, 0, func() error { return p.link(ctx, peer) })
}

// relink redials a link that has failed with cause, unless the peer has ended or no group needs it.
func (p *Plane) relink(peer int, cause error) {
	if p.isKnownEnded(peer) || len(p.awaiting(peer)) == 0 {
		return
	}
	silent := p.job.Silence
	if wire.HungUp(cause) {
		silent = 0
	}
	p.mu.Lock()
	p.broken[peer] = true
	p.mu.Unlock()
	p.watch(peer, silent)
}

// A watcher links this rank to another in the background.
type watcher struct {
	done chan struct{}
	gone bool
}

// watch starts a watcher, unless the rank has one.
func (p *Plane) watch(peer int, silent time.Duration) *watcher {
	p.mu.Lock()
	w, isNew := p.watchers[peer], p.watchers[peer] == nil
	if isNew {
		w = &watcher{done: make(chan struct{})}
		p.watchers[peer] = w
	}
	p.mu.Unlock()
	if !isNew {
		return w
	}
	p.spawn(func() {
		defer close(w.done)
		for isDone := false; !isDone; silent = 0 {
			err := p.persist(p.ctx, peer, silent, func() error { return p.link(p.ctx, peer) })
			w.gone = errors.Is(err, errEnded)
			p.mu.Lock()
			if isDone = err != nil || p.inlets[peer] > 0 && p.outlets[peer] > 0; isDone { // repeat if a link has broken again
				delete(p.watchers, peer)
			}
			if err == nil && isDone {
				delete(p.broken, peer)
			}
			p.mu.Unlock()
		}
	})
	return w
}

// awaiting lists the groups that contain peer, and have not given up on its host.
func (p *Plane) awaiting(peer int) (groups []*Group) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, g := range p.groups {
		if g.has(peer) && !g.givenUp[p.Peer(peer).Node] {
			groups = append(groups, g)
		}
	}
	return groups
}

// bearSilence warns of a silent host. Each group whose host timeout has passed gives up on it. The result says whether any group still waits.
func (p *Plane) bearSilence(ctx context.Context, peer int, silent time.Duration, cause error) (isAwaited bool) {
	var loss *failure.Loss
	for _, g := range p.awaiting(peer) {
		limit := g.Failures.HostLimit()
		if limit == 0 || silent < limit {
			isAwaited = true
			p.noteOutage(g, peer, silent, cause)
			continue
		}
		if loss == nil {
			loss = p.diagnose(ctx, peer, fmt.Errorf("after %v, %w", silent.Round(time.Second), cause))
		}
		if ctx.Err() == nil {
			p.mu.Lock()
			g.givenUp[p.Peer(peer).Node] = true
			p.mu.Unlock()
			g.lose(*loss)
		}
	}
	return isAwaited
}

func (p *Plane) noteOutage(g *Group, peer int, silent time.Duration, cause error) {
	if silent < p.job.Silence {
		return
	}
	p.waits.NoteOutage(silent)
	if isNew := p.setOutage(peer, true); !isNew {
		return
	}
	patience := "without limit"
	if limit := g.Failures.HostLimit(); limit > 0 {
		patience = "for up to " + limit.String()
	}
	g.Failures.Log.Warn(g.Failures.Labels.Sprintf("%s has been silent for %v (%v); the job waits %s, as %s says",
		g.describeLink(peer), silent.Round(time.Second), cause, patience, config.HostTimeout))
}

func (p *Plane) endOutage(peer int, silent time.Duration) {
	if silent >= p.job.Silence {
		p.waits.NoteOutage(silent)
	}
	if wasWarnedOf, groups := p.setOutage(peer, false), p.awaiting(peer); wasWarnedOf && len(groups) > 0 {
		groups[0].Failures.Log.Warn(groups[0].Failures.Labels.Sprintf("%v works again", groups[0].describeLink(peer)))
	}
}

func (p *Plane) setOutage(peer int, isSilent bool) (hasChanged bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	node := p.Peer(peer).Node
	hasChanged, p.outages[node] = p.outages[node] != isSilent, isSilent
	return hasChanged
}

func (g *Group) describeLink(peer int) phrase.Phrase {
	p := g.plane
	return phrase.Of("the link from host %s to host %s (%s)", p.Peer(p.rank).Host, p.Peer(peer).Host, phrase.Ranks(g.ranksOnHostOf(peer)))
}

func (g *Group) ranksOnHostOf(id int) (ranks []int) {
	for rank, member := range g.Failures.Members {
		if g.plane.Peer(member).Node == g.plane.Peer(id).Node {
			ranks = append(ranks, rank)
		}
	}
	return ranks
}

// lose records a lost host or link and tells the group's members, unless the loss is known already.
func (g *Group) lose(loss failure.Loss) {
	p := g.plane
	p.mu.Lock()
	isKnown := slices.ContainsFunc(g.losses, func(known failure.Loss) bool {
		isSameEnd := p.Peer(known.Rank).Node == p.Peer(loss.Rank).Node || loss.Kind == failure.CutOff
		isSameObserver := p.Peer(known.Observer).Node == p.Peer(loss.Observer).Node || loss.Kind == failure.HostDown
		return known.Kind == loss.Kind && isSameEnd && isSameObserver
	})
	if !isKnown {
		g.losses = append(g.losses, loss)
	}
	p.mu.Unlock()
	if !isKnown && g.started.Load() {
		g.spreadLoss(loss)
	}
}

func (g *Group) spreadLoss(loss failure.Loss) {
	for _, l := range g.plane.allLinks() {
		g.tellLoss(l, loss)
	}
	g.Failures.Lose(loss)
}

func (g *Group) tellLoss(l *link, loss failure.Loss) {
	if g.has(l.peer) {
		l.send(frame{Group: g.id, Loss: &loss})
	}
}

func (g *Group) networkLosses() []failure.Loss {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	return g.losses
}
