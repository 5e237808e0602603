"""Builds the native libraries with CMake. The metadata is in pyproject.toml."""

import os
import subprocess
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent


class CMakeBuild(build_ext):
    def run(self) -> None:
        # An in-place build keeps its folder, so that the next one is incremental.
        build = ROOT / "build" / "cmake" if self.inplace else Path(self.build_temp)
        prefix = ROOT / "python" if self.inplace else Path(self.build_lib).resolve()
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        steps: list[list[str | Path]] = [
            ["-S", ROOT, "-B", build, "-G", "Ninja", f"-DPython_EXECUTABLE={sys.executable}"],
            ["--build", build, "--parallel", jobs],
            ["--install", build, "--prefix", prefix],
        ]
        for step in steps:
            subprocess.run(["cmake", *step], check=True)


setup(ext_modules=[Extension("torch_jagged._C", sources=[])], cmdclass={"build_ext": CMakeBuild})
