"""Lets the experts of a mixture take the tokens of the whole batch at once."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..._scope.traced import on_whole_batch
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import parts_of
from .context import current


def _on_rows(experts: Callable[..., Tensor], first: Tensor, *others: Tensor) -> Any:
    if not first.is_nested:
        return experts(*(x.flatten(0, 1) for x in (first, *others))).unflatten(0, first.shape[:2])
    rows, offsets = parts_of("adapt", first)
    mixed = experts(rows, *(parts_of("adapt", x).values for x in others))
    return torch.ops.jagged._from_values(mixed, offsets, None, 1, None, None)


def _mix(original: Callable[..., Tensor], module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """Each argument has a row for each token: its features, its experts and their weights."""
    if kwargs or not all(isinstance(x, JaggedTensor) and x.dim() == 2 for x in args):
        return original(module, *args, **kwargs)
    experts = functools.partial(_on_rows, functools.partial(original, module))
    return on_whole_batch(experts, *(x[None] for x in args))[0]


def lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `ExpertsInterface.get_interface`. A user's function may mix tokens, so it stays in."""

    def find(interface: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(interface, *args, **kwargs)
        in_scope = current.is_in_backbone if torch.compiler.is_compiling() else _C.is_in_scope()
        if in_scope and getattr(found, "__module__", "").startswith("transformers."):
            return functools.partial(_mix, found)
        return found

    return find
