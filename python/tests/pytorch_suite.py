"""Runs the distributed tests that PyTorch ships on Gloo, and those that pass on hier. Prints the outcome as JSON.

python pytorch_suite.py [NAME...]
"""

import json
import multiprocessing
import multiprocessing.connection
import os
import socket
import sys
import tempfile
import time
import types
import unittest
from collections.abc import Iterable
from pathlib import Path

RANKS = 3
AT_ONCE = 4  # tests; they spend most of their time asleep
PATIENCE = 150

# The suite chooses its tests when it is imported, so it is always imported for Gloo.
os.environ.update(BACKEND="gloo", WORLD_SIZE=str(RANKS), GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
# It imports expecttest, which conda-forge lacks, and uses only its base class.
sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase, ACCEPT=False)

import torch._dynamo  # noqa: E402, F401  DistributedDataParallel would import it in every rank
from torch.testing._internal.distributed import distributed_test as suite  # noqa: E402

import hiercoll  # noqa: E402, F401


class Case(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
    def run_test(self, name: str, pipe: object) -> None:
        if name.startswith("test_accumulate_gradients"):  # they build no model for an unknown name; the group stays
            suite.BACKEND = "gloo"
        super().run_test(name, pipe)


def rank_main(rank: int, name: str, backend: str, folder: str, port: int) -> None:
    output = os.open(f"{folder}/output", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(BACKEND=backend, TEMP_DIR=folder, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    suite.BACKEND, suite.INIT_METHOD = backend, f"file://{folder}/init_dir/shared_init_file"
    _parent, pipe = multiprocessing.Pipe()
    Case._run(rank, name, f"{folder}/store", pipe)


class Run:
    """One test on one backend, with a process for each rank."""

    def __init__(self, name: str, backend: str) -> None:
        self.name, self.folder, self.began = name, tempfile.TemporaryDirectory(), time.monotonic()
        for part in "barrier", "test_dir", "init_dir":
            os.mkdir(f"{self.folder.name}/{part}")
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        fork = multiprocessing.get_context("fork")
        self.ranks = [
            fork.Process(target=rank_main, args=(rank, name, backend, self.folder.name, port)) for rank in range(RANKS)
        ]
        for process in self.ranks:
            process.start()

    def is_over(self) -> bool:
        codes = [process.exitcode for process in self.ranks]
        return any(codes) or None not in codes or time.monotonic() - self.began > PATIENCE

    def failure(self) -> str | None:
        """Ends the ranks, and returns their output unless all had passed."""
        codes = [process.exitcode for process in self.ranks]
        for process in self.ranks:
            process.kill()
            process.join()
        with self.folder:
            output = Path(self.folder.name, "output").read_text(errors="replace")
        return None if codes == [0] * RANKS else f"exit codes {codes}\n{output[-3000:]}"


def run_all(names: Iterable[str], backend: str) -> dict[str, str | None]:
    waiting, running, failures = list(names), [], {}
    while waiting or running:
        while waiting and len(running) < AT_ONCE:
            running.append(Run(waiting.pop(), backend))
        multiprocessing.connection.wait([p.sentinel for run in running for p in run.ranks if p.is_alive()], 0.1)
        for run in [run for run in running if run.is_over()]:
            running.remove(run)
            failures[run.name] = run.failure()
    return failures


def main() -> None:
    names = sys.argv[1:] or [name for name in dir(Case) if name.startswith("test_")]
    names = [name for name in names if not getattr(getattr(Case, name), "__unittest_skip__", False)]
    passed = sorted(name for name, failure in run_all(names, "gloo").items() if failure is None)
    failed = {name: failure for name, failure in run_all(passed, "hier").items() if failure is not None}
    json.dump({"gloo passes": passed, "hier fails": failed}, sys.stdout, indent=1)


if __name__ == "__main__":
    main()
