//go:build linux && cgo

package main

import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpucall"
)

// onGPU runs body on the group's GPU, which the first such call chooses.
func (g *group) onGPU(device int, body func(*gpucall.Comm) error) (ok bool) {
	g.attaching.Lock()
	if g.gpu.Load() == nil && g.failure.Load() == nil {
		c, err := gpucall.Attach(context.Background(), g.comm, device)
		g.note(err)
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
		g.note(c.Abandonment())
	}
}
