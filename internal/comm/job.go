package comm

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control"
	"github.com/hiercoll/hiercoll/internal/control/agreement"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/control/roster"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// A job is what the communicators of one Init share.
type job struct {
	*rendezvous.World
	world      atomic.Pointer[Comm]
	reporter   reporter
	listener   *rendezvous.Listener
	roster     *roster.Member
	nextID     int         // no lower ID may be given to a new rank; only Grow uses it
	trace      *trace.File // nil unless calls are recorded
	labels     *fault.Labels
	providers  []transport.Provider
	underQuota bool // a CPU quota limits this process

	lastFailure atomic.Pointer[jobFailure]

	mu       sync.Mutex
	children map[*Comm]bool // nil once the world is closed
	// What the communicators that have been closed have added to this rank's report.
	closedCalls int64
	closedWaits time.Duration
}

// Init joins this process to its job, and returns the communicator of all its ranks.
func Init(ctx context.Context, options *config.Options) (*Comm, error) {
	if err := sys.Supported(); err != nil {
		return nil, fault.InCall("hier", call.Init, err)
	}
	if ctx == nil {
		return nil, LocalError(call.Init, ErrNilContext)
	}
	settings, unfit := config.Load(options.Given, os.Environ())
	log := newLogger(options.Logger, settings.Log, options.Labels)
	for _, warning := range settings.Warnings {
		log.Warn(warning)
	}
	for tries := 1; ; tries++ {
		world, err := rendezvous.Join(ctx, settings, options, errors.Join(options.Err, unfit), log)
		if err != nil {
			return nil, fault.InCall("hier", call.Init, fault.From(err, fault.NoRank))
		}
		c, err := start(ctx, world, options)
		// If another rank's end has spoilt the Grow that took this one in, the job goes on, and so may this.
		// A rank that cannot be reached may have ended too, or else would spoil every try.
		if f, _ := errors.AsType[*fault.Fault](err); !settings.IsNew || f == nil || !f.IsEnd() || f.Kind == fault.Lost && tries > maxRepeats {
			return c, err
		}
	}
}

// start sets up the world.
func start(ctx context.Context, world *rendezvous.World, options *config.Options) (*Comm, error) {
	j := &job{
		World: world, nextID: slices.Max(world.Members) + 1, labels: options.Labels, children: map[*Comm]bool{},
		providers: transport.Providers(&world.Config.Values), underQuota: host.CPUQuota() > 0,
	}
	c := j.newComm(j.Plane.World(), j.Members, control.Members(j.Plane.Peers(j.Members)), world.Current, options.Logger)
	c.isWorld, c.naming.lineage = true, "world"
	j.world.Store(c)
	if j.Config.Given[config.Rank].Source == config.FromEnvironment && c.Size() > 1 { // and not a job of the program's own making
		j.roster = roster.Join(ctx, j.ID, j.Rank, func(ids []int) { j.Plane.NoteEnd(agreement.Ended, ids...) })
	}
	j.startReporting(c.Log())
	err := c.Do(ctx, call.Init, func() error {
		if j.Config.IsNew {
			c.monitor.signature.Kind = call.Grow // as the other ranks have it
		}
		return c.connectAlone(j.open)
	})
	if err != nil {
		c.group.SpreadFailure()
		_ = c.Close() // the first error says more
		return nil, err
	}
	j.Plane.NoteSetUp()
	j.roster.Enter(c.group.Epoch, c.Size())
	if c.rank == 0 {
		c.Log().Info("joined", zap.Int("ranks", c.Size()), zap.Int("nodes", len(c.layout.Nodes)), zap.String("launcher", world.Launcher))
	}
	return c, nil
}

// open starts what all of the job's communicators share.
func (j *job) open(ctx context.Context, c *Comm) (err error) {
	if path := c.settings.TracePath; path != "" {
		if j.trace, err = trace.Open(ctx, path, trace.Owner{Job: j.ID, IsRestart: j.IsRestart, ID: j.Rank, Process: j.Plane.Describe(j.Rank), Labels: j.labels, Log: c.Log()}); err != nil {
			return fault.New(fault.Invalid, c.rank, "%s: %w", config.Trace, err)
		}
	}
	if j.listener, err = j.Listen(c.Log()); err != nil {
		return c.Invalid(err)
	}
	return nil
}

// adopt makes c close with the world, unless the world is closed already.
func (j *job) adopt(c *Comm) error {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.children == nil {
		return fault.ErrClosed
	}
	j.children[c] = true
	return nil
}

func (j *job) openChildren() []*Comm {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Collect(maps.Keys(j.children))
}

func (j *job) forget(c *Comm) {
	j.mu.Lock()
	defer j.mu.Unlock()
	delete(j.children, c)
	j.closedCalls, j.closedWaits = j.closedCalls+raw.Peek(&c.observer.calls), j.closedWaits+c.times().Total
}

func (j *job) setWorld(c *Comm) {
	j.world.Store(c)
	j.Plane.SetWorld(c.group)
	j.roster.Enter(c.group.Epoch, c.Size())
}

func (j *job) close(world *Comm) error {
	j.mu.Lock()
	children := j.children
	j.children = nil
	j.mu.Unlock()
	// A call on one may be waiting in another, so all must hear first.
	all := append(slices.Collect(maps.Keys(children)), world)
	for _, c := range all {
		c.gate.closing.Store(true)
		c.Failures().Wake()
	}
	for _, c := range all {
		c.messages.stop()
	}
	// A stopped peer's link may have no room for all the notices, and these are the ones that say that the process has not crashed.
	world.Failures().Depart(world.departure())
	j.Plane.Depart()
	for _, c := range all { // before any waits for its data to arrive
		c.stop()
	}
	var errs []error
	for child := range children {
		errs = append(errs, child.Close())
	}
	errs = append(errs, world.depart(), world.release())
	j.listener.Close()
	j.reporter.stop()
	j.Plane.Close()
	j.roster.Close()
	return errors.Join(append(errs, j.trace.Close(world.settings.Timeout))...)
}
