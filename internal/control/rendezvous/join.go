// Package rendezvous is start-up: the ranks connect to rank 0 and leave with one
// agreed description of the job. It takes two round trips.
//
//	hello    each rank claims its number and brings its settings
//	welcome  rank 0 returns the merged settings and the job's secret
//	card     each rank, now listening, sends its address and node (MPICH's "business card")
//	table    rank 0 returns all cards
//
// A failure in either round trip is passed to every rank that has arrived.
package rendezvous

import (
	"context"
	"crypto/rand"
	"fmt"
	"os"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/launchenv"
	"github.com/hiercoll/hiercoll/internal/control/wire"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// failureGrace is how long a rank that knows that start-up has failed stays to tell the others.
	failureGrace = 2 * time.Second
	// spareFiles is the descriptors that a rank needs. Rank 0 needs one more for each rank.
	spareFiles = 32
)

type hello struct {
	Rank, Size int
	Who        string
	Settings   config.Given
	Patience   time.Duration // what is left of its timeout; 0 is for ever
	Fault      *fault.Fault
}

type welcome struct {
	Settings config.Given
	Secret   string
	// RootIP is the address at which ranks on other hosts reached rank 0, or loopback.
	RootIP string
	Fault  *fault.Fault
}

type card struct {
	Peer  control.Peer
	CPUs  string
	Label string // its HIER_NODE
	Fault *fault.Fault
}

type table struct {
	Peers []control.Peer
	Fault *fault.Fault
}

// A role is one rank's side of the two round trips: rank 0 is the root, and the others are clients.
type role interface {
	exchangeHello(ctx context.Context, h hello) (welcome, error)
	// ownIP is the address that reaches rank 0, or "" if rank 0 is on this host.
	ownIP() string
	exchangeCards(ctx context.Context, c card) (table, error)
	close()
}

// A World is what start-up yields.
type World struct {
	Rank     int
	Launcher string
	Config   *config.Config
	Plane    *control.Plane
	Group    *control.Group
	// ID is the same on all ranks, and differs between jobs.
	ID string
}

// A participant is one rank on its way through start-up.
type participant struct {
	launchenv.Launch
	config   *config.Config
	options  *config.Options
	log      *zap.Logger
	hostname string
	clock    *wait.Clock
	deadline time.Duration // on clock; zero if there is none
	rootKey  wire.Key      // what authenticated the connection to rank 0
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
	limited, cancel := p.limit(ctx, setupErr != nil)
	defer cancel()

	p.Launch, err = launchenv.Detect(limited, &c.Values, options.Store, os.Getenv)
	if setupErr != nil && (err != nil || p.Size == 1) {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", setupErr)
	} else if err != nil {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", err)
	}
	p.log = log.With(zap.Int("rank", p.Rank))
	if p.Size == 1 {
		return p.alone(), nil
	}
	h := hello{Rank: p.Rank, Size: p.Size, Who: fmt.Sprintf("pid %d on %s", os.Getpid(), p.hostname), Settings: c.Given.JobWide()}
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

// limit bounds start-up. Rank 0 gives up first, and tells the others who is missing.
func (p *participant) limit(ctx context.Context, failed bool) (context.Context, context.CancelFunc) {
	switch {
	case failed:
		return wait.WithTimeout(ctx, failureGrace)
	case p.deadline == 0:
		return context.WithCancel(ctx)
	}
	return wait.WithTimeout(ctx, p.deadline-p.clock.Elapsed()+min(failureGrace, p.config.Timeout))
}

func (p *participant) alone() *World {
	plane := control.New(control.Job{}, 0)
	plane.Peers = []control.Peer{p.describe("", "").Peer}
	return &World{Launcher: p.Launcher, Config: p.config, Plane: plane, Group: plane.NewGroup(control.ID{}), ID: rand.Text()}
}

func (p *participant) join(ctx context.Context, h hello, iface *Interface) (*World, error) {
	open := p.findRoot
	if p.Rank == 0 {
		open = p.becomeRoot
	}
	side, err := open(ctx, iface)
	if err != nil {
		return nil, err
	}
	defer side.close()
	w, err := side.exchangeHello(ctx, h)
	if err != nil {
		return nil, err
	}

	ip := side.ownIP()
	if iface != nil {
		ip = iface.IP.String()
	} else if ip == "" {
		ip = w.RootIP
	}
	world := &World{Rank: p.Rank, Launcher: p.Launcher}
	c, leave, err := p.listenForPeers(ctx, world, w, ip)
	defer leave()
	if err != nil {
		c.Fault = fault.From(err, p.Rank)
	}
	t, err := side.exchangeCards(ctx, c)
	if c.Fault != nil {
		err = c.Fault
	}
	if err != nil {
		if world.Plane != nil {
			world.Plane.Close()
		}
		return nil, err
	}
	world.Plane.Peers = t.Peers
	return world, nil
}

// listenForPeers starts listening and finds this rank's node. leave must be called once all ranks have done so.
func (p *participant) listenForPeers(ctx context.Context, world *World, w welcome, ip string) (c card, leave func(), err error) {
	leave = func() {}
	if world.Config, err = p.config.With(w.Settings); err != nil {
		return c, leave, fault.New(fault.Invalid, p.Rank, "%w", err)
	}
	// The secret crossed the network in the clear, so it is mixed with the start-up key and is of no use alone.
	job := control.Job{Key: p.rootKey.Derive("job", w.Secret), SocketDir: world.Config.SocketDir}
	if excess := len(job.Socket()) - maxSocketPath; excess > 0 {
		return c, leave, fault.New(fault.Invalid, p.Rank, "%s is %d bytes too long for the path of a socket in it, "+
			"whose limit is %d: choose a shorter one", config.SocketDir, excess, maxSocketPath)
	}
	world.ID = fmt.Sprintf("%x", job.Key.Derive("id")[:8])
	var addr string
	if world.Plane, world.Group, addr, err = control.Listen(job, p.Rank, ip); err != nil {
		return c, leave, fmt.Errorf("cannot listen for other ranks: %w; check %s and %s", err, config.Iface, config.SocketDir)
	}
	c = p.describe(addr, interfaceOf(ip))
	c.Peer.Node, leave, err = p.findNode(ctx, job)
	return c, leave, err
}
