package gpucall

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/control/failure"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/phrase"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// This file has the calls that involve no other rank, and the wait for a GPU that they share.

// NewStream returns a stream that runs beside all others, and lasts until Close.
func (c *Comm) NewStream() (stream cuda.Stream, err error) {
	err = c.local("NewStream", func() (err error) {
		stream, err = c.gpu.NewStream()
		return err
	})
	return stream, err
}

// Wait returns once the work queued on a stream is done. It fails if any call of the communicator was queued and then abandoned.
func (c *Comm) Wait(ctx context.Context, stream cuda.Stream) error {
	return c.afterStream(ctx, "Wait", stream, func() error { return nil })
}

// Upload copies src to dst, after the work queued on a stream.
func (c *Comm) Upload(ctx context.Context, dst gpu.Span, src []byte, stream cuda.Stream) error {
	return c.copyWithHost(ctx, "Upload", dst, src, stream, func() error { return c.gpu.Driver.Upload(dst.Start, src, stream) })
}

// Download copies src to dst, after the work queued on a stream.
func (c *Comm) Download(ctx context.Context, dst []byte, src gpu.Span, stream cuda.Stream) error {
	return c.copyWithHost(ctx, "Download", src, dst, stream, func() error { return c.gpu.Driver.Download(dst, src.Start, stream) })
}

func (c *Comm) copyWithHost(ctx context.Context, name string, buffer gpu.Span, slice []byte, stream cuda.Stream, move func() error) error {
	return c.afterStream(ctx, name, stream, func() error {
		if length := buffer.Type.Count(len(slice)); buffer.Count != length {
			return c.core.Invalid(fmt.Errorf("the buffer has %d elements and the slice has %d: give them the same length", buffer.Count, length))
		} else if _, err := c.gpu.Inspect("the buffer", buffer); err != nil {
			return err
		}
		return move()
	})
}

// afterStream runs body once a stream is done. It polls, since a wait inside the driver cannot be ended.
func (c *Comm) afterStream(ctx context.Context, name string, stream cuda.Stream, body func() error) error {
	return c.local(name, func() error {
		if err := c.gpu.RefuseCapture(stream); err != nil {
			return err
		} else if err := c.await(ctx, func() (bool, error) { return c.gpu.Driver.Done(stream) }); err != nil {
			return err
		}
		return cmp.Or(body(), c.Abandonment())
	})
}

// Abandonment returns the failure for which some call was abandoned after it had been queued, or nil. It waits for no GPU.
func (c *Comm) Abandonment() error {
	r := c.replayer.Load()
	if c.gpu == nil || !c.gpu.HasAbandonedWork() && (r == nil || !r.twin.gpu.HasAbandonedWork()) {
		return nil
	}
	for c.brokenBy() == nil { // a proxy lets its stream go before it looks for the cause
		time.Sleep(time.Millisecond)
	}
	return c.brokenBy()
}

// Indexed returns the Pattern of blocks of a length that begin at starts, which it copies to the GPU.
func (c *Comm) Indexed(ctx context.Context, starts []int, length int) (p *gpu.Pattern, err error) {
	err = c.local("Indexed", func() (err error) {
		if err = c.await(ctx, c.gpu.Backlog()); err == nil { // as in changeMemory
			p, err = c.gpu.Indexed(starts, length)
		}
		return err
	})
	return p, err
}

// FreePattern releases a Pattern from Indexed, unless Close has.
func (c *Comm) FreePattern(p *gpu.Pattern) error {
	if c.closing.Load() {
		return nil
	}
	return c.local("Free", func() error {
		if err := c.await(context.Background(), c.gpu.Backlog()); err != nil { // as in changeMemory
			return err
		}
		return p.Free()
	})
}

// Pack queues a copy of the blocks that p picks from src to dst.
func (c *Comm) Pack(dst, src gpu.Span, p *gpu.Pattern, stream cuda.Stream) error {
	return c.local("Pack", func() error { return c.gpu.Pack(dst, src, p, false, stream) })
}

// Unpack is the reverse of Pack.
func (c *Comm) Unpack(dst, src gpu.Span, p *gpu.Pattern, stream cuda.Stream) error {
	return c.local("Unpack", func() error { return c.gpu.Pack(src, dst, p, true, stream) })
}

func (c *Comm) awaitUnder(ctx context.Context) gpu.Await {
	return func(isOver func() (bool, error)) error { return c.await(ctx, isOver) }
}

// await waits for this rank's GPU. A failure lets every stream go, so it ends the wait only if the communicator's work stays stuck.
func (c *Comm) await(ctx context.Context, isOver func() (bool, error)) error {
	if ctx == nil {
		return c.core.Invalid(comm.ErrNilContext)
	}
	var sinceFault wait.Stopwatch
	return c.poll(func() (bool, error) {
		switch over, err := isOver(); {
		case over || err != nil:
			return true, err
		case ctx.Err() != nil:
			return true, fault.FromContext(ctx, c.core.Rank())
		case c.closing.Load() || c.core.Closing():
			return true, fault.ErrClosed
		case c.core.Failures().Revoked() && sinceFault.Elapsed() > failure.Grace && c.hasBacklog():
			return true, c.brokenBy()
		}
		return false, nil
	})
}

// poll gives a wait for the GPU the communicator's timeout. That does not count while a collective runs, which knows better whom to blame.
func (c *Comm) poll(isOver func() (bool, error)) error {
	stall := failure.Wait{Detector: c.core.Failures()}
	defer stall.End()
	work := &failure.Operation{Subject: queuedWork(c.core.Rank()), OwnFault: failure.StuckGPU}
	var excused time.Duration
	return wait.ForDevice(func(waited time.Duration) (bool, error) {
		if over, err := isOver(); over || err != nil {
			return true, err
		} else if c.core.HasRequests() {
			excused = waited
		}
		if f := stall.Stalled(waited-excused, work); f != nil {
			return true, f
		}
		return false, nil
	})
}

// brokenBy returns why the communicator is broken or closed, or nil.
func (c *Comm) brokenBy() error {
	if failures := c.core.Failures(); failures.Revoked() && !c.core.Closing() {
		if cause := failures.Cause(); cause != nil {
			return cause
		}
	} else if !c.core.Closing() {
		return nil
	}
	return fault.ErrClosed
}

func (c *Comm) hasBacklog() (isBusy bool) {
	_ = c.gpu.Within(func() error {
		isDone, err := c.gpu.Backlog()()
		isBusy = !isDone
		return err
	})
	return isBusy
}

// queuedWork words a rank's wait for a stream.
type queuedWork int

func (rank queuedWork) Phrase() phrase.Phrase {
	return phrase.Of("rank %d had work queued on a stream", phrase.Rank(rank))
}
