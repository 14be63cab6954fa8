"""Whole programs: DistributedDataParallel, and the ways to start ranks."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import PATIENCE, Ranks
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

HERE = Path(__file__).parent


def trained(group: dist.ProcessGroup | None, variant: str) -> dict[str, torch.Tensor]:
    torch.manual_seed(dist.get_rank())
    network = nn.Sequential(nn.Linear(8, 300), nn.BatchNorm1d(300), nn.ReLU(), nn.Linear(300, 2))
    options = (
        {variant: True} if variant in ("find_unused_parameters", "gradient_as_bucket_view", "static_graph") else {}
    )
    if variant == "find_unused_parameters":
        network.unused = nn.Parameter(torch.rand(3))
    model = DistributedDataParallel(network, process_group=group, bucket_cap_mb=0.001, **options)
    if variant == "hook":
        model.register_comm_hook(group, fp16_compress_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with model.join(enable=variant == "uneven"):
        for _ in range(4 + dist.get_rank() * (variant == "uneven")):
            optimizer.zero_grad()
            model(torch.rand(16, 8)).square().mean().backward()
            optimizer.step()
    return network.state_dict()


@pytest.mark.parametrize(
    "variant", ["plain", "find_unused_parameters", "gradient_as_bucket_view", "static_graph", "hook", "uneven"]
)
def test_training_ends_with_gloos_weights(ranks: Ranks, variant: str) -> None:
    def body(rank: int) -> None:
        # A sum of two has one order, so not a bit may differ.
        torch.testing.assert_close(
            trained(None, variant), trained(dist.new_group(backend="gloo"), variant), rtol=0, atol=0
        )
        dist.barrier()

    ranks.run(2, body)


@pytest.mark.parametrize(
    "launcher", [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]]
)
def test_a_script_runs_with_no_go(launcher: list[str], tmp_path: Path) -> None:
    command = [sys.executable, *launcher, HERE / "script.py", tmp_path / "store"]
    env = {**os.environ, "PATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, ["rank 0 has 3", "rank 1 has 3"]), done.stderr
