"""`torch.compile` for a function that stands in for eager code, on behalf of many callers.

Private parts of torch, and why no supported way exists:
- AOTAutograd's settings: `torch.compile` has no argument for these two.
"""

from collections.abc import Callable
from typing import Any

import torch


def compile_for_all(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its backward pass can run twice, and a failure to compile that shows in the forward call."""
    from torch._functorch import config as autograd

    compiled = torch.compile(function, fullgraph=True)
    settings: Any = torch.compiler.config

    def run(*args: Any, **kwargs: Any) -> Any:
        with (
            settings.patch(recompile_limit=128),
            autograd.patch(donated_buffer=False, force_non_lazy_backward_lowering=True),
        ):
            return compiled(*args, **kwargs)

    return run
