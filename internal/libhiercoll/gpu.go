//go:build linux && cgo

package main

import (
	"context"
	"errors"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/fault"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpucomm"
	"github.com/hiercoll/hiercoll/internal/step"
)

// runOnGPU queues one collective on a stream. Its failure breaks both of the group's communicators.
func (g *group) runOnGPU(args *call.Args, dst, src gpucomm.Span, device int, stream cuda.Stream) (ok bool) {
	if args.Kind == call.Barrier { // as in NCCL, the host first waits for the stream
		gpu := g.gpu.Load()
		return (gpu == nil || g.noteOnGPU(gpu.Wait(context.Background(), stream))) && g.note(g.comm.Run(context.Background(), args))
	}
	if err := g.compareOnHost(args, dst.Count*args.Type.Size(), src.Count*args.Type.Size()); err != nil {
		g.gpu.Load().Abort(err) // a rank whose comparison succeeded may be waiting in the GPU communicator
		return g.note(err)
	}
	gpu, err := g.openGPU(device)
	if err == nil {
		err = gpu.Run(context.Background(), args, dst, src, stream)
	}
	return g.noteOnGPU(err)
}

// compareOnHost runs a GPU call's signature exchange on the host communicator, which orders it among the CPU calls. Otherwise,
// ranks that disagree on whether a tensor is on the GPU would wait for each other in different communicators.
func (g *group) compareOnHost(args *call.Args, dstLength, srcLength int) error {
	return g.comm.Do(context.Background(), args.Kind, func() error {
		signature, err := args.Signature(g.comm.Size(), dstLength, srcLength)
		if err != nil {
			return g.comm.Invalid(err)
		}
		signature.OnGPU = true
		return step.Compare(g.comm.Steps(), signature)
	})
}

// openGPU returns the group's GPU communicator, which it creates in the first collective on GPU memory.
func (g *group) openGPU(device int) (gpu *gpucomm.Comm, err error) {
	if gpu = g.gpu.Load(); gpu == nil {
		if gpu, err = gpucomm.New(context.Background(), g.comm, device); err != nil {
			return nil, err
		}
		g.gpu.Store(gpu)
	}
	gpu.SetTimeout(g.comm.Failures().Timeout())
	return gpu, nil
}

func (g *group) messageOnGPU(m gpucomm.Message, stream cuda.Stream) (ok bool) {
	gpu, kind := g.gpu.Load(), call.Recv
	if gpu == nil {
		return g.note(errors.New("the group's first collective on CUDA tensors has failed, so it cannot send or receive one: make a new group"))
	}
	if failure := g.failure.Load(); failure != nil {
		gpu.Abort(failure.err) // or the peer would wait in vain
		return false
	}
	if m.Sends {
		kind = call.Send
	}
	gpu.SetTimeout(g.comm.Failures().Timeout())
	return g.noteOnGPU(gpu.Exchange(context.Background(), kind, []gpucomm.Message{m}, stream))
}

func (g *group) noteOnGPU(err error) (ok bool) {
	if err != nil && !fault.IsClosed(err) {
		g.comm.Failures().Revoke(fault.From(err, g.comm.Rank()).Root())
	}
	return g.note(fault.WithoutFront(err))
}
