//go:build linux && cgo

package main

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
)

// onGPU runs body on the group's GPU, which the first such call chooses.
func (g *group) onGPU(device int, body func(*gpucall.Comm) error) (ok bool) {
	g.attaching.Lock()
	if g.gpu.Load() == nil && g.failure.Load() == nil {
		c, err := gpucall.Attach(context.Background(), g.comm, device)
		g.note(fault.InCall("the first call on a GPU", err))
		g.gpu.Store(c)
	}
	g.attaching.Unlock()
	return g.failure.Load() == nil && g.note(body(g.gpu.Load()))
}

// runOnGPU queues one collective. In a barrier, as in NCCL, the host first waits for the stream.
func (g *group) runOnGPU(k gpucall.Collective, device int) (ok bool) {
	return g.onGPU(device, func(c *gpucall.Comm) error {
		if k.Kind != call.Barrier {
			return c.Run(context.Background(), k)
		} else if err := c.Wait(context.Background(), k.Stream); err != nil {
			return err
		}
		return g.comm.Run(context.Background(), &k.Args)
	})
}

// noteAbandonment finds the failure of a call that has returned already.
func (g *group) noteAbandonment() {
	if c := g.gpu.Load(); c != nil && g.failure.Load() == nil {
		g.note(fault.InCall("a call on a GPU", c.Abandonment()))
	}
}

// A gpuMessage is a send or a receive on GPU memory. It ends once it is queued.
type gpuMessage struct {
	peer int
	done chan struct{}
	ok   bool
}

type route struct {
	peer, tag int
	sends     bool
}

// startOnGPU has a goroutine wait for the peer's call. The messages of one route are matched in order, so each waits for the one before it.
func (g *group) startOnGPU(kind call.Kind, m gpucall.Message, device int, stream cuda.Stream) *gpuMessage {
	r := &gpuMessage{peer: m.Peer, done: make(chan struct{})}
	way := route{m.Peer, m.Tag, m.Sends}
	previous, exists := g.lastOnRoute.Swap(way, r)
	go func() {
		defer g.lastOnRoute.CompareAndDelete(way, r)
		defer close(r.done)
		if exists {
			<-previous.(*gpuMessage).done
		}
		r.ok = g.onGPU(device, func(c *gpucall.Comm) error {
			return c.Exchange(context.Background(), kind, []gpucall.Message{m}, stream)
		})
	}()
	return r
}

func (r *gpuMessage) Done() <-chan struct{}         { return r.done }
func (r *gpuMessage) Received() (source, count int) { return r.peer, 0 }

func (r *gpuMessage) Test() (done bool, err error) {
	select {
	case <-r.done:
		return true, r.Wait()
	default:
		return false, nil
	}
}

func (r *gpuMessage) Wait() error {
	if <-r.done; !r.ok {
		return fault.ErrClosed // the group has the cause already
	}
	return nil
}
