"""Each call gives Gloo's result on the same random inputs."""

import itertools
from collections.abc import Callable
from typing import Any

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks
from torch import Tensor
from torch.distributed import ReduceOp

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
ORDERED = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
BITWISE = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
REDUCTIONS = [
    *itertools.product(FLOATS, [*ORDERED, ReduceOp.AVG]),
    *itertools.product([*INTEGERS, torch.bool], ORDERED + BITWISE),
    (torch.complex64, ReduceOp.SUM),
    (torch.complex128, ReduceOp.SUM),
]
MOVES = [(dtype, ReduceOp.SUM) for dtype in [*FLOATS, *INTEGERS, torch.bool, torch.complex64]]

# Makes a tensor of so many blocks.
Make = Callable[[int], Tensor]
Case = Callable[[Make, ReduceOp, dict[str, Any]], tuple[list[Tensor], dist.Work | None]]


def blocks(make: Make) -> list[Tensor]:
    return [make(1) for _ in range(dist.get_world_size())]


def all_reduce(make: Make, op: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return [tensor := make(1)], dist.all_reduce(tensor, op, **how)


def reduce(make: Make, op: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    tensor = make(1)
    return [tensor] if dist.get_rank() == 1 else [], dist.reduce(tensor, 1, op, **how)


def reduce_scatter(make: Make, op: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return [output := make(1)], dist.reduce_scatter(output, blocks(make), op, **how)


def reduce_scatter_tensor(make: Make, op: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return [output := make(1)], dist.reduce_scatter_tensor(output, make(dist.get_world_size()), op, **how)


def broadcast(make: Make, _: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return [tensor := make(1)], dist.broadcast(tensor, 1, **how)


def all_gather(make: Make, _: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return (outputs := blocks(make)), dist.all_gather(outputs, make(1), **how)


def all_gather_into_tensor(make: Make, _: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return [output := make(dist.get_world_size())], dist.all_gather_into_tensor(output, make(1), **how)


def gather(make: Make, _: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return (outputs := blocks(make) if dist.get_rank() == 1 else []), dist.gather(make(1), outputs, 1, **how)


def scatter(make: Make, _: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    return [output := make(1)], dist.scatter(output, blocks(make) if dist.get_rank() == 1 else None, 1, **how)


def outputs_of(case: Case, dtype: torch.dtype, op: ReduceOp, rows: int, strided: bool, **how: object) -> list[Tensor]:
    random = torch.Generator().manual_seed(rows + dist.get_rank())

    def make(count: int) -> Tensor:
        shape = count * rows, 3
        if dtype.is_floating_point or dtype.is_complex:
            tensor = torch.rand(shape, generator=random, dtype=dtype) + 0.5
        else:
            tensor = torch.randint(-(2**40), 2**40, shape, generator=random)
            tensor = tensor > 0 if dtype is torch.bool else tensor.to(dtype)
        return torch.stack([tensor, tensor], 2)[..., 0] if strided else tensor

    outputs, work = case(make, op, how)
    if work is not None:
        work.wait()
    return outputs


def all_to_all_single(make: Make, _: ReduceOp, how: dict[str, Any]) -> tuple[list[Tensor], dist.Work | None]:
    size = dist.get_world_size()
    return [output := make(size)], dist.all_to_all_single(output, make(size), **how)


REDUCING = [all_reduce, reduce, reduce_scatter, reduce_scatter_tensor]


@pytest.mark.parametrize("nodes", ["aa", "aba"])
@pytest.mark.parametrize(
    "case", [*REDUCING, broadcast, all_gather, all_gather_into_tensor, gather, scatter, all_to_all_single]
)
def test_gives_gloos_result(ranks: Ranks, case: Case, nodes: str) -> None:
    def body(rank: int) -> None:
        gloo = dist.new_group(backend="gloo")
        for (dtype, op), rows in itertools.product(REDUCTIONS if case in REDUCING else MOVES, [1, 12_345]):
            if case is gather and dtype.is_complex:
                continue  # Gloo has none
            # Gloo is given contiguous tensors, since it mistakes some others.
            want = outputs_of(case, dtype, op, rows, strided=False, group=gloo)
            rounding = 4 * torch.finfo(dtype).eps if case in REDUCING and dtype not in [*INTEGERS, torch.bool] else 0
            for strided, async_op in itertools.product([False, True], repeat=2):
                got = outputs_of(case, dtype, op, rows, strided, async_op=async_op)
                if dtype is torch.bool:
                    assert all(tensor.view(torch.uint8).max() <= 1 for tensor in got)
                    want = [tensor.view(torch.uint8) != 0 for tensor in want]
                torch.testing.assert_close(got, want, rtol=rounding, atol=0, msg=f"{dtype} {op} {rows} {strided=}")
        dist.barrier()

    ranks.run(len(nodes), body, nodes=nodes)


def test_object_collectives(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        everyones = [{"rank": other, "text": "x" * 50_000 * other} for other in range(3)]
        got: list[object] = [None] * 3
        dist.all_gather_object(got, everyones[rank])
        assert got == everyones

        got = list(everyones) if rank == 2 else [None] * 3
        dist.broadcast_object_list(got, 2)
        assert got == everyones

        got = [None] * 3
        dist.gather_object(everyones[rank], got if rank == 1 else None, 1)
        assert rank != 1 or got == everyones

        got = [None]
        dist.scatter_object_list(got, everyones if rank == 0 else None)
        assert got == [everyones[rank]]

    ranks.run(3, body)
