"""Scripts under `hiercoll run`, and training that outlives its ranks."""

import os
import subprocess
import sys
from datetime import timedelta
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
            (lambda: differ(hiercoll.State(models=[model])), "'models' in the State holds a Linear"),
            (lambda: hiercoll.elastic(lambda _: model(torch.ones(2)))(hiercoll.State()), "shapes"),
            (lambda: differ(hiercoll.State(model=model)), "ranks disagree"),
        ]:
            with pytest.raises((RuntimeError, TypeError), match=says):
                call()

    ranks.run(2, body)


def test_a_deadlock_is_not_tried_for_ever(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        @hiercoll.elastic
        def train(_: hiercoll.State) -> None:
            dist.group.WORLD.set_timeout(timedelta(milliseconds=300))
            dist.recv(torch.ones(1), 1 - rank)

        with pytest.warns(match="tried again"), pytest.raises(dist.DistBackendError, match="3 times at one step"):
            train(hiercoll.State(step=0))

    ranks.run(2, body)


def test_neither_a_group_of_gloos_nor_an_old_replica_holds_up_recovery(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        model, replicas = torch.nn.Linear(1, 1), []

        @hiercoll.elastic
        def train(_: hiercoll.State) -> None:
            replicas.append(torch.nn.parallel.DistributedDataParallel(model))
            loss, gloo = replicas[-1](torch.ones(1)).sum(), dist.new_group(backend="gloo")
            dist.barrier()
            if rank == 3:
                os._exit(0)
            dist.all_reduce(torch.ones(1000), group=gloo)
            loss.backward()

        train(hiercoll.State(model=model))
        assert len(replicas) == 2 and model.weight.grad.item() == 1

    ranks.run(4, body, timeout=3600)


def test_a_rank_in_another_call_is_turned_away(ranks: Ranks) -> None:
    def body(rank: int) -> None:
        size_of_world = hiercoll.elastic(lambda _: dist.get_world_size())
        if rank == 0:
            next(hiercoll._elastic._calls)  # as if it had trained before the other came
            assert size_of_world(hiercoll.State()) == 1
        else:
            with pytest.raises(ValueError, match="can join only the first"):
                size_of_world(hiercoll.State())

    ranks.run(2, body)
