"""A failure is an exception on every rank, never a hang."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks, stay_away
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import hiercoll


def ways_to_wait() -> dict[str, Callable[[], object]]:
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    return {
        "blocking": lambda: dist.all_reduce(torch.ones(1)),
        "work": lambda: dist.all_reduce(torch.ones(1), async_op=True).wait(),
        "future": lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait(),
        "backward": lambda: model(torch.ones(2)).sum().backward(),
        "recv": lambda: dist.recv(torch.ones(1), 1),
        "send": lambda: dist.isend(torch.ones(1 << 20), 1).wait(timedelta(hours=1)),
        "all_to_all": lambda: dist.all_to_all_single(torch.ones(2), torch.ones(2)),
    }


each_way = pytest.mark.parametrize("way", ["blocking", "work", "future", "backward", "recv", "send", "all_to_all"])


def press_ctrl_c(*delays: float) -> None:
    for delay in delays:
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()


@each_way
def test_a_dead_rank_raises(ranks: Ranks, way: str) -> None:
    def body(rank: int) -> None:
        wait = ways_to_wait()[way]
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError, match="rank 1: peer failed"):
            wait()

    ranks.run(2, body, killed=1)


@pytest.mark.parametrize("nodes", ["aaa", "aba"])
def test_a_dead_rank_fails_the_messages_that_need_it(ranks: Ranks, nodes: str) -> None:
    def body(rank: int) -> None:
        tensor = torch.ones(1 << 20)
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            dist.recv(torch.ones(1), 2)
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1: peer failed"):
            work = (dist.irecv if rank else dist.isend)(tensor, 1, tag=1)
            dist.send(torch.ones(1), 1)
            work.wait()

    ranks.run(3, body, killed=1, nodes=nodes)


@each_way
def test_ctrl_c_ends_a_wait(ranks: Ranks, way: str) -> None:
    def body(rank: int) -> None:
        wait = ways_to_wait()[way]
        if rank == 1:
            return stay_away(ranks)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # as asyncio does, when it is done
        press_ctrl_c(0.6)
        with pytest.raises(KeyboardInterrupt), contextlib.suppress(RuntimeError):  # a wait in C++ raises that first
            wait()
        dist.destroy_process_group()
        (ranks.folder / "over").touch()

    ranks.run(2, body, timeout=3600)


def test_an_interrupted_recv_does_not_swallow_the_next_message(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        if rank == 1:
            return stay_away(ranks)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        press_ctrl_c(0.5)
        with pytest.raises(KeyboardInterrupt):
            dist.recv(torch.ones(1), 1)
        with pytest.raises(dist.DistBackendError, match="interrupted by Ctrl-C"):
            dist.recv(torch.ones(1), 1)
        (ranks.folder / "over").touch()

    ranks.run(2, body, timeout=3600)


def test_a_programs_own_handler_takes_two_presses(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        if rank == 1:
            time.sleep(1.2)
            dist.barrier()
            return stay_away(ranks)
        signal.signal(signal.SIGINT, lambda *_: None)
        press_ctrl_c(0.5)
        dist.barrier()
        press_ctrl_c(0.5, 1)
        with pytest.raises(dist.DistBackendError, match="interrupted by Ctrl-C"):
            dist.barrier()
        (ranks.folder / "over").touch()

    ranks.run(2, body, timeout=3600)


def test_a_call_may_follow_a_ctrl_c_that_was_caught(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        if rank == 0:
            time.sleep(1.5)  # it saves a checkpoint
        else:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                press_ctrl_c(0.5)
                time.sleep(60)
        dist.barrier()

    ranks.run(2, body)


def test_init_ends_at_ctrl_c_or_its_timeout(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        for alone_as in 0, 1:
            with pytest.raises(dist.DistBackendError, match="timed out"):
                dist.init_process_group(
                    "hier", store=dist.HashStore(), rank=alone_as, world_size=2, timeout=timedelta(seconds=0.2)
                )
        signal.signal(signal.SIGINT, signal.default_int_handler)
        press_ctrl_c(0.2)
        with pytest.raises(KeyboardInterrupt):
            dist.init_process_group("hier", store=dist.HashStore(), rank=0, world_size=2)

    ranks.run(1, body, backend=None)


def test_timeouts(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        dist.barrier(dist.new_group(timeout=timedelta(days=365_000)))
        hasty = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 0:
            work = dist.barrier(async_op=True)
            with pytest.raises(dist.DistBackendError, match="has not ended after"):
                work.wait(timedelta(milliseconds=10))
            assert not work.is_completed()
            with pytest.raises(dist.DistBackendError, match=r"rank 1: timed out.*not make the call.*group's timeout"):
                dist.barrier(hasty)
            (ranks.folder / "over").touch()
            assert work.wait(timedelta.max)
        else:
            stay_away(ranks)
            dist.barrier()

    ranks.run(2, body)


def test_a_receive_times_out(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        dist.barrier()
        hasty = dist.new_group(timeout=timedelta(seconds=1))
        if rank == 1:
            return stay_away(ranks)
        with pytest.raises(dist.DistBackendError, match=r"rank 1: timed out.*1 float32 with tag 5"):
            dist.recv(torch.ones(1), 1, hasty, tag=5)
        (ranks.folder / "over").touch()

    ranks.run(2, body)


def test_calls_that_differ_raise(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        with pytest.raises(dist.DistBackendError, match=r"ranks disagree.*float32.*int32"):
            dist.all_reduce(torch.ones(2, dtype=[torch.float32, torch.int32][rank]))

    ranks.run(2, body)


def test_a_bad_setting_raises(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        os.environ["HIER_SHM"] = ["on", "maybe"][rank]
        store = dist.FileStore(str(ranks.folder / "store"))
        with pytest.raises(dist.DistBackendError, match='HIER_SHM="maybe"'):
            dist.init_process_group("hier", store=store, rank=rank, world_size=2)
        del os.environ["HIER_SHM"]
        dist.init_process_group("hier", store=store, rank=rank, world_size=2)

    ranks.run(2, body, backend=None)


def test_data_loader_workers_may_fork(ranks: Ranks) -> None:
    def try_a_call(batch: list[int]) -> torch.Tensor:
        with pytest.raises(dist.DistBackendError, match="was forked"):
            dist.barrier()
        return torch.tensor(batch)

    def body(rank: int) -> None:
        loader = DataLoader(range(8), num_workers=2, multiprocessing_context="fork", collate_fn=try_a_call)
        for step, batch in enumerate(loader):
            dist.all_reduce(batch)
            assert batch == 2 * step
        workers = iter(loader)  # they hold copies of this rank's sockets
        next(workers)
        dist.barrier()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(dist.DistBackendError, match="rank 1: peer failed"):
            dist.barrier()

    ranks.run(2, body, killed=1)


def test_lost_ranks_are_global_and_known_without_a_call(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        group = dist.new_group([1, 2])
        assert hiercoll.lost_ranks() == []
        dist.barrier()
        if rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        while hiercoll.lost_ranks(group if rank else None) != [2]:
            time.sleep(0.01)

    ranks.run(3, body, killed=2)


def test_a_call_that_one_rank_refuses_fails_at_once_on_the_others(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        error, text = (ValueError, "list of 2") if rank else (dist.DistBackendError, "rank 1 called .* refused")
        with pytest.raises(error, match=text):
            dist.all_gather([torch.ones(1) for _ in range(2 + rank)], torch.ones(1))
        assert hiercoll.lost_ranks() == []
        stay_away(ranks) if rank else (ranks.folder / "over").touch()

    ranks.run(2, body, timeout=3600)
