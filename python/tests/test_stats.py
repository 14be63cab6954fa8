"""hiercoll.stats."""

import time

import pytest
import torch
import torch.distributed as dist
from conftest import Ranks, stay_away

import hiercoll


def test_stats_show_who_waits(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        dist.barrier()
        before = hiercoll.stats()
        if rank == 0:
            work = dist.all_reduce(torch.ones(1000), async_op=True)
            while hiercoll.stats().waited < before.waited + 0.1:  # it grows during the call
                time.sleep(0.01)
            (ranks.folder / "over").touch()
            work.wait()
            assert hiercoll.stats().waited_for_arrival > before.waited_for_arrival + 0.09
        else:
            stay_away(ranks)
            dist.all_reduce(torch.ones(1000))
        assert (hiercoll.stats().calls, hiercoll.stats().bytes_sent >= 4000) == (before.calls + 1, True)

    ranks.run(2, body, nodes="ab")


def test_stats_count_what_compression_saves(ranks: Ranks, monkeypatch: pytest.MonkeyPatch) -> None:
    def body(rank: int) -> None:
        dist.all_reduce(torch.ones(100_000))
        assert hiercoll.stats().bytes_saved == 200_000

    monkeypatch.setenv("HIER_COMPRESS", "bf16")
    ranks.run(2, body, nodes="ab")
