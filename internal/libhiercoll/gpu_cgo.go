//go:build linux && cgo

package main

// #include "hiercoll.h"
import "C"
import (
	"github.com/hiercoll/hiercoll/internal/call"
	"github.com/hiercoll/hiercoll/internal/gpu/cuda"
	"github.com/hiercoll/hiercoll/internal/gpu/gpucomm"
	"github.com/hiercoll/hiercoll/internal/kernel"
)

//export hierRunOnGPU
func hierRunOnGPU(r *C.struct_hier_request, device C.int64_t, stream C.uintptr_t) C.bool {
	g := groupOf(r.group)
	g.begin(microseconds(r.microseconds))
	defer g.end()
	for _, c := range callsOf(r) {
		var args call.Args
		describe(&args, &c, g.comm.Size())
		if !g.runOnGPU(&args, span(uintptr(c.dst), c.dst_bytes, args.Type), span(uintptr(c.src), c.src_bytes, args.Type), int(device), cuda.Stream(stream)) {
			return false
		}
	}
	return true
}

//export hierMessageOnGPU
func hierMessageOnGPU(number C.hier_group, sends C.bool, peer, tag, dtype C.int64_t, address C.uintptr_t, bytes C.int64_t, stream C.uintptr_t) C.bool {
	m := gpucomm.Message{Sends: bool(sends), Peer: int(peer), Tag: int(tag), Data: span(uintptr(address), bytes, types[dtype])}
	return C.bool(groupOf(number).messageOnGPU(m, cuda.Stream(stream)))
}

func span(address uintptr, bytes C.int64_t, t kernel.Type) gpucomm.Span {
	return gpucomm.Span{Start: cuda.Ptr(address), Count: t.Count(int(bytes)), Type: t}
}
