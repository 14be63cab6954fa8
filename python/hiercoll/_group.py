"""The backend as PyTorch 2.10 to 2.13 have it: a ProcessGroup, which must itself do what C++ does for a Backend."""

from collections.abc import Callable
from datetime import timedelta
from sys import _getframe
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.autograd import _profiler_enabled
from torch.distributed import ReduceOp

from hiercoll._calls import DIST_ALL_REDUCE, Calls, Tensors, hide_from_compiler, is_short_form
from hiercoll._library import Setup


def _options(kind: Callable[[], object], timeout: timedelta | None, **fields: object) -> object:
    opts = kind()
    for name, value in ({**fields, "timeout": timeout} if timeout is not None else fields).items():
        setattr(opts, name, value)
    return opts


class _ShortForms:
    """The overloads of PyTorch's ProcessGroup that take no options. Each gives the arguments of the long form."""

    @staticmethod
    def allreduce(
        tensor: Tensor | Tensors, op: ReduceOp = ReduceOp.SUM, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [tensor] if isinstance(tensor, Tensor) else tensor, _options(c10d.AllreduceOptions, timeout, reduceOp=op)

    @staticmethod
    def broadcast(tensor: Tensor, root: int, timeout: timedelta | None = None) -> tuple[object, ...]:
        return [tensor], _options(c10d.BroadcastOptions, timeout, rootRank=root)

    @staticmethod
    def reduce(
        tensor: Tensor, root: int, op: ReduceOp = ReduceOp.SUM, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [tensor], _options(c10d.ReduceOptions, timeout, rootRank=root, reduceOp=op)

    @staticmethod
    def allgather(
        output_tensors: Tensors, input_tensor: Tensor, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output_tensors], [input_tensor], _options(c10d.AllgatherOptions, timeout)

    @staticmethod
    def gather(
        output_tensors: Tensors, input_tensor: Tensor, root: int, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output_tensors], [input_tensor], _options(c10d.GatherOptions, timeout, rootRank=root)

    @staticmethod
    def scatter(
        output_tensor: Tensor, input_tensors: Tensors, root: int, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output_tensor], [input_tensors], _options(c10d.ScatterOptions, timeout, rootRank=root)

    @staticmethod
    def reduce_scatter(
        output: Tensor, input: Tensors, op: ReduceOp = ReduceOp.SUM, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output], [input], _options(c10d.ReduceScatterOptions, timeout, reduceOp=op)

    @staticmethod
    def all_to_all_single(
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        timeout: timedelta | None = None,
    ) -> tuple[object, ...]:
        return output, input, output_split_sizes, input_split_sizes, _options(c10d.AllToAllOptions, timeout)

    @staticmethod
    def barrier(timeout: timedelta | None = None) -> tuple[object, ...]:
        return (_options(c10d.BarrierOptions, timeout),)


def _in_both_forms(name: str) -> Callable[..., dist.Work]:
    long_form, lengthen = getattr(Calls, name), getattr(_ShortForms, name)

    def call(self: Calls, *arguments: Any, **keywords: object) -> dist.Work | None:  # noqa: ANN401
        is_plain = _getframe(1).f_code is DIST_ALL_REDUCE and not _profiler_enabled()
        if is_plain and self.runner.all_reduce_at_once(arguments[0][0], arguments[1]):
            return None
        if is_short_form(name, [*arguments, *keywords.values()]):
            return long_form(self, *lengthen(*arguments, **keywords))
        return long_form(self, *arguments, **keywords)

    return call


class ProcessGroup(Calls, dist.ProcessGroup):
    def __init__(self, setup: Setup) -> None:
        dist.ProcessGroup.__init__(self, setup.rank, len(setup.global_ranks))
        self._store, self._name, self._description = setup.store, "", ""
        self.open(setup)

    allreduce = _in_both_forms("allreduce")
    broadcast = _in_both_forms("broadcast")
    reduce = _in_both_forms("reduce")
    allgather = _in_both_forms("allgather")
    gather = _in_both_forms("gather")
    scatter = _in_both_forms("scatter")
    reduce_scatter = _in_both_forms("reduce_scatter")
    barrier = _in_both_forms("barrier")
    all_to_all_single = alltoall_base = _in_both_forms("all_to_all_single")

    # The names that PyTorch 2.10 uses.
    _allgather_base = Calls.all_gather_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    _reduce_scatter_base = Calls.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    recvAnysource = Calls.recv_anysource

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        super().monitored_barrier(_options(c10d.BarrierOptions, timeout), wait_all_ranks)

    # PyTorch asks a group's C++ backend for the rest, and this group has none.

    supports_coalescing = supports_splitting = False

    @property
    def _device_types(self) -> list[torch.device]:
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> "ProcessGroup":
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"hier: this process group has no backend for {device}: use tensors on the CPU")
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


hide_from_compiler(ProcessGroup)
