"""Builds the Go library, the command and the C++ backend into the package. None of them uses Python's headers.

The backend is built for this Python's PyTorch, if it has one. HIERCOLL_PYTHONS names others, or none if it is empty.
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
from setuptools.command.install_scripts import install_scripts

CHECKOUT = Path(__file__).resolve().parents[1]
VERSION = CHECKOUT / "internal/version/VERSION"


def go_build(package: str, output: Path, *flags: str) -> None:
    if sys.platform != "linux":
        sys.exit("hiercoll's Python package runs only on Linux")
    if shutil.which("go") is None:
        sys.exit("building hiercoll needs Go and a C compiler on the PATH: install them, or install a built wheel")
    command = ["go", "build", "-buildvcs=false", *flags, "-o", str(output.resolve()), package]
    subprocess.run(command, cwd=CHECKOUT, env={**os.environ, "CGO_ENABLED": "1"}, check=True)


def build_backends(package: Path) -> None:
    for stale in package.glob("backend-*.so"):
        stale.unlink()
    script, pythons = str(package / "_build.py"), os.environ.get("HIERCOLL_PYTHONS")
    if pythons is None:
        builds = [subprocess.Popen([sys.executable, script])] if importlib.util.find_spec("torch") else []
    else:
        env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}  # pip's would hide PyTorch
        builds = [subprocess.Popen([python, script], env=env) for python in pythons.split(os.pathsep) if python]
    if sum(build.wait() != 0 for build in builds):
        sys.exit("hiercoll's backend could not be built: see above")


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        if self.editable_mode:
            sys.exit("hiercoll is compiled, so it has no editable install: leave out -e")
        library = Path(self.get_ext_fullpath(ext.name)).resolve()
        soname = "-ldflags=-s -w -extldflags=-Wl,-soname,libhiercoll-python.so"  # the backend finds it by that
        go_build("./internal/libhiercoll", library, "-buildmode=c-shared", soname)
        library.with_suffix(".h").unlink(missing_ok=True)
        for file in CHECKOUT / "internal/libhiercoll/hiercoll.h", VERSION:
            shutil.copy(file, library.parent)
        build_backends(library.parent)


class InstallCommand(install_scripts):
    def run(self) -> None:
        super().run()
        go_build("./cmd/hiercoll", Path(self.install_dir, "hiercoll"), "-ldflags=-s -w")


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


if not VERSION.exists():
    sys.exit("hiercoll builds only inside its whole checkout: run `pip install ./python` there")
setup(
    version=VERSION.read_text().strip(),
    ext_modules=[Extension("hiercoll.libhiercoll", [])],
    cmdclass={"build_ext": BuildLibraries, "install_scripts": InstallCommand, "bdist_wheel": AnyPython},
)
