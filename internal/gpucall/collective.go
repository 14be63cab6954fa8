package gpucall

import (
	"cmp"
	"context"
	"time"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/coll"
	"github.com/hiercoll/hiercoll/internal/comm"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/plan"
)

// A Collective is one rank's arguments. The buffers in Args are not used.
type Collective struct {
	call.Args
	Dst, Src gpu.Span
	Stream   cuda.Stream
	// AtOnce queues the call before the ranks have met, and stages it. A failure then shows in Wait, and in later calls.
	// All ranks must make such calls in one order, even on different communicators, since streams share hardware queues.
	AtOnce bool
}

// Run queues a collective on its stream. It waits for no GPU, unless it has to meet the ranks and an earlier call is still running.
func (c *Comm) Run(ctx context.Context, k Collective) error {
	return c.collective(k.Kind, func() error {
		var places plan.Places
		var capture uint64
		err := c.gpu.Within(func() (err error) {
			places, capture, err = c.admit(&k)
			return err
		})
		if err != nil {
			c.failIfFaulted()
		}
		switch {
		case err != nil || ctx == nil || ctx.Err() != nil:
			return c.core.Do(ctx, k.Kind, func() error { return cmp.Or(err, c.core.Steps().ExpectRound()) })
		case capture != 0:
			return c.capture(ctx, &k, capture)
		case !c.isConnected:
			s, _ := k.Signature(c.core.Size(), len(k.Args.Dst), len(k.Args.Src)) // planning will find any fault
			s.OnGPU = true
			if err := c.connect(ctx, s); err != nil {
				return err
			}
		}
		proxy, err := c.plan(&k, c.gpu.Gate)
		if err != nil {
			return c.core.Refuse(ctx, k.Kind, err)
		}
		if !k.AtOnce || c.core.Failures().Limit() != nil { // so a call that is doomed says so itself
			proxy.Met, proxy.Places = make(chan struct{}), places
		}
		c.lastProxy = c.core.StartProxy(proxy)
		if err := c.awaitMeeting(ctx, proxy, c.lastProxy); err != nil {
			return err
		} else if proxy.Met != nil {
			c.lastMet.Store(c.lastQueued.Load() + 1)
		}
		defer c.lastQueued.Add(1)
		if c.gpu.HostWaits {
			defer context.AfterFunc(ctx, func() { c.giveUp(ctx) })()
		}
		return c.queue(&k, proxy, c.gpu.Gate, 0)
	})
}

// admit checks a call's buffers and stream, and fills in the buffers of its Args. The places are zero unless both are registered.
func (c *Comm) admit(k *Collective) (places plan.Places, capture uint64, err error) {
	if isRoot := c.core.Rank() == k.Root; k.Kind.Receivers() == call.Root && !isRoot {
		k.Dst = k.Src
	} else if k.Kind.Senders() == call.Root && !isRoot || k.Kind == call.Bcast {
		k.Src = k.Dst
	}
	src, _, srcErr := c.gpu.Locate("src", k.Src)
	dst, _, dstErr := c.gpu.Locate("dst", k.Dst)
	capture, err = c.gpu.CheckStream(k.Stream)
	if err := cmp.Or(srcErr, dstErr, err); err != nil {
		return places, 0, err
	}
	if k.Args.Dst, k.Args.Src = k.Dst.Memory(), k.Src.Memory(); dst.Registration != 0 && src.Registration != 0 {
		places = plan.Places{Dst: dst, Src: src}
	}
	return places, capture, nil
}

func (c *Comm) plan(k *Collective, gate *gpu.Gate) (*coll.GPUCall, error) {
	proxy, err := c.core.Path().Engine.PlanOnGPU(&k.Args)
	if err == nil {
		proxy.Gate, proxy.Wire, proxy.DirectWire, proxy.DirectLanes = gate, c.gpu.Wire, c.gpu.DirectWire, c.direct
	}
	return proxy, err
}

// awaitMeeting is the only part of a call that its context can end, since the rest outlasts it.
func (c *Comm) awaitMeeting(ctx context.Context, proxy *coll.GPUCall, r *comm.Request) error {
	if proxy.Met == nil {
		return nil
	}
	defer context.AfterFunc(ctx, func() { c.giveUp(ctx) })()
	return c.awaitProxy(r, proxy.Met)
}

func (c *Comm) giveUp(ctx context.Context) {
	c.core.Failures().Revoke(fault.FromContext(ctx, c.core.Rank()))
}

// awaitProxy waits until a proxy has ended, or early is closed. Meanwhile it looks for a kernel's fault, which would leave the proxy waiting.
func (c *Comm) awaitProxy(r *comm.Request, early <-chan struct{}) error {
	for {
		select {
		case <-early:
			return nil
		case <-r.Done():
			return r.Wait()
		case <-time.After(faultPoll):
			c.failIfFaulted()
		}
	}
}

const faultPoll = 100 * time.Millisecond

func (c *Comm) queue(k *Collective, proxy *coll.GPUCall, gate *gpu.Gate, capture uint64) error {
	return fault.InCall(k.Kind, c.fail(c.gpu.Within(func() error {
		return c.gpu.Queue(gpu.Call{Windows: proxy.Windows, Dst: k.Dst, Src: k.Src, Places: proxy.PeerPlaces, Gate: gate, Stream: k.Stream, Capture: capture})
	})))
}
