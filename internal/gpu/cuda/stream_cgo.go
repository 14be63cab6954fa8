//go:build linux && cgo

package cuda

/*
#include "calls.h"

// The list of parameters is made here, since Go may not pass a pointer to its own pointers.
static CUresult launch(CUfunction function, unsigned blocks, unsigned threads, void *parameter, CUstream stream) {
  return cuLaunchKernel(function, blocks, 1, 1, threads, 1, 1, 0, stream, &parameter, NULL);
}
*/
import "C"

import "unsafe"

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

func (library) Capturing(s Stream) (bool, error) {
	var status C.CUstreamCaptureStatus
	err := check("cuStreamIsCapturing", C.cuStreamIsCapturing(C.CUstream(s), &status))
	return status != C.CU_STREAM_CAPTURE_STATUS_NONE, err
}

func (library) Done(s Stream) (bool, error) {
	code := C.cuStreamQuery(C.CUstream(s))
	if code == C.CUDA_ERROR_NOT_READY {
		return false, nil
	}
	return code == C.CUDA_SUCCESS, check("cuStreamQuery", code)
}

func (library) Synchronize(s Stream) error {
	return check("cuStreamSynchronize", C.cuStreamSynchronize(C.CUstream(s)))
}

func (library) NewEvent(exportable bool) (Event, error) {
	flags := C.unsigned(C.CU_EVENT_DISABLE_TIMING)
	if exportable {
		flags |= C.CU_EVENT_INTERPROCESS
	}
	var e C.CUevent
	err := check("cuEventCreate", C.cuEventCreate(&e, flags))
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

func (library) ExportEvent(e Event) (h Handle, err error) {
	err = check("cuIpcGetEventHandle", C.cuIpcGetEventHandle((*C.CUipcEventHandle)(unsafe.Pointer(&h)), C.CUevent(e)))
	return h, err
}

func (library) ImportEvent(h Handle) (Event, error) {
	var e C.CUevent
	err := check("cuIpcOpenEventHandle", C.cuIpcOpenEventHandle(&e, *(*C.CUipcEventHandle)(unsafe.Pointer(&h))))
	return Event(e), err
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

func (library) Launch(f Function, blocks, threads int, parameter []byte, s Stream) error {
	return check("cuLaunchKernel", C.launch(C.CUfunction(f), C.unsigned(blocks), C.unsigned(threads), unsafe.Pointer(&parameter[0]), C.CUstream(s)))
}
