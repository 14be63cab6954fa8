"""Compiles the C++ backend for the PyTorch in use. Run as a script, it puts the binary into the package."""

import fcntl
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parent


def _name() -> str:
    """A binary for another PyTorch would load, and then crash. So its name has all that it depends on."""
    version = torch.__version__.partition("+")[0]
    digest = hashlib.sha256(f"{torch.version.git_version} {torch.compiled_with_cxx11_abi()}".encode())
    for source in [_PACKAGE / "hiercoll.h", *sorted((_PACKAGE / "native").glob("*.[ch]*"))]:
        digest.update(source.read_bytes())
    return f"backend-{version}-{platform.machine()}-{digest.hexdigest()[:16]}.so"


def compiler_command(source: Path, binary: Path) -> list[str]:
    # pip keeps PyTorch's headers and libraries in its package, and conda in the environment.
    roots = [Path(torch.__file__).parent, Path(sysconfig.get_config_var("prefix"))]
    headers = [root / "include" for root in roots if (root / "include/ATen").is_dir()]
    return [
        *shlex.split(os.environ.get("CXX") or "c++"),
        *("-std=c++20", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-fvisibility=hidden", "-s"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-isystem{folder}" for folder in headers),
        *(str(source), "-o", str(binary), str(_PACKAGE / "libhiercoll.so")),
        *(f"-L{root / 'lib'}" for root in roots),
        *("-ltorch_cpu", "-lc10", "-ldl", "-pthread"),
    ]


def _compile(binary: Path) -> None:
    partial = binary.with_suffix(f".{platform.node()}.partial")  # a lock may not reach across hosts
    command = compiler_command(_PACKAGE / "native/module.cc", partial)
    if shutil.which(command[0]) is None:
        carried = sorted(path.name.split("-")[1] for path in _PACKAGE.glob("backend-*.so"))
        raise RuntimeError(
            f"hier has no binary for this build of PyTorch {torch.__version__} (it has "
            f"{', '.join(carried) or 'none'}), and there is no compiler {command[0]!r} to build one: "
            "install g++ 11 or later, name another in CXX, or install a wheel that was built for this PyTorch"
        )
    notice = f"hiercoll: building the backend for PyTorch {torch.__version__}, once; it takes about a minute\n"
    sys.stderr.write(notice)
    result = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode != 0:
        raise RuntimeError(
            f"hier cannot build its backend for PyTorch {torch.__version__}. It needs PyTorch 2.10 or later, "
            f"and in CXX a compiler for C++20.\n{shlex.join(command)}\n{result.stderr[:4000]}"
        )
    partial.replace(binary)


def build(folder: Path | None = None) -> Path:
    """Returns the binary. If the package has none that fits, it is built once into a folder, or the user's cache."""
    name = _name()
    if (_PACKAGE / name).exists():
        return _PACKAGE / name
    folder = folder or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "hiercoll")
    binary = folder / name
    try:
        if not binary.exists():
            folder.mkdir(parents=True, exist_ok=True)
            with binary.with_suffix(".lock").open("w") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the kernel releases it if the process is killed
                if not binary.exists():
                    _compile(binary)
    except OSError as error:
        raise RuntimeError(
            f"hier cannot build its backend in {folder}: {error}; set XDG_CACHE_HOME to a folder that you can write"
        ) from None
    return binary


if __name__ == "__main__":
    build(_PACKAGE).with_suffix(".lock").unlink(missing_ok=True)
