"""dist.shrink_group."""

import gc
import os
import signal

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks, stay_away
from torch.distributed.distributed_c10d import SHRINK_ABORT
from torch.nn.parallel import DistributedDataParallel

import hiercoll


def total(value: int, group: dist.ProcessGroup | None = None) -> int:
    tensor = torch.tensor([value])
    dist.all_reduce(tensor, group=group)
    return int(tensor)


def lose(rank: int, victim: int) -> None:
    if rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match="peer failed"):
        total(1)


@pytest.mark.parametrize("victim", [0, 2])
def test_the_survivors_go_on_training(ranks: Ranks, victim: int) -> None:
    def body(rank: int) -> None:
        lose(rank, victim)
        assert hiercoll.lost_ranks() == [victim]
        assert dist.shrink_group([victim]).name() != "gloo"  # DistributedDataParallel would crash on it, but not always
        gc.collect()
        assert (dist.get_rank(), dist.get_world_size()) == (rank - (rank > victim), 3)
        assert total(1 << rank) == 15 - (1 << victim)
        model = DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
        model(torch.tensor([float(rank)])).sum().backward()
        assert model.module.weight.grad.item() == pytest.approx((6 - victim) / 3)
        dist.barrier()

    ranks.run(4, body, killed=victim, nodes="aabb")


def test_an_excluded_rank_that_lives_is_not_waited_for(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        if rank > 0:
            stay_away(ranks)
            return
        stuck = dist.all_reduce(torch.ones(1), async_op=True)
        dist.shrink_group([1, 2], shrink_flags=SHRINK_ABORT)
        with pytest.raises(RuntimeError, match="being shrunk"):
            stuck.wait()
        assert total(5) == 5
        (ranks.folder / "over").touch()

    ranks.run(3, body)


def test_a_loss_that_was_not_excluded_is_named(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        lose(rank, 1)
        if rank == 3:
            return
        with pytest.raises(RuntimeError, match="has also lost rank 3"):
            dist.shrink_group([1])
        dist.shrink_group(hiercoll.lost_ranks())
        assert total(1 << rank) == 1 + 4 + 16
        if rank != 2:
            dist.shrink_group([1])
            assert total(1 << rank) == 1 + 16

    ranks.run(5, body, killed=1)


def test_a_subgroup_shrinks_alone(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        group = dist.new_group([0, 1, 2])
        if rank < 2:
            assert total(1 << rank, dist.shrink_group([2], group)) == 3
        assert total(1) == 4

    ranks.run(4, body)
