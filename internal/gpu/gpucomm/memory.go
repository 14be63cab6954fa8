package gpucomm

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/step"
)

// A region is an allocation of this rank's that is from Alloc, or is registered.
// It is known by the allocation's ID, since its address may be used again.
type region struct {
	cuda.Allocation
	registration uint64 // staging, if the domain cannot map it
	registered   int    // the calls of Register that are not yet undone
	fromAlloc    bool
	shared       bool // every rank of the domain has had its chance to map it
}

// A place is where a buffer lies, in terms that the other ranks of the domain know.
type place struct {
	registration uint64
	offset       cuda.Ptr
}

// locate checks a buffer, and returns its place.
func (c *Comm) locate(name string, s Span) (place, error) {
	a, err := c.inspect(name, s)
	c.mappings.RLock()
	defer c.mappings.RUnlock()
	if r := c.regions[a.ID]; r != nil && r.shared && a.OnDevice {
		return place{r.registration, s.Start - r.Base}, err
	}
	return place{registration: staging}, err
}

// remap runs a change to the regions or the peers' memory, while no message reads them.
func (c *Comm) remap(change func()) {
	c.mappings.Lock()
	defer c.mappings.Unlock()
	change()
}

// Alloc returns the address of a Span's zeroed elements, which the domain's other ranks map too.
func (c *Comm) Alloc(ctx context.Context, s Span) (base cuda.Ptr, err error) {
	err = c.collective(ctx, call.Alloc, func() (err error) {
		base, err = c.alloc(ctx, s)
		return err
	})
	return base, err
}

func (c *Comm) alloc(ctx context.Context, s Span) (cuda.Ptr, error) {
	if err := call.CheckCount(s.Count, s.Type, 1); err != nil {
		return 0, c.world.Invalid(err)
	}
	if err := step.Compare(c.world.Steps(), call.Signature{Kind: call.Alloc, Type: s.Type, Count: int64(s.Count)}); err != nil || s.Count == 0 {
		return 0, err
	}
	// The driver may wait for the whole GPU, which must then not be waiting for a peer.
	if err := c.settle(ctx); err != nil {
		return 0, err
	}
	base, err := c.driver.Alloc(roundUp(s.bytes(), granule))
	if err != nil {
		return 0, fmt.Errorf("%d bytes on GPU %d: %w", s.bytes(), c.ordinal, err)
	}
	a, err := c.driver.Inspect(base)
	if err != nil {
		return 0, errors.Join(err, c.driver.Free(base))
	}
	r := &region{Allocation: a, fromAlloc: true}
	c.remap(func() { c.regions[a.ID] = r })
	if err := cmp.Or(c.driver.Zero(base, s.bytes(), c.main), c.await(ctx, c.main)); err != nil {
		return 0, err
	}
	return base, c.share(ctx, r)
}

// Free releases memory from Alloc, once the other ranks have unmapped it.
func (c *Comm) Free(ctx context.Context, buf Span) error {
	return c.collective(ctx, call.Free, func() error {
		a, err := c.inspect("the buffer", buf)
		r := c.regions[a.ID]
		if buf.Count == 0 {
			r = nil
		} else if err != nil || r == nil || !r.fromAlloc || r.Base != buf.Start {
			return c.invalid("the buffer is not from this communicator's Alloc, does not start where that one did, or is freed already")
		}
		if err := c.withdraw(ctx, r); err != nil || r == nil {
			return err
		}
		return c.driver.Free(r.Base)
	})
}

// Register lets the domain's other ranks map the allocation that holds buf.
func (c *Comm) Register(ctx context.Context, buf Span) error {
	return c.collective(ctx, call.Register, func() error {
		a, err := c.inspect("the buffer", buf)
		if err != nil {
			return err
		}
		if err := step.Barrier(c.world.Steps()); err != nil {
			return err
		}
		if err := c.settle(ctx); err != nil { // as in alloc
			return err
		}
		var fresh *region
		if buf.Count > 0 {
			if c.regions[a.ID] == nil {
				fresh = &region{Allocation: a}
				c.remap(func() { c.regions[a.ID] = fresh })
			}
			c.regions[a.ID].registered++
		}
		return c.share(ctx, fresh)
	})
}

// Unregister undoes one Register of the same allocation.
func (c *Comm) Unregister(ctx context.Context, buf Span) error {
	return c.collective(ctx, call.Unregister, func() error {
		a, err := c.inspect("the buffer", buf)
		if err != nil {
			return err
		}
		if buf.Count == 0 {
			return c.withdraw(ctx, nil)
		}
		r := c.regions[a.ID]
		if r == nil || r.registered == 0 {
			return c.invalid("the buffer is not registered with this communicator")
		}
		r.registered--
		if r.registered > 0 || r.fromAlloc {
			r = nil
		}
		return c.withdraw(ctx, r)
	})
}

// An export is a region for the domain's ranks to map. If its registration is staging, there is nothing to map.
type export struct {
	registration uint64
	handle       cuda.Handle
}

// share has the domain map each rank's region, which may be nil.
func (c *Comm) share(ctx context.Context, r *region) error {
	if p := c.peers; p != nil {
		all, err := gatherFixed(ctx, c.domain, c.exportRegion(r))
		if err != nil {
			return err
		}
		for localIndex, theirs := range all {
			if localIndex == p.localIndex || theirs.registration == staging {
				continue
			}
			base, err := c.driver.ImportMemory(theirs.handle)
			if err != nil {
				return phrase.Errorf("mapping the memory of rank %d: %w", phrase.Rank(c.domain.ranks[localIndex]), err)
			}
			c.remap(func() { p.ranks[localIndex].memory[theirs.registration] = base })
		}
	}
	err := step.Barrier(c.world.Steps()) // so that the call fails on all ranks or none
	if err == nil && r != nil {
		c.remap(func() { r.shared = true })
	}
	return err
}

func (c *Comm) exportRegion(r *region) (e export) {
	var err error
	switch {
	case r == nil:
		return e
	case !r.Exportable || r.Managed:
		err = errors.New("managed, pool and VMM memory has no IPC handle")
	case r.Bytes < granule:
		err = errors.New("an allocation under 2 MiB would expose its neighbours")
	default:
		e.handle, err = c.driver.ExportMemory(r.Base)
	}
	if err != nil {
		c.world.Path().Log.Info(c.world.Path().Labels.Sprintf("the %d bytes at %#x go through the staging buffer: %v", r.Bytes, r.Base, err))
		return e
	}
	c.registrations++
	r.registration, e.registration = c.registrations, c.registrations
	return e
}

// withdraw has the domain unmap each rank's region, which may be nil, and forgets it.
func (c *Comm) withdraw(ctx context.Context, r *region) error {
	own := cmp.Or(r, new(region))
	c.remap(func() { own.shared = false })
	if err := step.Barrier(c.world.Steps()); err != nil {
		return err
	}
	if err := c.settle(ctx); err != nil {
		return err
	}
	if c.peers != nil {
		if err := c.unmap(ctx, own.registration); err != nil {
			return err
		}
	}
	if r != nil {
		c.remap(func() { delete(c.regions, r.ID) })
	}
	return nil
}

func (c *Comm) unmap(ctx context.Context, own uint64) error {
	all, err := gatherFixed(ctx, c.domain, own)
	for localIndex := 0; err == nil && localIndex < len(all); localIndex++ {
		if memory := c.peers.ranks[localIndex].memory; localIndex != c.peers.localIndex && all[localIndex] != staging {
			base := memory[all[localIndex]]
			c.remap(func() { delete(memory, all[localIndex]) })
			err = c.driver.CloseImport(base)
		}
	}
	if err != nil {
		return err
	}
	return c.domain.barrier(ctx)
}
