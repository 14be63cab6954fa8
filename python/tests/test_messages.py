"""Sends and receives."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks, held_up, stay_away
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

LONG = 300_000  # elements: such a message waits for its receive, and is longer than a ring
each_layout = pytest.mark.parametrize("nodes", ["aa", "ab"])


def random(seed: int, length: int, dtype: torch.dtype = torch.float32) -> Tensor:
    values = torch.randint(-99, 99, (length,), generator=torch.Generator().manual_seed(seed))
    return values > 0 if dtype is torch.bool else (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def test_a_ring_gives_gloos_result(ranks: Ranks) -> None:
    def passed_on(tensor: Tensor, into: Tensor, group: dist.ProcessGroup | None) -> Tensor:
        rank = dist.get_rank()
        ops = [
            dist.P2POp(dist.isend, tensor, (rank + 1) % 3, group),
            dist.P2POp(dist.irecv, into, (rank + 2) % 3, group),
        ]
        for work in dist.batch_isend_irecv(ops):
            assert work.wait()
        return into

    def body(rank: int) -> None:
        gloo = dist.new_group(backend="gloo")
        dtypes = [torch.bool, torch.int8, torch.bfloat16, torch.float32, torch.int64, torch.complex128]
        for dtype, length in itertools.product(dtypes, [0, 1, 1000, LONG]):
            tensor, wide = random(rank, length, dtype), torch.zeros(length, 2, dtype=dtype)
            want = passed_on(tensor, torch.zeros_like(tensor), gloo)
            assert torch.equal(passed_on(tensor, torch.zeros_like(tensor), None), want)
            passed_on(torch.stack([tensor, tensor], 1)[:, 0], wide[:, 1], None)
            assert torch.equal(wide[:, 1], want) and not wide[:, 0].any()
        dist.barrier()

    ranks.run(3, body, nodes="aba")


@each_layout
def test_tags_choose_and_each_keeps_its_order(ranks: Ranks, nodes: str) -> None:
    tags, lengths = [0, 7, 2**31 - 1], [3, LONG, 3]

    def body(rank: int) -> None:
        if rank == 0:
            sends = itertools.product(enumerate(lengths), tags)
            for work in [dist.isend(random(tag + turn, length), 1, tag=tag) for (turn, length), tag in sends]:
                work.wait()
        else:
            for tag, (turn, length) in itertools.product(reversed(tags), enumerate(lengths)):
                assert dist.recv(got := torch.zeros(length), 0, tag=tag) == 0
                assert torch.equal(got, random(tag + turn, length))

    ranks.run(2, body, nodes=nodes)


def test_subgroups_objects_and_a_message_to_oneself(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        ends, got = dist.new_group([0, 2]), torch.zeros(LONG)
        if rank == 2:
            dist.send(torch.tensor([1]), 0)
            dist.send(torch.tensor([2]), 0, ends)
            dist.send_object_list([{"a": 1}, "b" * LONG], 0, ends)
        elif rank == 0:
            first, second, objects = torch.tensor([0]), torch.tensor([0]), [None, None]
            assert dist.recv(second, group=ends, group_src=1) == 2
            dist.recv(first, 2)
            dist.recv_object_list(objects, 2, ends)
            assert (first, second, objects) == (1, 2, [{"a": 1}, "b" * LONG])
        for work in dist.isend(random(0, LONG), rank), dist.irecv(got, rank):
            work.wait()
        assert torch.equal(got, random(0, LONG))

    ranks.run(3, body)


def test_a_message_passes_a_queued_collective(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensor = torch.full((LONG,), rank + 1)
        if rank == 0:
            work = dist.barrier(async_op=True)
            dist.send(tensor, 1)
            work.wait()
        else:
            dist.recv(tensor, 0)
            dist.barrier()
        assert tensor.unique().tolist() == [1]

    ranks.run(2, body)


@each_layout
def test_threads_exchange_messages_beside_collectives(ranks: Ranks, nodes: str) -> None:
    def body(rank: int) -> None:
        good = []

        def exchange(tag: int) -> None:
            for turn in range(10):
                got = torch.zeros(10_000 * tag + 1, 2)[:, 0]
                works = dist.irecv(got, 1 - rank, tag=tag), dist.isend(torch.full_like(got, turn), 1 - rank, tag=tag)
                (other := threading.Thread(target=works[0].wait)).start()
                good.append(all(work.wait() for work in works) and bool((got == turn).all()))
                other.join()

        with ThreadPoolExecutor(3) as pool:
            exchanges = pool.map(exchange, range(3))
            for _ in range(10):
                dist.all_to_all_single(got := torch.zeros(LONG), torch.ones(LONG))
                assert got.all()
            list(exchanges)
        assert good == [True] * 30

    ranks.run(2, body, nodes=nodes)


def test_a_message_keeps_its_memory_for_as_long_as_it_needs_it(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        tensor = torch.full((LONG,), float(rank))
        memory = StorageWeakRef(tensor.untyped_storage())
        if rank == 0:
            with held_up(ranks):
                for tag in range(3):
                    dist.irecv(torch.zeros(1), 1, tag=tag + 1)  # they stay pending, and must not hide the send
                dist.isend(tensor, 1)  # it is never waited for
                tensor.data = torch.zeros(1)
                assert not memory.expired()
            dist.barrier()
            for _ in range(20):
                dist.isend(tensor, 1)
            assert memory.expired()
        else:
            with held_up(ranks):
                dist.recv(tensor, 0)
            assert not tensor.any()
            dist.barrier()
        dist.barrier()

    ranks.run(2, body)


def test_a_receive_may_be_polled_or_waited_for_briefly(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        wide = torch.zeros(2, 2)
        with held_up(ranks):
            if rank == 1:
                return dist.send(torch.ones(2), 0)
            work = dist.irecv(wide[:, 0], 1)
            with pytest.raises(dist.DistBackendError, match="has not ended after"):
                work.wait(timedelta(milliseconds=10))
            assert not work.is_completed() and not work.is_success()
        while not work.is_completed():
            time.sleep(0.001)
        assert wide.tolist() == [[1, 0], [1, 0]] and work.is_success() and work._source_rank() == 1
        wide.zero_()
        assert work.wait(timedelta.max) and not wide.any()

    ranks.run(2, body)


@each_layout
@pytest.mark.parametrize(("length", "dtype"), [(2, torch.int32), (3, torch.float32), (LONG, torch.float32)])
def test_a_message_of_another_length_or_type_raises(ranks: Ranks, nodes: str, length: int, dtype: torch.dtype) -> None:
    def body(rank: int) -> None:
        got = torch.zeros(2)
        with pytest.raises(dist.DistBackendError, match=f"sent {length} {str(dtype).removeprefix('torch.')}"):
            if rank == 0:
                dist.send(torch.ones(length, dtype=dtype), 1)
            dist.recv(got, 1 - rank)
        assert not got.any()

    ranks.run(2, body, nodes=nodes)


def test_a_message_that_arrived_outlives_a_failure(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        got = torch.zeros(1)
        if rank == 1:
            dist.send(torch.ones(1), 0)
            return dist.send(torch.ones(1), 0, tag=1)
        second, first = dist.irecv(torch.zeros(1), 1, tag=1), dist.irecv(got, 1)
        second.wait()
        with pytest.raises(dist.DistBackendError, match="rank 1"):
            dist.barrier()
        assert first.wait() and got == 1

    ranks.run(2, body)


def test_a_receive_that_cannot_be_written_fails_its_own_wait(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        work = dist.irecv(torch.zeros(1).expand(2), rank)
        for _ in range(5):
            dist.isend(torch.arange(2.0), rank).wait()
        with pytest.raises(ValueError, match="single memory location"):
            work.wait()

    ranks.run(1, body)


@each_layout
def test_destroying_the_group_ends_pending_messages(ranks: Ranks, nodes: str) -> None:
    def body(rank: int) -> None:
        if rank == 1:
            dist.send(torch.ones(1), 0)
            stay_away(ranks)
            dist.recv(got := torch.zeros(1), 0)
            assert got == 1
            with pytest.raises(dist.DistBackendError, match=r"rank 0.*closed the communicator"):
                dist.recv(torch.zeros(LONG), 0, tag=1)
            return
        group = dist.group.WORLD
        dist.recv(torch.zeros(1), 1)
        dist.send(torch.ones(1), 1)
        sending, receiving = dist.isend(torch.ones(LONG), 1, tag=1), dist.irecv(torch.zeros(1), 1)
        with ThreadPoolExecutor() as pool:
            waiting = pool.submit(receiving.wait)
            dist.destroy_process_group()
            assert isinstance(waiting.exception(), dist.DistBackendError)
        (ranks.folder / "over").touch()
        for work in sending, group.send([torch.ones(1)], 1, 0):
            with pytest.raises(dist.DistBackendError, match=r"has been destroyed|closed"):
                work.wait()

    ranks.run(2, body, nodes=nodes)


def test_a_forked_child_cannot_use_a_message(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        work = dist.irecv(torch.zeros(1), rank)
        if (child := os.fork()) == 0:
            for call in work.wait, work.is_completed, lambda: dist.isend(torch.ones(1), rank):
                with pytest.raises(dist.DistBackendError, match="was forked"):
                    call()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7

    ranks.run(1, body)
