package gpu

import (
	"cmp"
	"errors"
	"fmt"

	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// A Region is an allocation of this rank's that is from Alloc, or is registered.
// It is known by the allocation's ID, since its address may be used again. Only collectives use regions.
type Region struct {
	cuda.Allocation
	IsFromAlloc bool
	Registered  int // the calls of Register that are not yet undone
	// Registration is what the node's other ranks know it as, or 0 if they do not map it.
	Registration uint64
}

// Locate checks a buffer, and returns its place and its region, which may be nil.
func (n *Node) Locate(name string, s Span) (plan.Place, *Region, error) {
	a, err := n.Inspect(name, s)
	r := n.regions[a.ID]
	if !a.OnDevice || r == nil {
		return plan.Place{}, nil, err
	} else if r.Registration == 0 {
		return plan.Place{}, r, err
	}
	return plan.Place{Registration: r.Registration, Offset: uint64(s.Start - r.Base)}, r, err
}

// Alloc returns a region with a Span's elements, which are zero once the Backlog is done.
func (n *Node) Alloc(s Span) (*Region, error) {
	base, err := n.Driver.Alloc(wholeGranules(s.bytes()))
	if err != nil {
		return nil, fmt.Errorf("%d bytes on GPU %d: %w", s.bytes(), n.Ordinal, err)
	}
	r, err := n.Adopt(base)
	if err != nil {
		return nil, errors.Join(err, n.Driver.Free(base))
	}
	r.IsFromAlloc = true
	return r, n.Driver.Zero(base, s.bytes(), n.stream)
}

// Adopt makes a region of the allocation that holds an address.
func (n *Node) Adopt(address cuda.Ptr) (*Region, error) {
	a, err := n.Driver.Inspect(address)
	if err != nil {
		return nil, err
	}
	n.regions[a.ID] = &Region{Allocation: a}
	return n.regions[a.ID], nil
}

// Forget ends a region that no other rank maps, and frees it if it is from Alloc.
func (n *Node) Forget(r *Region) error {
	if delete(n.regions, r.ID); r.IsFromAlloc {
		return n.Driver.Free(r.Base)
	}
	return nil
}

// An Offer is a region for the node's ranks to map, unless its Registration is 0.
type Offer struct {
	Registration uint64
	Handle       cuda.Handle
}

// Offer registers a region, which may be nil. It returns why calls on it have to be staged, if they do.
func (n *Node) Offer(r *Region) (o Offer, why error) {
	switch {
	case r == nil || n.peers.Load() == nil:
		return o, nil
	case !r.Exportable || r.Managed:
		return o, errors.New("managed, pool and VMM memory has no IPC handle")
	case r.Bytes < granule:
		return o, errors.New("an allocation under 2 MiB would expose its neighbours")
	}
	if o.Handle, why = n.Driver.ExportMemory(r.Base); why == nil {
		n.registrations++
		r.Registration, o.Registration = n.registrations, n.registrations
	}
	return o, why
}

// Map takes up a rank's Offer, if that rank is another of the node.
func (n *Node) Map(rank int, o Offer) error {
	if rank == n.rank || !n.Maps(rank) || o.Registration == 0 {
		return nil
	}
	base, err := n.Driver.ImportMemory(o.Handle)
	if err != nil {
		return phrase.Errorf("mapping the memory of rank %d: %w", phrase.Rank(rank), err)
	}
	n.peers.Load().byRank[rank].regions[o.Registration] = base
	return nil
}

// Unmap undoes Map.
func (n *Node) Unmap(rank int, registration uint64) error {
	if rank == n.rank || !n.Maps(rank) || registration == 0 {
		return nil
	}
	regions := n.peers.Load().byRank[rank].regions
	defer delete(regions, registration)
	return n.Driver.CloseImport(regions[registration])
}

// Exposed returns the start of some of the program's own memory that other ranks map, or 0. It needs no Within.
func (n *Node) Exposed() (base cuda.Ptr) {
	for _, r := range n.regions {
		if !r.IsFromAlloc && r.Registration != 0 {
			base = cmp.Or(base, r.Base)
		}
	}
	return base
}
