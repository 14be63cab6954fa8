package comm

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/internal/version"

	"go.uber.org/zap"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/setup"
	"github.com/hiercoll/hiercoll/internal/step"
)

// Init joins this process to its job, and returns the communicator of all its ranks.
func Init(ctx context.Context, options *config.Options) (world *Comm, err error) {
	if ctx == nil {
		return nil, fault.BadArgument(call.Init, ErrNilContext)
	}
	err = setup.Join(ctx, options, func(b setup.Blueprint) (err error) {
		world, err = startWorld(ctx, b)
		return err
	})
	return world, fault.InCall(call.Init, err)
}

func startWorld(ctx context.Context, b setup.Blueprint) (*Comm, error) {
	f, job := &family{children: map[*Comm]bool{}}, b.Job
	c := f.newComm(b)
	c.naming.lineage = "world"
	f.world.Store(c)
	job.JoinRoster(ctx)
	job.Plane.StartReporting(job.ID, f)
	signature := call.Signature{Kind: call.Init}
	if job.Config.IsNew {
		signature.Kind = call.Grow // the call that the other ranks are in
	}
	if err := c.setUpAlone(ctx, call.Init, signature, job.Open); err != nil {
		_ = c.Close() // the first error says more
		return nil, err
	}
	job.Plane.NoteSetUp()
	job.Roster.Enter(b.Group.Epoch, c.size)
	if c.rank == 0 {
		c.path.Log.Info("joined", zap.Int("ranks", c.size), zap.Int("nodes", len(c.path.Layout.Nodes)), zap.String("launcher", job.Launcher),
			zap.String("version", version.Number))
	}
	return c, nil
}

// setUpAlone sets up a communicator that has no parent: the world, or a successor. If first is not nil, it runs before connecting.
func (c *Comm) setUpAlone(ctx context.Context, kind call.Kind, s call.Signature, first func(context.Context, *setup.Path) error) error {
	err := c.Do(ctx, kind, func() error {
		c.monitor.Sign(s)
		err := step.Await(c.Steps(), func(w *step.Work) error {
			if first != nil {
				if err := first(w, c.path); err != nil {
					return err
				}
			}
			return c.connect(w)
		})
		if err != nil {
			return err
		}
		if err := c.path.Upgrade(c.Steps(), setup.Child{Path: c.path, Ranks: c.path.AllRanks()}, c.path.Settings); err != nil {
			return err
		}
		return c.path.Measure(c.Steps())
	})
	if err != nil {
		c.path.Group.SpreadFailure()
	}
	return err
}

func (c *Comm) connect(ctx context.Context) error {
	if err := c.path.Connect(ctx); err != nil {
		return err
	}
	c.monitor.node.Store(c.engine.Node())
	c.observer.start(c.Name())
	return nil
}

// Split gives the ranks of each colour a communicator, in order of key. A negative colour gives nil.
func (c *Comm) Split(ctx context.Context, color, key int) (*Comm, error) {
	return c.derive(ctx, call.Split, func(*setup.Blueprint) ([]int, error) { return c.path.Split(c.Steps(), color, key) })
}

// SplitType divides the communicator by where its ranks run.
func (c *Comm) SplitType(ctx context.Context, level int) (*Comm, error) {
	return c.derive(ctx, call.SplitType, func(*setup.Blueprint) ([]int, error) { return c.path.SplitType(c.Steps(), level) })
}

// Dup returns a communicator of the same ranks, with this one's settings changed by options.
func (c *Comm) Dup(ctx context.Context, options *config.Options) (*Comm, error) {
	return c.derive(ctx, call.Dup, func(b *setup.Blueprint) (_ []int, err error) {
		b.UserLog, b.OnGPU = cmp.Or(options.Logger, b.UserLog), options.OnGPU
		b.Settings, err = c.path.DupSettings(c.Steps(), options)
		return c.path.AllRanks(), err
	})
}

// derive makes a child communicator. The choose function returns the child's ranks (none if this rank is left out), and may edit the blueprint.
func (c *Comm) derive(ctx context.Context, kind call.Kind, choose func(*setup.Blueprint) ([]int, error)) (child *Comm, err error) {
	err = c.Do(ctx, kind, func() error {
		// Create the group before the first step, so that it exists when another member's control message arrives.
		b, lineage, steps := c.path.Inherit(c.path.Group.NewChild()), c.naming.nextChild(), c.Steps()
		ranks, err := choose(&b)
		if err != nil || len(ranks) == 0 {
			b.Group.Leave()
			if err == nil {
				err = step.Barrier(steps) // matches the barrier that ends the other ranks' Await
			}
			if err != nil {
				return err
			}
			return c.path.Upgrade(steps, setup.Child{}, b.Settings)
		}
		b.IDs, b.Members = c.path.Subset(ranks)
		b.ParentLink = c.path.Link()
		child = c.family.newComm(b)
		child.naming.lineage = lineage
		if err := step.Await(steps, func(w *step.Work) error { return fault.Renumber(child.connect(w), ranks) }); err != nil {
			return err
		}
		if err := c.path.Upgrade(steps, setup.Child{Path: child.path, Ranks: ranks}, b.Settings); err != nil {
			return err
		}
		return c.family.adopt(child)
	})
	if err != nil && child != nil {
		// The call may have succeeded on other ranks. Release the child only now that the cause is known, so that those ranks are told the cause.
		_ = child.release() // the first error says more
		return nil, err
	}
	return child, err
}
