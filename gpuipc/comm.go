package gpuipc

import (
	"context"
	"slices"

	"github.com/hiercoll/hiercoll/hier"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/config"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpucall"
)

// A Comm is a communicator for GPU memory. Each rank has one GPU, which others may share.
//
// Its collective calls are ordered, as a hier.Comm's are, even on different
// streams. Its other calls may be made from any goroutine.
type Comm gpucall.Comm

func (c *Comm) core() *gpucall.Comm { return (*gpucall.Comm)(c) }

// front turns the core's errors into this package's.
var front = &fault.Front{Name: "gpuipc", WithRank: func(rank int, err error) error { return &hier.RankError{Rank: rank, Err: err} }}

// New returns a communicator of c's ranks and settings, in which this rank uses
// the GPU of an ordinal: see [PickDevice]. Every rank must call New. Its calls are
// independent of c's. Close it before the world.
func New(ctx context.Context, c *hier.Comm, device int) (*Comm, error) {
	g, err := gpucall.New(ctx, (*comm.Comm)(c), device)
	return (*Comm)(g), front.Error(err)
}

// Rank is this process's number in the communicator, from 0.
func (c *Comm) Rank() int { return c.core().Core().Rank() }

// Size is the number of ranks.
func (c *Comm) Size() int { return c.core().Core().Size() }

// PickDevice returns a GPU for this rank, as an ordinal for [New] and for
// cudaSetDevice. It spreads a node's ranks evenly over the GPUs that
// CUDA_VISIBLE_DEVICES leaves them, in order of local rank, and prefers a GPU on
// the rank's own NUMA node. Every rank must call it.
func PickDevice(ctx context.Context, c *hier.Comm) (int, error) {
	ordinal, err := gpucall.PickDevice(ctx, (*comm.Comm)(c))
	return ordinal, front.Error(err)
}

// Abort fails the communicator on every rank, as [hier.Comm.Abort] does.
func (c *Comm) Abort(cause error) { c.core().Abort(cause) }

// Close lets the calls that are queued finish, and releases the
// communicator, with its streams, layouts and memory from [Alloc]. It ends a call in
// progress with hier.ErrClosed, and may be called again. It returns the failure of a
// queued call, unless another call has.
//
// Memory that the node's other ranks map is freed only once they have closed too, and
// the driver may first wait for the whole GPU. Close gives that two seconds, and then
// leaves it to the background. It returns an error if that leaves registered memory
// mapped, which must not be freed.
func (c *Comm) Close() error { return front.Error(c.core().Close()) }

// Explain says how a call would run on this communicator, and why. It involves no
// other rank. The method is ipc, ipc-staged or host.
// Set what.Alloc for memory from [Alloc] or [Register].
func (c *Comm) Explain(what hier.Call) (*hier.Explanation, error) {
	e, err := (*hier.Comm)(c.core().Core()).Explain(what)
	return e, front.Error(fault.WithoutFront(err))
}

// Stats returns this rank's counters, as [hier.Comm.Stats] does. A call counts once the host has finished with it.
func (c *Comm) Stats() hier.Stats { return (*hier.Comm)(c.core().Core()).Stats() }

// Predict is [Comm.Explain] with no cluster and no GPU, for ranks in a layout such
// as "6x4" among which IPC works. It reads the settings as hier.Init does.
func Predict(layout string, what hier.Call, opts ...hier.Option) (*hier.Explanation, error) {
	e, err := hier.Predict(layout, what, append(slices.Clip(opts), func(o *config.Options) { o.OnGPU = true })...)
	return e, front.Error(fault.WithoutFront(err))
}
