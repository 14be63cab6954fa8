package gpucomm

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
)

// A execution is one rank's part of one collective.
type execution struct {
	*Comm
	plan
	dst, src cuda.Ptr // the caller's
	// Where this rank finds the buffers of the island, by seat.
	dsts, srcs []view
	staged     bool // some rank of the island goes through its staging buffer
	start, end int  // the window in progress
}

// Run makes a collective call on dst and src. The buffers in a are not used.
func (c *Comm) Run(ctx context.Context, a *call.Args, dst, src Span, stream cuda.Stream) error {
	return c.collective(ctx, a.Kind, func() error {
		s, err := a.Signature(c.Size(), dst.bytes(), src.bytes())
		if err := cmp.Or(err, gpukernel.Check(s), s.CheckOp()); err != nil {
			return c.world.Invalid(err)
		}
		if !s.Includes(s.Kind.Receivers(), c.rank) {
			dst = src
		}
		dstPlace, dstErr := c.locate("dst", dst)
		srcPlace, srcErr := c.locate("src", src)
		if err := cmp.Or(srcErr, dstErr); err != nil {
			return err
		}
		if err := s.CheckBuffers(c.rank, c.Size(), dst.extent(), src.extent()); err != nil {
			return c.world.Invalid(err)
		}
		if err := c.checkStream(stream); err != nil {
			return err
		}
		if err := c.world.Compare(s); err != nil || s.Count == 0 {
			return err
		}
		f := execution{Comm: c, plan: c.planFor(s), dst: dst.Start, src: src.Start}
		if err := f.findBuffers(ctx, places{dstPlace, srcPlace}); err != nil {
			return err
		}
		return f.run(ctx, stream)
	})
}

// run queues the collective behind the caller's stream, and that behind the collective.
func (f *execution) run(ctx context.Context, caller cuda.Stream) (err error) {
	if err := f.follow(f.main, caller); err != nil {
		return err
	}
	count, step := int(f.Count), int(f.Count)
	if f.staged {
		step = f.window
	}
	for f.start = 0; err == nil && f.start < count; f.start = f.end {
		f.end = min(count, f.start+step)
		err = f.runWindow(ctx)
	}
	// After a failure too, what is queued may still use the caller's buffers.
	return cmp.Or(err, f.follow(caller, f.main))
}

func (f *execution) runWindow(ctx context.Context) (err error) {
	// 1. A rank whose input the others cannot map copies it to where they can.
	if err := f.stage(true); err != nil {
		return err
	}
	if err := f.barrierOnStreams(ctx, ready); err != nil {
		return err
	}
	// 2. Each rank folds its share of all inputs, and writes that to all outputs.
	// Between islands, the share crosses the network in between.
	if !f.distributed() {
		err = f.combineShare()
	} else if f.pipeline != nil {
		err = f.leadLane(ctx)
	}
	if err != nil {
		return err
	}
	if err := f.barrierOnStreams(ctx, finished); err != nil {
		return err
	}
	// 3. A rank whose output the others cannot map copies it from where they can.
	return f.stage(false)
}

// combineShare is the whole collective on one island.
func (f *execution) combineShare() error {
	block, from, to := f.plan.share(f.rank, f.size(), f.start, f.end)
	return f.kernels.Combine(f.plan.local, f.outputs(block, from), f.inputs(block, from), to-from, f.main)
}

// stage copies the window from the caller's input to the staging buffer, or from that to the output.
func (f *execution) stage(in bool) (err error) {
	localIndex := f.localIndexOf[f.rank]
	bytes := (f.end - f.start) * f.Type.Size()
	for block := 0; err == nil && block < f.blocks; block++ {
		if in && f.srcs[localIndex].staged && f.sends(f.rank, block) {
			own := f.direct(f.src, f.Kind.Senders())
			err = f.driver.Copy(f.address(f.srcs[localIndex], block, f.start), f.address(own, block, f.start), bytes, f.main)
		} else if !in && f.dsts[localIndex].staged && f.receives(f.rank, block) {
			own := f.direct(f.dst, f.Kind.Receivers())
			err = f.driver.Copy(f.address(own, block, f.start), f.address(f.dsts[localIndex], block, f.start), bytes, f.main)
		}
	}
	return err
}

// A view says where the elements of one rank's buffer lie in this process.
type view struct {
	base   cuda.Ptr
	stride int  // the elements from one block to the next; 0 if the buffer is one block
	staged bool // base holds the window in progress, and no more
}

func (f *execution) address(v view, block, element int) cuda.Ptr {
	if v.staged {
		element -= f.start
	}
	return v.base.Plus((block*v.stride + element) * f.Type.Size())
}

// direct is the view of a caller's buffer, which holds the elements of a party.
func (f *execution) direct(base cuda.Ptr, party call.Party) view {
	if party == call.Owner {
		return view{base: base}
	}
	return view{base: base, stride: int(f.Count)}
}

// inputs are the addresses of an element in the island's inputs that hold it, in rank order.
func (f *execution) inputs(block, element int) []cuda.Ptr {
	return f.addresses(f.srcs, f.sends, block, element)
}

// outputs are the addresses of an element in the island's outputs that get it.
func (f *execution) outputs(block, element int) []cuda.Ptr {
	return f.addresses(f.dsts, f.receives, block, element)
}

func (f *execution) addresses(views []view, uses func(rank, block int) bool, block, element int) (all []cuda.Ptr) {
	for localIndex, rank := range f.domains[f.domainOf[f.rank]] {
		if uses(rank, block) {
			all = append(all, f.address(views[localIndex], block, element))
		}
	}
	return all
}

// places say where a rank's buffers lie, in terms that its island knows.
type places struct{ dst, src place }

// findBuffers has the island's ranks tell each other where their buffers lie.
func (f *execution) findBuffers(ctx context.Context, own places) error {
	if f.peers == nil {
		f.dsts, f.srcs = []view{f.direct(f.dst, f.Kind.Receivers())}, []view{f.direct(f.src, f.Kind.Senders())}
		return nil
	}
	all, err := gatherFixed(ctx, f.domain, own)
	if err != nil {
		return err
	}
	find := func(localIndex int, at place, own cuda.Ptr, party call.Party) view {
		base := f.peers.ranks[localIndex].memory[at.registration]
		switch {
		case at.registration == staging:
			f.staged = true
			return view{base: base, stride: f.window, staged: true}
		case localIndex == f.peers.localIndex:
			return f.direct(own, party)
		}
		return f.direct(base+at.offset, party)
	}
	for localIndex, theirs := range all {
		f.dsts = append(f.dsts, find(localIndex, theirs.dst, f.dst, f.Kind.Receivers()))
		f.srcs = append(f.srcs, find(localIndex, theirs.src, f.src, f.Kind.Senders()))
	}
	return nil
}
