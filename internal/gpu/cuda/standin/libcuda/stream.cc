// Streams and events. Work runs as late as it may: when something waits for it, or may be
// watching for its write, or else after STANDIN_LATE_MS. So a missing wait reads stale data.
#include <algorithm>
#include <chrono>
#include <csignal>
#include <deque>
#include <map>
#include <random>
#include <thread>
#include <unistd.h>

#include "state.h"

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds pollEvery(100);

// A Mark is one record of an event.
struct Mark {
  bool isWanted, isReached;
};

struct Work {
  std::function<void()> run;
  std::function<bool()> mayRun;
  std::shared_ptr<Mark> reaches;
  uint64_t number;
  Clock::time_point queued = Clock::now();
};

struct Stream {
  int ordinal;
  bool destroyed;
  std::deque<Work> queue;
  size_t wanted; // so much of the queue is waited for
  Clock::time_point restsUntil;
};

struct Event {
  int ordinal;
  std::shared_ptr<Mark> latest;
};

static auto &streams = *new std::map<CUstream, Stream>;
static auto &events = *new std::map<CUevent, Event>;
static auto &queued = *new std::condition_variable;
static uintptr_t handles = 0x10000;

// isBehindAnother reports whether the stream's hardware queue has older work, which is then wanted too.
static bool isBehindAnother(Stream &s) {
  static const bool hasOneQueue = setting("STANDIN_ONE_QUEUE", 0);
  for (auto &[_, other] : streams) {
    if (hasOneQueue && !other.queue.empty() && other.queue[0].number < s.queue[0].number) return other.wanted += !other.wanted, true;
  }
  return false;
}

// advance does the stream's next work, if that is both wanted and free to run.
static bool advance(Stream &s) {
  static const std::chrono::milliseconds lateness(setting("STANDIN_LATE_MS", 20));
  static const int jitter = setting("STANDIN_JITTER_US", 0);
  static std::minstd_rand random(getpid());
  for (size_t i = s.queue.size(); !s.wanted && i > 0; i--) {
    if (auto &mark = s.queue[i - 1].reaches; mark && mark->isWanted) s.wanted = i;
  }
  if (s.queue.empty() || (!s.wanted && Clock::now() - s.queue[0].queued < lateness) || isBehindAnother(s)) return false;
  Work &work = s.queue[0];
  if (Clock::now() < s.restsUntil || (work.mayRun && !sticky && !work.mayRun())) return false;
  try {
    runningOn = s.ordinal;
    if (work.run && !sticky) work.run(), showToNetwork();
  } catch (Fault fault) {
    sticky = fault.code;
  }
  if (work.reaches) work.reaches->isReached = true;
  if (jitter && random() % 4 == 0) s.restsUntil = Clock::now() + std::chrono::microseconds(random() % jitter);
  s.queue.pop_front();
  s.wanted -= s.wanted > 0;
  return true;
}

static void runDevice() {
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_BLOCK, &all, nullptr); // signals are for Go's threads
  for (std::unique_lock lock(bigLock);;) {
    bool moved = false, pending = false;
    for (auto &[_, s] : streams) moved |= advance(s), pending |= !s.queue.empty();
    if (moved) continue;
    ran.notify_all();
    if (pending) queued.wait_for(lock, pollEvery);
    else queued.wait(lock);
  }
}

// Each context has a default stream, which the handles 0, 1 and 2 all name.
static Stream &streamOf(CUstream handle) {
  if (handle <= 2) return streams.try_emplace(firstContext + current(), Stream{current()}).first->second;
  auto found = streams.find(handle);
  if (found == streams.end() || found->second.destroyed) undefined("use of a stream that does not exist");
  return found->second;
}

// push blocks while the stream's queue is full. An H100's holds 1020 entries.
static CUresult push(CUstream handle, Work work) {
  static bool started = (std::thread(runDevice).detach(), true);
  static const size_t depth = setting("STANDIN_DEPTH", 1020);
  static uint64_t numbers;
  Stream &s = streamOf(handle);
  REQUIRE(started && s.ordinal == current(), INVALID_HANDLE);
  std::unique_lock lock(bigLock, std::adopt_lock); // the caller has it
  for (; s.queue.size() >= depth; ran.wait_for(lock, pollEvery)) s.wanted += !s.wanted;
  lock.release();
  work.number = ++numbers;
  s.queue.push_back(work);
  return queued.notify_one(), CUDA_SUCCESS;
}

CUresult enqueue(CUstream stream, std::function<void()> work) { return push(stream, {work}); }

CUresult stall(CUstream stream) {
  return push(stream, {nullptr, [] { return false; }});
}

void awaitIdle(std::unique_lock<std::mutex> &lock) {
  auto isBusy = [](auto &entry) { return (entry.second.wanted = entry.second.queue.size()) > 0; };
  for (isBlocked = true; std::count_if(streams.begin(), streams.end(), isBusy);) ran.wait_for(lock, pollEvery);
  isBlocked = false;
  ran.notify_all();
}

CUresult cuCtxSynchronize() {
  IN_CONTEXT;
  return awaitIdle(lock), sticky;
}

CUresult cuStreamCreate(CUstream *stream, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == CU_STREAM_NON_BLOCKING, NOT_SUPPORTED); // others wait for the default stream
  return streams[*stream = ++handles] = {current()}, CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream stream) {
  IN_CONTEXT;
  REQUIRE(stream > 2, INVALID_HANDLE);
  Stream &s = streamOf(stream);
  s.destroyed = true;
  if (s.queue.empty()) streams.erase(stream);
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext *context) {
  IN_CONTEXT;
  return *context = firstContext + streamOf(stream).ordinal, CUDA_SUCCESS;
}

// The stand-in has no graphs.
CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus *status, cuuint64_t *, CUgraph *, const CUgraphNode **, size_t *) {
  IN_CONTEXT;
  return streamOf(stream), *status = CU_STREAM_CAPTURE_STATUS_NONE, CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *) { return CUDA_SUCCESS; }

// notReady lets the work have a CPU, since the caller will spin.
static CUresult notReady(std::unique_lock<std::mutex> &lock) {
  queued.notify_one();
  return ran.wait_for(lock, pollEvery), CUDA_ERROR_NOT_READY;
}

CUresult cuStreamQuery(CUstream stream) {
  IN_CONTEXT;
  Stream &s = streamOf(stream);
  return (s.wanted = s.queue.size()) == 0 ? CUDA_SUCCESS : notReady(lock);
}

CUresult cuStreamSynchronize(CUstream stream) {
  CUresult result;
  while ((result = cuStreamQuery(stream)) == CUDA_ERROR_NOT_READY) {}
  return result;
}

CUresult cuStreamWriteValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(setting("STANDIN_MEMOPS", 1), NOT_SUPPORTED);
  REQUIRE(pinnedWord(address) && flags == CU_STREAM_WRITE_VALUE_DEFAULT, INVALID_VALUE);
  auto write = [=] { *(std::atomic<uint32_t> *)translate(address, 4, 4) = value; };
  return push(stream, {write, nullptr, std::make_shared<Mark>(Mark{true})});
}

CUresult cuStreamWaitValue32_v2(CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned flags) {
  IN_CONTEXT;
  bool flushes = flags == (CU_STREAM_WAIT_VALUE_GEQ | CU_STREAM_WAIT_VALUE_FLUSH);
  REQUIRE(setting("STANDIN_MEMOPS", 1) && (!flushes || setting("STANDIN_FLUSH", 1)), NOT_SUPPORTED);
  REQUIRE(pinnedWord(address) && (flushes || flags == CU_STREAM_WAIT_VALUE_GEQ), INVALID_VALUE);
  auto hasReached = [=] {
    if (!pinnedWord(address)) undefined("a stream waits for memory that has been freed");
    return int32_t(*pinnedWord(address) - value) >= 0;
  };
  return push(stream, {flushes ? flushRemoteWrites : nullptr, hasReached});
}

static Event &eventOf(CUevent handle) {
  auto found = events.find(handle);
  if (found == events.end()) undefined("use of an event that does not exist");
  return found->second;
}

// isReached is true of the Mark of an event that has never been recorded.
static bool isReached(const std::shared_ptr<Mark> &mark) { return !mark || (mark->isWanted = true, mark->isReached); }

CUresult cuEventCreate(CUevent *event, unsigned) {
  IN_CONTEXT;
  return events[*event = ++handles] = {current()}, CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  IN_CONTEXT;
  Event &e = eventOf(event);
  REQUIRE(e.ordinal == streamOf(stream).ordinal, INVALID_HANDLE);
  return push(stream, {nullptr, nullptr, e.latest = std::make_shared<Mark>()});
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned flags) {
  IN_CONTEXT;
  REQUIRE(flags == 0, INVALID_VALUE);
  return push(stream, {nullptr, [mark = eventOf(event).latest] { return isReached(mark); }});
}

CUresult cuEventQuery(CUevent event) {
  IN_CONTEXT;
  return isReached(eventOf(event).latest) ? CUDA_SUCCESS : notReady(lock);
}

CUresult cuEventDestroy_v2(CUevent event) {
  IN_CONTEXT;
  return eventOf(event), events.erase(event), CUDA_SUCCESS;
}
