package hier

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"
	"sync"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/control/rendezvous"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/sys"
	"github.com/hiercoll/hiercoll/internal/sys/host"
	"github.com/hiercoll/hiercoll/internal/trace"
)

// A job is what the communicators of one Init share.
type job struct {
	*rendezvous.World
	world    *Comm
	trace    *trace.File // nil unless calls are recorded
	rationed bool        // a CPU quota limits this process

	mu       sync.Mutex
	children map[*Comm]bool // nil once the world is closed
}

// Init joins this process to its job, and returns the communicator of all ranks:
// the world. It finds its rank from the launcher or from HIER_RANK, HIER_SIZE and
// HIER_ADDR. With neither, the world has one rank.
//
// The context bounds Init alone.
func Init(ctx context.Context, opts ...Option) (*Comm, error) {
	if err := sys.Supported(); err != nil {
		return nil, fmt.Errorf("hier: Init: %w", err)
	}
	if ctx == nil {
		return nil, invalid("Init", nilContext)
	}
	options := gather(opts)
	settings, unfit := config.Load(options.Given, os.Environ())
	log := newLogger(options.Logger, settings.Log)
	for _, warning := range settings.Warnings {
		log.Warn(warning)
	}
	world, err := rendezvous.Join(ctx, settings, options, errors.Join(options.Err, unfit), log)
	if err != nil {
		return nil, callError(call.Init, fault.From(err, fault.NoRank))
	}

	j := &job{World: world, children: map[*Comm]bool{}, rationed: host.CPUQuota() > 0}
	everyone := make([]int, len(world.Mesh.Peers))
	for rank := range everyone {
		everyone[rank] = rank
	}
	c := j.newComm(world.Group, everyone, world.Config, options.Logger)
	j.world = c
	if err := c.call(ctx, call.Init, j.start); err != nil {
		c.group.SpreadFailure()
		_ = c.Close() // the first error says more
		return nil, err
	}
	if c.rank == 0 {
		c.log.Info("joined", zap.Int("ranks", c.Size()), zap.Int("nodes", len(c.levels.layout.Nodes)), zap.String("launcher", world.Launcher))
	}
	return c, nil
}

func (j *job) start() error {
	c := j.world
	err := c.setUp(call.Init, func(ctx context.Context) (err error) {
		if path := c.settings.TracePath; path != "" {
			if j.trace, err = trace.Open(path, j.ID, j.Rank, j.Mesh.Describe(j.Rank)); err != nil {
				return fault.New(fault.Invalid, c.rank, "%s: %w", config.Trace, err)
			}
		}
		return c.connect(ctx)
	})
	if err != nil {
		return err
	}
	return c.tryVerbs(call.Init, c, c.worldRanks, c.settings)
}

// adopt makes c close with the world, unless the world is closed already.
func (j *job) adopt(c *Comm) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.children != nil {
		j.children[c] = true
	}
	return j.children != nil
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
	var errs []error
	for child := range children {
		errs = append(errs, child.Close())
	}
	errs = append(errs, j.world.release())
	j.Mesh.Close()
	return errors.Join(append(errs, j.trace.Close())...)
}
