// Memory that other processes can map, behind an IPC handle.
#include <algorithm>
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <unistd.h>

#include "state.h"

constexpr size_t headerBytes = 4096;
static_assert(sizeof(Name) <= sizeof(CUipcMemHandle));

static std::shared_ptr<Shared> mapShared(int fd, Name name, bool imported) {
  void *memory = mmap(nullptr, headerBytes + name.bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) return nullptr;
  return std::shared_ptr<Shared>(new Shared{(Shared::Header *)memory, (char *)memory + headerBytes, name, imported});
}

std::shared_ptr<Shared> Shared::make(size_t bytes) {
  Name name = {0, bytes, getpid(), memfd_create("standin", MFD_CLOEXEC), visible[current()]};
  std::shared_ptr<Shared> shared;
  if (getrandom(&name.id, sizeof name.id, 0) > 0 && ftruncate(name.fd, headerBytes + bytes) == 0) shared = mapShared(name.fd, name, false);
  if (!shared) return close(name.fd), nullptr;
  shared->header->id = name.id;
  return shared;
}

CUresult Shared::open(const char *handle, std::shared_ptr<Shared> *result) {
  Name name;
  memcpy(&name, handle, sizeof name);
  REQUIRE(name.pid != getpid(), INVALID_CONTEXT);
  char path[64];
  snprintf(path, sizeof path, "/proc/%d/fd/%d", name.pid, name.fd);
  int fd = ::open(path, O_RDWR | O_CLOEXEC);
  uint64_t id = 0;
  *result = pread(fd, &id, sizeof id, 0) > 0 && id == name.id ? mapShared(fd, name, true) : nullptr;
  close(fd);
  return *result ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

Shared::~Shared() {
  munmap(header, headerBytes + name.bytes);
  if (!imported) close(name.fd);
}
