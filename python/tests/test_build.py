"""How the backend gets into a process: its registration, and the build at the first group."""

import os
import shutil
import signal
import subprocess
import sys
import time
from importlib import metadata
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from conftest import PATIENCE, Ranks

import hiercoll
from hiercoll import _build


def python(code: str, **env: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True, timeout=PATIENCE)


def test_the_name_needs_no_import_and_a_handler_at_exit_may_use_the_group() -> None:
    done = python("""
import atexit, sys, torch, torch.distributed as dist
assert "hiercoll" not in sys.modules and "libhiercoll" not in open("/proc/self/maps").read()
@atexit.register
def clean_up():
    dist.all_reduce(samples := torch.ones(1), async_op=True).wait()
    dist.destroy_process_group()
    print(int(samples))
dist.init_process_group("hier", store=dist.HashStore(), rank=0, world_size=1)
assert type(dist.Work.is_completed).__name__ != "function"
""")
    assert (done.returncode, done.stdout) == (0, "1\n"), done.stderr


def test_a_failed_registration_leaves_pytorch_usable(monkeypatch: pytest.MonkeyPatch) -> None:
    import _hiercoll_autoload

    monkeypatch.delattr(dist, "Backend")
    with pytest.raises(AttributeError):
        _hiercoll_autoload.register()
    _hiercoll_autoload.autoload()


@pytest.fixture
def bare(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, copying_compiler: Path) -> Path:
    """Has the package carry only a binary for another PyTorch. It returns the cache."""
    package = Path(hiercoll.__file__).parent
    shutil.copytree(package, tmp_path / "package", ignore=shutil.ignore_patterns("*.so"))
    (tmp_path / "package/backend-2.9.0-x86_64-0.so").touch()
    monkeypatch.setattr(_build, "_PACKAGE", tmp_path / "package")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setenv("CXX", str(copying_compiler))
    return tmp_path / "a cache/hiercoll"


def test_ranks_build_once_even_after_a_killed_build(
    ranks: Ranks, bare: Path, tmp_path: Path, capfd: pytest.CaptureFixture[str]
) -> None:
    (tmp_path / "hold").touch()
    if (builder := os.fork()) == 0:
        os.setsid()
        _build.build()
    while not (tmp_path / "runs").exists():
        time.sleep(0.01)
    os.killpg(builder, signal.SIGKILL)
    os.waitpid(builder, 0)
    (tmp_path / "hold").unlink()
    ranks.run(3, lambda _: dist.barrier())
    assert (tmp_path / "runs").read_text() == "run\n" * 2 and len(list(bare.glob("*.so"))) == 1
    assert f"building the backend for PyTorch {torch.__version__}" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("CXX", "absent++", r"it has 2\.9\.0.*no compiler 'absent\+\+'.*install g\+\+"),
        ("CXX", "false", "cannot build its backend for PyTorch"),
        ("XDG_CACHE_HOME", "/dev/null", "set XDG_CACHE_HOME"),
    ],
)
def test_a_build_that_cannot_be_done_says_why(
    bare: Path, monkeypatch: pytest.MonkeyPatch, variable: str, value: str, says: str
) -> None:
    monkeypatch.setenv(variable, value)
    with pytest.raises(RuntimeError, match=says):
        dist.init_process_group("hier", store=dist.HashStore(), rank=0, world_size=1)
    assert not dist.is_initialized() and not list(bare.glob("*.so"))


def test_the_wheel_has_the_command_the_licence_and_the_one_version() -> None:
    installed, version = Path(hiercoll.__file__).parents[1], metadata.version("hiercoll")
    command = shutil.which("hiercoll", path=f"{installed / 'bin'}{os.pathsep}{Path(sys.executable).parent}")
    assert subprocess.check_output([command, "--version"], text=True).split()[-1] == version == hiercoll.__version__
    assert "Apache License" in metadata.distribution("hiercoll").read_text("licenses/LICENSE")
