"""Runs the PyTorch step of docs/tutorial.md. test/startup/tutorial_test.go checks the rest of that page."""

import os
import re
import subprocess
import sys
from pathlib import Path

from conftest import PATIENCE

CHECKOUT = Path(__file__).resolve().parents[2]
# A command for pip or torchrun, and the output that the page shows after it, if any.
STEP = re.compile(r"```sh\n((?:pip|torchrun) [^`]*)```\n(?:\n```text\n([^`]*)```)?")


def test_the_pytorch_page_opens_with_the_tutorials_script() -> None:
    assert (CHECKOUT / "examples/tutorial/train.py").read_text() in (CHECKOUT / "docs/pytorch.md").read_text()


def test_tutorial(tmp_path: Path) -> None:
    env = {
        **os.environ,
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        # pip works offline, and installs into a new folder, from which the script then imports the package.
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards: 0 turns isolation off
        "PIP_TARGET": str(tmp_path),
        "PYTHONPATH": str(tmp_path),
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun stays on loopback
    }
    steps = STEP.findall((CHECKOUT / "docs/tutorial.md").read_text())
    assert {command.split()[0] for command, _ in steps} == {"pip", "torchrun"}
    for command, output in steps:
        ran = subprocess.run(command.split(), cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        if command.startswith("pip "):
            assert "Successfully installed hiercoll" in ran.stdout
        else:
            assert ran.stdout == output
