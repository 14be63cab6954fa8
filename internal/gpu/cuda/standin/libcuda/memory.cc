// Device memory. Its addresses lie in a range that faults on the host, and are used again once freed.
#include <algorithm>
#include <map>
#include <string>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

enum class Kind { plain, pooled, managed, pinned, imported };

struct Allocation {
  Kind kind;
  int ordinal;
  uint64_t id;
  std::shared_ptr<Shared> memory;
  int opened = 1;
  size_t bytes() const { return memory->name.bytes; }
};

constexpr size_t deviceBytes = size_t(16) << 30, pageBytes = 2 << 20, poisonedBytes = 1 << 20;

static std::map<uint64_t, Allocation> &allocations = *new std::map<uint64_t, Allocation>;
using Entry = std::pair<const uint64_t, Allocation>;

static Entry *find(uint64_t address, size_t bytes = 1) {
  auto after = allocations.upper_bound(address);
  if (after == allocations.begin()) return nullptr;
  Entry &entry = *--after;
  return address + bytes <= entry.first + entry.second.bytes() ? &entry : nullptr;
}

// A context reaches what it has allocated or imported, and managed memory.
static bool reaches(int ordinal, const Entry *entry) {
  return entry && (entry->second.ordinal == ordinal || entry->second.kind == Kind::managed);
}

char *translate(uint64_t address, size_t bytes, size_t alignment) {
  Entry *entry = find(address, bytes);
  if (!reaches(runningOn, entry)) throw Fault{CUDA_ERROR_ILLEGAL_ADDRESS};
  if (address & (alignment - 1)) throw Fault{CUDA_ERROR_MISALIGNED_ADDRESS};
  return entry->second.memory->contents + (address - entry->first);
}

void checkSource(uint64_t address) {
  Entry *entry = find(address);
  if (entry && entry->second.kind == Kind::imported && entry->second.memory->name.gpu != visible[current()] && !setting("STANDIN_NVLINK", 1)) {
    fprintf(stderr, "stand-in libcuda: a kernel reads another GPU over PCIe\n");
  }
}

std::atomic<uint32_t> *pinnedWord(uint64_t address) {
  Entry *entry = find(address, 4);
  return entry && entry->second.kind == Kind::pinned && address % 4 == 0 ? (std::atomic<uint32_t> *)address : nullptr;
}

std::shared_ptr<Shared> plainAllocation(uint64_t base) {
  Entry *entry = find(base);
  return reaches(current(), entry) && entry->first == base && entry->second.kind == Kind::plain ? entry->second.memory : nullptr;
}

// freeAddress is the lowest that fits, with a gap on either side.
static uint64_t freeAddress(size_t bytes) {
  static uint64_t first = (uint64_t)mmap(nullptr, deviceBytes + pageBytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  auto pageAfter = [](uint64_t address) { return address / pageBytes * pageBytes + pageBytes; };
  uint64_t address = pageAfter(first);
  for (auto next = allocations.lower_bound(address); next != allocations.end() && next->first <= address + bytes; next++) {
    address = pageAfter(next->first + next->second.bytes());
  }
  return address + bytes <= first + deviceBytes ? address : 0;
}

static CUresult place(CUdeviceptr *address, Kind kind, std::shared_ptr<Shared> memory) {
  static uint64_t ids;
  REQUIRE(memory, OUT_OF_MEMORY);
  *address = kind == Kind::managed || kind == Kind::pinned ? (uint64_t)memory->contents : freeAddress(memory->name.bytes);
  REQUIRE(*address, OUT_OF_MEMORY);
  allocations[*address] = {kind, current(), ++ids, memory};
  return CUDA_SUCCESS;
}

static CUresult allocate(CUdeviceptr *address, size_t bytes, Kind kind) {
  IN_CONTEXT;
  REQUIRE(bytes > 0, INVALID_VALUE);
  REQUIRE(bytes <= deviceBytes, OUT_OF_MEMORY);
  auto memory = Shared::make(bytes);
  if (memory) memset(memory->contents, 0xA5, std::min(bytes, poisonedBytes)); // new memory is not zero
  return place(address, kind, memory);
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t bytes) { return allocate(address, bytes, Kind::plain); }
CUresult cuMemAllocAsync(CUdeviceptr *address, size_t bytes, CUstream) { return allocate(address, bytes, Kind::pooled); }
CUresult cuMemHostAlloc(void **memory, size_t bytes, unsigned) { return allocate((CUdeviceptr *)memory, bytes, Kind::pinned); }

CUresult cuMemAllocManaged(CUdeviceptr *address, size_t bytes, unsigned flags) {
  REQUIRE(flags == CU_MEM_ATTACH_GLOBAL, INVALID_VALUE);
  return allocate(address, bytes, Kind::managed);
}

// A process that has ended has no executable, even while its parent has yet to wait for it.
static bool isRunning(int pid) { return access(("/proc/" + std::to_string(pid) + "/exe").c_str(), F_OK) == 0; }

// Unless a setting says so, release waits for nothing, so work that still uses the memory faults.
static CUresult release(uint64_t base, std::initializer_list<Kind> kinds) {
  IN_CONTEXT;
  if (setting("STANDIN_FREE_WAITS", 0)) awaitIdle(lock);
  auto found = allocations.find(base);
  REQUIRE(found != allocations.end() && std::count(kinds.begin(), kinds.end(), found->second.kind), INVALID_VALUE);
  Allocation &a = found->second;
  if (--a.opened > 0) return CUDA_SUCCESS;
  for (auto &pid : a.memory->header->importers) {
    if (a.kind == Kind::imported && pid == getpid()) pid = 0;
    if (a.kind != Kind::imported && pid && isRunning(pid)) undefined("cuMemFree of memory that another process has open");
  }
  hideFromNetwork(base);
  return allocations.erase(found), CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) { return release(address, {Kind::plain, Kind::pooled, Kind::managed}); }
CUresult cuMemFreeHost(void *memory) { return release((uint64_t)memory, {Kind::pinned}); }
CUresult cuIpcCloseMemHandle(CUdeviceptr base) { return release(base, {Kind::imported}); }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute *which, void **values, CUdeviceptr address) {
  IN_CONTEXT;
  Entry *entry = find(address);
  Allocation *a = entry ? &entry->second : nullptr;
  for (unsigned i = 0; i < count; i++) {
    auto put = [&](auto value) { memcpy(values[i], &value, sizeof value); };
    switch (which[i]) {
      case CU_POINTER_ATTRIBUTE_CONTEXT: put(CUcontext(a && a->kind != Kind::pooled ? firstContext + a->ordinal : 0)); break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: put(unsigned(!a ? 0 : a->kind == Kind::pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE)); break;
      case CU_POINTER_ATTRIBUTE_BUFFER_ID: put(uint64_t(a ? a->id : 0)); break;
      case CU_POINTER_ATTRIBUTE_IS_MANAGED: put(a && a->kind == Kind::managed); break;
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: put(a ? a->ordinal : -2); break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: put(a && a->kind == Kind::plain); break;
      case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: put(CUdeviceptr(a ? entry->first : 0)); break;
      case CU_POINTER_ATTRIBUTE_RANGE_SIZE: put(size_t(a ? a->bytes() : 0)); break;
      default: return CUDA_ERROR_INVALID_VALUE;
    }
  }
  return CUDA_SUCCESS;
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(find(dst, bytes) && find(src, bytes), INVALID_VALUE);
  if (dst < src + bytes && src < dst + bytes) undefined("a copy between ranges that overlap");
  return enqueue(stream, [=] { memcpy(translate(dst, bytes, 1), translate(src, bytes, 1), bytes); });
}

// Copies of pageable memory run late too: the manual says only that they might not.
CUresult cuMemcpyHtoDAsync_v2(CUdeviceptr dst, const void *src, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(find(dst, bytes), INVALID_VALUE);
  return enqueue(stream, [=] { memcpy(translate(dst, bytes, 1), src, bytes); });
}

CUresult cuMemcpyDtoHAsync_v2(void *dst, CUdeviceptr src, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(find(src, bytes), INVALID_VALUE);
  return enqueue(stream, [=] { memcpy(dst, translate(src, bytes, 1), bytes); });
}

CUresult cuMemsetD8Async(CUdeviceptr dst, unsigned char value, size_t bytes, CUstream stream) {
  IN_CONTEXT;
  REQUIRE(find(dst, bytes), INVALID_VALUE);
  return enqueue(stream, [=] { memset(translate(dst, bytes, 1), value, bytes); });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *handle, CUdeviceptr base) {
  IN_CONTEXT;
  REQUIRE(setting("STANDIN_IPC", 1), OPERATING_SYSTEM);
  Entry *entry = find(base);
  REQUIRE(reaches(current(), entry) && entry->second.kind == Kind::plain, INVALID_VALUE);
  if (entry->first != base) undefined("cuIpcGetMemHandle of an address that is not an allocation's base");
  if (entry->second.bytes() < pageBytes) undefined("cuIpcGetMemHandle of a small allocation, which exposes its neighbours");
  *handle = {};
  return memcpy(handle, &entry->second.memory->name, sizeof(Name)), CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle_v2(CUdeviceptr *base, CUipcMemHandle handle, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, INVALID_VALUE);
  std::shared_ptr<Shared> memory;
  if (CUresult error = Shared::open(handle.reserved, &memory)) return error;
  int gpu = memory->name.gpu;
  REQUIRE(std::count(visible.begin(), visible.end(), gpu), INVALID_VALUE);
  REQUIRE(gpu == visible[current()] || setting("STANDIN_PEER_ACCESS", 1), PEER_ACCESS_UNSUPPORTED);
  for (auto &[address, a] : allocations) {
    if (a.memory->name.id == memory->name.id && a.ordinal == current()) return a.opened++, *base = address, CUDA_SUCCESS;
  }
  for (auto &pid : memory->header->importers) {
    if (int none = 0; pid.compare_exchange_strong(none, getpid())) break;
  }
  return place(base, Kind::imported, memory);
}
