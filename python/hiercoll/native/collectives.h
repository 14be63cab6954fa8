// PyTorch's collectives, in terms of the library's. Each function adds its calls to a Batch.
#pragma once

#include <c10/util/hash.h>

#include <algorithm>
#include <numeric>

#include "batch.h"

namespace hier {

// A list of tensors up to this size is packed for one call. Larger ones get a call each, and are not copied.
constexpr size_t maxPackedBytes = 32 << 10;

template <typename T> const T &theOne(const std::vector<T> &items) {
  TORCH_CHECK_VALUE(items.size() == 1, "hier: give a list of one tensor, or use the functions of torch.distributed");
  return items[0];
}

inline void checkBlock(const Batch &b, const Tensor &whole, const Tensor &block, int64_t blocks) {
  TORCH_CHECK_VALUE(whole.dtype() == block.dtype() && whole.numel() == blocks * block.numel(), "hier: ", b.name, " needs a tensor of ",
                    blocks * block.numel(), " ", nameOf(block.scalar_type()), " elements here, and got one of ", whole.numel(), " ", nameOf(whole.scalar_type()));
}

inline void checkList(const Batch &b, const Tensors &tensors, const Tensor &own) {
  TORCH_CHECK_VALUE(std::ssize(tensors) == b.size, "hier: ", b.name, " needs a list of ", b.size, " tensors, one for each rank, and got ", tensors.size());
  checkBlock(b, tensors[b.rank], own, 1);
}

// overlapsBadly reports whether two plain tensors overlap, other than in place: with block as the index-th block of whole.
inline bool overlapsBadly(const Tensor &whole, const Tensor &block, int64_t index) {
  return overlap(whole, block) && startOf(block) != startOf(whole) + index * block.nbytes();
}

inline Tensor temporaryFor(Batch &b, const Tensor &output) {
  Tensor buffer = b.blank(output, output.numel());
  b.unpack(output, buffer);
  return buffer;
}

inline bool isWorthPacking(const Tensors &tensors) {
  return std::ranges::all_of(tensors, [&](auto &t) { return t.numel() == tensors[0].numel() && t.numel() * size_t(t.itemsize()) <= maxPackedBytes; });
}

// packed is one tensor that stands in for a list of inputs, or of outputs.
inline Tensor packed(Batch &b, const Tensors &tensors, const Tensor &own, bool areOutputs) {
  Tensor whole = b.blank(own, {std::ssize(tensors), own.numel()});
  for (int64_t i = 0; auto &tensor : tensors) {
    checkBlock(b, tensor, own, 1);
    areOutputs ? b.unpack(tensor, whole[i++]) : b.pack(whole[i++], tensor);
  }
  return whole;
}

// Every rank gathers all entries of a sparse tensor, such as an embedding's gradient, and adds them up.
inline void sparseAllreduce(Batch &b, const Tensor &tensor, const ReduceOp &op) {
  TORCH_CHECK_NOT_IMPLEMENTED(tensor.is_cpu(), "hier takes sparse tensors on the CPU, not on ", tensor.device(),
                              ": convert it with to_dense() or cpu(), or make the embedding with sparse=False");
  TORCH_CHECK_NOT_IMPLEMENTED((op == ReduceOp::SUM || op == ReduceOp::AVG) && opOf(op, tensor.scalar_type()) >= 0, "hier has no ", nameOf(op),
                              " of a sparse tensor of ", nameOf(tensor.scalar_type()), ": use SUM, or convert it with to_dense()");
  // dist.all_reduce passes a complex tensor as a view of pairs, through which it cannot gain entries. Inference tensors keep no record of views.
  bool mayBeComplex = tensor.is_inference() ? tensor.dense_dim() > 0 && tensor.size(-1) == 2 : tensor.is_view() && tensor._base().is_complex();
  TORCH_CHECK_NOT_IMPLEMENTED(!mayBeComplex, "hier cannot give a complex sparse tensor its sum, and this may be a view of one: "
                                             "reduce a real clone that was made outside inference_mode, or convert it with to_dense()");
  b.device = tensor.device();
  b.body = [blankBatch = b.another(), tensor, op](auto &run) {
    c10::InferenceMode mode(tensor.is_inference());
    at::NoGradGuard unseenByAutograd;
    Tensor own = tensor.detach().coalesce();
    std::string call = c10::str(nameOf(op), " of ", nameOf(own.scalar_type()), own.sizes(), ", ", own.sparse_dim(), "-d indices");
    Batch counting = blankBatch, gathering = blankBatch;
    Tensor facts = at::tensor({own._nnz(), int64_t(std::hash<std::string>()(call))}), all = at::empty({counting.size, 2}, at::kLong);
    counting.move(HIER_ALLGATHER, all, facts);
    run(counting);
    Tensor entries = all.select(1, 0).contiguous(), calls = all.select(1, 1), odd = calls.ne(std::get<0>(calls.mode())).nonzero();
    TORCH_CHECK_WITH(DistBackendError, odd.numel() == 0, "hier: ranks disagree: the sparse all_reduce of the group's rank ", odd[0].item<int64_t>(),
                     " differs from another's. This rank's is a ", call, "; all must have the same op, type and shape");
    Tensors wholes;
    for (Tensor part : {own.indices().t().contiguous(), own.values().resolve_conj().contiguous()}) {
      std::vector<int64_t> shape = part.sizes().vec();
      shape[0] = entries.sum().item<int64_t>();
      Tensor counts = entries * c10::multiply_integers(part.sizes().slice(1));
      at::IntArrayRef each(counts.data_ptr<int64_t>(), counting.size);
      gathering.moveVarying(HIER_ALLGATHER_V, wholes.emplace_back(gathering.blank(part, shape)), each.vec(), part, each);
    }
    run(gathering);
    Tensor total = at::_sparse_coo_tensor_unsafe(wholes[0].t(), wholes[1], own.sizes(), own.options()).coalesce();
    tensor.copy_(op == ReduceOp::AVG ? total / counting.size : total);
  };
}

inline void allreduce(Batch &b, const Tensors &tensors, const ReduceOp &op) {
  if (b.results = tensors; tensors.size() == 1 && tensors[0].is_sparse()) return sparseAllreduce(b, tensors[0], op);
  for (auto &tensor : tensors) {
    Tensor buffer = b.output(tensor);
    b.reduce(HIER_ALLREDUCE, buffer, buffer, op);
  }
}

inline void reduce(Batch &b, const Tensor &tensor, const ReduceOp &op, int64_t root) {
  Tensor buffer = b.rank == root ? b.output(tensor) : b.input(tensor);
  b.results = {tensor};
  b.reduce(HIER_REDUCE, b.rank == root ? buffer : Tensor(), buffer, op, root);
}

inline void broadcast(Batch &b, const Tensor &tensor, int64_t root) {
  Tensor buffer = b.rank == root ? b.input(tensor) : b.output(tensor);
  b.results = {tensor};
  b.move(HIER_BCAST, buffer, buffer, root);
}

// gatherInto serves an Allgather, and the root of a Gather.
inline void gatherInto(Batch &b, hier_kind kind, const Tensor &whole, const Tensor &block, int64_t root = 0) {
  checkBlock(b, whole, block, b.size);
  Tensor dst = b.output(whole), src = b.input(block);
  b.results.push_back(whole);
  b.move(kind, dst, overlapsBadly(dst, src, b.rank) ? b.stage(src) : src, root);
}

inline void reduceScatterFrom(Batch &b, const Tensor &block, const Tensor &whole, const ReduceOp &op) {
  checkBlock(b, whole, block, b.size);
  Tensor dst = b.output(block), src = b.input(whole);
  b.results.push_back(block);
  b.reduce(HIER_REDUCE_SCATTER, overlapsBadly(src, dst, b.rank) ? temporaryFor(b, dst) : dst, src, op);
}

inline void allgather(Batch &b, const Tensors &outputs, const Tensor &own) {
  checkList(b, outputs, own);
  b.results.insert(b.results.end(), outputs.begin(), outputs.end());
  if (isWorthPacking(outputs)) return b.move(HIER_ALLGATHER, packed(b, outputs, own, true), b.input(own));
  for (int64_t root = 0; root < b.size; root++) {
    Tensor buffer = b.output(outputs[root]);
    if (root == b.rank) b.pack(buffer, own);
    b.move(HIER_BCAST, buffer, buffer, root);
  }
}

// Outputs has a list for each rank, to hold that rank's inputs.
inline void allgatherCoalesced(Batch &b, const std::vector<Tensors> &outputs, const Tensors &inputs) {
  TORCH_CHECK_VALUE(std::ssize(outputs) == b.size && std::ranges::all_of(outputs, [&](auto &list) { return list.size() == inputs.size(); }),
                    "hier: all_gather_coalesced needs ", b.size, " lists, one for each rank, of ", inputs.size(), " tensors");
  for (size_t i = 0; i < inputs.size(); i++) {
    Tensors column;
    for (auto &list : outputs) column.push_back(list[i]);
    allgather(b, column, inputs[i]);
  }
  b.results.clear();
  for (auto &list : outputs) b.results.insert(b.results.end(), list.begin(), list.end());
}

inline void reduceScatter(Batch &b, const Tensor &output, Tensors inputs, const ReduceOp &op) {
  checkList(b, inputs, output);
  Tensor buffer = b.output(output);
  b.results = {output};
  if (isWorthPacking(inputs)) return b.reduce(HIER_REDUCE_SCATTER, buffer, packed(b, inputs, output, false), op);
  bool overlaps = false;
  for (int64_t root = 0; root < b.size; root++) {
    inputs[root] = b.input(inputs[root]);
    overlaps |= root == b.rank ? overlapsBadly(inputs[root], buffer, 0) : overlap(inputs[root], buffer);
  }
  if (overlaps) buffer = temporaryFor(b, buffer);
  for (int64_t root = 0; root < b.size; root++) b.reduce(HIER_REDUCE, b.rank == root ? buffer : Tensor(), inputs[root], op, root);
}

inline void gather(Batch &b, const Tensors &outputs, const Tensor &own, int64_t root) {
  if (b.results = outputs; b.rank == root) checkList(b, outputs, own);
  b.move(HIER_GATHER, packed(b, outputs, own, true), b.input(own), root);
}

inline void scatter(Batch &b, const Tensor &output, const Tensors &inputs, int64_t root) {
  if (b.results = {output}; b.rank == root) checkList(b, inputs, output);
  b.move(HIER_SCATTER, b.output(output), packed(b, inputs, output, false), root);
}

inline std::vector<int64_t> countsOf(const Batch &b, const Tensor &tensor, const std::vector<int64_t> &splits) {
  int64_t rows = tensor.dim() ? tensor.size(0) : 1;
  std::vector<int64_t> shares = splits.empty() ? std::vector<int64_t>(b.size, rows / b.size) : splits;
  TORCH_CHECK_VALUE(std::ssize(shares) == b.size && c10::sum_integers(shares) == rows && std::ranges::min(shares) >= 0,
                    "hier: all_to_all_single cannot divide ", rows, " rows among ", b.size, " ranks ",
                    splits.empty() ? "equally" : c10::str("as ", at::IntArrayRef(splits)));
  for (int64_t &share : shares) share *= tensor.numel() / std::max<int64_t>(1, rows);
  return shares;
}

// It is always an AlltoallV, since a rank with equal splits cannot know that the others' are equal too.
inline void alltoallSingle(Batch &b, const Tensor &output, const Tensor &input, const std::vector<int64_t> &got, const std::vector<int64_t> &given) {
  TORCH_CHECK_VALUE(output.dtype() == input.dtype(), "hier: all_to_all_single needs tensors of one type, and got ",
                    nameOf(output.scalar_type()), " and ", nameOf(input.scalar_type()));
  Tensor dst = b.output(output), src = b.input(input);
  b.results = {output};
  b.moveVarying(HIER_ALLTOALL_V, dst, countsOf(b, dst, got), overlap(dst, src) ? b.stage(src) : src, countsOf(b, src, given));
}

inline void alltoall(Batch &b, const Tensors &outputs, const Tensors &inputs) {
  auto fits = [&](const Tensors &list) {
    return std::ssize(list) == b.size && std::ranges::all_of(list, [&](auto &t) { return t.dtype() == inputs[0].dtype(); });
  };
  TORCH_CHECK_VALUE(fits(inputs) && fits(outputs), "hier: all_to_all needs two lists of ", b.size, " tensors of one type, one for each rank");
  std::vector<int64_t> got, given;
  for (int64_t rank = 0; rank < b.size; rank++) got.push_back(outputs[rank].numel()), given.push_back(inputs[rank].numel());
  Tensor dst = b.blank(outputs[0], c10::sum_integers(got)), src = b.blank(inputs[0], c10::sum_integers(given));
  Tensors dsts = dst.split_with_sizes(got), srcs = src.split_with_sizes(given);
  for (int64_t rank = 0; rank < b.size; rank++) b.pack(srcs[rank], inputs[rank]), b.unpack(outputs[rank], dsts[rank]);
  b.results = outputs;
  b.moveVarying(HIER_ALLTOALL_V, dst, got, src, given);
}

} // namespace hier
