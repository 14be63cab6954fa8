//go:build linux && cgo

package cuda

/*
#include "calls.h"

typedef struct { uint64_t type, managed, exportable, id, context, ordinal, base, bytes; } attributes;

// The driver writes values of several sizes. Each gets 64 zeroed bits, which is
// right on little-endian machines.
static CUresult inspect(attributes *a, CUdeviceptr address) {
  CUpointer_attribute which[] = {
    CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
    CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_CONTEXT, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
    CU_POINTER_ATTRIBUTE_RANGE_START_ADDR, CU_POINTER_ATTRIBUTE_RANGE_SIZE,
  };
  void *values[] = {&a->type, &a->managed, &a->exportable, &a->id, &a->context, &a->ordinal, &a->base, &a->bytes};
  return cuPointerGetAttributes(sizeof which / sizeof *which, which, values, address);
}

// These take a char *. For a void *, cgo panics if the Go object around the bytes holds a pointer.
static CUresult upload(CUdeviceptr dst, const char *src, size_t bytes, CUstream stream) {
  return cuMemcpyHtoDAsync_v2(dst, src, bytes, stream);
}
static CUresult download(char *dst, CUdeviceptr src, size_t bytes, CUstream stream) {
  return cuMemcpyDtoHAsync_v2(dst, src, bytes, stream);
}
*/
import "C"

import (
	"cmp"
	"runtime"
	"unsafe"
)

func (library) Alloc(bytes int) (Ptr, error) {
	var p C.CUdeviceptr
	err := check("cuMemAlloc", C.cuMemAlloc_v2(&p, C.size_t(bytes)))
	return Ptr(p), err
}

func (library) AllocManaged(bytes int) (Ptr, error) {
	var p C.CUdeviceptr
	err := check("cuMemAllocManaged", C.cuMemAllocManaged(&p, C.size_t(bytes), C.CU_MEM_ATTACH_GLOBAL))
	return Ptr(p), err
}

func (library) AllocPooled(bytes int, s Stream) (Ptr, error) {
	var p C.CUdeviceptr
	err := check("cuMemAllocAsync", C.cuMemAllocAsync(&p, C.size_t(bytes), C.CUstream(s)))
	return Ptr(p), err
}

func (library) Free(p Ptr) error { return check("cuMemFree", C.cuMemFree_v2(C.CUdeviceptr(p))) }

func (library) AllocPinned(bytes int) ([]byte, error) {
	var memory unsafe.Pointer
	if err := check("cuMemHostAlloc", C.cuMemHostAlloc(&memory, C.size_t(bytes), 0)); err != nil {
		return nil, err
	}
	return unsafe.Slice((*byte)(memory), bytes), nil
}

func (library) FreePinned(memory []byte) error {
	return check("cuMemFreeHost", C.cuMemFreeHost(unsafe.Pointer(&memory[0])))
}

func (library) Inspect(p Ptr) (Allocation, error) {
	var a C.attributes
	err := check("cuPointerGetAttributes", C.inspect(&a, C.CUdeviceptr(p)))
	return Allocation{
		OnDevice: a._type == C.CU_MEMORYTYPE_DEVICE || a.managed != 0, Managed: a.managed != 0, Exportable: a.exportable != 0,
		ID: uint64(a.id), Context: Context(a.context), Ordinal: int(int32(a.ordinal)), Base: Ptr(a.base), Bytes: int(a.bytes),
	}, err
}

func (library) Copy(dst, src Ptr, bytes int, s Stream) error {
	return check("cuMemcpyAsync", C.cuMemcpyAsync(C.CUdeviceptr(dst), C.CUdeviceptr(src), C.size_t(bytes), C.CUstream(s)))
}

func (library) Zero(dst Ptr, bytes int, s Stream) error {
	return check("cuMemsetD8Async", C.cuMemsetD8Async(C.CUdeviceptr(dst), 0, C.size_t(bytes), C.CUstream(s)))
}

func (l library) Upload(dst Ptr, src []byte, s Stream) error {
	return l.withPinned(src, s, func(host *C.char) error {
		return check("cuMemcpyHtoDAsync", C.upload(C.CUdeviceptr(dst), host, C.size_t(len(src)), C.CUstream(s)))
	})
}

func (l library) Download(dst []byte, src Ptr, s Stream) error {
	return l.withPinned(dst, s, func(host *C.char) error {
		return check("cuMemcpyDtoHAsync", C.download(host, C.CUdeviceptr(src), C.size_t(len(dst)), C.CUstream(s)))
	})
}

// withPinned lets the driver use Go's memory until the stream is done.
func (l library) withPinned(memory []byte, s Stream, queue func(*C.char) error) error {
	if len(memory) == 0 {
		return l.Synchronize(s)
	}
	var pinner runtime.Pinner
	pinner.Pin(&memory[0])
	defer pinner.Unpin()
	return cmp.Or(queue((*C.char)(unsafe.Pointer(&memory[0]))), l.Synchronize(s))
}

func (library) ExportMemory(base Ptr) (h Handle, err error) {
	err = check("cuIpcGetMemHandle", C.cuIpcGetMemHandle((*C.CUipcMemHandle)(unsafe.Pointer(&h)), C.CUdeviceptr(base)))
	return h, err
}

func (library) ImportMemory(h Handle) (Ptr, error) {
	var p C.CUdeviceptr
	err := check("cuIpcOpenMemHandle", C.cuIpcOpenMemHandle_v2(&p, *(*C.CUipcMemHandle)(unsafe.Pointer(&h)), C.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS))
	return Ptr(p), err
}

func (library) CloseImport(base Ptr) error {
	return check("cuIpcCloseMemHandle", C.cuIpcCloseMemHandle(C.CUdeviceptr(base)))
}
