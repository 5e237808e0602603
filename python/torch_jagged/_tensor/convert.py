"""To and from the other ways that torch code holds a batch of sequences. All are differentiable."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from . import padded_regions
from .tracing import is_traced
from .validate import (
    assemble,
    has_rows_first,
    host_lengths,
    integers,
    offsets_of,
    outer_parts_of,
    parts_of,
)

_ops = torch.ops.jagged


def _check(op: str, holds: Tensor, message: str, *facts: Tensor) -> None:
    """Raises at the first false element. {} stands for its index, and {0}, {1} for facts there."""
    _ops._check.default(holds, facts, f"{op}: {message}", False)


def from_lengths(values: Tensor, lengths: Tensor | Sequence[int]) -> Tensor:
    """A view of `values` as sequences of these lengths.

    Args:
        values: The rows of all sequences, end to end, with shape (rows, ...). If it is jagged,
            its sequences are those rows, and the result is a list of lists.
        lengths: Each sequence's number of rows. They may stay on the CPU when `values` does not.
    """
    op = "from_lengths"
    counts = integers(op, "lengths", lengths)
    if not is_traced() and not counts.is_meta:
        counts = counts.cpu()
        _check(op, counts >= 0, "lengths must not be negative, but lengths[{}] = {0}", counts)
        if isinstance(values, Tensor) and values.dim() > 0 and counts.sum() != values.shape[0]:
            raise ValueError(
                f"{op}: lengths must add up to the {values.shape[0]} rows of the values, "
                f"got {int(counts.sum())}"
            )
    return assemble(op, values, offsets_of(counts))


def to_lengths(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and each sequence's length.

    Args:
        x: A jagged tensor of shape (batch, j, ...).
    """
    values, offsets = outer_parts_of("to_lengths", x)
    return values, offsets.diff()


def from_cu_seqlens(values: Tensor, cu_seqlens: Tensor | Sequence[int]) -> Tensor:
    """A view of `values` as sequences, from the offsets that flash-attention takes.

    Args:
        values: The rows of all sequences, end to end, with shape (rows, ...). It may be jagged.
        cu_seqlens: Where each sequence starts, from 0, and then the number of rows.
    """
    op = "from_cu_seqlens"
    return assemble(op, values, integers(op, "cu_seqlens", cu_seqlens))


def to_cu_seqlens(x: Tensor) -> tuple[Tensor, Tensor, int]:
    """The values, int32 offsets and the longest length, as flash-attention takes them.

    Args:
        x: A jagged tensor of shape (batch, j, ...).
    """
    values, offsets = outer_parts_of("to_cu_seqlens", x)
    if len(values) > torch.iinfo(torch.int32).max:
        raise ValueError(f"to_cu_seqlens: the rows must fit in int32, got {len(values)}")
    return values, offsets.int(), _longest(x)


def _longest(x: Tensor) -> int:
    lengths = host_lengths(x)
    return int(lengths.max()) if len(lengths) else 0


def from_padded(padded: Tensor, mask: Tensor, *, dims: Sequence[int] | None = None) -> Tensor:
    """The real rows of a padded batch.

    The result is a view with holes if `padded` is contiguous and the real rows of each sequence
    are adjacent, as with padding on either side. Otherwise it is a copy.

    Args:
        padded: A dense tensor of shape (batch, width, ...).
        mask: True or not zero at the real rows, with shape (batch, width). A mask of shape
            (batch, height, width) gives two ragged dims: the two after the batch, or the last two.
            A mask with more dims gives more.
        dims: The dims of `padded` that the mask covers, where the shapes leave that unclear.
    """
    op = "from_padded"
    if mask.is_floating_point():
        # In an additive mask, 0 would mean the opposite.
        _check(op, (mask == 0) | (mask == 1), "a floating mask must hold only 0 and 1")
    if dims is not None or mask.dim() >= 3:
        return padded_regions.cut(padded, mask.bool(), dims)
    if padded.is_nested or mask.dim() != 2 or mask.shape != padded.shape[:2]:
        raise ValueError(
            f"{op}: expected a dense (batch, width, ...) tensor and a (batch, width) mask, "
            f"got shapes {tuple(padded.shape)} and {tuple(mask.shape)}"
        )
    keep = mask.bool()
    begun = keep.cumsum(1) > 0
    counts = (keep, ~begun, keep[:, 1:] & ~keep[:, :-1] & begun[:, :-1])
    lengths, starts, gaps = torch.stack([count.sum(1) for count in counts]).cpu()
    if gaps.any() or not padded.is_contiguous():
        return assemble(op, padded[keep], offsets_of(lengths))
    x: Tensor = _ops._from_windows.default(padded, starts, lengths)
    return x


def to_padded(
    x: Tensor,
    fill: float = 0,
    *,
    side: Literal["left", "right"] = "right",
    width: int | None = None,
    dims: Sequence[int] | None = None,
) -> tuple[Tensor, Tensor]:
    """A dense copy, and a mask that is true at its real positions.

    Args:
        x: A jagged tensor.
        fill: The value of the padding.
        side: Whether the padding comes before each sequence ("left") or after it ("right").
        width: The size to pad to. By default, that of the longest sequence.
        dims: The dims that the mask covers besides the batch. By default, dim 1 alone, or each
            ragged dim of a list of lists.
    """
    op = "to_padded"
    if side not in ("left", "right"):
        raise ValueError(f"{op}: side must be 'left' or 'right', got {side!r}")
    if dims is not None or not has_rows_first(op, x):
        return padded_regions.pad(x, fill, side, width, dims)
    values, offsets = parts_of(op, x)
    longest = _longest(x)
    width = longest if width is None else width
    if width < longest:
        raise ValueError(f"{op}: width must hold the longest sequence, {longest}, got {width}")
    lengths = offsets.diff()
    batch, columns = len(lengths), torch.arange(width, device=values.device)
    starts = torch.arange(batch, device=values.device) * width
    if side == "left":
        starts, columns = starts + width - lengths, columns.flip(0)
    rows = _ops._put_ranges.default(values, starts, offsets, batch * width, fill, True)
    return rows.view(batch, width, *values.shape[1:]), columns < lengths[:, None]


def from_batch_index(values: Tensor, index: Tensor, batch_size: int | None = None) -> Tensor:
    """A view of `values` as sequences, from the index that graph libraries use.

    Args:
        values: The rows of all sequences, end to end, with shape (rows, ...).
        index: For each row, the number of its sequence. It must be sorted.
        batch_size: The number of sequences. Without it, empty ones at the end are lost.
    """
    op = "from_batch_index"
    owners = integers(op, "index", index).cpu()
    if values.shape[:1] != owners.shape:
        raise ValueError(
            f"{op}: expected an index for each row of shape {tuple(values.shape)}, "
            f"got {len(owners)}"
        )
    before = torch.cat([owners.new_zeros(1), owners])[:-1]
    message = "index must ascend from 0 or more, but index[{}] = {0} follows {1}"
    _check(op, owners >= before, message, owners, before)
    needed = int(owners[-1]) + 1 if len(owners) else 0
    if batch_size is not None and batch_size < needed:
        raise ValueError(f"{op}: batch_size must be at least {needed}, got {batch_size}")
    edges = torch.arange((batch_size or needed) + 1, device="cpu")
    return assemble(op, values, torch.searchsorted(owners.contiguous(), edges))


def to_batch_index(x: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and for each row the number of its sequence.

    Args:
        x: A jagged tensor of shape (batch, j, ...).
    """
    values, offsets = outer_parts_of("to_batch_index", x)
    sequences = torch.arange(len(offsets) - 1, device=values.device)
    return values, _ops.broadcast(sequences, offsets, len(values))


def _how_many_exceed(counts: Tensor) -> Tensor:
    """For 0, 1, 2...: from lengths it gives the batch size at each step, and the reverse."""
    return counts.bincount().flip(0).cumsum(0).flip(0)[1:]


def _packed_rows(lengths: Tensor, ranks: Tensor, batch_sizes: Tensor) -> Tensor:
    """Where each row of the values lies in a PackedSequence's data."""
    offsets = offsets_of(lengths)
    owners = torch.repeat_interleave(lengths)
    steps = torch.arange(len(owners), device="cpu") - offsets[owners]
    return offsets_of(batch_sizes)[steps] + ranks[owners]


def from_packed_sequence(packed: PackedSequence) -> Tensor:
    """A copy, with the sequences in the order that they had before they were sorted.

    Args:
        packed: A PackedSequence, such as torch's recurrent layers return.
    """
    op = "from_packed_sequence"
    if not isinstance(packed, PackedSequence):
        raise TypeError(f"{op}: expected a PackedSequence, got {type(packed).__name__}")
    sizes = packed.batch_sizes
    if (sizes < 1).any() or (sizes.diff() > 0).any() or sizes.sum() != len(packed.data):
        raise ValueError(
            f"{op}: batch_sizes must be positive, never rise, and add up to the "
            f"{len(packed.data)} rows of the data, got {sizes}"
        )
    lengths = _how_many_exceed(sizes)
    unsorted = packed.unsorted_indices
    ranks = torch.arange(len(lengths), device="cpu") if unsorted is None else unsorted.cpu()
    rows = _packed_rows(lengths[ranks], ranks, sizes).to(packed.data.device)
    return assemble(op, packed.data.index_select(0, rows), offsets_of(lengths[ranks]))


def to_packed_sequence(x: Tensor) -> PackedSequence:
    """A copy for torch's recurrent layers.

    Args:
        x: A jagged tensor of shape (batch, j, ...). No sequence may be empty.
    """
    op = "to_packed_sequence"
    values, lengths = parts_of(op, x).values, host_lengths(x)
    _check(op, lengths > 0, "no sequence may be empty, but sequence {} is")
    order = lengths.argsort(descending=True, stable=True)
    ranks, sizes = order.argsort(), _how_many_exceed(lengths)
    rows = _packed_rows(lengths, ranks, sizes)
    sources = torch.empty_like(rows).index_copy_(0, rows, torch.arange(len(rows), device="cpu"))
    sources, order, ranks = (vector.to(values.device) for vector in (sources, order, ranks))
    return PackedSequence(values.index_select(0, sources), sizes, order, ranks)
