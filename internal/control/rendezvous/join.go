// Package rendezvous is start-up: the ranks meet at rank 0 and leave with one
// agreed description of the job. It takes two turns.
//
//	hello    each rank claims its number and brings its settings
//	welcome  rank 0 returns the merged settings and the job's secret
//	card     each rank, now listening, says where, and on which node it lies
//	table    rank 0 returns all cards
//
// A failure at any turn is passed to every rank that has arrived.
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
)

const (
	// courtesy is how long a rank that knows that start-up has failed stays to tell the others.
	courtesy = 2 * time.Second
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

// A meeting is one rank's side of the two turns.
type meeting interface {
	greet(ctx context.Context, h hello) (welcome, error)
	// ownIP is the address that reaches rank 0, or "" if rank 0 is on this host.
	ownIP() string
	exchange(ctx context.Context, c card) (table, error)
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

// An attendee is one rank on its way through start-up.
type attendee struct {
	launchenv.Launch
	config   *config.Config
	options  *config.Options
	log      *zap.Logger
	hostname string
	deadline time.Time // zero if there is none
	door     wire.Key  // what opened the connection to rank 0
}

// Join takes this rank through start-up. If unfit is not nil the rank cannot take
// part, and joins only to tell the others why.
func Join(ctx context.Context, c *config.Config, options *config.Options, unfit error, log *zap.Logger) (*World, error) {
	a := &attendee{config: c, options: options}
	a.hostname, _ = os.Hostname() // it is only shown
	if c.Timeout > 0 {
		a.deadline = time.Now().Add(c.Timeout)
	}
	iface, err := chooseInterface(c.Iface)
	if unfit == nil {
		unfit = err
	}
	limited, cancel := a.limit(ctx, unfit != nil)
	defer cancel()

	a.Launch, err = launchenv.Detect(limited, &c.Values, options.Store, os.Getenv)
	if unfit != nil && (err != nil || a.Size == 1) {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", unfit)
	} else if err != nil {
		return nil, fault.New(fault.Invalid, fault.NoRank, "%w", err)
	}
	a.log = log.With(zap.Int("rank", a.Rank))
	if a.Size == 1 {
		return a.alone(), nil
	}
	h := hello{Rank: a.Rank, Size: a.Size, Who: fmt.Sprintf("pid %d on %s", os.Getpid(), a.hostname), Settings: c.Given.JobWide()}
	if unfit != nil {
		h.Fault = fault.New(fault.Invalid, a.Rank, "%w", unfit)
	} else {
		h.Fault = a.checkFiles()
		if h.Fault != nil {
			limited, cancel = a.limit(limited, true)
			defer cancel()
		}
	}
	world, err := a.attend(limited, h, iface)
	switch {
	case h.Fault != nil:
		return nil, h.Fault
	case err != nil && ctx.Err() != nil:
		return nil, fault.FromContext(ctx, a.Rank)
	case err != nil:
		return nil, fault.From(err, a.Rank)
	}
	return world, nil
}

// checkFiles refuses a limit on open files that start-up is sure to pass.
func (a *attendee) checkFiles() *fault.Fault {
	need := uint64(spareFiles)
	if a.Rank == 0 {
		need += uint64(a.Size)
	}
	if limit := sys.OpenFileLimit(); limit < need {
		return fault.New(fault.System, a.Rank, "its limit is %d open files, and in a job of %d ranks it needs %d: "+
			"raise it with `ulimit -n`", limit, a.Size, need)
	}
	return nil
}

// limit bounds start-up. Rank 0 gives up first, and tells the others who is missing.
func (a *attendee) limit(ctx context.Context, unfit bool) (context.Context, context.CancelFunc) {
	switch {
	case unfit:
		return context.WithTimeout(ctx, courtesy)
	case a.deadline.IsZero():
		return context.WithCancel(ctx)
	}
	return context.WithDeadline(ctx, a.deadline.Add(min(courtesy, a.config.Timeout)))
}

func (a *attendee) alone() *World {
	m := control.New(control.Job{}, 0)
	m.Peers = []control.Peer{a.describe("", "").Peer}
	return &World{Launcher: a.Launcher, Config: a.config, Plane: m, Group: m.NewGroup(control.ID{}), ID: rand.Text()}
}

func (a *attendee) attend(ctx context.Context, h hello, iface *Interface) (*World, error) {
	open := a.findRoot
	if a.Rank == 0 {
		open = a.becomeRoot
	}
	m, err := open(ctx, iface)
	if err != nil {
		return nil, err
	}
	defer m.close()
	w, err := m.greet(ctx, h)
	if err != nil {
		return nil, err
	}

	ip := m.ownIP()
	if iface != nil {
		ip = iface.IP.String()
	} else if ip == "" {
		ip = w.RootIP
	}
	world := &World{Rank: a.Rank, Launcher: a.Launcher}
	c, leave, err := a.settle(ctx, world, w, ip)
	defer leave()
	if err != nil {
		c.Fault = fault.From(err, a.Rank)
	}
	t, err := m.exchange(ctx, c)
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

// settle starts listening and finds this rank's node. leave must be called once all ranks have done so.
func (a *attendee) settle(ctx context.Context, world *World, w welcome, ip string) (c card, leave func(), err error) {
	leave = func() {}
	if world.Config, err = a.config.With(w.Settings); err != nil {
		return c, leave, fault.New(fault.Invalid, a.Rank, "%w", err)
	}
	// The secret crossed the network as it is, so alone it must open nothing.
	job := control.Job{Key: a.door.Derive("job", w.Secret), SocketDir: world.Config.SocketDir}
	if excess := len(job.Socket()) - maxSocketPath; excess > 0 {
		return c, leave, fault.New(fault.Invalid, a.Rank, "%s is %d bytes too long for the path of a socket in it, "+
			"whose limit is %d: choose a shorter one", config.SocketDir, excess, maxSocketPath)
	}
	world.ID = fmt.Sprintf("%x", job.Key.Derive("id")[:8])
	var addr string
	if world.Plane, world.Group, addr, err = control.Listen(job, a.Rank, ip); err != nil {
		return c, leave, fmt.Errorf("cannot listen for other ranks: %w; check %s and %s", err, config.Iface, config.SocketDir)
	}
	c = a.describe(addr, interfaceOf(ip))
	c.Peer.Node, leave, err = a.findNode(ctx, job)
	return c, leave, err
}
