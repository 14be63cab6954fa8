// The part of the CUDA driver API that hiercoll uses, so that a build needs no
// toolkit. A test compares every line with NVIDIA's cuda.h.
#pragma once
#include <stddef.h>
#include <stdint.h>

#ifndef CUDA_VERSION // cuda.h is not included

typedef int CUresult;
typedef int CUdevice;
typedef int CUdevice_attribute;
typedef int CUpointer_attribute;
typedef int CUstreamCaptureStatus;
typedef int CUmemRangeHandleType;
typedef int CUdevice_P2PAttribute;
typedef int CUstreamCaptureMode;
typedef uint32_t cuuint32_t;
typedef uint64_t cuuint64_t;
typedef unsigned long long CUdeviceptr;
// These are pointers in cuda.h. Some are as small as 1, which Go must not take for an address.
typedef uintptr_t CUcontext;
typedef uintptr_t CUstream;
typedef uintptr_t CUevent;
typedef uintptr_t CUgraph;
typedef uintptr_t CUgraphNode;
typedef uintptr_t CUmodule;
typedef uintptr_t CUfunction;
typedef struct { char bytes[16]; } CUuuid;
typedef struct { char reserved[64]; } CUipcMemHandle;

enum {
  CUDA_SUCCESS = 0,
  CUDA_ERROR_INVALID_VALUE = 1,
  CUDA_ERROR_OUT_OF_MEMORY = 2,
  CUDA_ERROR_NOT_INITIALIZED = 3,
  CUDA_ERROR_STUB_LIBRARY = 34,
  CUDA_ERROR_DEVICE_UNAVAILABLE = 46,
  CUDA_ERROR_NO_DEVICE = 100,
  CUDA_ERROR_INVALID_DEVICE = 101,
  CUDA_ERROR_INVALID_CONTEXT = 201,
  CUDA_ERROR_MAP_FAILED = 205,
  CUDA_ERROR_PEER_ACCESS_UNSUPPORTED = 217,
  CUDA_ERROR_INVALID_PTX = 218,
  CUDA_ERROR_JIT_COMPILER_NOT_FOUND = 221,
  CUDA_ERROR_UNSUPPORTED_PTX_VERSION = 222,
  CUDA_ERROR_OPERATING_SYSTEM = 304,
  CUDA_ERROR_INVALID_HANDLE = 400,
  CUDA_ERROR_NOT_FOUND = 500,
  CUDA_ERROR_NOT_READY = 600,
  CUDA_ERROR_ILLEGAL_ADDRESS = 700,
  CUDA_ERROR_MISALIGNED_ADDRESS = 716,
  CUDA_ERROR_NOT_SUPPORTED = 801,
  CUDA_ERROR_SYSTEM_NOT_READY = 802,
  CUDA_ERROR_SYSTEM_DRIVER_MISMATCH = 803,

  CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
  CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING = 41,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR = 75,
  CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR = 76,
  CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED = 116,
  CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS = 117,
  CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING = 118,
  CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124,

  CU_POINTER_ATTRIBUTE_CONTEXT = 1,
  CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2,
  CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6,
  CU_POINTER_ATTRIBUTE_BUFFER_ID = 7,
  CU_POINTER_ATTRIBUTE_IS_MANAGED = 8,
  CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9,
  CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10,
  CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11,
  CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12,

  CU_MEMORYTYPE_HOST = 1,
  CU_MEMORYTYPE_DEVICE = 2,
  CU_MEM_ATTACH_GLOBAL = 1,
  CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1,
  CU_STREAM_NON_BLOCKING = 1,
  CU_STREAM_CAPTURE_STATUS_NONE = 0,
  CU_EVENT_DISABLE_TIMING = 2,
  CU_STREAM_CAPTURE_MODE_RELAXED = 2,
  CU_STREAM_WRITE_VALUE_DEFAULT = 0,
  CU_STREAM_WAIT_VALUE_GEQ = 0,
  CU_STREAM_WAIT_VALUE_FLUSH = 1073741824,
  CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3,
  CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1,
  CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS = 2,
  CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100,
};

#endif

// X(symbol, parameters, arguments). Every call returns a CUresult. Where a name
// has a version, the library also has the bare name, with another meaning.
#define DRIVER_CALLS(X) \
  X(cuInit, (unsigned flags), (flags)) \
  X(cuGetErrorName, (CUresult code, const char **name), (code, name)) \
  X(cuDriverGetVersion, (int *version), (version)) \
  X(cuDeviceGetCount, (int *count), (count)) \
  X(cuDeviceGet, (CUdevice *device, int ordinal), (device, ordinal)) \
  X(cuDeviceGetName, (char *name, int length, CUdevice device), (name, length, device)) \
  X(cuDeviceGetPCIBusId, (char *id, int length, CUdevice device), (id, length, device)) \
  X(cuDeviceGetUuid_v2, (CUuuid *uuid, CUdevice device), (uuid, device)) \
  X(cuDeviceGetAttribute, (int *value, CUdevice_attribute which, CUdevice device), (value, which, device)) \
  X(cuDeviceGetP2PAttribute, (int *value, CUdevice_P2PAttribute which, CUdevice from, CUdevice to), (value, which, from, to)) \
  X(cuDevicePrimaryCtxRetain, (CUcontext *context, CUdevice device), (context, device)) \
  X(cuCtxPushCurrent_v2, (CUcontext context), (context)) \
  X(cuCtxPopCurrent_v2, (CUcontext *context), (context)) \
  X(cuCtxSynchronize, (void), ()) \
  X(cuMemAlloc_v2, (CUdeviceptr *address, size_t bytes), (address, bytes)) \
  X(cuMemAllocManaged, (CUdeviceptr *address, size_t bytes, unsigned flags), (address, bytes, flags)) \
  X(cuMemAllocAsync, (CUdeviceptr *address, size_t bytes, CUstream stream), (address, bytes, stream)) \
  X(cuMemFree_v2, (CUdeviceptr address), (address)) \
  X(cuMemHostAlloc, (void **memory, size_t bytes, unsigned flags), (memory, bytes, flags)) \
  X(cuMemFreeHost, (void *memory), (memory)) \
  X(cuPointerGetAttributes, (unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr address), \
    (count, which, values, address)) \
  X(cuMemcpyAsync, (CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream stream), (dst, src, bytes, stream)) \
  X(cuMemcpyHtoDAsync_v2, (CUdeviceptr dst, const void *src, size_t bytes, CUstream stream), (dst, src, bytes, stream)) \
  X(cuMemcpyDtoHAsync_v2, (void *dst, CUdeviceptr src, size_t bytes, CUstream stream), (dst, src, bytes, stream)) \
  X(cuMemsetD8Async, (CUdeviceptr dst, unsigned char value, size_t bytes, CUstream stream), (dst, value, bytes, stream)) \
  X(cuPointerSetAttribute, (const void *value, CUpointer_attribute which, CUdeviceptr address), (value, which, address)) \
  X(cuMemGetHandleForAddressRange, (void *handle, CUdeviceptr address, size_t bytes, CUmemRangeHandleType type, unsigned long long flags), \
    (handle, address, bytes, type, flags)) \
  X(cuIpcGetMemHandle, (CUipcMemHandle *handle, CUdeviceptr base), (handle, base)) \
  X(cuIpcOpenMemHandle_v2, (CUdeviceptr *base, CUipcMemHandle handle, unsigned flags), (base, handle, flags)) \
  X(cuIpcCloseMemHandle, (CUdeviceptr base), (base)) \
  X(cuStreamCreate, (CUstream *stream, unsigned flags), (stream, flags)) \
  X(cuStreamDestroy_v2, (CUstream stream), (stream)) \
  X(cuStreamGetCtx, (CUstream stream, CUcontext *context), (stream, context)) \
  X(cuStreamQuery, (CUstream stream), (stream)) \
  X(cuStreamSynchronize, (CUstream stream), (stream)) \
  X(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned flags), (stream, event, flags)) \
  X(cuStreamWriteValue32_v2, (CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags), (stream, address, value, flags)) \
  X(cuStreamWaitValue32_v2, (CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags), (stream, address, value, flags)) \
  X(cuStreamGetCaptureInfo_v2, \
    (CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *id, CUgraph *graph, const CUgraphNode **nodes, size_t *count), \
    (stream, status, id, graph, nodes, count)) \
  X(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode *mode), (mode)) \
  X(cuEventQuery, (CUevent event), (event)) \
  X(cuEventCreate, (CUevent *event, unsigned flags), (event, flags)) \
  X(cuEventRecord, (CUevent event, CUstream stream), (event, stream)) \
  X(cuEventDestroy_v2, (CUevent event), (event)) \
  X(cuModuleLoadData, (CUmodule *module, const void *image), (module, image)) \
  X(cuModuleGetFunction, (CUfunction *function, CUmodule module, const char *name), (function, module, name)) \
  X(cuLaunchKernel, \
    (CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX, unsigned blockY, \
     unsigned blockZ, unsigned sharedBytes, CUstream stream, void **parameters, void **extra), \
    (function, gridX, gridY, gridZ, blockX, blockY, blockZ, sharedBytes, stream, parameters, extra))
