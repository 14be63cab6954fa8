// Calls on CUDA tensors, ordered on streams as NCCL's are. A blocking call is queued on the caller's stream, and any other on one of the group's:
//
//	caller's stream   ── ready ───────────────────────────────── Work.wait ──▶
//	                        └─▶ copies in, collective, copies out ─┘
//	group's stream                                               end
#pragma once

#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <thread>

#include "group.h"

namespace hier {

inline c10::Stream currentStream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStream(device); }
inline c10::Stream newStream(c10::Device device) { return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, true); }

// OnStream is a call's place among the streams.
struct OnStream {
  OnStream(c10::Device device, std::optional<c10::Stream> own) : caller(currentStream(device)), stream(own.value_or(caller)) {
    if (stream == caller) return;
    c10::Event ready(device.type());
    ready.record(caller);
    ready.block(stream);
  }

  // join has the current stream wait for the call. As in NCCL, the host waits too if it has a timeout.
  void join(milliseconds timeout) const {
    auto deadline = std::chrono::steady_clock::now() + (isLimit(timeout) ? timeout : milliseconds());
    for (end->block(currentStream(stream.device())); isLimit(timeout) && !end->query(); std::this_thread::sleep_for(std::chrono::microseconds(100))) {
      if (std::chrono::steady_clock::now() > deadline) raiseTimeout("call", timeout);
    }
  }

  Ref<c10::ivalue::Future> newFuture() const { return c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{stream.device()}); }

  c10::Stream caller, stream;
  std::shared_ptr<c10::Event> end = std::make_shared<c10::Event>(stream.device_type());
};

// Held keeps the memory of the calls that a GPU has yet to finish. An allocator need not know of their streams.
class Held {
public:
  void add(const OnStream &place, Batch &&batch) {
    std::list<Entry> ended; // they are freed outside the lock
    std::lock_guard lock(mutex);
    while (!entries.empty() && entries.front().end->query()) ended.splice(ended.end(), entries, entries.begin());
    entries.push_back({place.end, std::move(batch)});
  }

  // release follows a join. The stream that made the call, to which its memory goes back, may now be behind it.
  void release(const OnStream &place) {
    if (currentStream(place.stream.device()) != place.caller) return;
    std::list<Entry> ended;
    std::lock_guard lock(mutex);
    if (auto found = std::ranges::find(entries, place.end, &Entry::end); found != entries.end()) ended.splice(ended.end(), entries, found);
  }

  void clear() {
    std::list<Entry> ended;
    std::unique_lock lock(mutex);
    ended.swap(entries);
    lock.unlock();
    for (Entry &entry : ended) attempt([&] { entry.end->synchronize(); });
  }

private:
  struct Entry {
    std::shared_ptr<c10::Event> end;
    Batch batch;
  };
  std::mutex mutex;
  std::list<Entry> entries;
};

// GPU is the one that a rank uses in a group. Its first call chooses it.
struct GPU {
  void choose(c10::Device given) {
    std::lock_guard lock(mutex);
    if (!device) device = given;
    TORCH_CHECK_VALUE(*device == given, "hier: this rank uses ", *device, " in this process group, and the tensor is on ", given,
                      ": move it, or make a group for that GPU with new_group");
  }

  std::optional<c10::Device> chosen() {
    std::lock_guard lock(mutex);
    return device;
  }

  // streamFor gives the collectives a stream, and each direction to each peer, so that a slow peer holds up no other's messages.
  c10::Stream streamFor(int64_t peer = -1, bool sends = false) {
    std::lock_guard lock(mutex);
    auto found = streams.find({peer, sends});
    return found != streams.end() ? found->second : streams.emplace(std::pair(peer, sends), newStream(*device)).first->second;
  }

  Held held;
  std::shared_ptr<c10::Event> lastCollective; // only the thread whose turn it is uses it

private:
  std::mutex mutex;
  std::optional<c10::Device> device;
  std::map<std::pair<int64_t, bool>, c10::Stream> streams;
};

// A GPUWork is settled once its call is queued, which the constructor does. It is completed once the GPU is done.
class GPUWork : public Work {
public:
  GPUWork(Batch &&batch, c10d::OpType type, bool inBackground, std::shared_ptr<Group> owner, std::shared_ptr<GPU> on)
      : Work(batch, type), group(std::move(owner)), gpu(std::move(on)), place(*batch.device, inBackground ? std::optional(gpu->streamFor()) : std::nullopt) {
    c10::StreamGuard guard(place.stream);
    // Nothing in a graph may depend on an event from outside it, or ask about one.
    bool isCaptured = hierIsCapturing(group->number, batch.device->index(), handleOf(place.stream));
    if (gpu->lastCollective && !isCaptured) gpu->lastCollective->block(place.stream);
    std::exception_ptr outcome = attempt([&] { group->run(batch, &place.stream); });
    place.end->record(place.stream);
    if (isCaptured) {
      captured = std::move(batch);
    } else if (gpu->lastCollective = place.end; inBackground) {
      gpu->held.add(place, std::move(batch));
    }
    settle(outcome);
    if (inBackground) getFuture(); // now, so that it waits for this call and for no later one
    else this->outcome();
  }

  bool isCompleted() override { return error || place.end->query(); }
  bool isSuccess() const override { return !error && place.end->query() && !hierFailure(group->number, nullptr); }

  bool wait(milliseconds timeout) override {
    noteCall();
    place.join(error ? kNoTimeout : timeout);
    gpu->held.release(place);
    if (outcome(); hierFailure(group->number, nullptr)) group->raiseFailure(); // the call may have been abandoned since
    return true;
  }

private:
  Ref<c10::ivalue::Future> newFuture() override { return place.newFuture(); }

  void complete(c10::ivalue::Future &promised) override {
    c10::StreamGuard guard(place.stream);
    Work::complete(promised);
  }

  const std::shared_ptr<Group> group;
  const std::shared_ptr<GPU> gpu;
  const OnStream place;
  std::optional<Batch> captured;
};

} // namespace hier
