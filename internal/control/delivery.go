package control

import (
	"fmt"
	"maps"
	"time"

	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A send is done once the kernel has its data. But the kernel keeps the data of a closed socket
// only for a few minutes, so Close waits until the other hosts have taken it.

// TrackSocket adds a socket to those that AwaitDelivery waits for, until CloseSocket.
func (g *Group) TrackSocket(fd sys.FD, rank int) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	g.sockets[fd] = rank
}

// CloseSocket closes a socket that was given to TrackSocket, and stops tracking it.
func (g *Group) CloseSocket(fd sys.FD) {
	g.plane.mu.Lock()
	defer g.plane.mu.Unlock()
	delete(g.sockets, fd)
	fd.Close()
}

// AwaitDelivery shuts down writing on the group's sockets, and waits until the peers have received all data or have left.
// If isPatient is false or the communicator is revoked, it gives up after failure.Grace without progress.
func (g *Group) AwaitDelivery(isPatient bool) error {
	g.plane.mu.Lock()
	sockets := maps.Clone(g.sockets)
	g.plane.mu.Unlock()
	for fd := range sockets {
		fd.CloseWrite()
	}
	w := failure.Wait{Detector: g.Failures}
	defer w.End()
	var idle wait.Stopwatch
	for pause, before := 50*time.Microsecond, 0; ; pause = min(2*pause, 20*time.Millisecond) {
		left, err := g.undelivered(sockets)
		if left.bytes != before {
			idle, before = wait.Stopwatch{}, left.bytes
		}
		switch {
		case err != nil || left.bytes == 0:
			return err
		case idle.Elapsed() <= failure.Grace:
		case g.Failures.Revoked():
			return g.Failures.Cause()
		case !isPatient:
			return fault.New(fault.Timeout, left.ranks[0], "%v; after the earlier failure, Close has not waited for that", left)
		}
		if f := w.Stalled(idle.Elapsed(), &failure.Operation{Awaited: left.ranks, Subject: left}); f != nil {
			return f
		}
		time.Sleep(pause)
	}
}

// A backlog is sent data that the other hosts have not yet acknowledged.
type backlog struct {
	sender, bytes int
	ranks         []int
}

func (b backlog) Phrase() phrase.Phrase {
	return phrase.Of("rank %d had sent %d bytes that have not reached %s", phrase.Rank(b.sender), b.bytes, phrase.Ranks(b.ranks))
}

func (g *Group) undelivered(sockets map[sys.FD]int) (left backlog, err error) {
	left.sender = g.Failures.Rank
	for fd, rank := range sockets {
		bytes, isBroken := fd.Undelivered()
		switch gone := g.Failures.Gone(rank); {
		case bytes == 0 || gone != nil && gone.Kind != fault.Lost:
		case gone != nil:
			return left, gone
		default:
			if isBroken { // Suspect either finds that the rank has gone, or revokes the communicator
				g.Failures.Suspect(g.Unreachable(rank, fmt.Errorf("its connection broke before %d bytes had arrived", bytes)))
			}
			left.bytes, left.ranks = left.bytes+bytes, append(left.ranks, rank)
		}
	}
	return left, nil
}
