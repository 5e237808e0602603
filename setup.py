"""Builds the native libraries with CMake. The rest of the metadata is in pyproject.toml."""

import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
SUPPORTED_TORCH = "torch>=2.11,<2.17"
# For a CUDA build that is told of no architecture and sees no GPU.
DEFAULT_ARCHITECTURES = "8.0;9.0+PTX"


def torch_requirement(path: list[str]) -> str | None:
    """Exactly the torch that is installed on this path: a library works with no other."""
    for found in importlib.metadata.distributions(name="torch", path=path):
        return f"torch=={found.version.partition('+')[0]}"
    return None


def cuda_options() -> list[str]:
    """CUDA is built if a GPU is visible or FORCE_CUDA is 1, and never if that is 0."""
    import torch

    forced = os.environ.get("FORCE_CUDA", "")
    if forced == "0" or not (forced == "1" or torch.cuda.is_available()):
        return ["-DJAGGED_CUDA=OFF"]
    from torch.utils import cpp_extension

    nvcc = shutil.which("nvcc", path=f"{cpp_extension.CUDA_HOME}/bin") or shutil.which("nvcc")
    found = (
        re.findall(r"release (\d+)", subprocess.getoutput(f"'{nvcc}' --version")) if nvcc else []
    )
    if not torch.version.cuda or found != torch.version.cuda.split(".")[:1]:
        problem = (
            f"the CUDA kernels need an nvcc of torch's CUDA version, {torch.version.cuda}, "
            f"but found {f'version {found[0]}' if found else 'none'}"
        )
        if forced == "1":
            sys.exit(f"FORCE_CUDA=1: {problem}")
        print(f"warning: {problem}. Building without them", file=sys.stderr)
        return ["-DJAGGED_CUDA=OFF"]
    if not torch.cuda.is_available() and not os.environ.get("TORCH_CUDA_ARCH_LIST"):
        os.environ["TORCH_CUDA_ARCH_LIST"] = DEFAULT_ARCHITECTURES
    flags = ";".join(cpp_extension._get_cuda_arch_flags())
    return ["-DJAGGED_CUDA=ON", f"-DCMAKE_CUDA_COMPILER={nvcc}", f"-DJAGGED_CUDA_FLAGS={flags}"]


class CMakeBuild(build_ext):
    def run(self) -> None:
        # An in-place build keeps its folder, so that the next one is incremental.
        build = ROOT / "build" / "cmake" if self.inplace else Path(self.build_temp)
        prefix = ROOT / "python" if self.inplace else Path(self.build_lib).resolve()
        jobs = os.environ.get("MAX_JOBS", str(os.cpu_count() or 1))
        options = [f"-DPython_EXECUTABLE={sys.executable}", *cuda_options()]
        # Any other build folder may name tools of an isolated environment that is gone.
        fresh = [] if self.inplace else ["--fresh"]
        steps: list[list[str | Path]] = [
            [*fresh, "-S", ROOT, "-B", build, "-G", "Ninja", *options],
            ["--build", build, "--parallel", jobs],
            ["--install", build, "--prefix", prefix],
        ]
        for step in steps:
            subprocess.run(["cmake", *step], check=True)


# An isolated build first comes here without torch, and asks for the one that the user has.
building_with = torch_requirement(sys.path)
users_torch = torch_requirement([sysconfig.get_path("platlib")])
setup(
    setup_requires=[] if building_with else [users_torch or SUPPORTED_TORCH],
    install_requires=[building_with or SUPPORTED_TORCH],
    ext_modules=[Extension("torch_jagged._C", sources=[])],
    cmdclass={"build_ext": CMakeBuild},
)
