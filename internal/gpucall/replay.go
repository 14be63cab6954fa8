package gpucall

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/wait"
)

// A replayer runs the proxies of the collectives that CUDA graphs hold. The host does not see a graph's launch, so a goroutine
// watches for the first signal of each. When that comes among the rank's other calls differs from rank to rank,
// so replays have a communicator of their own.
type replayer struct {
	twin     *Comm
	captured atomic.Pointer[[]capturedCall]
	isOver   atomic.Bool
	ended    chan struct{}
}

type capturedCall struct {
	*coll.GPUCall
	gate *gpu.Gate
}

// capture puts a collective in the graph that its stream is captured into. Only the first meets the other ranks.
func (c *Comm) capture(ctx context.Context, k *Collective, id uint64) error {
	r := c.replayer.Load()
	if r == nil {
		twin, err := New(ctx, c.core, c.gpu.Ordinal)
		if err != nil {
			return fault.InCall(k.Kind, c.fail(err))
		}
		twin.core.Failures().SetTimeout(c.core.Failures().Timeout())
		r = &replayer{twin: twin, ended: make(chan struct{})}
		r.captured.Store(new([]capturedCall))
		c.replayer.Store(r)
		go c.replay(r)
	}
	twin := r.twin
	var gate *gpu.Gate
	if err := c.gpu.Within(func() (err error) { gate, err = twin.gpu.NewReplayGate(); return err }); err != nil {
		return fault.InCall(k.Kind, c.fail(err))
	}
	proxy, err := twin.plan(k, gate)
	if err != nil {
		return c.core.Refuse(ctx, k.Kind, err)
	}
	r.captured.Store(new(append(slices.Clip(*r.captured.Load()), capturedCall{proxy, gate})))
	return fault.InCall(k.Kind, c.fail(twin.queue(k, proxy, gate, id)))
}

// replay lasts until close.
func (c *Comm) replay(r *replayer) {
	defer close(r.ended)
	for next := 0; !r.isOver.Load(); {
		_ = wait.ForDevice(func(time.Duration) (bool, error) {
			captured := *r.captured.Load()
			for range captured { // a graph has its calls in the order of their capture
				next %= len(captured)
				k := captured[next]
				if next++; k.gate.BeginsReplay() {
					c.noteReplay(r.twin.core.StartProxy(k.GPUCall).Wait())
					return true, nil
				}
			}
			return r.isOver.Load(), nil
		})
	}
}

// close lets the replays that have been launched finish. It may take as long as any work on the GPU.
func (r *replayer) close() error {
	if r == nil {
		return nil
	}
	err := r.twin.gpu.Within(r.twin.gpu.Driver.SynchronizeAll)
	r.isOver.Store(true)
	<-r.ended
	return cmp.Or(err, r.twin.Close())
}

// noteReplay lets the program learn of a replay's failure from its next call.
func (c *Comm) noteReplay(err error) {
	if err != nil && !fault.IsClosed(err) {
		c.core.Failures().Revoke(fault.From(err, c.core.Rank()).Root())
	}
}
