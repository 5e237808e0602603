"""torch.masked on jagged tensors.

Its functions are ordinary tensor code behind a test for `torch.strided`. They run here as they are,
in a copy of their module in which that name means `torch.jagged`.

Private parts of torch, and why no supported way exists:
- `masked._ops`: it is that module.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .first_branch import original_of

NAMES = (
    *("amax", "amin", "argmax", "argmin", "cumprod", "cumsum", "log_softmax", "logsumexp", "mean"),
    *("median", "norm", "normalize", "prod", "softmax", "softmin", "std", "sum", "var"),
)


class _Torch:
    strided = torch.jagged

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)


@functools.cache
def _namespace() -> dict[str, Any]:
    module = vars(torch.masked._ops)  # the helpers that test the layout have no public names
    namespace: dict[str, Any] = module | {"torch": _Torch()}
    for name, function in module.items():
        if getattr(function, "__globals__", None) is module:
            namespace[name] = original_of(function, namespace)
    return namespace


def call(original: Callable[..., Any], input: Tensor, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("mask") is not None:
        input, kwargs["mask"] = torch.broadcast_tensors(input, kwargs["mask"])
    return _namespace()[original.__name__](input, *args, **kwargs)
