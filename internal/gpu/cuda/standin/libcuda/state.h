// What the parts of the stand-in share. One lock guards all of it.
#pragma once
#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "../../driver.h"

// A definition that differs from the binding's idea of it does not compile.
#define DECLARE(symbol, parameters, arguments) extern "C" __attribute__((visibility("default"))) CUresult symbol parameters;
DRIVER_CALLS(DECLARE)

inline std::mutex &bigLock = *new std::mutex;
inline std::condition_variable &ran = *new std::condition_variable; // the GPU has done all that it can
inline bool isBlocked;                                              // one call holds up all others
inline std::vector<int> visible; // the machine's number of each GPU, by ordinal; empty before cuInit
inline CUresult sticky;          // a kernel's fault, which every later call returns
inline int runningOn;            // the ordinal of the GPU whose work is running

// A context is its GPU's ordinal plus firstContext.
constexpr uintptr_t firstContext = 0xC000;
inline thread_local std::vector<int> contexts;
inline int current() { return contexts.back(); }

#define REQUIRE(condition, error) \
  if (!(condition)) return CUDA_ERROR_##error
#define INITIALISED \
  std::unique_lock lock(bigLock); \
  ran.wait(lock, [] { return !isBlocked; }); \
  REQUIRE(!visible.empty(), NOT_INITIALIZED)
#define IN_CONTEXT \
  INITIALISED; \
  REQUIRE(!contexts.empty(), INVALID_CONTEXT); \
  if (sticky) return sticky

// undefined ends the process where the driver's manual promises nothing.
[[noreturn]] inline void undefined(const char *what) {
  fprintf(stderr, "stand-in libcuda: undefined behaviour: %s\n", what);
  _Exit(70);
}

inline int setting(const char *name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }

// A Name lets another process map a Shared. It fits an IPC handle.
struct Name {
  uint64_t id, bytes;
  int pid, fd, gpu;
};

// A Shared is a mapped memfd: a header, and then the contents.
struct Shared {
  struct Header {
    uint64_t id;
    std::atomic<int> importers[64]; // their process IDs, or 0
  } *header;
  char *contents;
  Name name;
  bool imported;

  static std::shared_ptr<Shared> make(size_t bytes);
  static CUresult open(const char *handle, std::shared_ptr<Shared> *result);
  ~Shared();
};

// A Fault is thrown by work that touches what it may not.
struct Fault {
  CUresult code;
};

// translate returns where the host has the bytes at a device address.
char *translate(uint64_t address, size_t bytes, size_t alignment);
// checkSource complains of a kernel's source on another GPU, unless NVLink leads there.
void checkSource(uint64_t address);
// plainAllocation returns the memory from cuMemAlloc that starts at an address, or nothing.
std::shared_ptr<Shared> plainAllocation(uint64_t base);
// showToNetwork follows any work that may have written memory, and hideFromNetwork comes before a free.
void showToNetwork();
void hideFromNetwork(uint64_t base);
void flushRemoteWrites();
// pinnedWord returns the word of pinned memory at an address, or nothing.
std::atomic<uint32_t> *pinnedWord(uint64_t address);
// awaitIdle returns once all streams are done, and holds up all other calls meanwhile.
void awaitIdle(std::unique_lock<std::mutex> &lock);
// enqueue has a stream of the current context do some work, later.
CUresult enqueue(CUstream stream, std::function<void()> work);
// stall queues work that never ends.
CUresult stall(CUstream stream);
