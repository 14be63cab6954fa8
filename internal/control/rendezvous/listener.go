package rendezvous

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"net"
	"slices"
	"sync"
	"syscall"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// answerTime is how long a member waits for a new rank's card, if its timeout allows. A new rank that answers later must try again.
const answerTime = 3 * time.Second

// A Listener keeps the new ranks that wait for Grow at this member. A nil Listener has none.
//
// One rank on each host holds the port. The others keep trying to bind it, so one of them takes over when that rank ends.
type Listener struct {
	world   *World
	log     *zap.Logger
	cancel  context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	waiting []*NewRank
}

// A NewRank is a process that waits in Init to join.
type NewRank struct {
	conn net.Conn
	card chan *control.Peer // closed when the connection ends
}

// Listen starts accepting new ranks, if HIER_JOIN is set.
func (w *World) Listen(log *zap.Logger) (*Listener, error) {
	if w.Config.Join == nil {
		return nil, nil
	}
	address := listenAddress(w.Config.Join[0])
	server, err := wire.Listen(address)
	if err != nil && !errors.Is(err, syscall.EADDRINUSE) {
		return nil, fmt.Errorf("%s: %w; choose another address", config.Join, err)
	}
	ctx, cancel := context.WithCancel(context.Background())
	l := &Listener{world: w, log: log, cancel: cancel}
	l.running.Go(func() {
		for server == nil {
			if wire.Sleep(ctx, maxRetryWait) != nil {
				return
			}
			server, _ = wire.Listen(address) // another rank still has it
		}
		wire.Serve(server, joinKey(w.Config), l.receive, func(error) {}) // a new rank tries again
		<-ctx.Done()
		server.Close()
	})
	return l, nil
}

// Close gives up the port, and hangs up on the new ranks, which then look for another member.
func (l *Listener) Close() {
	if l != nil {
		l.cancel()
		l.running.Wait()
	}
}

func (l *Listener) receive(ctx context.Context, conn net.Conn, _ struct{}) {
	n := &NewRank{conn: conn, card: make(chan *control.Peer, 1)}
	defer close(n.card)
	defer conn.Close()
	_ = wire.Within(ctx, conn, func() error {
		var h hello
		if err := wire.Read(conn, wire.MaxFrame, &h); err != nil {
			return err
		}
		if refusal := l.check(conn, h); refusal != nil {
			l.log.Warn("a new rank ("+h.Who+") was refused", zap.Error(refusal))
			return wire.Write(conn, invitation{Fault: refusal})
		}
		l.change(func() { l.waiting = append(l.waiting, n) })
		defer l.change(func() { l.waiting = slices.DeleteFunc(l.waiting, func(other *NewRank) bool { return other == n }) })
		var c card
		if err := wire.Read(conn, wire.MaxFrame, &c); err != nil || c.Fault != nil {
			return err
		}
		n.card <- c.Peer
		return wire.Read(conn, wire.MaxFrame, &c) // until either end hangs up
	})
}

func (l *Listener) change(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
}

func (l *Listener) ownIP() string {
	ip, _, _ := net.SplitHostPort(l.world.Plane.Peer(l.world.Rank).Addr) // a listener's address always parses
	return ip
}

// check refuses a new rank that could not reach the job's ranks, or whose job-wide settings differ from the job's.
func (l *Listener) check(conn net.Conn, h hello) *fault.Fault {
	if localIP(conn) != "" && net.ParseIP(l.ownIP()).IsLoopback() {
		return fault.New(fault.Invalid, fault.NoRank, "the job began on one host and listens only on loopback, so no other host can join: "+
			"start it with %s, or with that host's address in %s", config.Iface, config.Join)
	}
	for _, name := range slices.Sorted(maps.Keys(h.Settings.JobWide())) {
		own, _ := config.Defaults().With(config.Given{name: {Text: cmp.Or(l.world.Config.Given[name].Text, config.Find(name).Default)}})
		if theirs := h.Settings[name].Text; name != config.Size && name != config.Timeout && theirs != own.Given[name].Text {
			return fault.New(fault.Mismatch, fault.NoRank, "%s is %q on the new rank, but the job began with %q; unset it there, and it takes the job's",
				name, theirs, own.Given[name].Text)
		}
	}
	return nil
}

// Waiting is the number of new ranks.
func (l *Listener) Waiting() (n int) {
	if l != nil {
		l.change(func() { n = len(l.waiting) })
	}
	return n
}

// Invite assigns IDs, from first on, to at most count waiting ranks. It returns those that answered, and their cards.
// Each of them has registered the group with the ID next. The caller must Admit or Drop each.
func (l *Listener) Invite(ctx context.Context, first, count int, members []int, next control.ID, timeout time.Duration) (invited []*NewRank, cards []*control.Peer) {
	if count == 0 {
		return nil, nil
	}
	l.change(func() {
		count = min(count, len(l.waiting))
		invited, l.waiting = slices.Clone(l.waiting[:count]), slices.Clone(l.waiting[count:])
	})
	ctx, cancel := wait.WithTimeout(ctx, min(answerTime, config.WarnAfter(timeout)))
	defer cancel()
	w, cards := l.world, make([]*control.Peer, count)
	var inviting sync.WaitGroup
	for i, n := range invited {
		inviting.Go(func() {
			in := invitation{Settings: w.Config.Given.JobWide(), Seed: w.seed, World: next, ID: first + i, Members: w.Plane.Peers(members), Inviter: w.Rank, IP: l.ownIP()}
			var peer *control.Peer
			err := wire.Within(ctx, n.conn, func() error {
				err := wire.Write(n.conn, in)
				if err == nil {
					peer = <-n.card
				}
				return err
			})
			if err == nil && peer != nil && peer.ID == in.ID {
				cards[i] = peer
			} else {
				n.Drop()
				invited[i] = nil
			}
		})
	}
	inviting.Wait()
	return slices.DeleteFunc(invited, func(n *NewRank) bool { return n == nil }), slices.DeleteFunc(cards, func(p *control.Peer) bool { return p == nil })
}

// Admit tells a new rank that it has joined, and lists all the new ranks. If the message is lost, the new world's set-up fails.
func (n *NewRank) Admit(ctx context.Context, added []*control.Peer, settings *config.Config, epoch int) {
	ctx, cancel := wait.WithTimeout(ctx, answerTime)
	defer cancel()
	_ = wire.Within(ctx, n.conn, func() error {
		return wire.Write(n.conn, table{Peers: added, Settings: settings.Given.JobWide(), Epoch: epoch})
	})
}

// Drop hangs up. Unless it was admitted, the new rank tries again.
func (n *NewRank) Drop() { _ = n.conn.Close() }
