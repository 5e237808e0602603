"""Patches for torch functions that would misread a jagged tensor. Each receives torch's own.

Private parts of torch, and why no supported way exists:
- `nn._reduction`: nothing public turns the name of a reduction into the number that an op takes.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._tensor.stock import as_native, is_hidden

Function = Callable[..., Any]


def _own_bags(original: Function, input: Tensor, weight: Tensor, offsets: Any, *args: Any) -> Any:
    """In a scope, each row is a bag, as in a dense batch."""
    if input.dim() != 2 or offsets is not None:
        return original(input, weight, offsets, *args)
    *options, weights, _, padding = args
    firsts = torch.arange(input.size(0), device=input.device) * input.size(1)
    flat = None if weights is None else weights.expand_as(input).flatten()
    return original(input.flatten(), weight, firsts.to(input.dtype), *options, flat, False, padding)


def batch_norm(
    original: Function,
    input: Tensor,
    mean: Tensor | None,
    variance: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Any:
    """The original counts each channel's values from the sizes. The rule counts the real ones."""
    if eps <= 0:
        return original(input, mean, variance, weight, bias, training, momentum, eps)
    cudnn = torch.backends.cudnn.enabled
    return torch.batch_norm(input, weight, bias, mean, variance, training, momentum, eps, cudnn)


def embedding_bag(original: Function, input: Tensor, *args: Any) -> Any:
    """The original reads values() and offsets() as if there were no holes."""
    if is_hidden(input):
        return _own_bags(original, input, *args)
    input = input.contiguous()

    def aligned(value: Any) -> Any:
        if isinstance(value, Tensor) and value.is_nested:
            return torch.broadcast_tensors(value, input)[0].contiguous()
        return value

    return original(input, *map(aligned, args))


def binary_cross_entropy(
    original: Function,
    input: Tensor,
    target: Tensor,
    weight: Tensor,
    size_average: bool | None,
    reduce: bool | None,
    reduction: str,
) -> Any:
    """The original broadcasts a weight by integer sizes."""
    # torch has no public reader of these arguments, and its warning and error must be kept.
    if size_average is not None or reduce is not None:
        reduction = torch.nn._reduction.legacy_get_string(size_average, reduce)
    torch.nn._reduction.get_enum(reduction)  # raises for an unknown one
    losses = original(input, target, reduction="none") * weight
    return losses if reduction == "none" else getattr(losses, reduction)()


def causal_upper_left(original: Function, queries: Any, keys: Any) -> Tensor:
    """The original allocates a dense tensor of these sizes. A mask means the same to attention."""
    return torch.ones(queries, keys, dtype=torch.bool).tril()


def causal_lower_right(original: Function, queries: Any, keys: Any) -> Tensor:
    return torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)


def compare_values(original: Function, pair: Any, actual: Tensor, expected: Tensor) -> None:
    """assert_close compares values(), so both are brought to one order, without holes."""
    actual, expected = (as_native(x) if x.layout == torch.jagged else x for x in (actual, expected))
    if actual.is_nested and len(_C.form_of(actual)[0]) > 1:
        expected = torch.empty_like(actual, dtype=expected.dtype).copy_(expected.detach())
        while _C.form_of(actual)[1]:
            actual, expected = actual.values(), expected.values()
    original(pair, actual.contiguous(), expected.contiguous())
