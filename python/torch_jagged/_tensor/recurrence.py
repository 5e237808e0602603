"""A linear recurrence along each sequence."""

import torch
from torch import Tensor

from .size import RaggedNumber
from .size_calls import operand


def recurrence(a: Tensor | float, b: Tensor, *, dim: int = 1, reverse: bool = False) -> Tensor:
    """h[t] = a[t] * h[t - 1] + b[t] along each sequence, from h[-1] = 0.

    Args:
        a: The factor of each step: a number, or a tensor that broadcasts against `b`.
        b: The input of each step.
        dim: The dim of the steps. No other dim may differ among the sequences.
        reverse: Whether to start at each sequence's end, with h[t + 1] in place of h[t - 1].

    Returns:
        h, at every step.
    """
    if not isinstance(b, Tensor) or not isinstance(
        a, Tensor | int | float | complex | RaggedNumber
    ):
        raise TypeError(
            "recurrence: expected a tensor or a number, and a tensor, "
            f"but got {type(a).__name__} and {type(b).__name__}"
        )
    if not isinstance(a, Tensor):
        kind = 1.0 if isinstance(a, RaggedNumber) else a
        b = b.to((b.new_empty(0) * kind).dtype)  # torch.result_type would break a compiled graph
        dtype = torch.promote_types(b.dtype, torch.float32) if b.is_floating_point() else b.dtype
        if isinstance(a, RaggedNumber):
            a = operand(b, a, b.dtype)
        else:
            a = torch.full((), a, dtype=dtype, device=b.device)
    h: Tensor = torch.ops.jagged._recur.default(a, b, dim, reverse)
    return h
