// Sends and receives. As on Gloo they begin at once: queued behind a collective, a message could deadlock with a rank that waits for it.
#pragma once

#include <set>

#include "gpu.h"

namespace hier {

// The messages that threads wait for, with their groups, so that Ctrl-C can end those waits.
struct Awaited {
  std::mutex mutex;
  std::multiset<std::pair<hier_group, int64_t>> messages;
};
inline Awaited &awaited = *new Awaited;

// A Message is settled by the first thread that sees it end. Any number may wait for it.
class Message : public Work {
public:
  // A receive from any rank has a negative peer.
  Message(Batch &&made, const Tensor &buffer, bool sends, int64_t to, int64_t tag, std::shared_ptr<Group> owner, std::shared_ptr<GPU> on)
      : Work(made, sends ? c10d::OpType::SEND : c10d::OpType::RECV), group(std::move(owner)), gpu(std::move(on)), batch(std::move(made)), peer(to) {
    if (!buffer.is_cpu()) place.emplace(buffer.device(), gpu->streamFor(to, sends));
    c10::OptionalStreamGuard guard(stream());
    batch->memory.push_back(buffer.storage());
    batch->runBefore(); // a receive too, since its message may not fill it
    number = hierStartMessage(group->number, sends, to, tag, movedAs(buffer), buffer.data_ptr(), buffer.nbytes(),
                              place ? buffer.device().index() : -1, place ? handleOf(place->stream) : 0);
  }

  bool endsWithin(int64_t microseconds) {
    if (isSettled) return true;
    refuseFork();
    if (hierAwaitMessage(group->number, number, microseconds) == HIER_UNDER_WAY) return false;
    std::lock_guard lock(settling); // which a callback may take again
    if (!isSettled) settle(attempt([&] { end(); }));
    return true;
  }

  bool isCompleted() override { return endsWithin(0) && (!place || error || place->end->query()); }
  bool isSuccess() const override { return const_cast<Message *>(this)->isCompleted() && !error; }
  int sourceRank() const override { return const_cast<Message *>(this)->endsWithin(0), peer; }

  bool wait(milliseconds timeout) override {
    noteCall();
    std::unique_lock lock(awaited.mutex);
    auto entry = awaited.messages.insert({group->number, number});
    lock.unlock();
    bool hasEnded = endsWithin(isLimit(timeout) ? microsecondsOf(timeout) : -1);
    lock.lock(), awaited.messages.erase(entry), lock.unlock();
    if (!hasEnded) raiseTimeout("message", timeout);
    if (place) place->join(timeout), gpu->held.release(*place);
    return outcome();
  }

  Ref<c10::ivalue::Future> getFuture() override {
    if (!isSettled && !hasWatcher.exchange(true)) {
      group->watchers++;
      std::thread([self = Ref<Message>::reclaim_copy(this), owner = group]() mutable { self->endsWithin(-1), self.reset(), owner->watchers--; }).detach();
    }
    return Work::getFuture();
  }

private:
  std::optional<c10::Stream> stream() const { return place ? std::optional(place->stream) : std::nullopt; }

  Ref<c10::ivalue::Future> newFuture() override { return place ? place->newFuture() : Work::newFuture(); }

  void complete(c10::ivalue::Future &promised) override {
    c10::OptionalStreamGuard guard(stream());
    Work::complete(promised);
  }

  void end() {
    c10::OptionalStreamGuard guard(stream());
    bool hasFailed = hierAwaitMessage(group->number, number, 0) == HIER_FAILED;
    peer = std::max<int64_t>(peer, hierForgetMessage(number));
    std::exception_ptr outcome = attempt([&] { hasFailed ? group->raiseFailure() : batch->runAfter(); });
    if (place) place->end->record(place->stream), gpu->held.add(*place, std::move(*batch));
    batch.reset();
    if (outcome) std::rethrow_exception(outcome);
  }

  const std::shared_ptr<Group> group;
  const std::shared_ptr<GPU> gpu;
  std::optional<Batch> batch; // until it has ended
  std::optional<OnStream> place;
  std::atomic<int64_t> peer;
  int64_t number;
  std::recursive_mutex settling;
  std::atomic<bool> hasWatcher = false;
};

// Pending holds a group's messages, and so their memory, until each is seen to have ended. A program may never wait for one.
class Pending {
public:
  void add(Ref<Message> message) {
    std::unique_lock lock(mutex);
    messages.push_back(std::move(message));
    if (messages.size() > 2 * left) lock.unlock(), reap(); // only when their number doubles, which keeps the cost low
  }

  void reap() {
    std::vector<Ref<Message>> taken;
    std::unique_lock lock(mutex);
    taken.swap(messages);
    lock.unlock();
    std::erase_if(taken, [](auto &message) { return message->endsWithin(0); });
    lock.lock();
    messages.insert(messages.end(), taken.begin(), taken.end());
    left = taken.size();
  }

private:
  std::mutex mutex;
  std::vector<Ref<Message>> messages;
  size_t left = 0;
};

} // namespace hier
