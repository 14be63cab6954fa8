// The backend that PyTorch's dispatcher calls. It overrides the names of PyTorch 2.10, to which later versions forward.
#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "collectives.h"
#include "message.h"
#include "queue.h"

namespace hier {

using namespace c10d;

class Backend;

// The backends that are open. The registry is never destroyed, since threads may outlive the end of main.
struct Registry {
  std::mutex mutex;
  std::map<hier_group, c10::weak_intrusive_ptr<Backend>> open;
};
inline Registry &registry = *new Registry;

class Backend : public c10d::Backend {
public:
  static Ref<Backend> make(hier_group number, int rank, int size, milliseconds timeout) {
    auto backend = c10::make_intrusive<Backend>(number, rank, size, timeout);
    std::lock_guard lock(registry.mutex);
    registry.open.emplace(number, backend);
    return backend;
  }

  Backend(hier_group number, int rank, int size, milliseconds timeout)
      : c10d::Backend(rank, size), group(new Group{number, size, ""}), queue(std::make_shared<Queue>(group)), options(c10::make_intrusive<Options>("hier", timeout)) {}

  ~Backend() override {
    if (isForked) new std::shared_ptr(queue); // its threads are the parent's, and would be waited for
    else close();
  }

  const std::string getBackendName() const override { return "hier"; }
  Ref<Options> getBackendOptions() override { return options; }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override { return submitted; }
  bool supportsShrinking() const override { return true; }

  void setTimeout(milliseconds timeout) override {
    TORCH_CHECK_VALUE(timeout.count() > 0, "hier: ", timeout.count(), " ms is not a timeout: give a positive one");
    refuseFork();
    hierSetTimeout(group->number, microsecondsOf(options->timeout = timeout));
  }

  Ref<c10d::Work> allreduce(Tensors &tensors, const AllreduceOptions &o) override {
    return submit("hier:all_reduce", OpType::ALLREDUCE, o, [&](Batch &b) { theOne(tensors), hier::allreduce(b, tensors, o.reduceOp); });
  }

  Ref<c10d::Work> allreduce_sparse(Tensors &tensors, const AllreduceOptions &o) override { return allreduce(tensors, o); }

  Ref<c10d::Work> allreduce_coalesced(Tensors &tensors, const AllreduceCoalescedOptions &o) override {
    return submit("hier:all_reduce", OpType::COALESCED, o, [&](Batch &b) { hier::allreduce(b, tensors, o.reduceOp); });
  }

  Ref<c10d::Work> reduce(Tensors &tensors, const ReduceOptions &o) override {
    return submit("hier:reduce", OpType::REDUCE, o, [&](Batch &b) { hier::reduce(b, theOne(tensors), o.reduceOp, o.rootRank); });
  }

  Ref<c10d::Work> broadcast(Tensors &tensors, const BroadcastOptions &o) override {
    return submit("hier:broadcast", OpType::BROADCAST, o, [&](Batch &b) { hier::broadcast(b, theOne(tensors), o.rootRank); });
  }

  Ref<c10d::Work> allgather(std::vector<Tensors> &outputs, Tensors &inputs, const AllgatherOptions &o) override {
    return submit("hier:all_gather", OpType::ALLGATHER, o, [&](Batch &b) { hier::allgather(b, theOne(outputs), theOne(inputs)); });
  }

  Ref<c10d::Work> allgather_coalesced(std::vector<Tensors> &outputs, Tensors &inputs, const AllgatherOptions &o) override {
    return submit("hier:all_gather", OpType::ALLGATHER_COALESCED, o, [&](Batch &b) { allgatherCoalesced(b, outputs, inputs); });
  }

  Ref<c10d::Work> _allgather_base(Tensor &output, Tensor &input, const AllgatherOptions &o) override {
    return submit("hier:all_gather", OpType::_ALLGATHER_BASE, o, [&](Batch &b) { gatherInto(b, HIER_ALLGATHER, output, input); });
  }

  Ref<c10d::Work> allgather_into_tensor_coalesced(Tensors &outputs, Tensors &inputs, const AllgatherOptions &o) override {
    return submit("hier:all_gather", OpType::COALESCED, o, [&](Batch &b) {
      for (size_t i = 0; i < std::max(outputs.size(), inputs.size()); i++) gatherInto(b, HIER_ALLGATHER, outputs.at(i), inputs.at(i));
    });
  }

  Ref<c10d::Work> reduce_scatter(Tensors &outputs, std::vector<Tensors> &inputs, const ReduceScatterOptions &o) override {
    return submit("hier:reduce_scatter", OpType::REDUCE_SCATTER, o, [&](Batch &b) { reduceScatter(b, theOne(outputs), theOne(inputs), o.reduceOp); });
  }

  Ref<c10d::Work> _reduce_scatter_base(Tensor &output, Tensor &input, const ReduceScatterOptions &o) override {
    return submit("hier:reduce_scatter", OpType::_REDUCE_SCATTER_BASE, o, [&](Batch &b) { reduceScatterFrom(b, output, input, o.reduceOp); });
  }

  Ref<c10d::Work> reduce_scatter_tensor_coalesced(Tensors &outputs, Tensors &inputs, const ReduceScatterOptions &o) override {
    return submit("hier:reduce_scatter", OpType::COALESCED, o, [&](Batch &b) {
      for (size_t i = 0; i < std::max(outputs.size(), inputs.size()); i++) reduceScatterFrom(b, outputs.at(i), inputs.at(i), o.reduceOp);
    });
  }

  Ref<c10d::Work> gather(std::vector<Tensors> &outputs, Tensors &inputs, const GatherOptions &o) override {
    return submit("hier:gather", OpType::GATHER, o, [&](Batch &b) { hier::gather(b, outputs.empty() ? Tensors() : outputs[0], theOne(inputs), o.rootRank); });
  }

  // It overrides a method only from PyTorch 2.14 on.
  virtual Ref<c10d::Work> gather_into_tensor(Tensor &output, Tensor &input, const GatherOptions &o) {
    return submit("hier:gather", OpType::GATHER, o, [&](Batch &b) {
      rank_ == o.rootRank ? gatherInto(b, HIER_GATHER, output, input, o.rootRank) : hier::gather(b, {}, input, o.rootRank);
    });
  }

  Ref<c10d::Work> scatter(Tensors &outputs, std::vector<Tensors> &inputs, const ScatterOptions &o) override {
    return submit("hier:scatter", OpType::SCATTER, o, [&](Batch &b) { hier::scatter(b, theOne(outputs), inputs.empty() ? Tensors() : inputs[0], o.rootRank); });
  }

  Ref<c10d::Work> alltoall_base(Tensor &output, Tensor &input, std::vector<int64_t> &got, std::vector<int64_t> &given, const AllToAllOptions &o) override {
    return submit("hier:all_to_all", OpType::ALLTOALL_BASE, o, [&](Batch &b) { alltoallSingle(b, output, input, got, given); });
  }

  Ref<c10d::Work> alltoall(Tensors &outputs, Tensors &inputs, const AllToAllOptions &o) override {
    return submit("hier:all_to_all", OpType::ALLTOALL, o, [&](Batch &b) { hier::alltoall(b, outputs, inputs); });
  }

  // Once the group has used a GPU, a barrier first waits for the current stream, as in NCCL.
  Ref<c10d::Work> barrier(const BarrierOptions &o) override {
    return submit("hier:barrier", OpType::BARRIER, o, [&](Batch &b) { b.device = gpu->chosen(), b.calls.push_back(callOf(HIER_BARRIER)); });
  }

  // Every barrier is monitored: at its timeout, all ranks that have come name those that have not.
  void monitoredBarrier(const BarrierOptions &o, bool) override { barrier(o)->wait(); }

  Ref<c10d::Work> send(Tensors &tensors, int to, int tag) override { return message("hier:send", true, theOne(tensors), to, tag); }
  Ref<c10d::Work> recv(Tensors &tensors, int from, int tag) override { return message("hier:recv", false, theOne(tensors), from, tag); }
  Ref<c10d::Work> recvAnysource(Tensors &tensors, int tag) override { return message("hier:recvAnySource", false, theOne(tensors), {}, tag); }

  // No call waits for the end of coalescing, since none needs another in order to begin.
  void startCoalescing() override { coalesced = c10::make_intrusive<JointWork>(); }
  Ref<c10d::Work> endCoalescing() override { return std::exchange(coalesced, nullptr); }

  // PyTorch destroys this backend afterwards.
  Ref<c10d::Backend> shrink(const std::vector<int64_t> &excluded, int flags, const Ref<Options> &) override {
    constexpr int shrinkAbort = 1;
    if (name(); flags == shrinkAbort) group->abort("the process group is being shrunk");
    drain();
    std::vector<int64_t> kept;
    for (int64_t rank = 0; rank < size_; rank++) {
      if (!std::ranges::count(excluded, rank)) kept.push_back(rank);
    }
    auto next = make(hierShrink(group->number, kept.size(), kept.data()), std::ranges::find(kept, rank_) - kept.begin(), kept.size(), options->timeout);
    while (!hierJoined(next->group->number, 1000)) {}
    if (next->group->name = group->name; hierFailure(next->group->number, nullptr)) next->group->raiseFailure();
    return next;
  }

  void abort() override {
    refuseFork();
    group->abort("the process group was aborted");
    close();
  }

  void shutdown() override {
    if (!isForked) drain(), close();
  }

  void drain() { queue->inTurn([] {}); }

  // beforeExit comes while Python can still run callbacks. An idle group stays open, for the handlers that atexit has yet to run.
  void beforeExit() {
    if (!queue->becomesIdle(milliseconds(500)) || group->watchers > 0) close(), drain();
    while (group->watchers > 0) std::this_thread::sleep_for(milliseconds(1));
    // Calls on a GPU may lie behind long kernels. But closing would wait for them even if their peers never come.
    for (int left = 5000; left > 0 && hierCurrent(group->number); left--) std::this_thread::sleep_for(milliseconds(1));
    if (hierCurrent(group->number)) group->abort("the process is exiting with calls queued on a GPU: call destroy_process_group first");
  }

  hier_group number() const { return group->number; }
  std::string name() { return begin(""), group->name; }

private:
  static hier_call callOf(hier_kind kind) { return {kind, 0, 0, 0, nullptr, 0, nullptr, 0, nullptr}; }

  void close() {
    if (isClosed.exchange(true)) return;
    hierClose(group->number);
    queue->close();
    messages.reap();
    gpu->held.clear();
    std::lock_guard lock(registry.mutex);
    registry.open.erase(group->number);
  }

  // begin names the group at its first call, since PyTorch does so only after making it.
  Batch begin(const char *name) {
    noteCall();
    std::call_once(naming, [&] {
      group->name = getGroupUid() + (getGroupDesc() == "undefined" ? "" : " (" + getGroupDesc() + ")");
      hierRename(group->number, group->name.data());
    });
    return {name, rank_, size_};
  }

  template <typename Options, typename Add> Ref<c10d::Work> submit(const char *name, OpType type, const Options &o, Add add) {
    Batch batch = begin(name);
    submitted++;
    if (o.timeout.count() >= 0) batch.microseconds = std::max<int64_t>(1, microsecondsOf(o.timeout)); // a negative one is unset, or has overflowed
    try {
      if (add(batch); batch.device && !batch.device->is_cpu()) gpu->choose(*batch.device);
    } catch (std::exception &) { // if the other ranks do make this call, they fail at once
      Batch refusal = begin(name);
      refusal.calls.push_back(callOf(HIER_REFUSED));
      attempt([&] { queue->submit(std::move(refusal), type, true); });
      throw;
    }
    if (!batch.device || batch.device->is_cpu()) return noted(queue->submit(std::move(batch), type, o.asyncOp));
    Ref<GPUWork> work;
    queue->inTurn([&] { work = c10::make_intrusive<GPUWork>(std::move(batch), type, o.asyncOp, group, gpu); });
    return noted(work);
  }

  Ref<c10d::Work> message(const char *name, bool sends, const Tensor &tensor, std::optional<int> peer, int tag) {
    Batch batch = begin(name);
    TORCH_CHECK_VALUE(!peer || (0 <= *peer && *peer < size_), "hier: ", peer.value_or(0), " is not a rank of this group: use 0 to ", size_ - 1);
    TORCH_CHECK_VALUE(tag >= 0, "hier: ", tag, " is not a tag: use 0 to ", INT32_MAX);
    Tensor buffer = sends ? batch.input(tensor) : batch.output(tensor);
    if (batch.results = {tensor}; !tensor.is_cpu()) {
      TORCH_CHECK_NOT_IMPLEMENTED(peer, "hier cannot receive a CUDA tensor from any rank: give src");
      gpu->choose(tensor.device());
      TORCH_CHECK_NOT_IMPLEMENTED(!hierIsCapturing(group->number, tensor.device().index(), handleOf(currentStream(tensor.device()))),
                                  "hier: a CUDA graph cannot replay a send or a receive: make it outside the capture");
    }
    auto work = c10::make_intrusive<Message>(std::move(batch), buffer, sends, peer.value_or(-1), tag, group, gpu);
    messages.add(work);
    return noted(work);
  }

  Ref<c10d::Work> noted(Ref<c10d::Work> work) {
    if (coalesced) coalesced->parts.push_back(work);
    return work;
  }

  const std::shared_ptr<Group> group;
  const std::shared_ptr<Queue> queue;
  const std::shared_ptr<GPU> gpu = std::make_shared<GPU>();
  const Ref<Options> options;
  Pending messages;
  Ref<JointWork> coalesced;
  std::once_flag naming;
  std::atomic<uint64_t> submitted = 0;
  std::atomic<bool> isClosed = false;
};

} // namespace hier
