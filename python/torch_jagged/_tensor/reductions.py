"""The reductions that pick an element, with a result for lists that have none."""

from collections.abc import Sequence

import torch
from torch import Tensor

_ops = torch.ops.jagged


def _listed(dim: int | Sequence[int]) -> list[int]:
    return [dim] if isinstance(dim, int) else list(dim)


def amax(x: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, fill: float) -> Tensor:
    """`torch.amax`, which gives `fill` for an empty list in place of an error.

    Args:
        x: A jagged or a dense tensor.
        dim: The dims to reduce.
        keepdim: Whether those dims stay, with size 1.
        fill: The result where there is no element.
    """
    result: Tensor = _ops._filled_amax.default(x, _listed(dim), keepdim, fill)
    return result


def amin(x: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, fill: float) -> Tensor:
    """`torch.amin`, which gives `fill` for an empty list in place of an error.

    Args:
        x: A jagged or a dense tensor.
        dim: The dims to reduce.
        keepdim: Whether those dims stay, with size 1.
        fill: The result where there is no element.
    """
    result: Tensor = _ops._filled_amin.default(x, _listed(dim), keepdim, fill)
    return result


def argmax(x: Tensor, dim: int, keepdim: bool = False, *, fill: int) -> Tensor:
    """`torch.argmax`, which gives `fill` for an empty list in place of an error.

    Args:
        x: A jagged or a dense tensor.
        dim: The dim to reduce.
        keepdim: Whether that dim stays, with size 1.
        fill: The result where there is no element, such as -1.
    """
    result: Tensor = _ops._filled_argmax.default(x, dim, keepdim, fill)
    return result


def argmin(x: Tensor, dim: int, keepdim: bool = False, *, fill: int) -> Tensor:
    """`torch.argmin`, which gives `fill` for an empty list in place of an error.

    Args:
        x: A jagged or a dense tensor.
        dim: The dim to reduce.
        keepdim: Whether that dim stays, with size 1.
        fill: The result where there is no element, such as -1.
    """
    result: Tensor = _ops._filled_argmin.default(x, dim, keepdim, fill)
    return result
