"""A list of tensors as one jagged tensor."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _C
from .internals import concatenate_flat
from .validate import assemble, host_lengths, rows_first


def _check_alike(op: str, tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise ValueError(f"{op}: expected at least one tensor, got none")
    first = tensors[0]
    for i, tensor in enumerate(tensors):
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            found = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
            raise TypeError(f"{op}: expected dense tensors, but item {i} is {found}")
        if tensor.dtype != first.dtype or tensor.device != first.device:
            raise ValueError(
                f"{op}: expected one dtype and device, {first.dtype} on {first.device}, "
                f"but item {i} is {tensor.dtype} on {tensor.device}"
            )


def _divide(op: str, values: Tensor, lengths: Iterable[int]) -> Tensor:
    return assemble(op, values, torch.tensor([0, *itertools.accumulate(lengths)], device="cpu"))


def join(op: str, sequences: Sequence[Tensor]) -> Tensor:
    """A copy that is ragged in the dims in which the sequences differ, or else in their first."""
    if any(getattr(sequence, "layout", None) is torch.jagged for sequence in sequences):
        return _divide(op, torch.cat(list(sequences)), map(len, sequences))
    _check_alike(op, sequences)
    first = sequences[0].shape
    ragged: set[int] = set()
    for i, sequence in enumerate(sequences):
        ragged.update(
            d for d, (a, b) in enumerate(zip(first, sequence.shape, strict=False)) if a != b
        )
        if not 0 < sequence.dim() == len(first):
            raise ValueError(
                f"{op}: sequences need one rank, of at least 1, but "
                f"the first has shape {tuple(first)} and item {i} has {tuple(sequence.shape)}"
            )
    if ragged - {0}:
        return _C.join(op, sequences, sorted(ragged))
    return _divide(op, torch.cat(list(sequences)), (sequence.shape[0] for sequence in sequences))


def pack(tensors: Iterable[Tensor]) -> Tensor:
    """Copies a list of tensors into one jagged tensor, each flattened to a sequence.

    Args:
        tensors: One or more dense tensors of any shapes, with the same dtype and device.

    Returns:
        A jagged tensor of shape (len(tensors), j).
    """
    items = list(tensors)
    _check_alike("pack", items)
    values = concatenate_flat(items)  # a view, if there is only one
    return _divide("pack", values.clone() if len(items) == 1 else values, map(Tensor.numel, items))


def unpack(x: Tensor, like: Iterable[Tensor | Sequence[int]]) -> list[Tensor]:
    """The reverse of `pack`: a view of each sequence, in the shape that it had before.

    Args:
        x: A jagged tensor of shape (batch, j).
        like: For each sequence, a shape or a tensor that has that shape.
    """
    rows_first("unpack", x)
    shapes = [item.shape if isinstance(item, Tensor) else item for item in like]
    if x.dim() != 2 or x.shape[0] != len(shapes):
        raise ValueError(f"unpack: expected shape ({len(shapes)}, j), got {tuple(x.shape)}")
    for i, (shape, length) in enumerate(zip(shapes, host_lengths(x).tolist(), strict=True)):
        if math.prod(shape) != length:
            raise ValueError(
                f"unpack: sequence {i} has {length} elements, "
                f"which do not make shape {tuple(shape)}"
            )
    return [sequence.view(shape) for sequence, shape in zip(x.unbind(), shapes, strict=True)]
