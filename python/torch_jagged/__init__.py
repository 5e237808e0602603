"""A PyTorch dispatcher backend for jagged tensors.

Importing registers `torch.ops.jagged` and the file format. `enable()` makes the jagged
constructors of `torch.nested` return native tensors.
"""

import torch  # noqa: F401  (loads the libraries that the extension links to)

from . import _flops, _storage  # noqa: F401  (they register themselves)
from ._patches import disable, enable
from ._tensor import JaggedTensor

__all__ = ["JaggedTensor", "disable", "enable"]
__version__ = "0.1.0"
