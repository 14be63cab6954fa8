package comm

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/trace"
	"github.com/hiercoll/hiercoll/internal/transport"
)

// A job is what the communicators of one Init share.
type job struct {
	*rendezvous.World
	world      *Comm
	trace      *trace.File // nil unless calls are recorded
	labels     *fault.Labels
	providers  []transport.Provider
	underQuota bool // a CPU quota limits this process

	lastFailure atomic.Pointer[jobFailure]

	mu       sync.Mutex
	children map[*Comm]bool // nil once the world is closed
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
	world, err := rendezvous.Join(ctx, settings, options, errors.Join(options.Err, unfit), log)
	if err != nil {
		return nil, fault.InCall("hier", call.Init, fault.From(err, fault.NoRank))
	}

	j := &job{World: world, labels: options.Labels, children: map[*Comm]bool{}, providers: transport.Providers(world.Config.Iface), underQuota: host.CPUQuota() > 0}
	everyone := make([]int, len(world.Plane.Peers))
	for rank := range everyone {
		everyone[rank] = rank
	}
	c := j.newComm(world.Group, everyone, world.Config, options.Logger)
	j.world = c
	if err := c.Do(ctx, call.Init, j.start); err != nil {
		c.group.SpreadFailure()
		_ = c.Close() // the first error says more
		return nil, err
	}
	if c.rank == 0 {
		c.Log().Info("joined", zap.Int("ranks", c.Size()), zap.Int("nodes", len(c.layout.Nodes)), zap.String("launcher", world.Launcher))
	}
	return c, nil
}

func (j *job) start() error {
	c := j.world
	err := c.setUp(func(ctx *setUpContext) (err error) {
		if path := c.settings.TracePath; path != "" {
			if j.trace, err = trace.Open(ctx, path, j.ID, j.Rank, j.Plane.Describe(j.Rank), j.labels); err != nil {
				return fault.New(fault.Invalid, c.rank, "%s: %w", config.Trace, err)
			}
		}
		return c.connect(ctx)
	})
	if err != nil {
		return err
	}
	return c.network.upgrade(c, c.worldRanks, c.settings)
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
}

func (j *job) close() error {
	j.mu.Lock()
	children := j.children
	j.children = nil
	j.mu.Unlock()
	// A call on one may be waiting in another, so all must hear first.
	all := append(slices.Collect(maps.Keys(children)), j.world)
	for _, c := range all {
		c.gate.closing.Store(true)
		c.Failures().Wake()
	}
	for _, c := range all {
		c.messages.stop()
	}
	// A stopped peer's link may have no room for all the notices, and this is the one that says that the process has not crashed.
	j.world.Failures().Depart(j.world.departure())
	var errs []error
	for child := range children {
		errs = append(errs, child.Close())
	}
	errs = append(errs, j.world.release())
	j.Plane.Close()
	return errors.Join(append(errs, j.trace.Close(j.world.settings.Timeout))...)
}
