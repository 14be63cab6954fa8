"""The archive of scripts/gpu-check, on a machine that has no Go, and only the stand-in for a GPU."""

import argparse
import contextlib
import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import CHECKOUT, PATIENCE, Ranks

# It notes each step's grace and limit. Of the steps that take the stand-in minutes, it runs only the start.
TIMEOUT = """#!/bin/sh
echo "$2 $3" >>limits
case "$*" in
  *gpuipc.test*) set -- "$@" -test.list . ;;
  *race.py*) set -- "$@" --help ;;
  *ddp_step.py*) set -- "$1" "$2" "$3" "$4" -c 'from hiercoll._library import _load; print(_load())' ;;
  *"--ranks 1"*) ;;
  *bench*|*doctor*|*training*) set -- "$1" "$2" "$3" "$4" --help ;;
esac
exec {timeout} "$@"
"""


@pytest.mark.slow
def test_the_archive_is_small_needs_no_go_and_goes_on_past_a_failure(
    standin: Path, tmp_path: Path, copying_compiler: Path
) -> None:
    archive, tools = tmp_path / "gpu.tgz", tmp_path / "tools"
    cached = {**os.environ, "GOFLAGS": "-trimpath=false"}  # or Go would compile everything again
    subprocess.run([CHECKOUT / "scripts/gpu-check", "--pack", archive], env=cached, check=True)
    assert archive.stat().st_size < 40e6
    subprocess.run(["tar", "-xzf", archive], cwd=tmp_path, check=True)

    tools.mkdir()
    for name in "bash", "realpath", "dirname", "mkdir", "tee", "cp":
        (tools / name).symlink_to(shutil.which(name))
    (tools / "timeout").write_text(TIMEOUT.format(timeout=shutil.which("timeout")))
    (tools / "timeout").chmod(0o755)
    env = {"PATH": str(tools), "PYTHON": sys.executable, "LD_LIBRARY_PATH": str(standin)}
    env |= {"CXX": str(copying_compiler), "XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run(
        ["gpu-check/gpu-check"], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=PATIENCE
    )

    grace, last_limit = map(int, (tmp_path / "limits").read_text().split()[-2:])
    assert 8 * 60 - 2 * PATIENCE < last_limit + grace < 8 * 60  # it has all the time that the others left
    assert done.returncode == 1 and "these failed: torch-calls;" in done.stderr, done.stdout + done.stderr
    assert "can use no GPU here" in (tmp_path / "build/gpu/torch-calls.txt").read_text()
    assert "gpu-check/python/hiercoll/libhiercoll.so" in (tmp_path / "build/gpu/ddp-step.txt").read_text()


def test_the_benchmark_of_a_step_runs_on_the_cpu(ranks: Ranks, capfd: pytest.CaptureFixture[str]) -> None:
    def body(rank: int) -> None:
        be_rank = runpy.run_path(str(CHECKOUT / "benchmarks/gpu/ddp_step.py"))["be_rank"]
        with contextlib.suppress(SystemExit):  # who is faster is not for a test to say
            be_rank(rank, argparse.Namespace(ranks=2, width=16, turns=2, device="cpu"), ranks.folder)
        sys.stdout.flush()

    ranks.run(2, body, backend=None)
    assert "met: Gloo's weights" in capfd.readouterr().out
