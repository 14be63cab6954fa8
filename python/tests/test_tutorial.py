"""Runs the PyTorch step of docs/tutorial.md. test/startup/tutorial_test.go checks the rest of that page."""

import os
import re
import subprocess
import sys
from pathlib import Path

from conftest import PATIENCE

CHECKOUT = Path(__file__).resolve().parents[2]
# A command for pip or with a script, and the output that the page shows after it, if any.
STEP = re.compile(r"```sh\n(pip [^`]*|[^`]*\.py\n)```\n(?:\n```text\n([^`]*)```)?")


def test_tutorial(tmp_path: Path, command: Path, copying_compiler: Path) -> None:
    env = {
        **os.environ,
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), str(command.parent), os.environ["PATH"]]),
        "CXX": str(copying_compiler),
        # pip works offline, and installs into a new folder, from which the script then imports the package.
        "PIP_NO_INDEX": "1",
        "PIP_NO_DEPS": "1",
        "PIP_NO_BUILD_ISOLATION": "0",  # pip reads this one backwards: 0 turns isolation off
        "PIP_TARGET": str(tmp_path),
        "PYTHONPATH": str(tmp_path),
        "PET_LOCAL_ADDR": "127.0.0.1",  # torchrun stays on loopback
    }
    steps = STEP.findall((CHECKOUT / "docs/tutorial.md").read_text())
    assert {line.split()[0] for line, _ in steps} == {"pip", "torchrun", "hiercoll"}
    for line, output in steps:
        ran = subprocess.run(line.split(), cwd=CHECKOUT, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert ran.returncode == 0, ran.stdout + ran.stderr
        if line.startswith("pip "):
            assert "Successfully installed hiercoll" in ran.stdout
        else:
            assert "".join(re.findall(r"hiercoll: .*\n", ran.stderr)) + ran.stdout == output
