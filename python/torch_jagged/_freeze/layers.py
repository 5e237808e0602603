"""The `forward` of a frozen linear layer. C++ keeps the packed copy of its weight up to date."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import _C
from .._scope.modules import is_transformed
from .._tensor.tensor import JaggedTensor
from .._tensor.tracing import is_traced

_frozen_linear = torch.ops.jagged._frozen_linear.default
_DENSE = (Tensor, nn.Parameter)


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


def can_pack(x: Tensor) -> bool:
    return x.is_cpu and x.dtype in (torch.float32, torch.bfloat16)


def _is_taken(x: Any, weight: Tensor) -> bool:
    """Whether the kernel takes them. Otherwise the layer's own code does."""
    if is_traced():
        is_plain = isinstance(x, Tensor) and (x.layout is torch.jagged or not x.is_nested)
    else:
        is_plain = type(x) in (*_DENSE, JaggedTensor) and type(weight) in _DENSE
        is_plain = is_plain and not is_transformed()
    is_dense = is_plain and (x.layout is torch.strided or isinstance(x, JaggedTensor))
    return is_dense and can_pack(x) and can_pack(weight) and weight.layout is torch.strided


class _Refusing(torch.autograd.Function):
    """The same product, for inputs or parameters that require a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Any, dtype: Any) -> Any:
        return _frozen_linear(x, weight, bias, dtype)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "freeze: a frozen model has no gradients. Call torch_jagged.unfreeze(model) to train "
            "it, or call it under torch.no_grad() if only what follows it is to be trained"
        )


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Any:
    # nn.TransformerEncoder makes such a tensor of a padded batch.
    if x.is_nested and x.layout is torch.strided:
        parts = x.unbind()
        rows = _multiply(torch.cat(parts), weight, bias, dtype)
        return torch.nested.as_nested_tensor(list(rows.split([len(part) for part in parts])))
    return (_Refusing.apply if torch.is_grad_enabled() else _frozen_linear)(x, weight, bias, dtype)


class StandsForForward:
    """An attribute in place of the `forward` of a module's class."""

    module: Any

    def for_twin(self, twin_of: Callable[[Any], Any]) -> Any:
        """The same for a copy of the model, given what finds the copy of each object."""
        twin = copy.copy(self)
        twin.module = twin_of(self.module)
        return twin

    @property
    def __code__(self) -> Any:  # torch.export reads its place in the source
        return type(self.module).forward.__code__

    @property
    def __wrapped__(self) -> Any:
        return type(self.module).forward.__get__(self.module)


class FrozenForward(StandsForForward):
    def __init__(self, layer: nn.Module, dtype: torch.dtype | None) -> None:
        self.__setstate__({"layer": layer, "dtype": dtype})

    def __copy__(self) -> "FrozenForward":
        twin = FrozenForward(self.module, self.dtype)
        twin.is_owner = False
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {"layer": self.module, "dtype": self.dtype}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.module, self.dtype = state["layer"], state["dtype"]
        self.is_owner = True

    def __del__(self, forget: Callable[[Tensor], None] = _C.forget_packed) -> None:
        """The copy of a weight that is gone would otherwise stay until another is packed."""
        for table in vars(self.module).values() if vars(self).get("is_owner") else ():
            for x in table.values() if type(table) is dict else ():
                if type(x) is nn.Parameter and x.layout is torch.strided and not x.is_nested:
                    forget(x)

    def __call__(self, input: Tensor) -> Any:
        layer = self.module
        weight = layer.weight
        if not _is_taken(input, weight):
            return type(layer).forward(layer, input)
        rows = weight.t() if _is_transposed(layer) else weight
        return _multiply(input, rows, layer.bias, self.dtype)


class FrozenLinear:
    """F.linear for nn.MultiheadAttention, which multiplies by its weights, or by parts of them."""

    def __init__(self, dtype: torch.dtype | None) -> None:
        self.dtype = dtype

    def for_twin(self, _: object) -> "FrozenLinear":
        return self

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        if not _is_taken(x, weight):
            return F.linear(x, weight, bias)
        return _multiply(x, weight, bias, self.dtype)
