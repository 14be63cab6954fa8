// GPUDirect RDMA. A network device gets a copy of an allocation: it sees a kernel's writes once the kernel
// has run, and kernels see its writes only after a flush. So a missing flush reads stale data every time.
#include <fcntl.h>
#include <map>
#include <sys/mman.h>
#include <unistd.h>

#include "state.h"

struct Exposed {
  int fd;
  char *device, *network;
  std::vector<char> common; // what both last agreed on
};

static auto &exposed = *new std::map<uint64_t, Exposed>;

// carry brings over what has changed on one side, and leaves alone what the other may be writing.
static void carry(char *to, const char *from, std::vector<char> &common) {
  constexpr size_t page = 4096;
  for (size_t at = 0; at < common.size(); at += page) {
    if (memcmp(from + at, &common[at], page) == 0) continue;
    for (size_t i = at; i < at + page; i++) {
      if (char now = from[i]; now != common[i]) to[i] = common[i] = now;
    }
  }
}

void showToNetwork() {
  for (auto &[_, e] : exposed) carry(e.network, e.device, e.common);
}

void hideFromNetwork(uint64_t base) {
  auto found = exposed.find(base);
  if (found == exposed.end()) return;
  Exposed &e = found->second;
  if (e.network == (char *)base) mmap(e.network, e.common.size(), PROT_NONE, MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  else munmap(e.network, e.common.size());
  close(e.fd);
  exposed.erase(found);
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute which, CUdeviceptr base) {
  IN_CONTEXT;
  std::shared_ptr<Shared> memory = plainAllocation(base);
  REQUIRE(which == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS && *(const unsigned *)value == 1 && memory && !exposed.count(base), INVALID_VALUE);
  size_t bytes = memory->name.bytes;
  REQUIRE(bytes % 4096 == 0, INVALID_VALUE);
  int fd = memfd_create("standin", MFD_CLOEXEC);
  REQUIRE(pwrite(fd, memory->contents, bytes, 0) == ssize_t(bytes), OUT_OF_MEMORY);
  bool atItsAddress = setting("STANDIN_PEERMEM", 0);
  void *network = mmap(atItsAddress ? (void *)base : nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (atItsAddress ? MAP_FIXED : 0), fd, 0);
  exposed[base] = {fd, memory->contents, (char *)network, {memory->contents, memory->contents + bytes}};
  return CUDA_SUCCESS;
}

CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr base, size_t bytes, CUmemRangeHandleType type, unsigned long long flags) {
  IN_CONTEXT;
  REQUIRE(exposed.count(base) && bytes == exposed[base].common.size() && type == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD && !flags, INVALID_VALUE);
  return *(int *)handle = fcntl(exposed[base].fd, F_DUPFD_CLOEXEC, 0), CUDA_SUCCESS;
}

void flushRemoteWrites() {
  for (auto &[_, e] : exposed) carry(e.device, e.network, e.common);
}
