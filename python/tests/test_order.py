"""Calls that wait behind others, and what a program may do meanwhile."""

import signal
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks, held_up
from torch.multiprocessing.reductions import StorageWeakRef


@pytest.mark.parametrize("length", [2, 100_000])
def test_a_call_reads_what_the_one_before_it_wrote(ranks: Ranks, length: int) -> None:
    def body(rank: int) -> None:
        tensor = torch.ones(2, length)
        gathered, summed, scattered = torch.zeros(2, length), torch.zeros(length), torch.zeros(length)
        collected, listed, swapped = torch.zeros(3, 2, length)
        with held_up(ranks):
            dist.all_reduce(tensor, async_op=True)
            dist.all_reduce(tensor.t(), async_op=True)
            dist.all_gather(list(gathered), tensor[0], async_op=True)
            dist.reduce_scatter(summed, list(tensor), async_op=True)
            dist.scatter(scattered, None if rank else list(tensor), 0, async_op=True)
            dist.gather(tensor.t()[:, 0], None if rank else list(collected), 0, async_op=True)
            dist.all_to_all(list(listed), list(tensor), async_op=True)
            dist.all_to_all_single(swapped, tensor, async_op=True)
            dist.all_to_all_single(tensor, tensor, async_op=True)
        dist.barrier()
        assert [result.unique().tolist() for result in (collected, listed, swapped)] == [[0 if rank else 4], [4], [4]]
        assert [result.unique().tolist() for result in (tensor, gathered, summed, scattered)] == [[4], [4], [8], [4]]

    ranks.run(2, body)


@pytest.mark.parametrize("call", ["all_reduce", "all_to_all_single"])
def test_a_call_keeps_memory_that_its_tensor_gives_up(ranks: Ranks, call: str) -> None:
    def body(rank: int) -> None:
        tensor = torch.ones(100)
        memory = StorageWeakRef(tensor.untyped_storage())
        with held_up(ranks):
            getattr(dist, call)(tensor, dist.ReduceOp.SUM if call == "all_reduce" else torch.ones(100), async_op=True)
            tensor.data = torch.zeros(1)
            freed_early = rank == 0 and memory.expired()
        dist.barrier()
        assert not freed_early

    ranks.run(2, body)


def test_a_blocking_call_keeps_its_memory_while_it_waits_for_its_turn(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensor = torch.ones(100)
        memory = StorageWeakRef(tensor.untyped_storage())

        def give_other_data(_: object) -> bool:
            tensor.data = torch.zeros(100)
            return memory.expired()

        if rank == 0:
            freed_early = dist.barrier(async_op=True).get_future().then(give_other_data)
        else:
            time.sleep(0.5)
            dist.barrier()
        dist.all_reduce(tensor)
        assert rank == 1 or not freed_early.wait()

    ranks.run(2, body)


def test_a_call_copies_the_memory_that_its_tensors_had(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        first = torch.ones(2, 2)
        tensor = first.t()
        with held_up(ranks):
            dist.barrier(async_op=True)
            work = dist.all_reduce(tensor, async_op=True)
            tensor.data = torch.zeros(2, 2)
        work.wait()
        assert first.unique().tolist() == [2] and not tensor.any()

    ranks.run(2, body)


def test_no_call_takes_the_place_of_one_that_could_not_begin(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        outputs = torch.zeros(2, 100_000)
        # On rank 0 it cannot be copied to its own block, which it overlaps.
        own = outputs.flatten()[1:100_001] if rank == 0 else torch.ones(100_000)
        with held_up(ranks):
            first = dist.all_gather(list(outputs), own, async_op=True)
            second = dist.all_gather(list(torch.zeros(2, 100_000)), torch.ones(100_000), async_op=True)
        for work in first, second:
            with pytest.raises(RuntimeError, match="single memory location"):
                work.wait()

    ranks.run(2, body, timeout=5)


@pytest.mark.parametrize("async_op", [False, True])
def test_a_signal_handler_may_make_a_call_once_the_wait_has_ended(ranks: Ranks, async_op: bool) -> None:
    def body(rank: int) -> None:
        outputs, stop = torch.zeros(2, 100_000), torch.full((100_000,), rank + 7.0)

        def agree_to_stop(*_: object) -> None:
            if work := dist.broadcast(stop, 1, async_op=async_op):
                work.wait()

        signal.signal(signal.SIGALRM, agree_to_stop)
        dist.barrier()
        if rank == 0:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
        else:
            time.sleep(0.6)
        dist.all_gather(list(outputs), torch.full((100_000,), rank + 1.0))  # it is a call for each rank
        if rank == 1:
            agree_to_stop()
        assert outputs.unique(dim=1).tolist() == [[1], [2]] and stop.unique().tolist() == [8]

    ranks.run(2, body, timeout=5)


def test_a_callback_that_waits_for_a_later_call_raises(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        with held_up(ranks):
            first, second = dist.barrier(async_op=True), dist.barrier(async_op=True)
            chained = first.get_future().then(lambda _: rank == 0 and second.wait(timedelta(seconds=5)))
        if rank == 0:
            with pytest.raises(RuntimeError, match="cannot wait for a later call"):
                chained.wait()
        assert second.wait()

    ranks.run(2, body)
