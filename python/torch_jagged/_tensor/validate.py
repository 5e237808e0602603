"""Shared by the converters: checks arguments, and takes jagged tensors apart or builds them."""

import importlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .stock import as_native
from .tracing import is_traced


class Parts(NamedTuple):
    """The real rows alone. They are a view of the tensor, unless it has holes."""

    values: Tensor
    offsets: Tensor


def native(op: str, x: object) -> Any:
    if not (isinstance(x, Tensor) and x.layout == torch.jagged):
        found = f"a tensor of layout {x.layout}" if isinstance(x, Tensor) else type(x).__name__
        raise TypeError(f"{op}: expected a jagged tensor, got {found}")
    return as_native(x)


def has_rows_first(op: str, x: Tensor) -> bool:
    return bool(native(op, x)._has_rows_first)


def rows_first(op: str, given: Tensor) -> Any:
    x = native(op, given)
    if not x._has_rows_first:
        raise ValueError(f"{op}: expected shape (batch, j, ...), got {tuple(x.shape)}")
    return x


def parts_of(op: str, given: Tensor) -> Parts:
    x = rows_first(op, given)
    packed = x if x._shown_lengths is None else x.contiguous()
    return Parts(packed.values(), packed.offsets())


def outer_parts_of(op: str, given: Tensor) -> Parts:
    """`parts_of`, for a list of lists too, whose values are jagged."""
    x = native(op, given)
    return Parts(x.values(), x.offsets()) if x._has_lists_first else parts_of(op, x)


def host_lengths(x: Tensor) -> Tensor:
    """On the CPU. It waits for a device only if the lengths have never been read."""
    return _C.host_lengths(as_native(x))


def integers(op: str, name: str, given: Tensor | Sequence[int]) -> Tensor:
    """A vector of int64, from any integer dtype or from a list."""
    vector = given if isinstance(given, Tensor) else torch.tensor(given, device="cpu")
    inexact = vector.is_floating_point() or vector.is_complex() or vector.dtype == torch.bool
    if vector.dim() != 1 or (inexact and len(vector) > 0):
        raise ValueError(
            f"{op}: {name} must be a vector of integers, "
            f"got {vector.dtype} of shape {tuple(vector.shape)}"
        )
    return vector.long()


def offsets_of(lengths: Tensor) -> Tensor:
    return F.pad(lengths.cumsum(0), (1, 0))


def assemble(op: str, values: Tensor, offsets: Tensor) -> Tensor:
    """A view of `values`, every row of which must belong to a sequence."""
    if not isinstance(values, Tensor) or values.dim() == 0:
        found = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise ValueError(f"{op}: values must be a tensor of shape (rows, ...), got {found}")
    if values.is_nested:
        values = native(op, values)
        if not values._has_batch_first:
            raise ValueError(f"{op}: jagged values need their batch in dim 0, got {values.shape}")
    # A tracer checks them in its graph. Otherwise one read serves the check and the tensor.
    readable = offsets if is_traced() or offsets.is_meta else offsets.cpu()
    checked = torch.ops.jagged._checked_offsets.default(readable, None, values.shape[0], op)
    if is_traced() or values.is_meta:
        checked = checked.to(values.device)
    x: Tensor = torch.ops.jagged._from_values.default(values, checked, None, 1, None, None)
    return x


def optional_module(op: str, name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{op} needs {name.partition('.')[0]}: install it, or torch_jagged's '{extra}' extra"
        ) from error
