"""Loads the native libraries, which work only with the torch that they were built for."""

import importlib
import re
from pathlib import Path

import torch

_FOLDER = Path(__file__).parents[1]
_CUDA = _FOLDER / "libtorch_jagged_cuda.so"
_REINSTALL = (
    "Build it again for the torch that you have, from its source folder, sdist or git URL:\n"
    "    pip install --force-reinstall --no-deps --no-cache-dir <source>"
)


def _check(built_for: str, cuda_built_for: str) -> None:
    if re.findall(r"\d+", torch.__version__)[:3] != built_for.split("."):
        raise ImportError(
            f"torch_jagged was built for torch {built_for}, "
            f"but torch {torch.__version__} is installed. {_REINSTALL}"
        )
    if cuda_built_for and torch.version.cuda and torch.version.cuda.split(".")[0] != cuda_built_for:
        raise ImportError(
            f"torch_jagged was built for CUDA {cuda_built_for}, "
            f"but this torch is for CUDA {torch.version.cuda}. {_REINSTALL}"
        )


def _load() -> None:
    try:
        built_for, _, cuda_built_for = (
            (_FOLDER / "built_for.txt").read_text().strip().partition(" ")
        )
    except FileNotFoundError:
        raise ImportError(f"torch_jagged in {_FOLDER} has not been built. {_REINSTALL}") from None
    _check(built_for, cuda_built_for)
    try:
        importlib.import_module(".._C", __package__)
        if cuda_built_for and torch.version.cuda:
            torch.ops.load_library(str(_CUDA))
    except (ImportError, OSError) as error:
        raise ImportError(
            f"torch_jagged does not load with this build of torch {torch.__version__}. {_REINSTALL}"
        ) from error


_load()
