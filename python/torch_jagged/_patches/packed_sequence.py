"""Lets pack_padded_sequence take a jagged tensor, and pad_packed_sequence give one back.

A PackedSequence is dense. Recurrent layers pass its `batch_sizes` on as the same object, so an
attribute of that tensor tells that the result should be jagged again.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from .. import _C
from .._tensor.convert import from_packed_sequence, to_packed_sequence
from .._tensor.size import RaggedSize
from .._tensor.stock import is_hidden

MARK = "came_from_jagged"


def _pack_one(x: Tensor, lengths: Any) -> PackedSequence:
    """In a scope: a packed batch of one is its sequence."""
    lengths = torch.as_tensor(lengths, dtype=torch.int64)
    if x.size(0) != 1 or lengths.shape != (1,) or not 0 < lengths[0] <= x.size(1):
        _C.refuse("it packs several sequences, or one with a length that it does not have")
    data = x[0, : lengths[0]]
    steps = torch.ones(data.size(0), dtype=torch.int64, device="cpu")
    setattr(steps, MARK, True)
    return PackedSequence(data, steps)


def _pad_one(data: Tensor, batch_first: bool, fill: float, total: Any) -> tuple[Tensor, Tensor]:
    length = data.size(0)
    if total is not None:
        if total < length:
            raise ValueError(f"pad_packed_sequence: total_length must be at least {length}")
        data = F.pad(data, (0, 0) * (data.dim() - 1) + (0, total - length), value=fill)
    return data.unsqueeze(0 if batch_first else 1), torch.tensor([length], device="cpu")


def pack(
    original: object, input: Tensor, lengths: Any, batch_first: bool, enforce_sorted: bool
) -> PackedSequence:
    x = input if batch_first else input.transpose(0, 1)
    if is_hidden(x):
        return _pack_one(x, lengths)
    size = x.size(1)
    if isinstance(size, int) or not isinstance(x.size(0), int):
        raise RuntimeError(
            f"pack_padded_sequence: expected the ragged dim to be dim {int(batch_first)}, "
            f"but got shape {tuple(input.shape)}"
        )
    lengths = torch.as_tensor(lengths, dtype=torch.int64, device="cpu")
    own = torch.tensor(size.each(), device="cpu")
    if lengths.shape != own.shape or not ((lengths > 0) & (lengths <= own)).all():
        raise RuntimeError(
            "pack_padded_sequence: each length must be from 1 to that of its sequence, "
            f"but got {lengths.tolist()} for {own.tolist()}"
        )
    if enforce_sorted and (lengths.diff() > 0).any():
        raise RuntimeError(
            "pack_padded_sequence: the lengths must descend unless enforce_sorted is False, "
            f"but got {lengths.tolist()}"
        )
    packed = to_packed_sequence(x[:, : RaggedSize.of(lengths.tolist())])
    setattr(packed.batch_sizes, MARK, True)
    return PackedSequence(packed.data, packed.batch_sizes) if enforce_sorted else packed


def pad(
    original: Any, sequence: PackedSequence, batch_first: bool, fill: float, total_length: Any
) -> tuple[Tensor, Tensor]:
    if is_hidden(sequence.data):
        return _pad_one(sequence.data, batch_first, fill, total_length)
    if isinstance(total_length, int):
        padded: tuple[Tensor, Tensor] = original(sequence, batch_first, fill, total_length)
        return padded
    x: Any = from_packed_sequence(sequence)
    lengths = torch.tensor(x.size(1).each(), device="cpu")
    if total_length is not None:
        if any(
            wanted < had for wanted, had in zip(total_length.each(), lengths.tolist(), strict=True)
        ):
            raise ValueError(
                "pad_packed_sequence: total_length must be at least each length, "
                f"but got {total_length.each()} for {lengths.tolist()}"
            )
        x = F.pad(x, (0, 0) * (x.dim() - 2) + (0, total_length - x.size(1)), value=fill)
    return (x if batch_first else x.transpose(0, 1)), lengths
