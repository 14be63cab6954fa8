//go:build linux && cgo

package main

// #include "hiercoll.h"
import "C"
import (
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

//export hierIsCapturing
func hierIsCapturing(number C.hier_group, device C.int64_t, stream C.uintptr_t) C.bool {
	var capture uint64
	groupOf(number).onGPU(int(device), func(c *gpucall.Comm) error {
		_ = c.GPU().Within(func() (err error) { // the call that follows finds any error, and tells the other ranks
			capture, err = c.GPU().CheckStream(cuda.Stream(stream))
			return err
		})
		return nil
	})
	return capture != 0
}

func span(address uintptr, bytes C.int64_t, t kernel.Type) gpu.Span {
	return gpu.Span{Start: cuda.Ptr(address), Count: t.Count(int(bytes)), Type: t}
}
