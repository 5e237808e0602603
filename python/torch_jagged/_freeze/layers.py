"""The `forward` of a frozen linear layer."""

import sys
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._scope.modules import is_transformed
from .._tensor.tensor import JaggedTensor
from .packed import Packed, Refusing, project, stamp_of

if TYPE_CHECKING:
    from .siblings import Siblings

_MOST_PARTS = 4  # query, key, value, the three together, and then the output


def _is_transposed(layer: nn.Module) -> bool:
    """transformers has a linear layer of its own, whose weights have a column for each output."""
    return type(layer) is getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None)


def is_linear(layer: nn.Module) -> bool:
    """Whether it is a plain linear layer, with no code or kind of weight of someone else's."""
    parameters = dict(layer.named_parameters(recurse=False))
    return (
        (type(layer).forward is nn.Linear.forward or _is_transposed(layer))
        and isinstance(vars(layer).get("forward"), FrozenForward | None)
        and type(parameters.get("weight")) is nn.Parameter
        and parameters["weight"].numel() > 0
    )


def weight_rows(layer: Any) -> Tensor:
    """With a row for each output."""
    weight: Tensor = layer.weight.t() if _is_transposed(layer) else layer.weight
    return weight


def is_taken(x: Any) -> bool:
    """Whether the kernel takes it. Other input goes to the layer's own code."""
    is_plain = type(x) is JaggedTensor or (
        type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided and not x.is_nested
    )
    return (
        is_plain
        and x.dtype in (torch.float32, torch.bfloat16)
        and (torch.compiler.is_compiling() or not is_transformed())
    )


def repack(layer: nn.Module, _: object) -> None:
    """After load_state_dict, since compiled code would not look at the weights again."""
    if forward := frozen_forward(layer):
        forward.packed()


def frozen_forward(layer: nn.Module) -> "FrozenForward | None":
    forward = vars(layer).get("forward")
    return forward if isinstance(forward, FrozenForward) else None


class FrozenForward:
    def __init__(self, layer: nn.Module, dtype: torch.dtype | None) -> None:
        self.layer: Any = layer
        self.dtype = dtype
        self.siblings: Siblings | None = None
        self._stamp: object = None
        self.packed()

    @property
    def __code__(self) -> Any:  # torch.export reads its place in the source
        return type(self.layer).forward.__code__

    @property
    def __wrapped__(self) -> Any:
        return type(self.layer).forward.__get__(self.layer)

    def packed(self) -> Packed:
        """Packs the weights again if they have changed, as after load_state_dict."""
        if not torch.compiler.is_compiling():
            weight, bias = self.layer.weight, self.layer.bias
            if (stamp := stamp_of(weight, bias)) != self._stamp:
                rows = weight_rows(self.layer)
                self._packed, self._stamp = Packed.of(rows, bias, self.dtype), stamp
        return self._packed

    def fused(self, x: Tensor, activation: str, residual: Tensor | None) -> Tensor:
        if torch.is_grad_enabled():
            layer = self.layer
            result: Tensor = Refusing.apply(
                x, self.packed(), activation, residual, layer.weight, layer.bias
            )
            return result
        return project(x, [self.packed()], activation, residual)[0]

    def __call__(self, input: Tensor) -> Any:
        if not is_taken(input):
            return type(self.layer).forward(self.layer, input)
        if self.siblings is None or torch.is_grad_enabled() or torch.compiler.is_compiling():
            return self.fused(input, "none", None)
        return self.siblings.run(self, input)


class FrozenLinear:
    """F.linear for nn.MultiheadAttention, which multiplies by its weights, or by parts of them."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype
        self._packed: dict[object, tuple[object, Packed]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenLinear, (self.dtype,)

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if torch.compiler.is_compiling() or not is_taken(x):
            return F.linear(x, weight, bias)
        part, stamp = (weight.data_ptr(), weight.shape), stamp_of(weight, bias)
        known, packed = self._packed.get(part, (None, None))
        if packed is None or known != stamp:
            if len(self._packed) > _MOST_PARTS:  # so some are of weights that have moved
                self._packed.clear()
            packed = Packed.of(weight, bias, self.dtype)
            self._packed[part] = stamp, packed
        result: Tensor = Refusing.apply(x, packed, "none", None, weight, bias)
        return result
