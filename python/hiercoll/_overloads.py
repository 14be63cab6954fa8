"""Brings the ways to call a method of PyTorch's ProcessGroup to one: the long form, with no keywords."""

from collections.abc import Callable
from datetime import timedelta

from torch import Tensor
from torch._C import _distributed_c10d as c10d
from torch.distributed import ReduceOp

Tensors = list[Tensor]

# The names of the long forms' parameters. Each method has its own in this order.
_PARAMETERS = (
    *("tensors", "output_lists", "output_tensors", "outputs", "output"),
    *("input_list", "input_tensors", "inputs", "input"),
    *("output_split_sizes", "output_splits", "input_split_sizes", "input_splits"),
    *("dstRank", "to", "srcRank", "source", "tag", "opts"),
)


def options(kind: Callable[[], object], timeout: timedelta | None, **fields: object) -> object:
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
        return [tensor] if isinstance(tensor, Tensor) else tensor, options(c10d.AllreduceOptions, timeout, reduceOp=op)

    @staticmethod
    def broadcast(tensor: Tensor, root: int, timeout: timedelta | None = None) -> tuple[object, ...]:
        return [tensor], options(c10d.BroadcastOptions, timeout, rootRank=root)

    @staticmethod
    def reduce(
        tensor: Tensor, root: int, op: ReduceOp = ReduceOp.SUM, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [tensor], options(c10d.ReduceOptions, timeout, rootRank=root, reduceOp=op)

    @staticmethod
    def allgather(
        output_tensors: Tensors, input_tensor: Tensor, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output_tensors], [input_tensor], options(c10d.AllgatherOptions, timeout)

    @staticmethod
    def gather(
        output_tensors: Tensors, input_tensor: Tensor, root: int, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output_tensors], [input_tensor], options(c10d.GatherOptions, timeout, rootRank=root)

    @staticmethod
    def scatter(
        output_tensor: Tensor, input_tensors: Tensors, root: int, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output_tensor], [input_tensors], options(c10d.ScatterOptions, timeout, rootRank=root)

    @staticmethod
    def reduce_scatter(
        output: Tensor, input: Tensors, op: ReduceOp = ReduceOp.SUM, timeout: timedelta | None = None
    ) -> tuple[object, ...]:
        return [output], [input], options(c10d.ReduceScatterOptions, timeout, reduceOp=op)

    @staticmethod
    def all_to_all_single(
        output: Tensor,
        input: Tensor,
        output_split_sizes: list[int],
        input_split_sizes: list[int],
        timeout: timedelta | None = None,
    ) -> tuple[object, ...]:
        return output, input, output_split_sizes, input_split_sizes, options(c10d.AllToAllOptions, timeout)

    @staticmethod
    def barrier(timeout: timedelta | None = None) -> tuple[object, ...]:
        return (options(c10d.BarrierOptions, timeout),)


def long_form(name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> tuple[object, ...]:
    given = *arguments, *keywords.values()
    has_options = any(type(argument).__name__.endswith("Options") for argument in given)
    if not has_options and hasattr(_ShortForms, name):
        if name == "allreduce" and "tensors" in keywords:
            keywords["tensor"] = keywords.pop("tensors")
        if name in ("allreduce", "barrier") or any(isinstance(argument, Tensor) for argument in given):
            return tuple(getattr(_ShortForms, name)(*arguments, **keywords))
    if unknown := keywords.keys() - _PARAMETERS:
        raise TypeError(f"hier: {name} has no parameter {min(unknown)}")
    return *arguments, *(keywords[parameter] for parameter in _PARAMETERS if parameter in keywords)
