// Devices and contexts.
#include <string>

#include "state.h"

static std::vector<bool> retained;

CUresult cuInit(unsigned flags) {
  std::unique_lock lock(bigLock);
  REQUIRE(flags == 0, INVALID_VALUE);
  if (!visible.empty()) return CUDA_SUCCESS;
  int gpus = setting("STANDIN_GPUS", 4);
  // As in the driver, the list ends at the first entry that names no GPU.
  char *list = getenv("CUDA_VISIBLE_DEVICES");
  for (char *end; list && *list; list = end + (*end == ',')) {
    long gpu = strtol(list, &end, 10);
    if (end == list || gpu < 0 || gpu >= gpus) break;
    visible.push_back(gpu);
  }
  for (int gpu = 0; !list && gpu < gpus; gpu++) visible.push_back(gpu);
  retained.resize(visible.size());
  return visible.empty() ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char **name) {
#define NAME(error) \
  case CUDA_ERROR_##error: return *name = "CUDA_ERROR_" #error, CUDA_SUCCESS;
  switch (code) {
    NAME(INVALID_VALUE) NAME(OUT_OF_MEMORY) NAME(NO_DEVICE) NAME(INVALID_CONTEXT) NAME(PEER_ACCESS_UNSUPPORTED)
    NAME(OPERATING_SYSTEM) NAME(INVALID_HANDLE) NAME(ILLEGAL_ADDRESS) NAME(MISALIGNED_ADDRESS) NAME(MAP_FAILED)
    NAME(NOT_SUPPORTED)
  }
  return *name = nullptr, CUDA_ERROR_INVALID_VALUE;
}

// It claims to be the oldest driver that hiercoll supports.
CUresult cuDriverGetVersion(int *version) { return *version = 11040, CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
  INITIALISED;
  return *count = visible.size(), CUDA_SUCCESS;
}

// A CUdevice is not its ordinal here, since the manual does not promise that.
constexpr int firstDevice = 100;
#define ON_DEVICE \
  INITIALISED; \
  int ordinal = device - firstDevice; \
  REQUIRE(size_t(ordinal) < visible.size(), INVALID_DEVICE)

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
  INITIALISED;
  REQUIRE(size_t(ordinal) < visible.size(), INVALID_DEVICE);
  return *device = firstDevice + ordinal, CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  ON_DEVICE;
  return snprintf(name, length, "stand-in, not a GPU"), CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice device) {
  ON_DEVICE;
  return snprintf(id, length, "FFFF:%02X:00.0", visible[ordinal]), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice device) {
  ON_DEVICE;
  return memset(uuid, visible[ordinal] + 1, sizeof *uuid), CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  ON_DEVICE;
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: *value = setting("STANDIN_CAPABILITY", 7); break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED: *value = 1; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING: *value = 0; break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS: *value = setting("STANDIN_FLUSH", 1) * CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_MEMOPS; break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED: *value = 1; break;
    default: return CUDA_ERROR_INVALID_VALUE;
  }
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute which, CUdevice device, CUdevice to) {
  ON_DEVICE;
  REQUIRE(to != device && size_t(to - firstDevice) < visible.size(), INVALID_DEVICE);
  REQUIRE(which == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, INVALID_VALUE);
  return *value = setting("STANDIN_NVLINK", 1), CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  ON_DEVICE;
  retained[ordinal] = true;
  return *context = firstContext + ordinal, CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent_v2(CUcontext context) {
  INITIALISED;
  REQUIRE(context - firstContext < visible.size() && retained[context - firstContext], INVALID_CONTEXT);
  return contexts.push_back(context - firstContext), CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent_v2(CUcontext *context) {
  INITIALISED;
  REQUIRE(!contexts.empty(), INVALID_CONTEXT);
  *context = firstContext + current();
  return contexts.pop_back(), CUDA_SUCCESS;
}
