// Turns tensors into the library's calls.
#pragma once

#include <ATen/ATen.h>
#include <c10/core/InferenceMode.h>
#include <torch/csrc/distributed/c10d/Types.hpp>

#include <functional>
#include <list>
#include <map>

#include "../hiercoll.h"

namespace hier {

using at::Tensor;
using c10d::ReduceOp;
using Tensors = std::vector<Tensor>;

// The tests' device runs on a stand-in for NVIDIA's driver, since PyTorch without CUDA cannot fake that type.
inline bool isGPU(c10::Device device) {
  return device.is_cuda() || (device.is_privateuseone() && c10::get_privateuse1_backend() == "standin");
}

inline std::string nameOf(at::ScalarType type) { return "torch." + std::string(c10::getDtypeNames(type).first); }

// typeOf is the library's type, or -1 for one that it can only move as bytes.
inline int64_t typeOf(at::ScalarType type) {
  switch (type) {
    case at::kChar: return HIER_INT8;
    case at::kShort: return HIER_INT16;
    case at::kInt: return HIER_INT32;
    case at::kLong: return HIER_INT64;
    case at::kBool:
    case at::kByte: return HIER_UINT8;
    case at::kUInt16: return HIER_UINT16;
    case at::kUInt32: return HIER_UINT32;
    case at::kUInt64: return HIER_UINT64;
    case at::kHalf: return HIER_FLOAT16;
    case at::kBFloat16: return HIER_BFLOAT16;
    case at::kFloat: return HIER_FLOAT32;
    case at::kDouble: return HIER_FLOAT64;
    case at::kComplexFloat: return HIER_COMPLEX64;
    case at::kComplexDouble: return HIER_COMPLEX128;
    default: return -1;
  }
}

inline int64_t movedAs(const Tensor &tensor) { return typeOf(tensor.scalar_type()) < 0 ? int64_t(HIER_UINT8) : typeOf(tensor.scalar_type()); }

// opOf is the library's op, or -1 if it has none for the type.
inline int64_t opOf(const ReduceOp &op, at::ScalarType type) {
  bool isComplex = c10::isComplexType(type), isExact = !isComplex && !c10::isFloatingType(type);
  switch (typeOf(type) < 0 ? ReduceOp::UNUSED : op.op_) {
    case ReduceOp::SUM: return type == at::kBool ? HIER_MAX : HIER_SUM; // True + True is True
    case ReduceOp::PRODUCT: return HIER_PROD;
    case ReduceOp::AVG: return isExact ? -1 : HIER_AVG;
    case ReduceOp::MIN: return isComplex ? -1 : HIER_MIN;
    case ReduceOp::MAX: return isComplex ? -1 : HIER_MAX;
    case ReduceOp::BAND: return isExact ? HIER_AND : -1;
    case ReduceOp::BOR: return isExact ? HIER_OR : -1;
    case ReduceOp::BXOR: return isExact ? HIER_XOR : -1;
    default: return -1;
  }
}

inline const char *nameOf(const ReduceOp &op) {
  constexpr const char *names[] = {"SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM"};
  return op.op_ < std::size(names) ? names[op.op_] : "such op";
}

inline char *startOf(const Tensor &tensor) { return static_cast<char *>(tensor.data_ptr()); }

inline bool overlap(const Tensor &a, const Tensor &b) { return startOf(a) < startOf(b) + b.nbytes() && startOf(b) < startOf(a) + a.nbytes(); }

// copyInto writes as a collective does: whatever the two shapes, and to an expanded target only what fits its memory.
inline void copyInto(Tensor target, Tensor source) {
  Tensor whole = source = source.reshape(target.sizes());
  for (int64_t dim = 0; dim < target.dim(); dim++) {
    if (target.stride(dim) == 0 && target.size(dim) > 1) target = target.narrow(dim, 0, 1), source = source.narrow(dim, 0, 1);
  }
  auto bits = [](const Tensor &tensor) { return tensor.contiguous().view(-1).view(at::kByte); };
  TORCH_CHECK_VALUE(source.numel() == whole.numel() || bits(whole).equal(bits(source.expand_as(whole))),
                    "hier: the result has different values for elements that share a single memory location in the output, "
                    "as after expand(): call clone() on that tensor first");
  target.copy_(source);
}

// A Batch is the calls that make up one collective, and the copies before and after them.
struct Batch {
  const char *name; // as Gloo has it in the profiler
  int64_t rank, size;
  Tensors results = {};
  std::optional<c10::Device> device = {}; // of the program's tensors
  int64_t microseconds = 0;               // the timeout, or 0 for the group's

  c10::SmallVector<hier_call, 1> calls = {};
  std::list<std::vector<int64_t>> counts = {}; // that the calls point to
  // The program may give a tensor other data meanwhile, so the steps use aliases, and the calls' memory is held.
  c10::SmallVector<c10::Storage, 2> memory = {};
  // The steps before wait until the batch has its turn, since an earlier call may still write their sources. Those after run last first.
  std::vector<std::function<void()>> before = {}, after = {};
  // If set, body makes the calls itself, through its argument.
  std::function<void(const std::function<void(Batch &)> &run)> body = {};

  Batch another() const { return {name, rank, size, {}, device, microseconds}; }

  // accept sees every tensor of the program. It reports whether the tensor's memory is its values in order.
  bool accept(const Tensor &tensor) {
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.layout() == at::kStrided && (tensor.is_cpu() || isGPU(tensor.device())) && !tensor.is_quantized(),
                                "hier: this call takes dense tensors on the CPU or CUDA, not a ", tensor.layout(), " tensor of ",
                                nameOf(tensor.scalar_type()), " on ", tensor.device(), ": convert it with to_dense(), cpu() or dequantize()");
    TORCH_CHECK_NOT_IMPLEMENTED(tensor.numel() == 0 || (tensor.has_storage() && tensor.data_ptr()), "hier cannot use a tensor that has no memory of its own");
    TORCH_CHECK_VALUE(!device || *device == tensor.device(), "hier: the tensors of one ", name, " are on ", device.value_or(tensor.device()),
                      " and ", tensor.device(), ": move them to one device");
    device = tensor.device();
    return tensor.is_contiguous() && !tensor.is_conj() && !tensor.is_neg();
  }

  Tensor blank(const Tensor &like, at::IntArrayRef shape, std::optional<at::ScalarType> type = {}) {
    accept(like);
    return at::empty(shape, like.options().dtype(type.value_or(like.scalar_type())));
  }

  void pack(const Tensor &block, const Tensor &tensor) {
    accept(tensor);
    before.push_back([target = block.variable_data(), source = tensor.variable_data()] { copyInto(target, source); });
  }

  void unpack(const Tensor &tensor, const Tensor &block) {
    accept(tensor);
    after.push_back([target = tensor.variable_data(), source = block.variable_data()] { copyInto(target, source); });
  }

  Tensor stage(const Tensor &tensor, std::optional<at::ScalarType> type = {}) {
    Tensor staged = blank(tensor, tensor.sizes(), type);
    pack(staged, tensor);
    return staged;
  }

  // input is the tensor itself if the library can use it, and otherwise a copy.
  Tensor input(const Tensor &tensor) { return accept(tensor) ? tensor : stage(tensor); }

  // output is like input, for a tensor that the calls write.
  Tensor output(const Tensor &tensor) {
    Tensor buffer = input(tensor);
    if (!buffer.is_same(tensor)) unpack(tensor, buffer);
    return buffer;
  }

  void move(hier_kind kind, const Tensor &dst, const Tensor &src, int64_t root = 0, int64_t op = 0) {
    memory.append({dst.storage(), src.storage()});
    calls.push_back({kind, movedAs(src), op, root, dst.data_ptr(), int64_t(dst.nbytes()), src.data_ptr(), int64_t(src.nbytes()), nullptr});
  }

  void moveVarying(hier_kind kind, const Tensor &dst, std::vector<int64_t> dstCounts, const Tensor &src, at::IntArrayRef srcCounts) {
    dstCounts.insert(dstCounts.end(), srcCounts.begin(), srcCounts.end());
    for (int64_t &count : dstCounts) count *= typeOf(src.scalar_type()) < 0 ? src.itemsize() : 1;
    move(kind, dst, src);
    calls.back().counts = counts.emplace_back(std::move(dstCounts)).data();
  }

  // reduce is given an undefined dst on a rank that gets nothing.
  void reduce(hier_kind kind, const Tensor &dst, const Tensor &src, const ReduceOp &op, int64_t root = 0) {
    at::ScalarType type = src.scalar_type();
    if (op == ReduceOp::AVG && c10::isIntegralType(type, false) && type != at::kUInt64) return average(kind, dst, src, root);
    if (op == ReduceOp::PREMUL_SUM && src.is_floating_point()) return reduce(kind, dst, scaled(src, op), ReduceOp::SUM, root);
    int64_t number = opOf(op, type);
    bool lacksKernel = !src.is_cpu() && (type == at::kUInt64 || (src.is_complex() && op == ReduceOp::PRODUCT));
    TORCH_CHECK_NOT_IMPLEMENTED(number >= 0 && !lacksKernel, "hier has no ", nameOf(op), " of ", nameOf(type), number < 0 ? "" : " on a GPU",
                                ": choose another op, or convert the tensor");
    if (src.is_cpu()) return move(kind, dst.defined() ? dst : src, src, root, number);
    reduceOnGPU(kind, dst, src, root, number);
  }

  void runBefore() {
    if (!before.empty()) for (c10::InferenceMode unseenByAutograd; auto &step : before) step();
  }

  void runAfter() {
    if (after.empty()) return;
    c10::InferenceMode unseenByAutograd;
    for (auto step = after.rbegin(); step != after.rend(); step++) (*step)();
  }

private:
  Tensor scaled(const Tensor &src, const ReduceOp &op) {
    auto *supplement = static_cast<c10d::NCCLPreMulSumSupplement *>(op.supplement_.get());
    TORCH_CHECK_VALUE(supplement, "hier: PREMUL_SUM needs a factor");
    Tensor product = stage(src), factor = supplement->tensor_factor.defined() ? stage(supplement->tensor_factor) : Tensor();
    before.push_back([product, factor, number = supplement->double_factor] { factor.defined() ? product.mul_(factor.squeeze()) : product.mul_(number); });
    return product;
  }

  // A GPU's kernels reduce only floats, and integers of 32 and 64 bits with a sign.
  void reduceOnGPU(hier_kind kind, Tensor dst, Tensor src, int64_t root, int64_t op) {
    at::ScalarType type = src.scalar_type();
    if (c10::isIntegralType(type, true) && type != at::kInt && type != at::kLong) {
      src = stage(src, type == at::kUInt32 ? at::kLong : at::kInt);
      if (Tensor narrow = dst; narrow.defined()) unpack(narrow, dst = narrow.numel() == src.numel() ? src : blank(src, narrow.sizes()));
    }
    auto real = [](const Tensor &tensor) { return tensor.is_complex() ? at::view_as_real(tensor.variable_data()) : tensor; };
    move(kind, real(dst.defined() ? dst : src), real(src), root, op);
  }

  // The ranks sum quotients and remainders, since a sum of the integers themselves could overflow.
  void average(hier_kind kind, const Tensor &dst, const Tensor &src, int64_t root) {
    Tensor parts = blank(src, {src.numel(), 2}, at::kLong), sums = dst.defined() && !dst.is_same(src) ? blank(parts, {dst.numel(), 2}) : parts;
    pack(parts.select(1, 0), src);
    before.push_back([quotients = parts.select(1, 0), remainders = parts.select(1, 1), size = size] {
      remainders.copy_(quotients.remainder(size));
      quotients.copy_(quotients.div(size, "floor"));
    });
    if (dst.defined()) {
      after.push_back([target = dst.variable_data(), quotients = sums.select(1, 0), remainders = sums.select(1, 1), size = size] {
        Tensor floor = quotients + remainders.div(size, "floor");
        copyInto(target, floor + floor.lt(0).logical_and(remainders.remainder(size).ne(0))); // towards zero, as in NCCL
      });
    }
    move(kind, sums, parts, root, HIER_SUM);
  }
};

} // namespace hier
