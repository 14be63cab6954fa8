"""Whatever runs on Gloo runs on hier: PyTorch's own tests, and training in the frameworks built on it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
pytestmark = pytest.mark.slow

# These tests of PyTorch's compare an error with Gloo's wording. The same error is raised in hier's words.
NEED_GLOO = {
    "test_ddp_logging_data_cpu",  # it wants the name, and PyTorch logs other parties' backends as "custom"
    "test_barrier_timeout_full_group",
    "test_monitored_barrier_gloo",
    "test_monitored_barrier_gloo_rank_0_timeout",
    "test_monitored_barrier_gloo_subgroup",
}


def test_pytorchs_own_suite() -> None:
    done = subprocess.run([sys.executable, HERE / "pytorch_suite.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(done.stdout)
    print(f"Gloo passes {len(results['gloo passes'])} tests, and hier all but {sorted(results['hier fails'])}")
    assert len(results["gloo passes"]) >= 80
    assert not "".join(f"\n{name}: {why}" for name, why in results["hier fails"].items() if name not in NEED_GLOO)


@pytest.mark.parametrize(
    ("ranks", "names"),
    [(2, ["lightning", "hugging_face", "compiled", "pipelining", "tensor_parallel"]), (4, ["fsdp2"])],
)
def test_training_ends_with_gloos_weights(ranks: int, names: list[str], tmp_path: Path) -> None:
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    env = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    for backend in "hier", "gloo":
        command = [sys.executable, *torchrun, HERE / "frameworks.py", backend, tmp_path, *names]
        done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
    for name in names:
        ours, gloos = (torch.load(tmp_path / f"{name}-{backend}.pt") for backend in ("hier", "gloo"))
        assert len(gloos) >= 4
        torch.testing.assert_close(ours, gloos)
