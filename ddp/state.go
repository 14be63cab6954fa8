package ddp

import (
	"context"
	"encoding"
	"errors"
	"fmt"
	"slices"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/elastic"
)

// A stateItem broadcasts one piece of state into a copy, and returns the function that makes the copy count.
type stateItem func(ctx context.Context, c *hier.Comm, root int) (commit func() error, err error)

// WithState registers state that goes with the weights, such as an optimizer's. It is
// the same on all ranks, and overwritten in place when they are. Give it once for each type.
func WithState[T hier.Number](state ...[]T) Option {
	return func(o *options) {
		for _, data := range state {
			o.state = append(o.state, sliceItem(data))
		}
	}
}

// WithObject is [WithState] for anything that can write and read itself, such as a [math/rand/v2.PCG].
func WithObject(object interface {
	encoding.BinaryMarshaler
	encoding.BinaryUnmarshaler
},
) Option {
	item := func(ctx context.Context, c *hier.Comm, root int) (commit func() error, err error) {
		var data []byte
		if c.Rank() == root {
			if data, err = object.MarshalBinary(); err != nil {
				c.Abort(fmt.Errorf("%w: %w", hier.ErrInvalid, err))
			}
		}
		length, err := hier.AllreduceValue(ctx, c, len(data), hier.Max)
		if err != nil {
			return nil, err
		} else if c.Rank() == root {
			return nil, hier.Bcast(ctx, c, data, root)
		}
		data = make([]byte, length)
		return func() error { return object.UnmarshalBinary(data) }, hier.Bcast(ctx, c, data, root)
	}
	return func(o *options) { o.state = append(o.state, item) }
}

func sliceItem[T hier.Number](data []T) stateItem {
	return func(ctx context.Context, c *hier.Comm, root int) (func() error, error) {
		received := slices.Clone(data)
		return func() error { copy(data, received); return nil }, hier.Bcast(ctx, c, received, root)
	}
}

// synchronize gives all ranks the step, the weights and the state of the one that is furthest on.
//
// A failed Bcast leaves its buffer undefined, and this rank's may be the best that survive. So it changes nothing until it has all.
func (m *Model) synchronize(ctx context.Context) error {
	root, step, err := m.findRoot(ctx)
	if err != nil {
		return err
	}
	var commits []func() error
	for i, param := range m.params {
		var commit func() error
		if m.hasState && m.comm.Rank() != root {
			commit, err = sliceItem(param)(ctx, m.comm, root)
		} else { // there is nothing to lose
			err = hier.Bcast(ctx, m.comm, param, root)
		}
		if err != nil {
			return fmt.Errorf("parameter %d: %w", i, err)
		}
		commits = append(commits, commit)
	}
	for i, item := range m.options.state {
		commit, err := item(ctx, m.comm, root)
		if err != nil {
			return fmt.Errorf("state %d: %w", i, err)
		}
		commits = append(commits, commit)
	}
	if err := hier.Barrier(ctx, m.comm); err != nil { // another rank may have registered more
		return err
	}
	for _, commit := range commits {
		if commit != nil {
			err = errors.Join(err, commit())
		}
	}
	if m.hasState = err == nil; err != nil {
		return m.misuse("the state that another rank sent cannot be read: %v", err)
	} else if m.options.step != nil {
		*m.options.step = step
	}
	return nil
}

// findRoot returns the first of the ranks that have finished most steps, and their number.
func (m *Model) findRoot(ctx context.Context) (root, step int, err error) {
	if m.options.step == nil {
		return 0, 0, nil
	}
	own := elastic.NoState
	if m.hasState {
		own = elastic.Progress{max(0, *m.options.step)}
	}
	root, furthest, err := elastic.FindRoot(ctx, (*comm.Comm)(m.comm), own)
	return root, furthest[0], err
}
