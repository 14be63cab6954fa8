package gpuipc

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Stream is a cudaStream_t or CUstream of the communicator's GPU. Zero is the
// legacy default stream. cudaStreamPerThread needs runtime.LockOSThread. The driver
// cannot check a stream: any other number, or a destroyed one, may crash the process.
type Stream uintptr

const (
	// A wait for the GPU polls without a pause for spinFor, since a sleep can take a
	// millisecond. Then it sleeps for a share of the time that it has waited.
	spinFor      = 2 * time.Millisecond
	sleepShare   = 16
	longestSleep = 5 * time.Millisecond
)

// NewStream returns a stream that runs beside all others, for a program with no
// other way to make one. It lasts until Close.
func (c *Comm) NewStream() (stream Stream, err error) {
	err = c.local("NewStream", func() error {
		s, err := c.newStream()
		stream = Stream(s)
		return err
	})
	return stream, err
}

// Wait returns once the work queued on a stream is done. Unlike
// cudaStreamSynchronize it also ends with the context, after HIER_TIMEOUT, and
// when a rank that the stream may be waiting for fails.
func (c *Comm) Wait(ctx context.Context, stream Stream) error {
	return c.local("Wait", func() error { return c.wait(ctx, stream) })
}

// Upload copies src to dst, after the work queued on a stream. It returns when
// that is done. The two have the same length.
func Upload[T hier.Number](ctx context.Context, c *Comm, dst Buffer[T], src []T, stream Stream) error {
	return c.transfer(ctx, "Upload", dst.span(), len(src), stream, func() error {
		return c.driver.Upload(cuda.Ptr(dst.address), raw.Bytes(src), cuda.Stream(stream))
	})
}

// Download copies src to dst, after the work queued on a stream. It returns when
// that is done. The two have the same length.
func Download[T hier.Number](ctx context.Context, c *Comm, dst []T, src Buffer[T], stream Stream) error {
	return c.transfer(ctx, "Download", src.span(), len(dst), stream, func() error {
		return c.driver.Download(raw.Bytes(dst), cuda.Ptr(src.address), cuda.Stream(stream))
	})
}

func (c *Comm) transfer(ctx context.Context, name string, buffer span, length int, stream Stream, move func() error) error {
	return c.local(name, func() error {
		if buffer.count != length {
			return c.invalid("the buffer has %d elements and the slice has %d: give them the same length", buffer.count, length)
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

func (c *Comm) wait(ctx context.Context, stream Stream) error {
	if ctx == nil {
		return c.invalid(nilContext)
	}
	if err := c.checkStream(stream); err != nil {
		return err
	}
	return c.await(ctx, cuda.Stream(stream))
}

func (c *Comm) checkStream(stream Stream) error {
	context, err := c.driver.ContextOf(cuda.Stream(stream))
	if err != nil {
		return fmt.Errorf("stream %#x: %w", stream, err) // most often the fault of an earlier kernel
	}
	if context != c.context {
		return c.invalid("the stream is not in the primary context of GPU %d: make it after cudaSetDevice(%[1]d)", c.ordinal)
	}
	capturing, err := c.driver.Capturing(cuda.Stream(stream))
	if capturing {
		return c.invalid("the stream is being captured, and a graph cannot replay the host's part of the call: make it outside the capture")
	}
	return err
}

// follow holds back the work that later gets from now on, until the work that earlier has now is done.
func (c *Comm) follow(later, earlier cuda.Stream) error {
	return cmp.Or(c.driver.Record(c.link, earlier), c.driver.WaitFor(later, c.link))
}

// await polls a stream, since a wait inside the driver cannot be ended.
func (c *Comm) await(ctx context.Context, stream cuda.Stream) error {
	var doomed time.Time
	return c.poll(stream, func(waited time.Duration) error {
		switch timeout := c.inside.Settings.Timeout; {
		case ctx.Err() != nil:
			return fault.FromContext(ctx, c.rank)
		case c.closing.Load():
			return hier.ErrClosed
		case timeout > 0 && waited > timeout:
			return fault.New(fault.Timeout, c.rank, "after %v, GPU %d has not finished the work queued by this rank, "+
				"or by another of its node; look for a kernel that never ends (or raise %s)", timeout, c.ordinal, config.Timeout)
		}
		// The rank at fault may have done its part, so the stream gets a last chance.
		if f := c.blockingFault(); f != nil && doomed.IsZero() {
			doomed = time.Now()
		} else if f != nil && time.Since(doomed) > noticeGrace {
			return f
		}
		return nil
	})
}

// blockingFault returns a fault that may keep a stream from finishing.
func (c *Comm) blockingFault() *fault.Fault {
	f := c.inside.Fault()
	if f != nil && c.harmless(f) {
		f = c.goneFromDomain()
	}
	if f == nil {
		return nil
	}
	if idle, _ := c.driver.Done(c.main); idle { // all waits for peers pass through this stream
		return nil
	}
	return f
}

// harmless reports whether a fault leaves the streams alone. Close first does its
// rank's part, and no stream waits for another node.
func (c *Comm) harmless(f *fault.Fault) bool {
	nodeOf := c.inside.NodeOf
	return f.Kind == fault.Left ||
		(f.Kind == fault.Died || f.Kind == fault.Lost) && f.Rank != fault.NoRank && nodeOf[f.Rank] != nodeOf[c.rank]
}

// goneFromDomain blames a rank of the island that has gone without parting. The world
// cannot show that: it keeps only its first fault, and closing it looks like Close.
func (c *Comm) goneFromDomain() *fault.Fault {
	if c.peers == nil {
		return nil
	}
	f := c.peers.partingFault()
	if f == nil || f.Rank == fault.NoRank || f.Rank == c.peers.localIndex {
		return nil
	}
	if f.Kind == fault.Left {
		return fault.New(fault.Left, c.domain.ranks[f.Rank], "it left before the node's GPUs had finished a collective; "+
			"every rank must close the gpuipc communicator, and only then the world")
	}
	return fault.From(c.domain.renumber(f), c.rank)
}

// poll returns once a stream is done, or giveUp has an error.
func (c *Comm) poll(stream cuda.Stream, giveUp func(waited time.Duration) error) error {
	for began := time.Now(); ; {
		if done, err := c.driver.Done(stream); done || err != nil {
			return err
		}
		waited := time.Since(began)
		if err := giveUp(waited); err != nil {
			return err
		}
		if waited > spinFor {
			time.Sleep(min(waited/sleepShare, longestSleep))
		}
	}
}
