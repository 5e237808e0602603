"""Lets jagged tensors into higher-order operators, such as a compiled checkpoint or `torch.cond`.

Those are dispatched in Python, and raise at a key that they have no kernel for. They skip the key
at which the rules run, and the ops in their bodies then meet it as usual.

Private parts of torch, and why no supported way exists:
- `torch._ops`' lists of these operators and of the keys that they skip: a fallback that is
  registered for all ops does not apply to them.
- `_dispatch_key_parse`: Python has no name for the key.
"""

import functools

import torch
from torch import _ops

from .. import _C


@functools.cache
def let_jagged_in() -> None:
    key = torch._C._dispatch_key_parse(_C.rule_key)
    _ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for operator in _ops._higher_order_ops.values():
        operator.fallthrough(key)
