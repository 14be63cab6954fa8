//go:build linux && cgo

package cuda

// #include "calls.h"
// static int exports_dmabufs(void) { return hiercoll_cuda.cuMemGetHandleForAddressRange != NULL; }
import "C"

import "unsafe"

func describeRDMA(device C.CUdevice) RDMA {
	get := func(which C.CUdevice_attribute) (value C.int) {
		if C.cuDeviceGetAttribute(&value, which, device) != C.CUDA_SUCCESS {
			return 0 // the driver is older than the attribute
		}
		return value
	}
	return RDMA{
		Supported: get(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED) != 0,
		DMABuf:    get(C.CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED) != 0 && C.exports_dmabufs() != 0,
		Ordered:   get(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING) >= C.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER,
		CanFlush:  get(C.CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS)&C.CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS != 0,
	}
}

func (library) AllowRDMA(base Ptr) error {
	on := C.uint(1)
	return check("cuPointerSetAttribute", C.cuPointerSetAttribute(unsafe.Pointer(&on), C.CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, C.CUdeviceptr(base)))
}

func (library) ExportDMABuf(base Ptr, bytes int) (int, error) {
	var fd C.int
	code := C.cuMemGetHandleForAddressRange(unsafe.Pointer(&fd), C.CUdeviceptr(base), C.size_t(bytes), C.CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0)
	return int(fd), check("cuMemGetHandleForAddressRange", code)
}
