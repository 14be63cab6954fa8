// Kernels. The PTX gives their names and the sizes of their parameters. Their code
// is kernels.cu compiled for the CPU, and run one thread after another.
#include <deque>
#include <dlfcn.h>
#include <string>

#include "state.h"

static struct { unsigned x, y; } gridDim, blockDim, blockIdx, threadIdx;
struct uint4 { uint32_t x, y, z, w; };

#define __device__
#define __forceinline__ inline
#define __global__ __attribute__((visibility("default")))
#define ACCESS(Type, address) (*(Type *)translate(address, sizeof(Type), sizeof(Type)))
#include "../../../gpukernel/kernels.cu"

struct Module {
  int ordinal;
  std::string ptx;
};

struct Function {
  int ordinal;
  void *code;
  size_t parameterBytes;
};

static auto &modules = *new std::deque<Module>;
static auto &functions = *new std::deque<Function>;

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  IN_CONTEXT;
  std::string ptx = (const char *)image;
  size_t version = ptx.find("\n.version "), last = ptx.find_last_not_of("\n");
  REQUIRE(version != ptx.npos && ptx[last] == '}', INVALID_PTX); // or it does not end in a NUL
  REQUIRE(ptx.substr(version + strlen("\n.version "), 3) <= "7.4", UNSUPPORTED_PTX_VERSION);
  return *module = (CUmodule)&modules.emplace_back(Module{current(), ptx}), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  IN_CONTEXT;
  Module &m = *(Module *)module;
  REQUIRE(m.ordinal == current(), INVALID_HANDLE);
  size_t bytes = strstr(name, "pack") ? sizeof(Packing) : strstr(name, "verdict") ? sizeof(Ruling) : sizeof(Combination);
  Function f = {current(), dlsym(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD), name), bytes};
  std::string parameter = " " + std::string(name) + "_param_0[" + std::to_string(bytes) + "]";
  REQUIRE(f.code && m.ptx.find(parameter) != m.ptx.npos, NOT_FOUND);
  return *function = (CUfunction)&functions.emplace_back(f), CUDA_SUCCESS;
}

// The parameter is copied at once, as the driver does.
template <typename Parameter> static CUresult launch(void *code, unsigned blocks, unsigned rows, unsigned threads, void *from, CUstream stream) {
  return enqueue(stream, [=, parameter = *(Parameter *)from] {
    gridDim.x = blocks, blockDim.x = threads;
    for (unsigned block = blocks * rows; block-- > 0;) { // backwards, since no order is promised
      blockIdx = {block % blocks, block / blocks};
      for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) ((void (*)(Parameter))code)(parameter);
    }
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned gridX, unsigned gridY, unsigned gridZ, unsigned blockX, unsigned blockY,
                        unsigned blockZ, unsigned sharedBytes, CUstream stream, void **parameters, void **extra) {
  IN_CONTEXT;
  Function &f = *(Function *)function;
  REQUIRE(f.ordinal == current(), INVALID_HANDLE);
  REQUIRE(gridX > 0 && gridX < 1u << 31 && blockX > 0 && blockX <= 1024 && parameters && !extra, INVALID_VALUE);
  REQUIRE(gridY > 0 && gridY < 65536 && gridZ == 1 && blockY == 1 && blockZ == 1 && sharedBytes == 0, NOT_SUPPORTED);
  if (f.parameterBytes == sizeof(Ruling)) return launch<Ruling>(f.code, gridX, gridY, blockX, parameters[0], stream);
  if (setting("STANDIN_STALL", 0)) return stall(stream);
  if (f.parameterBytes == sizeof(Packing)) return launch<Packing>(f.code, gridX, gridY, blockX, parameters[0], stream);
  const Combination &c = *(Combination *)parameters[0];
  for (uint32_t s = 0; s < c.numSrcs; s++) checkSource(c.srcs[s]);
  return launch<Combination>(f.code, gridX, gridY, blockX, parameters[0], stream);
}
