"""Replacements for the constructors inside torch.nested, with the same signatures.

A parameter named `original` receives the function that is replaced.

Private parts of torch, and why no supported way exists:
- torch.nested has no way to register another class of jagged tensor, and keeps its own class, that
  class's `_ragged_idx` and the fields of its files private.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._pytree import tree_map_only

from .. import _C
from .._tensor.empties import match_empty
from .._tensor.nesting import from_nested
from .._tensor.stock import as_native
from .._tensor.tensor import JaggedTensor

_ops = torch.ops.jagged


def from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Any:
    """Runs in the globals of torch.nested. Unlike the original, it can be exported."""
    if offsets is None:
        if lengths is None:
            raise RuntimeError(
                "nested_tensor_from_jagged: expected offsets or lengths, got neither"
            )
        offsets, lengths = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)), None
    dim = 1 if jagged_dim is None else jagged_dim
    return torch.ops.jagged._from_values.default(
        values, offsets, lengths, dim, min_seqlen, max_seqlen
    )


def load_stock(constructor_kwargs: dict[str, Any]) -> Tensor:
    """A tensor that torch.nested saved, validated and made native. Runs in its globals."""
    fields = constructor_kwargs
    values = fields["values"].detach()
    x: Tensor = torch.ops.jagged._from_values(
        values, fields["offsets"], fields.get("lengths"), fields.get("_ragged_idx", 1), None, None
    )
    return x.detach().requires_grad_(fields.get("requires_grad", False))


def from_offsets(
    original: object,
    values: Tensor,
    offsets: Tensor,
    ragged_idx: int = 1,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Any:
    return from_jagged(values, offsets, None, ragged_idx, min_seqlen, max_seqlen)


def from_windows(
    original: object, tensor: Tensor, starts: Tensor, lengths: Tensor
) -> tuple[Tensor, None, None]:
    return _ops._from_windows.default(tensor, starts, lengths), None, None


def narrow(
    original: Callable[..., Tensor],
    tensor: Tensor,
    dim: int,
    start: Any,
    length: Any,
    layout: torch.layout,
) -> Tensor:
    """`torch.nested.narrow` to the jagged layout. Its usual call skips Python that is slow."""
    usual = dim == 1 and type(start) is int and type(tensor) is type(length) is Tensor
    if usual and not torch.compiler.is_compiling():
        return _C.from_start(tensor, start, length)
    return original(tensor, dim, start, length, layout)


def from_list(
    original: object,
    tensors: list[Tensor],
    offsets: Tensor | None,
    dtype: torch.dtype | None = None,
    device: torch.device | str | int | None = None,
) -> tuple[Tensor, Tensor]:
    if not tensors:
        raise RuntimeError(
            "nested_tensor: cannot construct a nested tensor from an empty tensor list. "
            "For an empty batch, give offsets [0] to nested_tensor_from_jagged"
        )
    target = None if device is None else torch.device(device)
    try:
        x = _ops._from_sequences.default(tensors, dtype, target)
    except RuntimeError:  # torch made each list a tensor by itself, so [] is float32 and 1-D
        x = None
    if x is None:
        alike = [tensor.to(dtype=dtype) for tensor in match_empty(tensors)]
        x = _ops._from_sequences.default(alike, dtype, target)
    return x, x.offsets()


def from_lists(
    original: Callable[..., Tensor],
    tensor_list: Any,
    dtype: torch.dtype | None,
    layout: torch.layout,
    device: Any,
    requires_grad: bool,
    pin_memory: bool,
) -> Tensor:
    """`nested_tensor` makes each list a dense tensor, which one that holds uneven lists is not."""
    options = {"dtype": dtype, "layout": layout, "device": device}
    items = list(tensor_list)
    try:
        dense = [torch.as_tensor(item) for item in items]
    except (ValueError, TypeError, RuntimeError):
        pass
    else:
        if not any(x.dim() > 1 and not x.numel() for x in dense):
            return original(dense, **options, requires_grad=requires_grad, pin_memory=pin_memory)
    with torch.no_grad():
        x = from_nested("nested_tensor", items, torch.as_tensor).to(device=device, dtype=dtype)
    return (x.pin_memory() if pin_memory else x).detach().requires_grad_(requires_grad)


def from_strided(
    original: object,
    ts: Tensor,
    dtype: torch.dtype | None,
    device: torch.device | None,
    layout: torch.layout,
) -> Tensor:
    """`as_nested_tensor` from the strided nested layout to the jagged one. It copies."""
    return from_list(original, list(ts.unbind()), None, dtype, device)[0]


def _holds_native(values: Iterable[Any]) -> bool:
    for value in values:
        kind = type(value)
        if kind is JaggedTensor or (kind in (list, tuple) and _holds_native(value)):
            return True
    return False


def torch_function(
    original: Callable[..., Any],
    cls: type,
    func: Callable[..., Any],
    types: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any] | None,
) -> Any:
    """The `__torch_function__` of torch.nested's class, giving way to native operands."""
    if not (_holds_native(args) or (kwargs and _holds_native(kwargs.values()))):
        return original(cls, func, types, args, kwargs)
    native_args, native_kwargs = tree_map_only(NestedTensor, as_native, (args, kwargs or {}))
    result = func(*native_args, **native_kwargs)
    return args[0] if args and result is native_args[0] else result
