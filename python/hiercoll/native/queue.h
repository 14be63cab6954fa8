// Collectives on the CPU, in the one order of their group.
#pragma once

#include <deque>
#include <thread>

#include "group.h"

namespace hier {

class Queue;

class QueuedWork : public Work {
public:
  QueuedWork(Batch &&made, c10d::OpType type, std::shared_ptr<Queue> owner) : Work(made, type), batch(std::move(made)), queue(std::move(owner)) {}

  bool isCompleted() override { return hurry(), isSettled; }
  Ref<c10::ivalue::Future> getFuture() override { return hurry(), Work::getFuture(); }
  bool wait(milliseconds timeout) override;

private:
  friend Queue;

  void hurry();

  void run(const Group &group) {
    std::exception_ptr outcome = attempt([&] { group.run(*batch); });
    batch.reset();
    settle(outcome);
  }

  std::optional<Batch> batch;
  std::shared_ptr<Queue> queue;
  bool hasEnded = false; // with its callbacks; under the queue's lock
  uint64_t number = 0;   // among the calls in the background
};

// A Queue has one thread at a time run its calls: the worker, unless a thread that waits for one comes first. That saves a small call two wakings.
// So the worker leaves a small call alone for a moment, and dozes meanwhile, so that the next need not wake it.
class Queue : public std::enable_shared_from_this<Queue> {
public:
  explicit Queue(std::shared_ptr<Group> owner) : group(std::move(owner)) {}

  Ref<QueuedWork> submit(Batch &&batch, c10d::OpType type, bool inBackground) {
    auto work = c10::make_intrusive<QueuedWork>(std::move(batch), type, shared_from_this());
    std::unique_lock lock(mutex);
    if (runner == std::this_thread::get_id()) { // a future's callback may wait for the call that it makes
      lock.unlock(), work->run(*group), work->hasEnded = true;
      if (!inBackground) work->outcome();
      return work;
    }
    pending.push_back(work);
    if (inBackground && !isClosed) {
      if (!std::exchange(hasWorker, true)) std::thread([self = shared_from_this()] { self->serve(); }).detach();
      work->number = ++submitted;
      bool isSmall = std::ranges::all_of(work->batch->calls, [](auto &call) { return call.dst_bytes + call.src_bytes <= smallBytes; });
      if (!isSmall) due = submitted;
      if (!isSmall || !isDozing) lock.unlock(), hasWork.notify_one();
    } else {
      runUntil(lock, [&] { return work->hasEnded; });
      lock.unlock(), work->outcome();
    }
    return work;
  }

  // inTurn runs body after the calls made so far, and before any other.
  template <typename Body> void inTurn(Body body) {
    std::unique_lock lock(mutex);
    if (runner == std::this_thread::get_id()) return lock.unlock(), body();
    runUntil(lock, [&] { return isIdle(); });
    runner = std::this_thread::get_id();
    lock.unlock();
    std::exception_ptr error = attempt(body);
    lock.lock();
    runner = {};
    moved.notify_all();
    if (!pending.empty()) hasWork.notify_one();
    if (error) std::rethrow_exception(error);
  }

  void await(QueuedWork &work, milliseconds timeout) {
    std::unique_lock lock(mutex);
    auto hasEnded = [&] { return work.hasEnded; };
    if (runner == std::this_thread::get_id()) {
      TORCH_CHECK_WITH(DistBackendError, work.isSettled, "hier: a future's callback cannot wait for a later call on its group, which runs only ",
                       "once the callback has returned: attach the callback to the later call");
    } else if (!isLimit(timeout)) {
      runUntil(lock, hasEnded);
    } else if (!moved.wait_for(lock, timeout, hasEnded)) {
      raiseTimeout("call", timeout);
    }
  }

  // hurry has the worker begin a call for which no thread may come.
  void hurry(QueuedWork &work) {
    std::unique_lock lock(mutex);
    if (due < work.number) due = work.number, lock.unlock(), hasWork.notify_one();
  }

  bool becomesIdle(milliseconds limit) {
    std::unique_lock lock(mutex);
    return moved.wait_for(lock, limit, [&] { return isIdle(); });
  }

  // close lets the worker end. Nobody joins it, since it may need the GIL to let go of a tensor.
  void close() {
    std::lock_guard lock(mutex);
    isClosed = true;
    hasWork.notify_one();
  }

private:
  bool isIdle() const { return pending.empty() && runner == std::thread::id(); }
  bool canRun() const { return !pending.empty() && runner == std::thread::id(); }

  template <typename Condition> void runUntil(std::unique_lock<std::mutex> &lock, Condition isOver) {
    while (!isOver()) canRun() ? runFirst(lock) : moved.wait(lock);
    if (canRun()) hasWork.notify_one();
  }

  void runFirst(std::unique_lock<std::mutex> &lock) {
    Ref<QueuedWork> work = std::move(pending.front());
    pending.pop_front();
    runner = std::this_thread::get_id();
    lock.unlock();
    work->run(*group);
    lock.lock();
    work->hasEnded = true;
    moved.notify_all();
    lock.unlock(), work.reset(), lock.lock(); // that may free a tensor, which takes the GIL
    runner = {};
    moved.notify_all();
  }

  void serve() {
    pthread_setname_np(pthread_self(), "hier-work");
    std::unique_lock lock(mutex);
    for (uint64_t seen = 0; !isClosed || !isIdle();) {
      if (canRun() && (isClosed || pending.front()->number <= due)) {
        runFirst(lock);
      } else if (isClosed || seen == submitted) {
        (isClosed ? moved : hasWork).wait(lock);
      } else {
        seen = submitted, isDozing = true;
        hasWork.wait_for(lock, doze);
        due = std::max(due, seen), isDozing = false;
      }
    }
  }

  static constexpr int64_t smallBytes = 64 << 10;
  static constexpr std::chrono::microseconds doze{200};

  const std::shared_ptr<Group> group;
  std::mutex mutex;
  std::condition_variable hasWork, moved;
  std::deque<Ref<QueuedWork>> pending;
  std::thread::id runner;
  uint64_t submitted = 0, due = 0; // the worker may run the calls up to that number
  bool hasWorker = false, isDozing = false, isClosed = false;
};

inline bool QueuedWork::wait(milliseconds timeout) {
  noteCall();
  if (isLimit(timeout)) hurry();
  queue->await(*this, timeout);
  return outcome();
}

inline void QueuedWork::hurry() {
  if (!isSettled) refuseFork(), queue->hurry(*this);
}

} // namespace hier
