"""A linear layer's weights in the layout of csrc/kernels/cpu/linear.h, and products with them."""

import ctypes
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._scope.modules import version_of

_PANEL = 16
_SAMPLE = 32  # bytes
_frozen_linear = torch.ops.jagged._frozen_linear.default


def can_pack(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype in (torch.float32, torch.bfloat16)


def _samples(x: Tensor) -> bytes:
    """A few of its bytes. Reading them through torch would take longer than a small product."""
    if not x.is_cpu or not x.is_contiguous():
        return b""
    start, size = x.data_ptr(), min(x.nbytes, _SAMPLE)
    last = x.nbytes - size
    return b"".join([ctypes.string_at(start + at, size) for at in (0, last // 2, last)])


def stamp_of(*tensors: Tensor | None) -> list[tuple[int, int, bytes]]:
    """Changes when a dense tensor is replaced, moved or written to.

    No version counts a write through `.data`, as when PEFT merges an adapter. The samples show one
    that changes the whole tensor.
    """
    return [
        (x.data_ptr(), 0 if x.is_inference() else version_of(x), _samples(x))
        for x in tensors
        if x is not None
    ]


@dataclasses.dataclass(eq=False)
class Packed:
    weights: Tensor
    scales: Tensor | None
    bias: Tensor | None
    columns: int
    depth: int

    @classmethod
    def of(cls, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> "Packed":
        """`weight` has a row for each output."""
        if not can_pack(weight):
            raise TypeError(
                "freeze: a frozen layer needs float32 or bfloat16 weights on the CPU, "
                f"but now has {weight.dtype} on {weight.device}"
            )
        weight, scales = weight.detach(), None
        if dtype == torch.int8:
            scale = weight.float().abs().amax(1, keepdim=True) / 127
            weight = (weight / scale).nan_to_num(0).round().clamp(-127, 127)
            scales = torch.stack([scale[:, 0], weight.sum(1)])
        weight = weight.to(dtype or weight.dtype)
        (columns, depth), in_word = weight.shape, 4 // weight.itemsize
        padded = F.pad(weight, (0, -depth % (in_word * _PANEL), 0, -columns % (2 * _PANEL)))
        panels = padded.reshape(len(padded) // _PANEL, _PANEL, -1, in_word, _PANEL)
        bias = None if bias is None else bias.detach().float().contiguous()
        return cls(panels.permute(0, 2, 4, 1, 3).contiguous(), scales, bias, columns, depth)


def project(
    x: Tensor, layers: Sequence[Packed], activation: str = "none", residual: Tensor | None = None
) -> list[Tensor]:
    results: list[Tensor] = _frozen_linear(
        x,
        [layer.weights for layer in layers],
        [layer.scales for layer in layers],
        [layer.bias for layer in layers],
        [layer.columns for layer in layers],
        layers[0].depth,
        activation,
        residual,
    )
    return results


class Refusing(torch.autograd.Function):
    """The same product, for inputs or parameters that require a gradient."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, layer: Packed, activation: str, residual: Tensor | None, *_: Any
    ) -> Tensor:
        return project(x, [layer], activation, residual)[0]

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "freeze: a frozen model has no gradients. Train the model before it is frozen, or "
            "call it under torch.no_grad() if only what follows it is to be trained"
        )
