// The backend "hier", and the operators through which the Python package reaches it. So it needs no header of Python's.
#include <pthread.h>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include <span>

#include "backend.h"

namespace hier {
namespace {

// The list holds them only weakly, and a destructor takes its lock.
std::vector<Ref<Backend>> openBackends() {
  std::vector<Ref<Backend>> all;
  std::lock_guard lock(registry.mutex);
  for (auto &[_, weak] : registry.open) {
    if (auto backend = weak.lock()) all.push_back(std::move(backend));
  }
  return all;
}

// A backend that PyTorch has wrapped in its checks has the same name, and gets the group's.
Ref<Backend> backendOf(const Ref<ProcessGroup> &group) {
  for (c10::Device device : group->getDeviceTypes()) {
    auto backend = group->getBackend(device.type());
    if (auto ours = c10::dynamic_intrusive_pointer_cast<Backend>(backend)) return ours;
    if (backend->getBackendName() != "hier") continue;
    for (auto &open : openBackends()) {
      if (open->getBackendOptions() == backend->getBackendOptions()) return open;
    }
  }
  return nullptr;
}

// makeBackend leaves a backend in a group, from which Python takes it.
void makeBackend(const Ref<ProcessGroup> &carrier, int64_t number, int64_t timeout) {
  carrier->setBackend(at::kCPU, ProcessGroup::CUSTOM, Backend::make(number, carrier->getRank(), carrier->getSize(), milliseconds(timeout)));
}

// waits lists pairs of a group and a wait: its collective in progress or, below 0, a message that a thread waits for.
std::vector<int64_t> waits() {
  std::vector<int64_t> pairs;
  std::scoped_lock lock(registry.mutex, awaited.mutex);
  for (auto &[number, _] : registry.open) {
    if (int64_t current = hierCurrent(number)) pairs.insert(pairs.end(), {number, current});
  }
  for (auto [number, message] : awaited.messages) pairs.insert(pairs.end(), {number, -message});
  return pairs;
}

// The dispatcher would pass a backend a copy of a lazily negated or conjugated view, which then never gets its result.
// Hier stages such views itself. Any other backend gets copies as before.
template <c10::DispatchKey key> void passLazyViews(const c10::OperatorHandle &op, c10::DispatchKeySet keys, torch::jit::Stack *stack) {
  auto arguments = std::span(*stack).last(op.schema().arguments().size());
  bool isOurs = std::ranges::any_of(arguments, [](auto &a) {
    return a.isCustomClass() && a.type() == c10::getCustomClassType<Ref<ProcessGroup>>() && backendOf(a.template toCustomClass<ProcessGroup>());
  });
  auto resolved = [](const Tensor &tensor) { return tensor.key_set().has(key) ? tensor.clone() : tensor; };
  for (c10::IValue &argument : arguments) {
    if (!isOurs && argument.isTensor()) argument = resolved(argument.toTensor());
    if (isOurs || !argument.isTensorList()) continue;
    Tensors tensors = argument.toTensorVector();
    std::ranges::transform(tensors, tensors.begin(), resolved);
    argument = tensors;
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
}

template <c10::DispatchKey key> void passLazyViewsIn(torch::Library &library) {
  for (auto *name : {"allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "_allgather_base_", "allgather_into_tensor_coalesced_", "reduce_scatter_",
                     "_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_", "scatter_", "alltoall_", "alltoall_base_", "recv_", "recv_any_source_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&passLazyViews<key>>());
  }
}

// By now Python has ended, so only the library's side of each group can be closed.
void closeAll() {
  if (isForked) return;
  std::lock_guard lock(registry.mutex);
  for (auto &[number, _] : registry.open) hierClose(number);
}

} // namespace

TORCH_LIBRARY(hiercoll, library) {
  pthread_atfork(nullptr, nullptr, [] { isForked = true; });
  std::atexit(closeAll);
  library.def("make_backend", &makeBackend);
  library.def("waits", &waits);
  library.def("handled_interrupts", [] { return int64_t(handledInterrupts); });
  library.def("number_of", [](const Ref<ProcessGroup> &group) { return backendOf(group) ? backendOf(group)->number() : 0; });
  library.def("drain", [](int64_t number) { // it returns the group's name, for errors
    for (auto &backend : openBackends()) {
      if (backend->number() == number) return backend->drain(), backend->name();
    }
    return std::string();
  });
  library.def("open_groups", [] {
    std::vector<int64_t> numbers;
    for (auto &backend : openBackends()) numbers.push_back(backend->number());
    return numbers;
  });
  library.def("before_exit", [] {
    if (!isForked) std::ranges::for_each(openBackends(), &Backend::beforeExit);
  });
}

TORCH_LIBRARY_IMPL(c10d, Conjugate, library) { passLazyViewsIn<c10::DispatchKey::Conjugate>(library); }
TORCH_LIBRARY_IMPL(c10d, Negative, library) { passLazyViewsIn<c10::DispatchKey::Negative>(library); }

} // namespace hier
