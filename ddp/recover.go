package ddp

import (
	"context"
	"fmt"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/elastic"
)

var errNoRecovery = fmt.Errorf("%w: the model is closed, or was made without WithRecovery", hier.ErrInvalid)

// WithRecovery lets the model survive failures. New must then be given the world.
//
// Step is the program's count of finished steps. Add to it just after changing the weights
// and the state, with no collective call in between. Whenever the ranks change, all take the
// weights, the state and the step of the one that is furthest on.
func WithRecovery(step *int) Option { return func(o *options) { o.step = step } }

// Comm is the communicator that New was given, or the one that has taken its place
// in Recover or Grow. The program uses that for its own calls, and closes it.
func (m *Model) Comm() *hier.Comm { return m.parent }

// Recover brings a job back after a failed call, on the model or on [Model.Comm]. Every
// surviving rank calls it. It leaves out the ranks that are lost and admits those that wait to
// join, even if more fail meanwhile. Then all have the same step, weights and state, and take that step again.
//
// An error says that this rank cannot go on: see [hier.Comm.Shrink]. Its weights and state are still those of its step.
func (m *Model) Recover(ctx context.Context) error {
	err := errNoRecovery
	if m.options.step != nil {
		err = m.recover(ctx)
	}
	if err != nil {
		return fmt.Errorf("ddp: Recover: %w", err)
	}
	return nil
}

func (m *Model) recover(ctx context.Context) error {
	world, err := elastic.Recover(ctx, (*comm.Comm)(m.parent), trainer{m})
	m.parent = (*hier.Comm)(world)
	return err
}

// A trainer is a Model as an elastic.Trainer.
type trainer struct{ *Model }

func (t trainer) Release() error { return t.release() }
func (t trainer) HasState() bool { return t.hasState }

func (t trainer) SetUp(ctx context.Context, world *comm.Comm) error {
	t.parent = (*hier.Comm)(world)
	return t.setUp(ctx)
}

// Grow admits the ranks that wait to join, and gives them the step, the weights and the state.
// Every rank calls it, between two steps. If none waits, it costs one small collective.
// After an error, call [Model.Recover].
func (m *Model) Grow(ctx context.Context) error {
	if m.options.step == nil {
		return fmt.Errorf("ddp: Grow: %w", errNoRecovery)
	}
	grown, err := m.parent.Grow(ctx)
	if err == nil && grown != m.parent {
		m.parent = grown
		if err = m.release(); err == nil {
			err = m.setUp(ctx)
		}
	}
	if err != nil {
		return fmt.Errorf("ddp: Grow: %w", err)
	}
	return nil
}
