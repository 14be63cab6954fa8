"""Turns tensors into the library's calls."""

import itertools
from array import array
from datetime import timedelta
from enum import IntEnum

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from hiercoll._header import NUMBERS
from hiercoll._library import Call, Communicator


class Kind(IntEnum):
    ALLREDUCE = NUMBERS["ALLREDUCE"]
    REDUCE = NUMBERS["REDUCE"]
    BCAST = NUMBERS["BCAST"]
    ALLGATHER = NUMBERS["ALLGATHER"]
    REDUCE_SCATTER = NUMBERS["REDUCE_SCATTER"]
    BARRIER = NUMBERS["BARRIER"]
    GATHER = NUMBERS["GATHER"]
    SCATTER = NUMBERS["SCATTER"]
    ALLTOALL_V = NUMBERS["ALLTOALL_V"]
    ALLGATHER_V = NUMBERS["ALLGATHER_V"]


CPU = -1  # as Tensor.get_device has it; a GPU is its ordinal

_BYTE = NUMBERS["UINT8"]
_TYPE_NAMES = "int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 bfloat16 float32 float64 complex64 complex128"
_TYPES = {getattr(torch, name): NUMBERS[name.upper()] for name in _TYPE_NAMES.split()} | {torch.bool: _BYTE}
_OP_NAMES = {"PRODUCT": "PROD", "BAND": "AND", "BOR": "OR", "BXOR": "XOR"}  # where PyTorch's differ
_OPS = {name: NUMBERS[_OP_NAMES.get(name, name)] for name in ("SUM", "AVG", "MIN", "MAX", *_OP_NAMES)}


def _op_for(name: str, dtype: torch.dtype) -> int | None:
    inexact = dtype.is_floating_point or dtype.is_complex
    if name.startswith("B") if inexact else name == "AVG":
        return None
    if dtype.is_complex and name in ("MIN", "MAX"):
        return None
    return _OPS["MAX" if (name, dtype) == ("SUM", torch.bool) else name]  # True + True is True


# The type and the op of each reduction that is one call. A ReduceOp's hash is its number, and the fastest way to that.
REDUCTIONS = {
    (hash(ReduceOp(getattr(ReduceOp, name))), dtype): (number, op)
    for name in _OPS
    for dtype, number in _TYPES.items()
    if (op := _op_for(name, dtype)) is not None
}
# The integers that fit an int64, and so can be averaged.
_AVERAGED = {torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8, torch.uint16, torch.uint32}
# A GPU's kernels reduce only integers of 32 and 64 bits with a sign. These types fit one of those.
_WIDENED = dict.fromkeys([torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16], torch.int32)
_WIDENED[torch.uint32] = torch.int64


def _is_plain(tensor: Tensor) -> bool:
    """Reports whether a tensor's memory is its values in order, and refuses one that has no such form."""
    if tensor.layout is not torch.strided or not (tensor.is_cpu or tensor.is_cuda) or tensor.is_quantized:
        raise NotImplementedError(
            f"hier: this call takes dense tensors on the CPU or CUDA, not a {tensor.layout} tensor of {tensor.dtype} "
            f"on {tensor.device}: convert it with to_dense(), cpu() or dequantize()"
        )
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _extent(tensor: Tensor) -> tuple[int, int]:
    address, length = tensor.data_ptr(), tensor.nbytes
    if length and not address:
        raise NotImplementedError(f"hier cannot use a {type(tensor).__name__} that has no memory of its own")
    return address, length


def describe(tensor: Tensor) -> tuple[int, int, int]:
    """Returns a plain tensor's type, address and bytes."""
    return _TYPES.get(tensor.dtype, _BYTE), *_extent(tensor)


def overlap(a: Tensor, b: Tensor) -> bool:
    return bool(a.data_ptr() < b.data_ptr() + b.nbytes and b.data_ptr() < a.data_ptr() + a.nbytes)


def blank(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Returns a new tensor on the same device."""
    _is_plain(like)
    return torch.empty(shape, dtype=dtype or like.dtype, device=like.device)


def copy(target: Tensor, source: Tensor) -> None:
    """Copies as a collective writes: unseen by autograd, and whatever the two shapes."""
    with torch.inference_mode():
        target, source = target.data, source.data.reshape(target.shape)
        if 0 in target.stride() and target.numel():
            target, source = _without_repeats(target, source)
        target.copy_(source)


def _without_repeats(target: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Narrows an expanded target to one element for each in its memory, and the source with it."""
    index = tuple(slice(None if stride else 1) for stride in target.stride())
    bits = [tensor.contiguous().view(-1).view(torch.uint8) for tensor in (source, source[index].expand_as(source))]
    if not torch.equal(*bits):
        raise ValueError(
            "hier: the result has different values for elements that share a single memory location in the output, "
            "as after expand(): call clone() on that tensor first"
        )
    return target[index], source[index]


class Batch:
    """The calls that make up one collective, and the copies before and after them."""

    enters_go_once = True  # so no signal handler can come between its calls
    stream: tuple[int, int] | None = None  # see Communicator.run

    def __init__(self, name: str, results: list[Tensor]) -> None:
        self.name = name  # as Gloo has it in the profiler
        self.results = results
        self.timeout: timedelta | None = None  # in place of the group's
        self.stages: list[tuple[Tensor, Tensor]] = []  # not copied yet: an earlier call may still write the sources
        self.calls: list[Call] = []
        self.counts: list[array[int]] = []  # that the calls point to
        self.dividends: list[Tensor] = []  # see _average
        self.averages: list[Tensor] = []
        self.copies: list[tuple[Tensor, Tensor]] = []
        self.tensors: list[Tensor] = []  # whose memory the calls use
        self.factors: list[tuple[Tensor, Tensor | float]] = []  # start multiplies each of these stages by its factor
        self.devices: set[int] = set()  # of the program's tensors

    def _accept(self, tensor: Tensor) -> bool:
        """Every tensor of the program passes here. It reports whether that is plain."""
        self.devices.add(tensor.get_device())
        return _is_plain(tensor)

    def input(self, tensor: Tensor) -> Tensor:
        """Returns the tensor itself if the library can use it, or else one that start copies it to."""
        return tensor if self._accept(tensor) else self.stage(tensor)

    def stage(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        staged = blank(tensor, *tensor.shape, dtype=dtype)
        self.stages.append((staged, tensor))
        return staged

    def output(self, tensor: Tensor) -> Tensor:
        """Like input, for a tensor that the calls write: if it is staged, finish copies the result back."""
        staged = self.input(tensor)
        if staged is not tensor:
            self.copies.append((tensor, staged))
        return staged

    def move(self, kind: Kind, dst: Tensor, src: Tensor, root: int = 0, op: int = 0, counts: int = 0) -> None:
        self.tensors += dst, src
        # Any type can be moved as bytes.
        self.calls.append((kind, _TYPES.get(src.dtype, _BYTE), op, root, *_extent(dst), *_extent(src), counts))

    def move_varying(self, kind: Kind, dst: Tensor, dst_counts: list[int], src: Tensor, src_counts: list[int]) -> None:
        scale = 1 if src.dtype in _TYPES else src.itemsize
        self.counts.append(array("q", [scale * count for count in dst_counts + src_counts]))
        self.move(kind, dst, src, counts=self.counts[-1].buffer_info()[0])

    def pack(self, block: Tensor, tensor: Tensor) -> None:
        """Has start copy a tensor to a block."""
        self._accept(tensor)
        self.stages.append((block, tensor))

    def unpack(self, tensor: Tensor, block: Tensor) -> None:
        """Has finish copy a block to a tensor."""
        self._accept(tensor)
        self.copies.append((tensor, block))

    def reduce(self, kind: Kind, dst: Tensor | None, src: Tensor, op: ReduceOp, root: int = 0) -> None:
        """Dst is None on a rank that gets nothing."""
        if src.dtype in _AVERAGED and op == ReduceOp.AVG:
            self._average(kind, dst, src, root)
        elif (reduction := REDUCTIONS.get((hash(op), src.dtype))) and src.is_cpu:
            self.move(kind, src if dst is None else dst, src, root, reduction[1])
        elif op == ReduceOp.PREMUL_SUM and src.is_floating_point():
            self.reduce(kind, dst, self._scaled(src, op), ReduceOp(ReduceOp.SUM), root)
        elif reduction and src.dtype != torch.uint64 and not (src.is_complex() and op == ReduceOp.PRODUCT):
            self._reduce_on_gpu(kind, dst, src, root, reduction[1])
        else:
            raise NotImplementedError(
                f"hier has no {op.op.name} of {src.dtype}{' on a GPU' if reduction else ''}: "
                "choose another op, or convert the tensor"
            )

    def _scaled(self, src: Tensor, op: ReduceOp) -> Tensor:
        _, factor = op.__getstate__()  # PyTorch 2.10 has no other way to it
        if isinstance(factor, Tensor):
            factor = self.stage(self.input(factor)).view(())
        self.factors.append((scaled := self.stage(src), factor))
        return scaled

    def _reduce_on_gpu(self, kind: Kind, dst: Tensor | None, src: Tensor, root: int, op: int) -> None:
        if wider := _WIDENED.get(src.dtype):
            narrow, src = dst, self.stage(src, wider)
            if narrow is not None:
                dst = src if narrow.numel() == src.numel() else blank(narrow, *narrow.shape, dtype=wider)
                self.copies.insert(0, (narrow, dst))  # as in _average
        buffers = src if dst is None else dst, src
        dst, src = (torch.view_as_real(buffer.data) for buffer in buffers) if src.is_complex() else buffers
        self.move(kind, dst, src, root, op)

    def _average(self, kind: Kind, dst: Tensor | None, src: Tensor, root: int) -> None:
        """The ranks sum quotients and remainders, since a sum of the integers themselves could overflow."""
        parts = sums = blank(src, *src.shape, 2, dtype=torch.int64)
        self.stages.append((parts[..., 0], src))
        self.dividends.append(parts)
        if dst is not None:
            sums = parts if dst is src else blank(dst, *dst.shape, 2, dtype=torch.int64)
            self.averages.append(sums)
            self.copies.insert(0, (dst, sums[..., 0]))  # dst may be staged, and copied on in its turn
        self.move(kind, sums, parts, root, _OPS["SUM"])

    def hold_memory(self) -> None:
        """Keeps what the calls and the copies point to, should the program give a tensor other data meanwhile."""
        self.storages = [tensor.untyped_storage() for tensor in self.tensors]
        self.stages = [(target, source.data) for target, source in self.stages]
        self.copies = [(target.data, source) for target, source in self.copies]

    def all_tensors(self) -> list[Tensor]:
        return [*self.tensors, *itertools.chain(*self.stages, *self.copies)]

    def start(self) -> None:
        for target, source in self.stages:
            copy(target, source)
        for target, factor in self.factors:
            with torch.inference_mode():
                target.mul_(factor)

    def run(self, communicator: Communicator) -> None:
        """Comes after start."""
        size = communicator.size
        for parts in self.dividends:
            copy(parts, torch.stack([parts[..., 0] // size, parts[..., 0] % size], -1))
        communicator.run(self.calls, self.timeout, self.stream)
        for sums in self.averages:
            floor = sums[..., 0] + sums[..., 1] // size
            copy(sums[..., 0], floor + ((floor < 0) & (sums[..., 1] % size != 0)))  # towards zero, as in NCCL
        self.finish()

    def finish(self) -> None:
        for target, source in self.copies:
            copy(target, source)
