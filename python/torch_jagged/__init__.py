"""A PyTorch dispatcher backend for jagged tensors.

Importing registers `torch.ops.jagged` and the file format. `enable()` makes the jagged
constructors of `torch.nested` return native tensors.
"""

import importlib
from types import ModuleType

import torch  # noqa: F401  (loads the libraries that the extension links to)

from . import _flops, _storage  # noqa: F401  (they register themselves)
from ._patches import disable, enable
from ._tensor import JaggedTensor

__all__ = ["JaggedTensor", "disable", "enable"]
__version__ = "0.1.0"


def __getattr__(name: str) -> ModuleType:
    if name == "huggingface":  # optional, and slow to import
        return importlib.import_module(".huggingface", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
