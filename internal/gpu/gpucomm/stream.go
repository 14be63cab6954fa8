package gpucomm

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

const (
	// A wait for the GPU polls without a pause for spinFor, since a sleep can take a
	// millisecond. Then it sleeps for a share of the time that it has waited.
	spinFor      = 2 * time.Millisecond
	sleepShare   = 16
	longestSleep = 5 * time.Millisecond
)

// NewStream returns a stream that runs beside all others, and lasts until Close.
func (c *Comm) NewStream() (stream cuda.Stream, err error) {
	err = c.local("NewStream", func() (err error) {
		stream, err = c.newStream()
		return err
	})
	return stream, err
}

// Wait returns once the work queued on a stream is done, or never can be.
func (c *Comm) Wait(ctx context.Context, stream cuda.Stream) error {
	return c.local("Wait", func() error { return c.wait(ctx, stream) })
}

// Upload copies src to dst, after the work queued on a stream.
func (c *Comm) Upload(ctx context.Context, dst Span, src []byte, stream cuda.Stream) error {
	return c.copyWithHost(ctx, "Upload", dst, dst.Type.Count(len(src)), stream, func() error { return c.driver.Upload(dst.Start, src, stream) })
}

// Download copies src to dst, after the work queued on a stream.
func (c *Comm) Download(ctx context.Context, dst []byte, src Span, stream cuda.Stream) error {
	return c.copyWithHost(ctx, "Download", src, src.Type.Count(len(dst)), stream, func() error { return c.driver.Download(dst, src.Start, stream) })
}

func (c *Comm) copyWithHost(ctx context.Context, name string, buffer Span, length int, stream cuda.Stream, move func() error) error {
	return c.local(name, func() error {
		if buffer.Count != length {
			return c.invalid("the buffer has %d elements and the slice has %d: give them the same length", buffer.Count, length)
		}
		if _, err := c.inspect("the buffer", buffer); err != nil {
			return err
		}
		// The copy's own wait cannot be ended, so it must not be behind any peer's work.
		if err := c.wait(ctx, stream); err != nil {
			return err
		}
		return move()
	})
}

func (c *Comm) wait(ctx context.Context, stream cuda.Stream) error {
	if ctx == nil {
		return c.world.Invalid(comm.ErrNilContext)
	}
	if err := c.checkStream(stream); err != nil {
		return err
	}
	return c.await(ctx, stream)
}

func (c *Comm) checkStream(stream cuda.Stream) error {
	context, err := c.driver.ContextOf(stream)
	if err != nil {
		return fmt.Errorf("stream %#x: %w", stream, err) // most often the fault of an earlier kernel
	}
	if context != c.context {
		return c.invalid("the stream is not in the primary context of GPU %d: make it after cudaSetDevice(%[1]d)", c.ordinal)
	}
	capturing, err := c.driver.Capturing(stream)
	if capturing {
		return c.invalid("the stream is being captured, and a graph cannot replay the host's part of the call: make it outside the capture")
	}
	return err
}

// follow makes work queued on the stream later from now on wait for the work queued on earlier so far.
func (c *Comm) follow(later, earlier cuda.Stream) error {
	return cmp.Or(c.driver.Record(c.link, earlier), c.driver.WaitFor(later, c.link))
}

// await polls a stream, since a wait inside the driver cannot be ended.
func (c *Comm) await(ctx context.Context, stream cuda.Stream) error {
	stall := failure.Wait{Detector: c.world.Failures()}
	defer stall.End()
	work := &failure.Operation{Subject: queuedWork{c}, OwnFault: fmt.Sprintf("GPU %d has not finished the work queued by this rank, "+
		"or by another of its node; look for a kernel that never ends", c.ordinal)}
	if c.peers != nil {
		work.Awaited = c.domain.ranks
	}
	var sinceFault wait.Stopwatch
	return c.poll(stream, func(waited time.Duration) error {
		switch {
		case ctx.Err() != nil:
			return fault.FromContext(ctx, c.rank)
		case c.closing.Load() || c.inCall() && c.world.Closing():
			return fault.ErrClosed
		}
		if f := stall.Stalled(waited, work); f != nil {
			return f
		}
		// The rank at fault may have done its part, so the stream gets a last chance.
		if f := c.blockingFault(); f != nil && sinceFault.Elapsed() > failure.Grace {
			return f
		}
		return nil
	})
}

// queuedWork words a wait for a stream.
type queuedWork struct{ *Comm }

func (w queuedWork) Phrase() phrase.Phrase {
	return phrase.Of("rank %d had work queued on a stream", phrase.Rank(w.rank))
}

// blockingFault returns a fault that may keep a stream from finishing.
func (c *Comm) blockingFault() *fault.Fault {
	// All waits for peers pass through the main stream, or a link's.
	switch f := c.worldFault(); {
	case f == nil:
		return nil
	case !c.harmless(f):
		if c.isBusy(c.main) || c.isBusy(c.links.streams...) {
			return f
		}
		return nil
	}
	for localIndex := 0; c.peers != nil && localIndex < len(c.peers.ranks); localIndex++ {
		f, l := c.goneFromDomain(localIndex), c.links.ipc[c.domain.ranks[localIndex]]
		if f != nil && (c.isBusy(c.main) || l != nil && c.isBusy(l.outbound, l.inbound)) {
			return f
		}
	}
	return nil
}

func (c *Comm) isBusy(streams ...cuda.Stream) bool {
	return slices.ContainsFunc(streams, func(s cuda.Stream) bool {
		idle, _ := c.driver.Done(s)
		return !idle
	})
}

// harmless reports whether the streams can still finish after a fault. They can if the rank
// called Close, which first finishes its queued work, or is on another node, which no stream waits for.
func (c *Comm) harmless(f *fault.Fault) bool {
	members := c.world.Path().Members
	return f.Kind == fault.Left ||
		(f.Kind == fault.Died || f.Kind == fault.Lost) && f.Rank != fault.NoRank && members[f.Rank].Node != members[c.rank].Node
}

// worldFault is the cause that has broken the world, or else the end of a rank that will break it, or nil.
func (c *Comm) worldFault() *fault.Fault {
	if failures := c.world.Failures(); failures.Revoked() {
		return failures.Cause()
	}
	return c.world.Failures().Limit()
}

// goneFromDomain blames a rank of the IPC domain if it has gone without calling Close. The world
// cannot show that: a rank that closed only its parent looks the same there.
func (c *Comm) goneFromDomain(localIndex int) *fault.Fault {
	f := c.peers.teardown.Failures().Gone(localIndex)
	if f == nil || localIndex == c.peers.localIndex {
		return nil
	}
	if f.Kind == fault.Left {
		return fault.New(fault.Left, c.domain.ranks[localIndex], "it left before the node's GPUs had finished a call; "+
			"every rank must close the gpuipc communicator, and only then the world")
	}
	return fault.From(fault.Renumber(f, c.domain.ranks), c.rank)
}

// poll returns once a stream is done, or giveUp has an error.
func (c *Comm) poll(stream cuda.Stream, giveUp func(waited time.Duration) error) error {
	var stopwatch wait.Stopwatch
	for {
		if done, err := c.driver.Done(stream); done || err != nil {
			return err
		}
		waited := stopwatch.Elapsed()
		if err := giveUp(waited); err != nil {
			return err
		}
		if waited > spinFor {
			time.Sleep(min(waited/sleepShare, longestSleep))
		}
	}
}
