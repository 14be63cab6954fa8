// One of the library's groups, and the Work that all kinds of call build on.
#pragma once

#include <dlfcn.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <unistd.h>

#include <atomic>

#include "batch.h"

namespace hier {

using std::chrono::milliseconds;
template <typename T> using Ref = c10::intrusive_ptr<T>;

// A forked child has none of Go's threads, and a call into Go could hang.
inline bool isForked;

inline void refuseFork() {
  TORCH_CHECK_WITH(DistBackendError, !isForked, "hier: this process was forked from one that had a process group, and cannot use the backend: ",
                   "make the call in the parent, or start processes with \"spawn\"");
}

// A main thread that makes a call has run its signal handlers, so earlier Ctrl-Cs were not meant for this wait: see _interrupt.py.
inline std::atomic<long> handledInterrupts;

inline void noteCall() {
  refuseFork();
  if (long count = hierInterruptCount; count != handledInterrupts && gettid() == getpid()) handledInterrupts = count;
}

inline int64_t microsecondsOf(milliseconds timeout) { // Go counts time up to 292 years
  return std::min<int64_t>(timeout.count(), int64_t(100'000) * 86'400'000) * 1000;
}

// handleOf is the driver's stream. Looking the function up saves needing CUDA's headers, or a PyTorch that has it.
inline uintptr_t handleOf(const c10::Stream &stream) {
  if (!stream.device().is_cuda()) return stream.id();
  static auto *method = reinterpret_cast<uintptr_t (*)(const c10::Stream *)>(dlsym(dlopen("libc10_cuda.so", RTLD_NOW | RTLD_NOLOAD), "_ZNK3c104cuda10CUDAStream6streamEv"));
  TORCH_CHECK_NOT_IMPLEMENTED(method, "hier serves only NVIDIA's GPUs, and this PyTorch is not built for CUDA");
  return method(&stream);
}

struct Group {
  const hier_group number;
  const int64_t size;
  std::string name;
  std::atomic<int> watchers = 0; // threads that wait to run the callbacks of a message

  [[noreturn]] void raiseFailure(bool isCallsTimeout = false) const {
    std::string text(64 << 10, 0);
    hier_error error = {text.data(), std::ssize(text), nullptr, 0, isCallsTimeout ? "the call's timeout" : "the group's timeout", 0, 0};
    hierFailure(number, &error);
    C10_THROW_ERROR(DistBackendError, c10::str("hier: ", text.c_str(), " [process group ", name, "; ranks are global]"));
  }

  void abort(std::string cause) const { hierAbort(number, cause.data()); }

  // makeCalls enters Go once for all of a batch's calls. On a stream they are only queued.
  void makeCalls(Batch &batch, const c10::Stream *stream = nullptr) const {
    constexpr size_t head = offsetof(hier_request, call) / 8, each = sizeof(hier_call) / 8;
    c10::SmallVector<int64_t, head + each> words{number, batch.microseconds, int64_t(batch.calls.size())};
    words.resize(head + each * std::max<size_t>(1, batch.calls.size()));
    memcpy(&words[head], batch.calls.data(), batch.calls.size() * sizeof(hier_call));
    auto *request = reinterpret_cast<hier_request *>(words.data());
    if (!(stream ? hierRunOnGPU(request, stream->device_index(), handleOf(*stream)) : hierRun(request))) raiseFailure(batch.microseconds);
  }

  void run(Batch &batch, const c10::Stream *stream = nullptr) const {
    try {
      batch.runBefore();
    } catch (c10::Error &error) { // the other ranks would take the next call for this one
      abort(c10::str("a call could not copy its input: ", error.what_without_backtrace()));
      throw;
    }
    batch.body ? batch.body([&](Batch &part) { makeCalls(part); }) : makeCalls(batch, stream);
    batch.runAfter();
  }
};

// attempt returns what body throws, if anything.
template <typename Body> std::exception_ptr attempt(Body body) {
  try {
    return body(), nullptr;
  } catch (std::exception &) {
    return std::current_exception();
  }
}

// PyTorch gives zero for no limit, and timedelta.max comes out of its conversion negative.
inline bool isLimit(milliseconds timeout) { return timeout.count() > 0 && timeout < std::chrono::years(200); }

[[noreturn]] inline void raiseTimeout(const char *what, milliseconds timeout) {
  C10_THROW_ERROR(DistBackendError, c10::str("hier: timed out: the ", what, " has not ended after ", timeout.count(), " ms, and goes on"));
}

// A Work is settled once the host has done its part.
class Work : public c10d::Work {
public:
  Work(Batch &batch, c10d::OpType type) : c10d::Work(batch.rank, type, batch.name), results(std::move(batch.results)) {}

  bool isSuccess() const override { return isSettled && !error; }
  std::exception_ptr exception() const override { return isSettled ? error : nullptr; }
  void synchronize() override { wait(kNoTimeout); }
  void blockCurrentStream() override { wait(kNoTimeout); }

  Tensors result() override {
    wait(kNoTimeout);
    return results;
  }

  Ref<c10::ivalue::Future> getFuture() override {
    std::unique_lock lock(mutex_);
    if (future) return future;
    Ref<c10::ivalue::Future> made = future = newFuture();
    if (isSettled) lock.unlock(), complete(*made);
    return made;
  }

  // settle runs the future's callbacks.
  void settle(std::exception_ptr outcome) {
    std::unique_lock lock(mutex_);
    error = outcome, isSettled = true;
    Ref<c10::ivalue::Future> promised = future;
    lock.unlock();
    if (promised) complete(*promised);
    finish(outcome);
  }

protected:
  virtual Ref<c10::ivalue::Future> newFuture() { return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors()); }
  virtual void complete(c10::ivalue::Future &promised) { error ? promised.setError(error) : promised.markCompleted(results); }

  bool outcome() const {
    if (error) std::rethrow_exception(error);
    return true;
  }

  const Tensors results;
  std::atomic<bool> isSettled = false;
  std::exception_ptr error;
  Ref<c10::ivalue::Future> future;
};

// A JointWork stands for the calls made under one coalescing manager.
class JointWork : public c10d::Work {
public:
  std::vector<Ref<c10d::Work>> parts;

  bool isCompleted() override { return std::ranges::all_of(parts, [](auto &part) { return part->isCompleted(); }); }
  bool wait(milliseconds timeout) override { return std::ranges::all_of(parts, [&](auto &part) { return part->wait(timeout); }); }
};

} // namespace hier
