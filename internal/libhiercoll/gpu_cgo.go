//go:build linux && cgo

package main

// #include "hiercoll.h"
import "C"
import (
	"context"

	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpucall"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

//export hierRunOnGPU
func hierRunOnGPU(r *C.struct_hier_request, device C.int64_t, stream C.uintptr_t) C.bool {
	g := groupOf(r.group)
	g.begin(microseconds(r.microseconds))
	defer g.end()
	for _, c := range callsOf(r) {
		k := gpucall.Collective{Stream: cuda.Stream(stream), AtOnce: true}
		describe(&k.Args, &c, g.comm.Size())
		k.Dst, k.Src = span(uintptr(c.dst), c.dst_bytes, k.Type), span(uintptr(c.src), c.src_bytes, k.Type)
		if !g.runOnGPU(k, int(device)) {
			return false
		}
	}
	return true
}

//export hierMessageOnGPU
func hierMessageOnGPU(number C.hier_group, sends C.bool, peer, tag, dtype C.int64_t, address C.uintptr_t, bytes, device C.int64_t, stream C.uintptr_t) C.bool {
	m := gpucall.Message{Sends: bool(sends), Peer: int(peer), Tag: int(tag), Data: span(uintptr(address), bytes, types[dtype])}
	kind := map[bool]call.Kind{true: call.Send, false: call.Recv}[m.Sends]
	return C.bool(groupOf(number).onGPU(int(device), func(c *gpucall.Comm) error {
		return c.Exchange(context.Background(), kind, []gpucall.Message{m}, cuda.Stream(stream))
	}))
}

func span(address uintptr, bytes C.int64_t, t kernel.Type) gpu.Span {
	return gpu.Span{Start: cuda.Ptr(address), Count: t.Count(int(bytes)), Type: t}
}
