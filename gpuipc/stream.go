package gpuipc

import (
	"context"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/sys/raw"
)

// A Stream is a cudaStream_t or CUstream of the communicator's GPU. Zero is the
// legacy default stream. cudaStreamPerThread needs runtime.LockOSThread. The driver
// cannot check a stream: any other number, or a destroyed one, may crash the process.
type Stream uintptr

// NewStream returns a stream that runs beside all others, for a program with no
// other way to make one. It lasts until Close.
func (c *Comm) NewStream() (Stream, error) {
	s, err := c.core().NewStream()
	return Stream(s), front.Error(err)
}

// Wait returns once the work queued on a stream is done. Unlike
// cudaStreamSynchronize it also ends with the context, after HIER_TIMEOUT, and
// when a rank that the stream may be waiting for fails.
func (c *Comm) Wait(ctx context.Context, stream Stream) error {
	return front.Error(c.core().Wait(ctx, cuda.Stream(stream)))
}

// Upload copies src to dst, after the work queued on a stream. It returns when
// that is done. The two have the same length.
func Upload[T hier.Number](ctx context.Context, c *Comm, dst Buffer[T], src []T, stream Stream) error {
	return front.Error(c.core().Upload(ctx, dst.span(), raw.Bytes(src), cuda.Stream(stream)))
}

// Download copies src to dst, after the work queued on a stream. It returns when
// that is done. The two have the same length.
func Download[T hier.Number](ctx context.Context, c *Comm, dst []T, src Buffer[T], stream Stream) error {
	return front.Error(c.core().Download(ctx, raw.Bytes(dst), src.span(), cuda.Stream(stream)))
}
