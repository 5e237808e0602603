"""A PyTorch dispatcher backend for jagged tensors.

A jagged tensor is a batch of sequences of different lengths, stored without padding. There are
three ways to use the package:

- `huggingface.adapt(model)` makes a transformers model skip its padding.
- `enable()` lets your own PyTorch code run on jagged tensors. `batched(model)` runs code that was
  written for one sequence at a time, even if it branches or loops on the length.
- `torch.ops.jagged` offers the kernels on plain values and offsets.

Importing the package registers those ops, and lets `torch.load` read jagged tensors.
"""

import importlib
from types import ModuleType

from . import _tensor  # noqa: F401  (loads the C++, which the rest needs)

# isort: split
from . import _attention, _compile, _storage, distributed  # noqa: F401
from ._freeze import freeze, unfreeze
from ._patches import disable, enable
from ._scope import batched
from ._tensor.convert import (
    from_batch_index,
    from_cu_seqlens,
    from_lengths,
    from_packed_sequence,
    from_padded,
    to_batch_index,
    to_cu_seqlens,
    to_lengths,
    to_packed_sequence,
    to_padded,
)
from ._tensor.lists import pack, unpack
from ._tensor.recurrence import recurrence
from ._tensor.reductions import amax, amin, argmax, argmin
from ._tensor.search import farthest, maxsim, nearest
from ._tensor.tensor import JaggedTensor
from ._tensor.warnings import FallbackWarning
from .data.collate import collate
from .data.sampler import TokenBudgetSampler
from .integrations import flops as _flops  # noqa: F401  (registers its formulas)
from .integrations.torchrec import from_torchrec, to_torchrec
from .io.arrays import from_arrow, from_numpy, to_arrow, to_numpy
from .io.safetensors import load_safetensors, save_safetensors

__all__ = [
    "FallbackWarning",
    "JaggedTensor",
    "TokenBudgetSampler",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "batched",
    "collate",
    "disable",
    "distributed",
    "enable",
    "farthest",
    "freeze",
    "from_arrow",
    "from_batch_index",
    "from_cu_seqlens",
    "from_lengths",
    "from_numpy",
    "from_packed_sequence",
    "from_padded",
    "from_torchrec",
    "load_safetensors",
    "maxsim",
    "nearest",
    "pack",
    "recurrence",
    "save_safetensors",
    "to_arrow",
    "to_batch_index",
    "to_cu_seqlens",
    "to_lengths",
    "to_numpy",
    "to_packed_sequence",
    "to_padded",
    "to_torchrec",
    "unfreeze",
    "unpack",
]
__version__ = "0.4.0"


def __getattr__(name: str) -> ModuleType:
    if name == "huggingface":  # optional, and slow to import
        return importlib.import_module(".huggingface", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
