// Package elastic is how training outlives its ranks, for package ddp and for PyTorch alike: the survivors shrink
// their world, admit the ranks that wait, and all take the state of the one that is furthest on.
package elastic

import (
	"context"
	"errors"
	"slices"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/step"
)

// IsLoss reports whether a call failed only because a rank is gone or late.
func IsLoss(err error) bool {
	return (errors.Is(err, fault.ErrPeerFailed) || errors.Is(err, fault.ErrTimeout)) && !errors.Is(err, fault.ErrInvalid) && !errors.Is(err, fault.ErrMismatch)
}

// A Trainer is what a rank has built on its world.
type Trainer interface {
	// Release closes the trainer's own communicators. That also ends the calls in which others wait for this rank.
	Release() error
	// SetUp builds on a new world.
	SetUp(ctx context.Context, world *comm.Comm) error
	// HasState reports whether the rank has had the job's state.
	HasState() bool
}

// Recover leaves out the ranks that are lost and admits those that wait, even if more fail meanwhile. Even with an error, it returns the latest world.
func Recover(ctx context.Context, world *comm.Comm, t Trainer) (*comm.Comm, error) {
	var failedWith []int
	for {
		if err := t.Release(); err != nil {
			return world, err
		}
		next, err := world.Shrink(ctx, &config.Options{})
		if err != nil {
			return world, err
		}
		world = next
		if next, err = world.Grow(ctx, &config.Options{}); err == nil {
			world, err = next, t.SetUp(ctx, next)
		}
		// A new rank whose model differs gives up, and then the others can go on.
		if err == nil || ctx.Err() != nil || !IsLoss(err) && (!t.HasState() || slices.Equal(world.IDs(), failedWith)) {
			return world, err
		}
		failedWith = world.IDs()
	}
}

// Progress says how far a rank's state has come. The first number counts most.
type Progress [2]int

// NoState is the progress of a rank that has yet to get the job's state.
var NoState = Progress{-1, -1}

var errStateLost = errors.New("no rank that had the model is left: start the job again, from a checkpoint if there is one")

// FindRoot returns the first of the ranks that are furthest on, and its progress.
func FindRoot(ctx context.Context, c *comm.Comm, own Progress) (root int, furthest Progress, err error) {
	var all []Progress
	if err := c.Do(ctx, call.Recover, func() (err error) {
		c.Steps().Sign(call.Signature{Kind: call.Recover})
		all, err = step.Allgather(c.Steps(), own)
		return err
	}); err != nil {
		return 0, NoState, err
	}
	if furthest = slices.MaxFunc(all, func(a, b Progress) int { return slices.Compare(a[:], b[:]) }); furthest == NoState {
		return 0, NoState, errStateLost
	}
	return slices.Index(all, furthest), furthest, nil
}
