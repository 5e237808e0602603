"""Collectives on jagged tensors of shape (batch, j, ...). Both are differentiable.

The batch size and the lengths may differ from rank to rank. Bad input on one rank raises on all.
"""

import math
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._tensor.validate import assemble, host_lengths, integers, offsets_of, parts_of

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def all_gather(x: Tensor, group: "ProcessGroup | None" = None) -> Tensor:
    """Gives every rank the sequences of all ranks, in the order of the ranks.

    Args:
        x: This rank's jagged tensor, of shape (batch, j, ...). All ranks must agree on the dtype,
            the shape of a row and `requires_grad`.
        group: The process group, or None for the default one.
    """
    return _exchange("all_gather", x, None, group)[0]


def all_to_all(
    x: Tensor, counts: Tensor | Sequence[int], group: "ProcessGroup | None" = None
) -> tuple[Tensor, list[int]]:
    """Sends the first counts[0] sequences to rank 0, the next counts[1] to rank 1, and so on.

    Args:
        x: This rank's jagged tensor, of shape (batch, j, ...). All ranks must agree on the dtype,
            the shape of a row and `requires_grad`.
        counts: How many sequences go to each rank. They must add up to the batch size.
        group: The process group, or None for the default one.

    Returns:
        The sequences received, in the order of the ranks, and how many came from each rank.
        Passing these two to a second call sends every sequence back.
    """
    return _exchange("all_to_all", x, counts, group)


class _SendRows(torch.autograd.Function):
    """Rows travel as bytes, so that every dtype works on every backend."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        size = math.prod(rows.shape[1:]) * rows.element_size()
        source = rows.resolve_conj().resolve_neg()
        if source.numel() <= 1 or not source.is_contiguous():  # one element may have any stride
            source = source.new_empty(rows.shape).copy_(source)
        target, origin = (tensor.view(-1).view(torch.uint8) for tensor in (result, source))
        sizes_in, sizes_out = ([count * size for count in counts] for counts in (received, sent))
        dist.all_to_all_single(target, origin, sizes_in, sizes_out, group)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return _SendRows.apply(grad, *ctx.reverse), None, None, None


def _outgoing(
    op: str, x: Tensor, counts: Tensor | Sequence[int] | None, ranks: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The values and the lengths to send, and how many sequences go to each rank."""
    values, lengths = parts_of(op, x).values, host_lengths(x)
    if counts is None:
        return (
            torch.cat([values] * ranks),
            lengths.repeat(ranks),
            lengths.new_full((ranks,), len(lengths)),
        )
    each = integers(op, "counts", counts).cpu()
    if len(each) != ranks or (each < 0).any() or each.sum() != len(lengths):
        raise ValueError(
            f"{op}: counts must divide the {len(lengths)} sequences among the {ranks} ranks, "
            f"got {each.tolist()}"
        )
    return values, lengths, each


def _exchange(
    op: str, x: Tensor, counts: Tensor | Sequence[int] | None, group: "ProcessGroup | None"
) -> tuple[Tensor, list[int]]:
    ranks = dist.get_world_size(group)

    def swap(vector: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result: Tensor = _SendRows.apply(vector.to(x.device), sent, received, group)
        return result.cpu()

    # Each rank first hears how many sequences and rows are coming, and of what kind.
    try:
        values, lengths, sequences = _outgoing(op, x, counts, ranks)
    except (TypeError, ValueError):
        if isinstance(x, Tensor):
            swap(torch.full((ranks, 3), -1, device="cpu"), [1] * ranks, [1] * ranks)
        raise
    rows = offsets_of(lengths)[offsets_of(sequences)].diff()
    tracked = values.requires_grad and torch.is_grad_enabled()
    kind = f"{values.dtype} rows of shape {tuple(values.shape[1:])}, requires_grad={tracked}"
    code = zlib.crc32(kind.encode())
    header = torch.stack([sequences, rows, torch.full_like(rows, code)], 1)
    sequences_in, rows_in, codes = swap(header, [1] * ranks, [1] * ranks).T.tolist()
    if -1 in codes:
        raise RuntimeError(f"{op}: rank {codes.index(-1)} was given bad input")
    if others := [rank for rank, other in enumerate(codes) if other != code]:
        raise RuntimeError(
            f"{op}: all ranks must send {kind}, as this one does, but rank {others[0]} does not"
        )

    lengths_in = swap(lengths, sequences.tolist(), sequences_in)
    values_in = _SendRows.apply(values, rows.tolist(), rows_in, group)
    return assemble(op, values_in, offsets_of(lengths_in)), sequences_in
