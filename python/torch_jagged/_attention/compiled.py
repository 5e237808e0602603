"""`flex_attention` by torch's compiled kernel, which takes all the rows as one long sequence."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._compile.for_all import compile_for_all
from .._tensor.warnings import warn
from .tiles import Function

_BLOCK = 128
_MOST_ROWS = 2**19  # A block mask has an entry for every pair of blocks.
_failed: set[object] = set()


def fits(query: Tensor, key: Tensor, value: Tensor) -> bool:
    """For (rows, heads, features) tensors."""
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and all(0 < len(x) <= _MOST_ROWS and x.size(2) >= 16 for x in (query, key, value))
        # In decoding, each block of queries would read the keys of a block's worth of sequences.
        and len(key) <= 16 * len(query)
    )


class _Places:
    """Where each query row lies in its sequence, and where that sequence's keys do."""

    def __init__(self, query_lengths: Tensor, key_lengths: Tensor, rows: int) -> None:
        owners = torch.repeat_interleave(query_lengths, output_size=rows)
        self.key_counts = key_lengths[owners]
        self.first_keys = (key_lengths.cumsum(0) - key_lengths)[owners]
        starts = (query_lengths.cumsum(0) - query_lengths)[owners]
        positions = torch.arange(rows, device=owners.device) - starts
        # The kernel also tries pairs that are not real. The user's functions get a real one.
        has_keys = self.key_counts > 0
        self.sequences = owners.where(has_keys, (owners * has_keys).amax())
        self.positions = positions * has_keys

    def of(self, head: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, tuple[Tensor, ...]]:
        """Whether the pair is real, and the indices that the user's functions take."""
        position = key - self.first_keys[query]
        is_real = (position >= 0) & (position < self.key_counts[query])
        return is_real, (self.sequences[query], head, self.positions[query], position * is_real)

    def block_mask(self, keys: int, mask_mod: Function | None) -> Any:
        from torch.nn.attention.flex_attention import BlockMask

        def is_seen(_: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            is_real, indices = self.of(head, query, key)
            return is_real if mask_mod is None else is_real & mask_mod(*indices)

        rows, device = len(self.positions), self.positions.device
        tops = torch.arange(0, rows, _BLOCK, device=device)
        bottoms = (tops + _BLOCK).clamp_max(rows) - 1
        first = self.first_keys[tops] // _BLOCK
        end = ((self.first_keys + self.key_counts)[bottoms] + _BLOCK - 1) // _BLOCK
        columns = torch.arange(0, keys, _BLOCK, device=device) // _BLOCK
        blocks = (first[:, None] + columns) % len(columns)
        return BlockMask.from_kv_blocks(
            (end - first).int()[None, None],
            blocks.int()[None, None],
            BLOCK_SIZE=_BLOCK,
            mask_mod=is_seen,
            seq_lengths=(rows, keys),
        )

    def score_mod(self, score_mod: Function | None) -> Function | None:
        if score_mod is None:
            return None
        return lambda score, _, head, query, key: score_mod(score, *self.of(head, query, key)[1])


@functools.cache
def _kernel() -> Any:
    from torch.nn.attention.flex_attention import flex_attention

    # A function of its own, so that it does not use up the recompilations of the user's.
    def packed_flex_attention(*args: Any, **kwargs: Any) -> Any:
        return flex_attention(*args, **kwargs)

    return compile_for_all(packed_flex_attention)


def attend(
    operands: list[tuple[Tensor, Tensor]],
    score_mod: Function | None,
    mask_mod: Function | None,
    wants_largest: bool,
    kernel_options: Any,
    **options: Any,
) -> list[Tensor] | None:
    """The output, and the logsumexp beside the largest score, by rows. None if torch cannot."""
    from torch.nn.attention.flex_attention import AuxRequest

    (query, query_lengths), (key, key_lengths), (value, _) = operands
    functions = [getattr(f, "__code__", type(f)) for f in (score_mod, mask_mod)]
    kind = *functions, query.dtype, query.shape[1:], value.shape[1:], torch.is_grad_enabled()
    if kind in _failed:
        return None
    # Sequences share blocks, in which a weight of 0 would not keep an infinity or a NaN to its own.
    total = sum(x.detach().sum(dtype=torch.float32) for x in (query, key, value))
    if not (query_lengths * key_lengths).any() & torch.as_tensor(total).isfinite():
        return None
    places = _Places(query_lengths, key_lengths, len(query))
    try:
        output, extras = _kernel()(
            *(x.transpose(0, 1)[None] for x in (query, key, value)),
            places.score_mod(score_mod),
            places.block_mask(len(key), mask_mod),
            return_aux=AuxRequest(lse=True, max_scores=wants_largest),
            # A row's first block may now belong wholly to other sequences.
            kernel_options=(kernel_options or {}) | {"ROWS_GUARANTEED_SAFE": False},
            **options,
        )
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        warn(f"flex_attention runs tile by tile, because torch did not compile it: {cause}")
        _failed.add(kind)
        return None
    statistics = torch.stack([extras.lse, extras.max_scores if wants_largest else extras.lse], 3)
    return [x[0].transpose(0, 1) for x in (output, statistics)]
