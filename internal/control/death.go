package control

import (
	"errors"
	"net"
	"os"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file decides whether a rank has ended. Each of these is proof:
//
//	its link closes cleanly, or brings its Leaving frame         link.go
//	a rank that saw its link close reports the death             spreadDeath
//	its Unix socket refuses a rank of its own host               hasEndedHere
//	its launcher says so                                         package roster
//
// A refused TCP connection is no proof, since a firewall can refuse too. See presumesEnded for when a refusal counts anyway.

// errEnded is in the error of a dial to a rank that has ended, or is presumed to have.
var errEnded = errors.New("it has ended")

// NoteEnd records the proof that some ranks have ended, for the agreement.
func (p *Plane) NoteEnd(fate agreement.Fate, ids ...int) {
	p.mu.Lock()
	for _, id := range ids {
		p.ends[id] = max(p.ends[id], fate)
	}
	p.mu.Unlock()
	for _, g := range p.allGroups() {
		g.agreement.wake()
	}
}

func (p *Plane) isKnownEnded(id int) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.ends[id] != agreement.Present
}

// spreadDeath tells every link and every group that a rank has ended without closing its world, unless that is known already.
func (p *Plane) spreadDeath(id int) {
	p.losing.Lock() // so that linked ranks learn of deaths in the same order as this rank
	defer p.losing.Unlock()
	p.mu.Lock()
	isKnown := slices.Contains(p.deaths, id)
	if !isKnown {
		p.deaths, p.ends[id] = append(p.deaths, id), max(p.ends[id], agreement.Ended)
	}
	p.mu.Unlock()
	if isKnown {
		return
	}
	for _, l := range p.allLinks() {
		l.send(frame{Loss: &failure.Loss{Kind: failure.ProcessDied, Rank: id}})
	}
	for _, g := range p.allGroups() {
		g.noteDeath(id)
	}
	if p.job.SocketDir != "" && p.World().started.Load() && p.isLocal(id) {
		_ = os.Remove(p.job.Socket(strconv.Itoa(id))) // another survivor may have been first
	}
}

func (g *Group) noteDeath(id int) {
	if g.started.Load() {
		g.Failures.Lose(failure.Loss{Kind: failure.ProcessDied, Rank: id})
		g.agreement.wake()
	}
}

// isRefusal reports whether a dial was refused, or was answered by something other than the rank.
func isRefusal(err error) bool {
	return slices.ContainsFunc([]error{syscall.ECONNREFUSED, syscall.ENOENT, wire.ErrRefused, wire.ErrStranger}, func(sign error) bool { return errors.Is(err, sign) })
}

// hasEnded reports whether a dial has failed because the rank has ended, with or without proof.
func (p *Plane) hasEnded(id int, err error) bool {
	if hasInlet, _ := p.linksTo(id); isRefusal(err) && !hasInlet && p.hasEndedHere(id) { // an open inlet may still deliver the rank's last frames
		if p.wasSuspended() { // the rank may have shrunk the job without this rank, and finished
			return true
		}
		p.NoteEnd(agreement.Ended, id)
	}
	return p.isKnownEnded(id) || isRefusal(err) && p.presumesEnded(id)
}

// hasEndedHere reports whether a rank of this host refuses on its Unix socket. Simulated nodes with the same IP address count as this host.
func (p *Plane) hasEndedHere(id int) bool {
	if own, other := p.Peer(p.rank), p.Peer(id); !p.isLocal(id) && (other.Machine != own.Machine || other.ip() != own.ip()) {
		return false
	}
	conn, err := net.Dial("unix", p.job.Socket(strconv.Itoa(id)))
	if err == nil {
		_ = conn.Close()
	}
	return isRefusal(err)
}

// presumesEnded reports whether a rank that refuses connections may have ended with no witness: before Init made its links, or together
// with all ranks linked to it. It is false if a link of this rank has broken without a known end, since that suggests a firewall.
//
// A presumed end fails the calls that need the rank, and Shrink does not wait for the rank. But the rank still counts against the majority.
func (p *Plane) presumesEnded(id int) bool {
	world := p.World()
	p.mu.Lock()
	defer p.mu.Unlock()
	for peer := range p.broken {
		if p.ends[peer] == agreement.Present && world.has(peer) {
			return false
		}
	}
	return p.inlets[id] == 0 && (!p.isSetUp.Load() || world.Failures.Limit() != nil)
}

// suspensionTime is how often a rank reads the clock. If a reading comes this much too late, the process was suspended.
const suspensionTime = 2 * time.Second

// wasSuspended reports whether this process has been suspended (as by SIGSTOP) since it last finished a collective on the world.
func (p *Plane) wasSuspended() bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	now, round := wait.Now(), p.World().Failures.Started.Load()
	if now-p.lastAwake > 2*suspensionTime {
		p.suspendedIn, p.suspendedAt = p.World().id, round+2 // the next round may be one that cannot finish
	}
	p.lastAwake = now
	return p.suspendedIn == p.World().id && round < p.suspendedAt
}

// NoteSetUp says that all ranks have their links.
func (p *Plane) NoteSetUp() { p.isSetUp.Store(true) }
