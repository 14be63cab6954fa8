// A device of PyTorch's, named "standin", over the stand-in for libcuda. Its tensors lie in managed memory, and its streams and events are the driver's.
// An operator waits for the current stream, and for no other, and then runs on the CPU. So without a needed wait it sees stale values.
#include <ATen/EmptyTensor.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/native/CPUFallback.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <c10/core/CPUAllocator.h>
#include <torch/library.h>

#include <map>
#include <set>

extern "C" {
int cuInit(unsigned), cuDeviceGet(int *, int), cuDevicePrimaryCtxRetain(void **, int), cuCtxPushCurrent_v2(void *), cuCtxPopCurrent_v2(void **), cuCtxSynchronize();
int cuMemAllocManaged(char **, size_t, unsigned), cuMemcpyAsync(void *, void *, size_t, int64_t);
int cuStreamCreate(int64_t *, unsigned), cuStreamSynchronize(int64_t), cuStreamWaitEvent(int64_t, void *, unsigned);
int cuEventCreate(void **, unsigned), cuEventRecord(void *, int64_t), cuEventQuery(void *), cuEventDestroy_v2(void *);
}

namespace {

using at::Tensor;
constexpr auto kind = c10::DeviceType::PrivateUse1;
constexpr size_t arenaBytes = 1 << 30, alignment = 512;
constexpr int notReady = 600, attachGlobal = 1, nonBlocking = 1;

void *context;
c10::DeviceIndex ordinal;
thread_local c10::DeviceIndex currentDevice = -1;
thread_local int64_t currentStream;
std::mutex &mutex = *new std::mutex;
std::set<int64_t> &pooled = *new std::set<int64_t>; // the streams that hier has taken
std::string ignoredWaits;                           // "hier" or "program": whose streams wait for no event

// call reports whether the work is done.
template <typename Function, typename... Arguments> bool call(Function function, Arguments... arguments) {
  void *popped;
  cuCtxPushCurrent_v2(context);
  int code = function(arguments...);
  cuCtxPopCurrent_v2(&popped);
  TORCH_CHECK(code == 0 || code == notReady, "the driver has failed with error ", code);
  return code == 0;
}

// Like RMM's, it gives a freed block at once to the stream that had it, and ignores record_stream.
struct Allocator : c10::Allocator {
  using Class = std::pair<size_t, int64_t>;
  struct Block {
    char *start;
    Class fits;
  };
  static inline auto &unused = *new std::map<Class, std::vector<char *>>;
  static inline char *next, *end;

  c10::DataPtr allocate(size_t bytes) override {
    std::lock_guard lock(mutex);
    auto *block = new Block{next, {(bytes / alignment + 1) * alignment, currentStream}};
    if (auto &list = unused[block->fits]; !list.empty()) block->start = list.back(), list.pop_back();
    else TORCH_CHECK((next += block->fits.first) <= end, "the arena is full");
    return {block->start, block, release, {kind, currentDevice < 0 ? ordinal : currentDevice}};
  }

  static void release(void *owner) {
    std::unique_ptr<Block> block(static_cast<Block *>(owner));
    std::lock_guard lock(mutex);
    unused[block->fits].push_back(block->start);
  }

  void copy_data(void *to, const void *from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

struct Guard : c10::impl::DeviceGuardImplInterface {
  static c10::Stream streamOf(c10::Device device, int64_t handle) { return c10::Stream(c10::Stream::UNSAFE, device, handle); }

  c10::DeviceType type() const override { return kind; }
  c10::DeviceIndex deviceCount() const noexcept override { return 4; }
  c10::Device getDevice() const override { return {kind, currentDevice < 0 ? ordinal : currentDevice}; }
  void setDevice(c10::Device device) const override { currentDevice = device.index(); }
  void uncheckedSetDevice(c10::Device device) const noexcept override { currentDevice = device.index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    c10::Device previous = getDevice();
    return setDevice(device), previous;
  }
  void synchronizeDevice(c10::DeviceIndex) const override { call(cuCtxSynchronize); }

  c10::Stream getStream(c10::Device device) const override { return streamOf(device, currentStream); }
  c10::Stream getDefaultStream(c10::Device device) const override { return streamOf(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override { return streamOf(stream.device(), std::exchange(currentStream, stream.id())); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    int64_t handle;
    return call(cuStreamCreate, &handle, nonBlocking), streamOf(device.has_index() ? device : getDevice(), handle);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool isHighPriority) const override {
    c10::Stream stream = getNewStream(device, 0);
    if (std::lock_guard lock(mutex); isHighPriority) pooled.insert(stream.id());
    return stream;
  }
  void synchronizeStream(const c10::Stream &stream) const override { call(cuStreamSynchronize, stream.id()); }

  void record(void **event, const c10::Stream &stream, c10::DeviceIndex, c10::EventFlag) const override {
    if (!*event) call(cuEventCreate, event, 0);
    call(cuEventRecord, *event, stream.id());
  }
  void block(void *event, const c10::Stream &stream) const override {
    if (std::lock_guard lock(mutex); !event || ignoredWaits == (pooled.contains(stream.id()) ? "hier" : "program")) return;
    call(cuStreamWaitEvent, stream.id(), event, 0);
  }
  bool queryEvent(void *event) const override { return !event || call(cuEventQuery, event); }
  void synchronizeEvent(void *event) const override {
    int64_t waiter = getNewStream(getDevice(), 0).id();
    if (event) call(cuStreamWaitEvent, waiter, event, 0), call(cuStreamSynchronize, waiter);
  }
  void destroyEvent(void *event, c10::DeviceIndex) const noexcept override {
    if (event) call(cuEventDestroy_v2, event);
  }
};

void resize(const c10::Storage &storage, size_t bytes) {
  c10::DataPtr fresh = allocator.allocate(bytes);
  if (size_t kept = std::min(bytes, storage.nbytes())) call(cuStreamSynchronize, currentStream), memcpy(fresh.get(), storage.data(), kept);
  storage.set_data_ptr_noswap(std::move(fresh));
  storage.set_nbytes(bytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return true; }
  bool isPinnedPtr(const void *) const override { return true; }
  at::Allocator *getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage &storage, size_t bytes) const override { resize(storage, bytes); }
};

template <typename T> using Maybe = std::optional<T>;
constexpr c10::DispatchKeySet keys(c10::DispatchKey::PrivateUse1);

Tensor empty(at::IntArrayRef shape, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool>, Maybe<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(shape, &allocator, keys, c10::dtype_or_default(type), format);
}

Tensor emptyStrided(at::IntArrayRef shape, at::IntArrayRef strides, Maybe<at::ScalarType> type, Maybe<at::Layout>, Maybe<at::Device> device, Maybe<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(shape, strides, &allocator, keys, c10::dtype_or_default(type));
}

const Tensor &reshape(const Tensor &tensor, at::IntArrayRef shape, Maybe<at::MemoryFormat>) {
  if (tensor.sizes() == shape) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  if (size_t bytes = tensor.nbytes() + tensor.storage_offset() * tensor.itemsize(); bytes > tensor.storage().nbytes()) resize(tensor.storage(), bytes);
  return tensor;
}

Tensor &setStorage(Tensor &tensor, c10::Storage storage, int64_t offset, at::IntArrayRef shape, at::IntArrayRef strides) {
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(std::move(storage));
  strides.empty() ? tensor.unsafeGetTensorImpl()->set_sizes_contiguous(shape) : tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape, strides);
  tensor.unsafeGetTensorImpl()->set_storage_offset(offset);
  return tensor;
}

Tensor copyFrom(const Tensor &source, const Tensor &target, bool) {
  auto onCPU = [](const Tensor &t) { return t.is_cpu() ? t : at::from_blob(t.data_ptr(), t.sizes(), t.strides(), t.options().device(at::kCPU)); };
  call(cuStreamSynchronize, currentStream);
  onCPU(target).copy_(onCPU(source));
  return target;
}

void onCPU(const c10::OperatorHandle &op, torch::jit::Stack *stack) { at::native::cpu_fallback(op, stack); }

} // namespace

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

TORCH_LIBRARY(standin, library) {
  library.def("open", [](int64_t index) {
    int device;
    TORCH_CHECK(cuInit(0) == 0 && cuDeviceGet(&device, ordinal = index) == 0 && cuDevicePrimaryCtxRetain(&context, device) == 0);
    call(cuMemAllocManaged, &Allocator::next, arenaBytes, attachGlobal);
    Allocator::end = Allocator::next + arenaBytes;
    c10::SetAllocator(kind, &allocator);
    at::RegisterPrivateUse1HooksInterface(new Hooks);
  });
  library.def("queue_copy", [](const Tensor &target, const Tensor &source) { call(cuMemcpyAsync, target.data_ptr(), source.data_ptr(), source.nbytes(), currentStream); });
  library.def("ignore_waits", [](std::string whose) { ignoredWaits = whose; });
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", emptyStrided);
  library.impl("resize_", reshape);
  library.impl("set_.source_Storage", static_cast<Tensor &(*)(Tensor &, c10::Storage)>(at::native::set_));
  library.impl("set_.source_Storage_storage_offset", setStorage);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("view", at::native::view);
  library.impl("view_as_real", at::native::view_as_real);
  library.impl("_reshape_alias", at::native::_reshape_alias);
  library.impl("_has_compatible_shallow_copy_type", [](const Tensor &, const Tensor &) { return true; });
  library.impl("record_stream", [](Tensor &, c10::Stream) {});
  library.impl("_copy_from", copyFrom);
  library.impl("_copy_from_and_resize", [](const Tensor &source, const Tensor &target) { return copyFrom(source, reshape(target, source.sizes(), {}), false); });
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&onCPU>()); }
