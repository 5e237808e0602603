"""torch.nested's own jagged tensors, as native ones.

Private parts of torch, and why no supported way exists:
- `_ragged_idx`: torch.nested's class has no public way to tell its ragged dim.
"""

from typing import Any

import torch

from .. import _C
from .tensor import JaggedTensor


def as_native(x: Any) -> Any:
    """A native view of a tensor whose layout is `torch.jagged`."""
    if type(x) is JaggedTensor:
        return x
    return torch.ops.jagged._from_values.default(
        x.values(), x.offsets(), x.lengths(), x._ragged_idx, None, None
    )


def is_hidden(x: object) -> bool:
    """Whether it is a tensor of the scope that this code runs in, with one for each sequence."""
    return type(x) is JaggedTensor and not torch.compiler.is_compiling() and _C.is_in_scope()
