"""Builds the Go library and the C++ backend into the package. Neither uses Python's headers.

The backend is built for this Python's PyTorch, if that can be imported. HIERCOLL_PYTHONS names others.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

HERE = Path(__file__).resolve().parent


class BuildGo(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        if sys.platform != "linux":
            sys.exit("hiercoll runs only on Linux")
        if not (HERE.parent / "go.mod").exists():
            sys.exit("hiercoll builds only inside its whole checkout: run `pip install ./python` there")
        if shutil.which("go") is None:
            sys.exit("building hiercoll needs Go and a C compiler on the PATH: install them, or install a built wheel")
        library = Path(self.get_ext_fullpath(ext.name)).resolve()
        command = [
            "go",
            "build",
            "-buildmode=c-shared",
            "-buildvcs=false",
            "-ldflags=-extldflags=-Wl,-soname,libhiercoll-python.so",
            "-o",
            str(library),
            "./internal/libhiercoll",
        ]
        subprocess.run(command, cwd=HERE.parent, env={**os.environ, "CGO_ENABLED": "1"}, check=True)
        library.with_suffix(".h").unlink(missing_ok=True)
        shutil.copy(HERE.parent / "internal/libhiercoll/hiercoll.h", library.parent)
        build_backends(library.parent)


def build_backends(package: Path) -> None:
    for stale in package.glob("backend-*.so"):
        stale.unlink()
    script = str(package / "_build.py")
    if pythons := os.environ.get("HIERCOLL_PYTHONS"):
        # pip's isolation would hide their PyTorch.
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        builds = [subprocess.Popen([python, script], env=environment) for python in pythons.split(os.pathsep)]
    else:
        builds = [subprocess.Popen([sys.executable, script])] if importlib.util.find_spec("torch") else []
    if any([build.wait() for build in builds]):
        sys.exit("hiercoll's backend could not be built: see above")


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(ext_modules=[Extension("hiercoll.libhiercoll", [])], cmdclass={"build_ext": BuildGo, "bdist_wheel": AnyPython})
