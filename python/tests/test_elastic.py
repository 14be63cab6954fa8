"""Scripts under `hiercoll run`, and training that outlives its ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import CHECKOUT, PATIENCE, Ranks

import hiercoll

LAUNCHED = Path(__file__).with_name("launched.py")


def output_of(*command: object) -> str:
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True, timeout=2 * PATIENCE)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_launchers_store_is_like_pytorchs_through_an_agent(command: Path) -> None:
    assert output_of(command, "run", "-H", "localhost:1", sys.executable, LAUNCHED, "store") == ""


def test_a_replacement_for_rank_0_joins_over_ssh(command: Path, tmp_path: Path) -> None:
    ssh = tmp_path / "login"
    ssh.write_text('#!/bin/sh\nHIER_NODE=$1 exec sh -c "$2"\n')
    ssh.chmod(0o755)
    flags = ["--ssh", ssh, "-H", "127.0.0.1:2,127.0.0.2:1", "--min-ranks", 2, "--max-replacements", 1]
    lines = output_of(command, "run", *flags, sys.executable, LAUNCHED, "replaced").splitlines()
    assert sorted(line for line in lines if line.startswith("9 ")) == ["9 3 3 1", "9 3 3 2", "9 3 3 2"]


@pytest.mark.slow
def test_replicas_stay_equal_through_random_kills() -> None:
    assert "24 kills" in output_of(sys.executable, CHECKOUT / "python/benchmarks/kills.py", "--kills", 24)


def test_the_state_is_that_of_the_rank_furthest_on(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        weights, calls = torch.full((2,), float(rank)), []
        state = hiercoll.State(weights=weights, step=0, note=f"rank {rank}")

        @hiercoll.elastic
        def train(state: hiercoll.State, factor: int) -> int:
            calls.append((state.step, state.note, weights.tolist()))
            if len(calls) == 1:
                if rank == 1:
                    os._exit(0)
                state.step, state.note = rank, f"from {rank}"
                weights.fill_(rank + 10)
                dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()
            return factor * dist.get_world_size()

        assert train(state, factor=5) == 10
        assert calls == [(0, "rank 0", [0, 0]), (2, "from 2", [12, 12])]

    ranks.run(3, body)


def test_errors_that_are_no_loss_pass_through(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        model = torch.nn.Linear(1, 1)
        differ = hiercoll.elastic(lambda _: dist.all_reduce(torch.ones(1 + rank)))
        for call, says in [
            (hiercoll.State().grow, "only inside a function"),
            (lambda: differ(model), "must be a hiercoll.State"),
            (lambda: differ(hiercoll.State(m=torch.nn.parallel.DistributedDataParallel(model))), "the model itself"),
            (lambda: hiercoll.elastic(lambda _: model(torch.ones(2)))(hiercoll.State()), "shapes"),
            (lambda: differ(hiercoll.State(model=model)), "ranks disagree"),
        ]:
            with pytest.raises((RuntimeError, TypeError), match=says):
                call()

    ranks.run(2, body)
