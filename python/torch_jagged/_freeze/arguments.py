"""A call's arguments, as their kind and the dense tensors that a plan takes."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._tensor.internals import user_attributes
from .._tensor.tensor import JaggedTensor

ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device, torch.Size})
_MOST_DEPTH = 8


class Unplannable(Exception):
    """No plan takes such an argument."""


class Arguments:
    """Calls of one `kind` differ only in the sizes and the elements of their `tensors`."""

    def __init__(self, arguments: Any) -> None:
        self.tensors: list[Tensor] = []
        self._met: dict[int, tuple[int, Any]] = {}
        self.kind = self._describe(arguments, _MOST_DEPTH)

    def _describe(self, value: Any, depth: int) -> Hashable:
        kind: Any = type(value)
        if kind in ATOMS:
            return kind, (value.hex() if kind is float else value)
        if (known := self._met.get(id(value))) is not None:
            return None, known[0]
        self._met[id(value)] = len(self._met), value
        if kind is Tensor or kind is nn.Parameter:
            return Tensor, self._dense(value)
        if kind is JaggedTensor:
            if _C.is_of_a_scope(value) or _C.is_undecided(value) or vars(value):
                raise Unplannable
            parts = _C.values_view(value), *_C.structure_tensors(value)
            return kind, _C.form_of(value), *[self._describe(x, 1) for x in parts]
        if depth and kind is dict and all(type(name) is str for name in value):
            return kind, tuple(value), *[self._describe(x, depth - 1) for x in value.values()]
        if depth and (
            kind is list or kind is tuple or (kind.__base__ is tuple and hasattr(kind, "_make"))
        ):
            return kind, None, *[self._describe(x, depth - 1) for x in value]
        raise Unplannable

    def _dense(self, x: Tensor) -> Hashable:
        if (
            not x.is_cpu
            or x.layout is not torch.strided
            or x.is_nested
            or x.is_quantized
            or x.is_conj()
            or x.is_neg()
            or not x.numel()
            or _C.needs_marks(x)
            or (vars(x) and user_attributes(x))
        ):
            raise Unplannable
        order = None
        if not x.is_contiguous():
            order = tuple(sorted(range(x.dim()), key=x.stride().__getitem__, reverse=True))
            x = x.permute(order).contiguous()
        self.tensors.append(x)
        return x.dtype, x.dim(), order


def build(kind: Any, tensors: Iterator[Tensor]) -> Any:
    """Arguments of this kind, made of these tensors."""
    met: list[Any] = []

    def make(kind: Any) -> Any:
        cls, detail, *parts = kind
        if cls in ATOMS:
            return float.fromhex(detail) if cls is float else detail
        if cls is None:
            return met[detail]
        met.append(None)
        place = len(met) - 1
        met[place] = _MAKERS.get(cls, _sequence)(
            cls, detail, [make(part) for part in parts], tensors
        )
        return met[place]

    return make(kind)


def _sequence(cls: Any, _: None, items: list[Any], __: object) -> Any:
    return getattr(cls, "_make", cls)(items)


def _tensor(_: type, detail: Any, __: object, tensors: Iterator[Tensor]) -> Tensor:
    x, order = next(tensors), detail[2]
    return x if order is None else x.permute([order.index(dim) for dim in range(len(order))])


_MAKERS: dict[type, Callable[..., Any]] = {
    Tensor: _tensor,
    JaggedTensor: lambda _, form, parts, __: _C.assemble(parts[0], parts[1:], form),
    dict: lambda _, names, items, __: dict(zip(names, items, strict=True)),
}
