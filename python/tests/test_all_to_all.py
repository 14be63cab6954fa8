"""all_to_all with blocks of different sizes. Gloo has only all_to_all_single, so the reference is naive."""

import itertools

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks
from torch import Tensor


@pytest.mark.parametrize("nodes", ["aaa", "aba"])
def test_blocks_may_have_any_size(ranks: Ranks, nodes: str) -> None:
    def block(sender: int, receiver: int, scale: int) -> Tensor:
        rows = (sender + 2 * receiver) % 4 * scale
        return torch.arange(2 * rows).reshape(rows, 2) * 100 + 10 * sender + receiver

    def body(rank: int) -> None:
        for members in [0, 1, 2], [0, 2]:
            group = dist.new_group(members)
            for scale, strided, async_op in itertools.product([0, 1, 100, 20_000], [False, True], [False, True]):
                if rank not in members:
                    break
                inputs = [block(rank, other, scale) for other in members]
                want = [block(other, rank, scale) for other in members]
                outputs = [torch.zeros_like(tensor) for tensor in want]
                tensors = [*inputs, *outputs, torch.cat(inputs), torch.cat(outputs)]
                *lists, source, whole = [t.t().contiguous().t() for t in tensors] if strided else tensors
                inputs, outputs = lists[: len(members)], lists[len(members) :]
                got, given = [len(tensor) for tensor in want], [len(tensor) for tensor in inputs]
                dist.all_to_all(outputs, inputs, group, async_op)
                if work := dist.all_to_all_single(whole, source, got, given, group, async_op):
                    work.wait()
                torch.testing.assert_close([*outputs, whole], [*want, torch.cat(want)])

    ranks.run(3, body, nodes=nodes)


def test_the_output_may_be_the_input_and_splits_may_be_equal_on_one_rank(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        for length in 1, 100_000:
            tensor = torch.tensor([[1], [2]]).repeat(1, length) + 10 * rank
            dist.all_to_all_single(tensor, tensor)
            assert tensor.unique(dim=1).tolist() == [[1 + rank], [11 + rank]]
            dist.all_to_all(list(tensor), list(tensor))
            assert tensor.unique(dim=1).tolist() == [[1 + 10 * rank], [2 + 10 * rank]]
        got, splits = torch.zeros(2 + rank), torch.tensor([1, 2]).numpy() if rank else None
        dist.all_to_all_single(got, torch.arange(2.0 + rank) + 10 * rank, splits, splits)
        assert got.tolist() == [[0, 10], [1, 11, 12]][rank]

    ranks.run(2, body)


def test_splits_that_disagree_raise(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        with pytest.raises(dist.DistBackendError, match="gives 2 float32 to rank 1, which expects 1"):
            dist.all_to_all_single(torch.zeros(2), torch.ones(3 - rank), [1, 1], [1, 2 - rank])

    ranks.run(2, body)


def test_types_that_disagree_raise(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensor = torch.ones(2, dtype=[torch.float32, torch.int32][rank])
        with pytest.raises(dist.DistBackendError, match=r"ranks disagree.*float32.*int32"):
            dist.all_to_all_single(tensor.clone(), tensor)

    ranks.run(2, body)
