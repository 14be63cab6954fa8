"""The tests run the installed package, with each rank a process of its own."""

import faulthandler
import multiprocessing
import os
import shutil
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from multiprocessing.process import BaseProcess
from pathlib import Path

import pytest
import torch
import torch._dynamo  # DistributedDataParallel would import it in every rank
import torch.distributed as dist

from hiercoll._build import build

PATIENCE = 120
CHECKOUT = Path(__file__).parents[2]


class Ranks:
    """Forks ranks, which saves each the import of PyTorch. The test's own process never makes a group."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.processes: list[BaseProcess] = []

    def _rank(
        self, body: Callable[[int], None], rank: int, size: int, timeout: float, backend: str | None, nodes: str
    ) -> None:
        torch.set_num_threads(1)
        faulthandler.dump_traceback_later(PATIENCE - 2, file=sys.__stderr__)  # it shows where a rank hangs
        if nodes:
            os.environ["HIER_NODE"] = nodes[rank]
        try:
            if backend:
                store = f"file://{self.folder}/store"
                dist.init_process_group(backend, store, timedelta(seconds=timeout), world_size=size, rank=rank)
            body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()
        except BaseException:
            traceback.print_exc()
            sys.exit(1)

    def run(
        self,
        size: int,
        body: Callable[[int], None],
        *,
        timeout: float = PATIENCE,
        killed: int = -1,
        backend: str | None = "hier",
        nodes: str = "",
    ) -> None:
        context = multiprocessing.get_context("fork")
        self.processes = [
            context.Process(target=self._rank, args=(body, rank, size, timeout, backend, nodes)) for rank in range(size)
        ]
        for process in self.processes:
            process.start()
        wanted, deadline = [-9 if rank == killed else 0 for rank in range(size)], time.monotonic() + PATIENCE
        while (codes := [process.exitcode for process in self.processes]) != wanted:
            assert all(code in (None, want) for code, want in zip(codes, wanted, strict=True)), codes
            assert time.monotonic() < deadline, codes
            time.sleep(0.01)


@contextmanager
def held_up(ranks: Ranks) -> Iterator[None]:
    """No call that rank 0 starts in this block can end before the block does."""
    while dist.get_rank() != 0 and not (ranks.folder / "free").exists():
        time.sleep(0.001)
    yield
    (ranks.folder / "free").touch()


def stay_away(ranks: Ranks) -> None:
    while not (ranks.folder / "over").exists():
        time.sleep(0.01)


def resources() -> tuple[int, int]:
    return len(os.listdir("/proc/self/fd")), threading.active_count()


@pytest.fixture
def ranks(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> Iterator[Ranks]:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    started = Ranks(tmp_path)
    yield started
    for process in started.processes:
        process.kill()


@pytest.fixture(scope="session")
def standin() -> Path:
    """The folder of the stand-in for libcuda."""
    if not (shutil.which("go") and shutil.which("g++")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("the stand-in for libcuda needs Go and g++")
    command = ["go", "run", "./internal/gpu/cuda/standin/standindir"]
    return Path(subprocess.check_output(command, cwd=CHECKOUT, text=True).strip())


@pytest.fixture(scope="session")
def command(tmp_path_factory: pytest.TempPathFactory) -> Path:
    """The command `hiercoll`."""
    if not shutil.which("go"):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("building the command needs Go")
    path = tmp_path_factory.mktemp("bin") / "hiercoll"
    subprocess.run(["go", "build", "-o", path, "./cmd/hiercoll"], cwd=CHECKOUT, check=True)
    return path


@pytest.fixture
def copying_compiler(tmp_path: Path) -> Path:
    """Saves a build its minute, by copying the installed backend. It notes its runs, and waits while "hold" exists."""
    script = tmp_path / "c++"
    script.write_text(f"""#!/bin/sh
echo run >>'{tmp_path}/runs'
while [ -e '{tmp_path}/hold' ]; do sleep 0.05; done
while [ "$1" != -o ]; do shift; done
cp '{build()}' "$2"
""")
    script.chmod(0o755)
    return script
