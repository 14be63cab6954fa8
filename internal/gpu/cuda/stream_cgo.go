//go:build linux && cgo

package cuda

/*
#include "calls.h"

// The list of parameters is made here, since Go may not pass a pointer to its own pointers.
static CUresult launch(CUfunction function, unsigned blocks, unsigned rows, unsigned threads, void *parameter, CUstream stream) {
  return cuLaunchKernel(function, blocks, rows, 1, threads, 1, 1, 0, stream, &parameter, NULL);
}

static int has_memory_operations(void) { return hiercoll_cuda.cuStreamWriteValue32_v2 && hiercoll_cuda.cuStreamWaitValue32_v2; }
*/
import "C"

import (
	"errors"
	"unsafe"
)

func (library) NewStream() (Stream, error) {
	var s C.CUstream
	err := check("cuStreamCreate", C.cuStreamCreate(&s, C.CU_STREAM_NON_BLOCKING))
	return Stream(s), err
}

func (library) DestroyStream(s Stream) error {
	return check("cuStreamDestroy", C.cuStreamDestroy_v2(C.CUstream(s)))
}

func (library) ContextOf(s Stream) (Context, error) {
	var context C.CUcontext
	err := check("cuStreamGetCtx", C.cuStreamGetCtx(C.CUstream(s), &context))
	return Context(context), err
}

func (library) Capture(s Stream) (id uint64, isCapturing bool, err error) {
	var status C.CUstreamCaptureStatus
	err = check("cuStreamGetCaptureInfo", C.cuStreamGetCaptureInfo_v2(C.CUstream(s), &status, (*C.cuuint64_t)(&id), nil, nil, nil))
	return id, status != C.CU_STREAM_CAPTURE_STATUS_NONE, err
}

func (library) IgnoreCaptures() (restore func()) {
	mode := C.CUstreamCaptureMode(C.CU_STREAM_CAPTURE_MODE_RELAXED)
	swap := func() { C.cuThreadExchangeStreamCaptureMode(&mode) } // it fails only for a mode that does not exist
	swap()
	return swap
}

func (library) Done(s Stream) (bool, error) {
	return isDone("cuStreamQuery", C.cuStreamQuery(C.CUstream(s)))
}
func (library) Reached(e Event) (bool, error) {
	return isDone("cuEventQuery", C.cuEventQuery(C.CUevent(e)))
}

func isDone(call string, code C.CUresult) (bool, error) {
	if code == C.CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return code == C.CUDA_SUCCESS, check(call, code)
}

var errNoMemoryOperations = errors.New("the driver is older than CUDA 11.7")

func (library) WriteValue(s Stream, word Ptr, value uint32) error {
	if C.has_memory_operations() == 0 {
		return errNoMemoryOperations
	}
	return check("cuStreamWriteValue32", C.cuStreamWriteValue32_v2(C.CUstream(s), C.CUdeviceptr(word), C.cuuint32_t(value), C.CU_STREAM_WRITE_VALUE_DEFAULT))
}

func (library) WaitValue(s Stream, word Ptr, value uint32, flush bool) error {
	flags := C.unsigned(C.CU_STREAM_WAIT_VALUE_GEQ)
	if C.has_memory_operations() == 0 {
		return errNoMemoryOperations
	} else if flush {
		flags |= C.CU_STREAM_WAIT_VALUE_FLUSH
	}
	return check("cuStreamWaitValue32", C.cuStreamWaitValue32_v2(C.CUstream(s), C.CUdeviceptr(word), C.cuuint32_t(value), flags))
}

func (library) Synchronize(s Stream) error {
	return check("cuStreamSynchronize", C.cuStreamSynchronize(C.CUstream(s)))
}

func (library) NewEvent() (Event, error) {
	var e C.CUevent
	err := check("cuEventCreate", C.cuEventCreate(&e, C.CU_EVENT_DISABLE_TIMING))
	return Event(e), err
}

func (library) DestroyEvent(e Event) error {
	return check("cuEventDestroy", C.cuEventDestroy_v2(C.CUevent(e)))
}

func (library) Record(e Event, s Stream) error {
	return check("cuEventRecord", C.cuEventRecord(C.CUevent(e), C.CUstream(s)))
}

func (library) WaitFor(s Stream, e Event) error {
	return check("cuStreamWaitEvent", C.cuStreamWaitEvent(C.CUstream(s), C.CUevent(e), 0))
}

func (library) LoadModule(ptx string) (Module, error) {
	var m C.CUmodule
	err := check("cuModuleLoadData", C.cuModuleLoadData(&m, unsafe.Pointer(cString(ptx))))
	return Module(m), err
}

func (library) Function(m Module, name string) (Function, error) {
	var f C.CUfunction
	err := check("cuModuleGetFunction", C.cuModuleGetFunction(&f, C.CUmodule(m), cString(name)))
	return Function(f), err
}

func (library) Launch(f Function, blocks, rows, threads int, parameter []byte, s Stream) error {
	return check("cuLaunchKernel", C.launch(C.CUfunction(f), C.unsigned(blocks), C.unsigned(rows), C.unsigned(threads), unsafe.Pointer(&parameter[0]), C.CUstream(s)))
}
