package gpucomm

import (
	"cmp"
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpukernel"
	"github.com/hiercoll/hiercoll/internal/step"
)

// An execution is one rank's part of one collective.
type execution struct {
	*Comm
	plan
	dst, src cuda.Ptr // the caller's
	// Where this rank finds the buffers of its IPC domain's ranks, by local index.
	dsts, srcs []view
	staged     bool // some rank of the domain goes through its staging buffer
	start, end int  // the window in progress
}

// Run makes a collective call on dst and src. The buffers in a are not used. Patterns of messages are for Exchange.
func (c *Comm) Run(ctx context.Context, a *call.Args, dst, src Span, stream cuda.Stream) error {
	return c.collective(ctx, a.Kind, func() error {
		s, err := a.Signature(c.Size(), dst.bytes(), src.bytes())
		if err := cmp.Or(err, gpukernel.Check(s), s.CheckOp()); err != nil {
			return c.world.Invalid(err)
		}
		if !s.Includes(s.Kind.Receivers(), c.rank) {
			dst = src
		} else if s.Kind == call.Scatter && c.rank != int(s.Root) {
			src = dst
		}
		dstPlace, dstErr := c.locate("dst", dst)
		srcPlace, srcErr := c.locate("src", src)
		if err := cmp.Or(srcErr, dstErr); err != nil {
			return err
		}
		if err := s.CheckBuffers(c.rank, c.Size(), dst.extent(), src.extent()); err != nil && !s.Kind.Is(call.Varying) {
			return c.world.Invalid(err)
		}
		if err := c.checkStream(stream); err != nil {
			return err
		}
		if s.Kind.WithEqualCounts().Is(call.Blockwise) {
			return c.runBlockwise(ctx, s, a, dst, src, srcPlace, stream)
		}
		if err := step.Compare(c.world.Steps(), s); err != nil || s.Count == 0 {
			return err
		}
		e := execution{Comm: c, plan: c.planFor(s), dst: dst.Start, src: src.Start}
		if err := e.findBuffers(ctx, places{dstPlace, srcPlace}); err != nil {
			return err
		}
		return e.callingLane(ctx, func() error { return e.run(ctx, stream) })
	})
}

// run queues the collective behind the caller's stream, and that behind the collective.
func (e *execution) run(ctx context.Context, caller cuda.Stream) (err error) {
	if err := e.follow(e.main, caller); err != nil {
		return err
	}
	count, step := int(e.Count), int(e.Count)
	if e.staged {
		step = e.window
	}
	for e.start = 0; err == nil && e.start < count; e.start = e.end {
		e.end = min(count, e.start+step)
		err = e.runWindow(ctx)
	}
	// After a failure too, what is queued may still use the caller's buffers.
	return cmp.Or(err, e.follow(caller, e.main))
}

func (e *execution) runWindow(ctx context.Context) (err error) {
	// 1. A rank whose input the others cannot map copies it to where they can.
	if err := e.stage(true); err != nil {
		return err
	}
	if err := e.barrierOnStreams(ctx, ready); err != nil {
		return err
	}
	// 2. Each rank folds its share of all inputs, and writes that to all outputs.
	// With several domains, the share crosses the network between those two steps.
	if !e.distributed() {
		err = e.combineShare()
	} else if e.pipeline != nil {
		err = e.leadLane(ctx)
	}
	if err != nil {
		return err
	}
	if err := e.barrierOnStreams(ctx, finished); err != nil {
		return err
	}
	// 3. A rank whose output the others cannot map copies it from where they can.
	return e.stage(false)
}

// combineShare is the whole collective on one domain.
func (e *execution) combineShare() error {
	block, from, to := e.plan.share(e.rank, e.size(), e.start, e.end)
	return e.kernels.Combine(e.plan.local, e.outputs(block, from), e.inputs(block, from), to-from, e.main)
}

// stage copies the window from the caller's input to the staging buffer, or from that to the output.
func (e *execution) stage(in bool) (err error) {
	localIndex := e.localIndexOf[e.rank]
	bytes := (e.end - e.start) * e.Type.Size()
	for block := 0; err == nil && block < e.blocks; block++ {
		if in && e.srcs[localIndex].staged && e.sends(e.rank, block) {
			own := e.direct(e.src, e.Kind.Senders())
			err = e.driver.Copy(e.address(e.srcs[localIndex], block, e.start), e.address(own, block, e.start), bytes, e.main)
		} else if !in && e.dsts[localIndex].staged && e.receives(e.rank, block) {
			own := e.direct(e.dst, e.Kind.Receivers())
			err = e.driver.Copy(e.address(own, block, e.start), e.address(e.dsts[localIndex], block, e.start), bytes, e.main)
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

func (e *execution) address(v view, block, element int) cuda.Ptr {
	if v.staged {
		element -= e.start
	}
	return v.base.Plus((block*v.stride + element) * e.Type.Size())
}

// direct is the view of a caller's buffer, which holds the elements of a party.
func (e *execution) direct(base cuda.Ptr, party call.Party) view {
	if party == call.Owner {
		return view{base: base}
	}
	return view{base: base, stride: int(e.Count)}
}

// inputs are the addresses of an element in the domain's inputs that hold it, in rank order.
func (e *execution) inputs(block, element int) []cuda.Ptr {
	return e.addresses(e.srcs, e.sends, block, element)
}

// outputs are the addresses of an element in the domain's outputs that get it.
func (e *execution) outputs(block, element int) []cuda.Ptr {
	return e.addresses(e.dsts, e.receives, block, element)
}

func (e *execution) addresses(views []view, uses func(rank, block int) bool, block, element int) (all []cuda.Ptr) {
	for localIndex, rank := range e.domains[e.domainOf[e.rank]] {
		if uses(rank, block) {
			all = append(all, e.address(views[localIndex], block, element))
		}
	}
	return all
}

// places say where a rank's buffers lie, in terms that the other ranks of its domain know.
type places struct{ dst, src place }

// findBuffers has the domain's ranks tell each other where their buffers lie.
func (e *execution) findBuffers(ctx context.Context, own places) error {
	if e.peers == nil {
		e.dsts, e.srcs = []view{e.direct(e.dst, e.Kind.Receivers())}, []view{e.direct(e.src, e.Kind.Senders())}
		return nil
	}
	all, err := gatherFixed(ctx, e.domain, own)
	if err != nil {
		return err
	}
	find := func(localIndex int, at place, own cuda.Ptr, party call.Party) view {
		base := e.peers.ranks[localIndex].memory[at.registration]
		switch {
		case at.registration == staging:
			e.staged = true
			return view{base: base, stride: e.window, staged: true}
		case localIndex == e.peers.localIndex:
			return e.direct(own, party)
		}
		return e.direct(base+at.offset, party)
	}
	for localIndex, theirs := range all {
		e.dsts = append(e.dsts, find(localIndex, theirs.dst, e.dst, e.Kind.Receivers()))
		e.srcs = append(e.srcs, find(localIndex, theirs.src, e.src, e.Kind.Senders()))
	}
	return nil
}
