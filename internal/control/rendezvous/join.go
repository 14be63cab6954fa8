// Package rendezvous is start-up: the ranks connect to rank 0 and leave with one
// agreed description of the job. It takes two round trips.
//
//	hello    each rank claims its number and brings its settings
//	welcome  rank 0 returns the merged settings and the job's secret
//	card     each rank, now listening, sends its address and node (MPICH's "business card")
//	table    rank 0 returns all cards
//
// A failure in either round trip is passed to every rank that has arrived.
//
// A new rank joins a running job in the same two round trips, with one of the members in rank 0's role.
// That member sends its welcome only when the program calls Grow. See listener.go and newrank.go.
package rendezvous

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
	"github.com/hiercoll/hiercoll/internal/control/ports"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// failureGrace is how long a rank that knows that start-up has failed stays to tell the others.
	failureGrace = 2 * time.Second
	// spareFiles is the number of descriptors that any rank needs. Rank 0 needs one more for each rank.
	spareFiles = 32
)

var rankZero = phrase.Ranks([]int{0})

type hello struct {
	Rank, Size     int
	Who            string
	Settings       config.Given
	IsRestart      bool
	Patience       time.Duration // what is left of its timeout; 0 is for ever
	IsFromLauncher bool          // see ReportDeath
	Fault          *fault.Fault
}

type welcome struct {
	Settings  config.Given
	Secret    string
	IsRestart bool // any rank's launcher says so
	// MustEncrypt tells a rank that connected without TLS to reconnect with it. No other field is then set.
	MustEncrypt bool
	// RootIP is the address at which ranks on other hosts reached rank 0, or loopback.
	RootIP string
	Fault  *fault.Fault
}

type card struct {
	Peer  *control.Peer
	Fault *fault.Fault
}

type table struct {
	Peers []*control.Peer // for a new rank, only the new ones
	// Settings and Epoch are sent only to a new rank, and describe the world that it joins.
	Settings config.Given
	Epoch    int
	Fault    *fault.Fault
}

// An invitation is what a rank needs to start its control plane. It is a new rank's welcome.
type invitation struct {
	Settings  config.Given
	Seed      string
	IsRestart bool
	World     control.ID
	// The rest is only for a new rank: its ID, the inviting member's ID, the current members, and the inviting member's address.
	ID, Inviter int
	Members     []*control.Peer
	IP          string
	Fault       *fault.Fault
}

// A role is one rank's side of the two round trips: rank 0 is the root, and the others are clients.
type role interface {
	exchangeHello(ctx context.Context, h hello) (welcome, error)
	// ownIP is the local address of the connection to rank 0, or "" if rank 0 is on this host.
	ownIP() string
	exchangeCards(ctx context.Context, c card) (table, error)
	close()
}

// A World is what start-up yields.
type World struct {
	// Rank is this rank's ID. Members are the IDs of all ranks, in rank order.
	Rank     int
	Members  []int
	Launcher string
	// Config is the settings that the job started with. Current is the settings of the world that this rank joins, after any Shrink or Grow.
	Config, Current *config.Config
	Plane           *control.Plane
	// ID is the same on all ranks, and differs between jobs.
	ID        string
	IsRestart bool

	seed string // with the token or the key file, it gives the job's key
}

func (w *World) meet(peers []*control.Peer) {
	w.Plane.AddPeers(peers)
	for _, peer := range peers {
		w.Members = append(w.Members, peer.ID)
	}
}

// A participant is one rank on its way through start-up.
type participant struct {
	launchenv.Launch
	config     *config.Config
	options    *config.Options
	log        *zap.Logger
	hostname   string
	clock      *wait.Clock
	deadline   time.Duration   // on clock; zero if there is none
	credential wire.Credential // see chooseSecret
	rootKey    wire.Key        // what authenticated the connection to rank 0
}

// Join takes this rank through start-up. If setupErr is not nil the rank cannot take
// part, and joins only to tell the others why.
func Join(ctx context.Context, c *config.Config, options *config.Options, setupErr error, log *zap.Logger) (*World, error) {
	p := &participant{config: c, options: options, clock: wait.StartClock(), deadline: c.Timeout}
	defer p.clock.Stop()
	p.hostname, _ = os.Hostname() // it is only shown
	iface, err := chooseInterface(c.Iface)
	if setupErr == nil {
		setupErr = err
	}
	if setupErr == nil && c.Join != nil && c.Token == "" {
		setupErr = fmt.Errorf("%s is set but %s is not, so anyone could join the job: give every rank the same secret", config.Join, config.Token)
	}
	if err := sys.Supported(); err != nil && c.Join != nil {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", err)
	}
	if p.log = log; c.IsNew {
		_ = p.chooseSecret() // it can fail only without a token, and setupErr reports a missing token
		return p.joinRunningJob(ctx, iface, setupErr)
	}
	limited, cancel := p.limit(ctx, setupErr != nil)
	defer cancel()

	p.Launch, err = launchenv.Detect(limited, c, options.Store, launchenv.Self())
	if err == nil && p.Size > 1 {
		err = sys.Supported()
	}
	if setupErr != nil && (err != nil || p.Size == 1) {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", setupErr)
	} else if err != nil {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", err)
	}
	p.log = log.With(zap.Int("rank", options.Labels.Rank(p.Rank)))
	for _, warning := range p.Warnings {
		p.log.Warn(warning)
	}
	if c.Iface == "" && p.Size > 1 {
		iface = p.launchersInterface()
	}
	if err := p.chooseSecret(); err != nil && p.Size > 1 {
		return nil, fault.New(fault.Invalid, p.Rank, "%w", errors.Join(setupErr, err))
	} else if p.Size == 1 {
		return p.alone(ctx, iface)
	}
	h := hello{Rank: p.Rank, Size: p.Size, Who: p.who(), IsRestart: p.IsRestart, Settings: c.Given.JobWide()}
	if setupErr != nil {
		h.Fault = fault.New(fault.Invalid, p.Rank, "%w", setupErr)
	} else {
		h.Fault = p.checkFiles()
		if h.Fault != nil {
			limited, cancel = p.limit(limited, true)
			defer cancel()
		}
	}
	world, err := p.join(limited, h, iface)
	switch {
	case h.Fault != nil:
		return nil, h.Fault
	case err != nil && ctx.Err() != nil:
		return nil, fault.FromContext(ctx, p.Rank)
	case err != nil:
		return nil, fault.From(err, p.Rank)
	}
	return world, nil
}

func (p *participant) who() string { return fmt.Sprintf("pid %d on %s", os.Getpid(), p.hostname) }

// checkFiles refuses a limit on open files that start-up is sure to exceed.
func (p *participant) checkFiles() *fault.Fault {
	need := uint64(spareFiles)
	if p.Rank == 0 {
		need += uint64(p.Size)
	}
	if limit := sys.OpenFileLimit(); limit < need {
		return fault.New(fault.System, p.Rank, "its limit is %d open files, and in a job of %d ranks it needs %d: "+
			"raise it with `ulimit -n`", limit, p.Size, need)
	}
	return nil
}

// limit puts a deadline on start-up. It adds some slack, so that rank 0's own timeout comes first and tells the others who is missing.
func (p *participant) limit(ctx context.Context, failed bool) (context.Context, context.CancelFunc) {
	switch {
	case failed:
		return wait.WithTimeout(ctx, failureGrace)
	case p.deadline == 0:
		return context.WithCancel(ctx)
	}
	return wait.WithTimeout(ctx, p.deadline-p.clock.Elapsed()+min(failureGrace, p.config.Timeout))
}

// alone makes a world of one rank, which listens only if others may join it.
func (p *participant) alone(ctx context.Context, iface *Interface) (*World, error) {
	if p.config.Join == nil {
		world := &World{Launcher: p.Launcher, Config: p.config, Current: p.config, Plane: control.New(control.Job{Labels: p.options.Labels}, 0, control.ID{}), ID: rand.Text(), IsRestart: p.IsRestart}
		world.meet([]*control.Peer{p.describe("")})
		return world, nil
	}
	if p.Launcher == "" {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%s is set but %s is not: set it to %s to join a running job, or to 0 with %s=1 to start one",
			config.Join, config.Rank, config.NewRank, config.Size)
	}
	return p.settle(ctx, &invitation{Seed: rand.Text(), IsRestart: p.IsRestart}, iface, loopbackIP(), func(_ context.Context, c card) (table, error) {
		return table{Peers: []*control.Peer{c.Peer}}, nil
	})
}

func (p *participant) meetRoot(ctx context.Context, iface *Interface) (role, error) {
	if p.Rank == 0 {
		return p.becomeRoot(ctx, iface)
	}
	return p.findRoot(ctx, iface)
}

func (p *participant) join(ctx context.Context, h hello, iface *Interface) (*World, error) {
	side, err := p.meetRoot(ctx, iface)
	if err != nil {
		return nil, err
	}
	defer side.close()
	w, err := side.exchangeHello(ctx, h)
	if err != nil {
		return nil, err
	} else if w.MustEncrypt {
		side.close()
		p.credential.Encrypt = config.On
		return p.join(ctx, h, iface)
	}
	// The secret may have crossed the network in the clear, so it is mixed with the start-up key and is of no use alone.
	in := &invitation{Settings: w.Settings, IsRestart: w.IsRestart, Seed: hex.EncodeToString(p.rootKey.Derive("seed", w.Secret))}
	return p.settle(ctx, in, iface, cmp.Or(side.ownIP(), w.RootIP), side.exchangeCards)
}

// settle starts this rank's control plane, and exchanges its card for all the others.
func (p *participant) settle(ctx context.Context, in *invitation, iface *Interface, meetingIP string, exchangeCards func(context.Context, card) (table, error)) (*World, error) {
	world := &World{Rank: p.Rank, Launcher: p.Launcher, IsRestart: in.IsRestart, seed: in.Seed}
	c, leave, err := p.listenForPeers(ctx, world, in, iface, meetingIP)
	defer leave()
	if err != nil {
		c.Fault = fault.From(err, p.Rank)
	}
	t, err := exchangeCards(ctx, c)
	if c.Fault != nil {
		err = c.Fault
	}
	if err == nil {
		world.Current, err = world.Config.With(t.Settings.JobWide())
	}
	if err != nil {
		if world.Plane != nil {
			world.Plane.Close()
		}
		return nil, err
	}
	world.Plane.World().Epoch = t.Epoch
	world.meet(append(in.Members, t.Peers...))
	return world, nil
}

// listenForPeers starts listening and finds this rank's node. Call leave only after every rank has found its node.
func (p *participant) listenForPeers(ctx context.Context, world *World, in *invitation, iface *Interface, meetingIP string) (c card, leave func(), err error) {
	leave = func() {}
	if world.Config, err = p.config.With(in.Settings.JobWide()); err != nil { // merge, so that a reply cannot turn encryption off
		return c, leave, fault.New(fault.Invalid, p.Rank, "%w", err)
	}
	ip, err := p.chooseIP(ctx, iface, meetingIP)
	if err != nil {
		return c, leave, fault.New(fault.Invalid, p.Rank, "%w", err)
	}
	job := control.Job{Credential: p.credential.For("job", in.Seed), Silence: silenceLimit(world.Config), SocketDir: world.Config.SocketDir, Labels: p.options.Labels}
	job.Encrypt, job.Ports = world.Config.Encrypt, portsOf(world.Config)
	if excess := len(job.Socket()) - maxSocketPath; excess > 0 {
		return c, leave, fault.New(fault.Invalid, p.Rank, "%s is %d bytes too long for the path of a socket in it, "+
			"whose limit is %d: choose a shorter one", config.SocketDir, excess, maxSocketPath)
	}
	world.ID = fmt.Sprintf("%x", job.Key.Derive("id")[:8])
	c.Peer = p.describe(interfaceOf(ip))
	if world.Plane, err = control.Listen(job, c.Peer, in.World, ip); errors.Is(err, ports.ErrNoneFree) {
		return c, leave, fault.New(fault.System, p.Rank, "%w", err)
	} else if err != nil {
		return c, leave, fmt.Errorf("cannot listen for other ranks: %w; check %s and %s", err, config.Iface, config.SocketDir)
	}
	c.Peer.Node, leave, err = p.findNode(ctx, job, world.Plane, in.Members)
	if err == nil && in.Members != nil { // once they have its card, the members need a link to prove this rank's death
		world.Plane.AddPeers(append(slices.Clip(in.Members), c.Peer))
		limited, cancel := wait.WithTimeout(ctx, answerTime)
		defer cancel()
		_ = world.Plane.Link(limited, in.Inviter) // if the inviter has gone, exchangeCards fails
	}
	return c, leave, err
}

// silenceLimit is how long a link may go unanswered before it counts as an outage. Outages must be detected well before any timeout.
func silenceLimit(c *config.Config) time.Duration {
	const least = 2 * time.Second // keepalives are timed in seconds
	return max(least, min(wire.SilentAfter, config.WarnAfter(c.Timeout), config.WarnAfter(config.HostLimit(c.HostTimeout, c.Timeout))))
}
