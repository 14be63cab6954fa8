package gpucall

import (
	"cmp"
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/step"
)

// changeMemory runs body as a collective. It is given the function that meets the ranks and then waits for the work queued
// so far. That comes before any change, since the driver may wait for the whole GPU there, and nothing can end that wait.
func (c *Comm) changeMemory(ctx context.Context, s call.Signature, body func(settle func() error) error) error {
	return c.collective(s.Kind, func() error {
		return c.do(ctx, s.Kind, func() error {
			return body(func() error {
				if err := step.Compare(c.core.Steps(), s); err != nil {
					return err
				}
				return c.await(ctx, c.gpu.Backlog())
			})
		})
	})
}

// Alloc returns the address of a Span's zeroed elements, which the node's other ranks map too.
func (c *Comm) Alloc(ctx context.Context, s gpu.Span) (base cuda.Ptr, err error) {
	err = c.changeMemory(ctx, call.Signature{Kind: call.Alloc, Type: s.Type, Count: int64(s.Count)}, func(settle func() error) error {
		if err := call.CheckCount(s.Count, s.Type, 1); err != nil {
			return c.core.Invalid(err)
		} else if err := settle(); err != nil || s.Count == 0 {
			return err
		}
		r, err := c.gpu.Alloc(s)
		if err := cmp.Or(err, c.await(ctx, c.gpu.Backlog())); err != nil {
			return err
		}
		base = r.Base
		return c.share(r)
	})
	return base, err
}

// Free releases memory from Alloc, once the other ranks have unmapped it.
func (c *Comm) Free(ctx context.Context, buf gpu.Span) error {
	return c.changeMemory(ctx, call.Signature{Kind: call.Free}, func(settle func() error) error {
		_, r, err := c.gpu.Locate("the buffer", buf)
		if buf.Count != 0 && (err != nil || r == nil || !r.IsFromAlloc || r.Base != buf.Start) {
			return c.core.Invalid(errors.New("the buffer is not from this communicator's Alloc, does not start where that one did, or is freed already"))
		}
		return c.withdraw(r, settle)
	})
}

// Register lets the node's other ranks map the allocation that holds buf.
func (c *Comm) Register(ctx context.Context, buf gpu.Span) error {
	return c.changeMemory(ctx, call.Signature{Kind: call.Register}, func(settle func() error) error {
		_, r, err := c.gpu.Locate("the buffer", buf)
		if err != nil {
			return err
		} else if err := settle(); err != nil {
			return err
		}
		var fresh *gpu.Region
		if r == nil && buf.Count > 0 {
			if fresh, err = c.gpu.Adopt(buf.Start); err != nil {
				return err
			}
		}
		if r = cmp.Or(r, fresh); r != nil {
			r.Registered++
		}
		return c.share(fresh)
	})
}

// Unregister undoes one Register of the same allocation.
func (c *Comm) Unregister(ctx context.Context, buf gpu.Span) error {
	return c.changeMemory(ctx, call.Signature{Kind: call.Unregister}, func(settle func() error) error {
		_, r, err := c.gpu.Locate("the buffer", buf)
		switch {
		case err != nil:
			return err
		case buf.Count == 0:
		case r == nil || r.Registered == 0:
			return c.core.Invalid(errors.New("the buffer is not registered with this communicator"))
		default:
			if r.Registered--; r.Registered > 0 || r.IsFromAlloc {
				r = nil
			}
		}
		return c.withdraw(r, settle)
	})
}

// share has each node map its ranks' regions, which may be nil.
func (c *Comm) share(r *gpu.Region) error {
	own, why := c.gpu.Offer(r)
	if path := c.core.Path(); why != nil {
		path.Log.Info(path.Labels.Sprintf("the %d bytes at %#x go through the staging buffer: %v", r.Bytes, r.Base, why))
	}
	return forEachRank(c, own, c.gpu.Map)
}

// withdraw has each node unmap its ranks' regions, which may be nil, and forgets this rank's.
func (c *Comm) withdraw(r *gpu.Region, settle func() error) error {
	if err := settle(); err != nil {
		return err
	} else if err := forEachRank(c, cmp.Or(r, new(gpu.Region)).Registration, c.gpu.Unmap); err != nil || r == nil {
		return err
	}
	return c.gpu.Forget(r)
}

// forEachRank has every rank use the value of every rank. It ends once all have, and fails on all or none.
func forEachRank[T any](c *Comm, own T, use func(rank int, value T) error) error {
	all, err := step.Allgather(c.core.Steps(), own)
	for rank := 0; err == nil && rank < len(all); rank++ {
		err = use(rank, all[rank])
	}
	if err != nil {
		return err
	}
	return step.Barrier(c.core.Steps())
}
