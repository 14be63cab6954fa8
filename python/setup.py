"""Builds the Go library into the package. It is loaded with ctypes, so one wheel suits every Python."""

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
            "-o",
            str(library),
            "./internal/libhiercoll",
        ]
        subprocess.run(command, cwd=HERE.parent, env={**os.environ, "CGO_ENABLED": "1"}, check=True)
        library.with_suffix(".h").unlink(missing_ok=True)
        shutil.copy(HERE.parent / "internal/libhiercoll/hiercoll.h", library.parent)


class AnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(ext_modules=[Extension("hiercoll.libhiercoll", [])], cmdclass={"build_ext": BuildGo, "bdist_wheel": AnyPython})
