"""Attention with the user's own functions on the scores, computed tile by tile.

A tile is (sequences, heads, queries, keys), for a group of sequences of similar lengths.
"""

import copy
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from .nested_vmap import map_nested
from .reach import reach

Function = Callable[..., Tensor]

MOST_SCORES = 2**19  # in a tile
MOST_QUERIES = 128
_FEW_KEYS = 1024  # on which a mask is simply tried


class _NoIndex:
    """Stands for a batch index that the function should not use."""

    def __eq__(self, other: object) -> NoReturn:
        raise TypeError

    __hash__ = None  # type: ignore[assignment]


class Group(NamedTuple):
    """Sequences that share their tiles. The shorter ones repeat their last position."""

    sequences: Tensor
    heads: Tensor
    query_places: Tensor  # (sequences, queries)
    key_places: Tensor
    is_query: Tensor  # false for the repeats
    is_key: Tensor | None  # the same, if there are any
    has_largest: bool  # whether one sequence has both the most queries and the most keys


class Modifier:
    """A function of single numbers, `(*scores, sequence, head, query, key)`, on a whole tile."""

    def __init__(self, function: Function, *example: Tensor, device: torch.device) -> None:
        zero = torch.zeros((), dtype=torch.int64, device=device)
        try:
            function(*map(torch.clone, example), _NoIndex(), *zero.expand(3).clone())
            self.uses_sequence = False
        except Exception:  # A real fault shows in the real call.
            self.uses_sequence = True
        self.function = function
        self.context: AbstractContextManager[Any] = nullcontext()

    def within(self, context: AbstractContextManager[Any]) -> "Modifier":
        other = copy.copy(self)
        other.context = context
        return other

    def is_shared(self, group: Group) -> bool:
        """Whether work on positions is done once for the group. Only real pairs may be tried."""
        return group.has_largest and not self.uses_sequence

    def _on_numbers(self, *numbers: Tensor) -> Tensor:
        with self.context:
            result = self.function(*numbers)
        if not isinstance(result, Tensor):
            raise ValueError(
                "flex_attention: score_mod and mask_mod must return a tensor, "
                f"got {type(result).__name__}"
            )
        return result

    def __call__(self, group: Group, queries: slice, keys: slice, *scores: Tensor) -> Tensor:
        own = not self.is_shared(group)
        levels = [  # which of the four indices each dim of a tile runs along
            (True, False, own, own),
            (False, True, False, False),
            (False, False, True, False),
            (False, False, False, True),
        ]
        rows, columns = (
            places[:, span] if own else places.amax(0)[span]
            for places, span in ((group.query_places, queries), (group.key_places, keys))
        )
        # The function may change its arguments in place.
        indices = map(torch.clone, (group.sequences, group.heads, rows, columns))
        marks = [(True,) * len(scores) + level for level in levels]
        return map_nested(self._on_numbers, marks, *scores, *indices)


class Mask(Modifier):
    """A `mask_mod`. If it is the same for all sequences, a large tile serves those within it."""

    corner: Tensor | None = None  # the last tile that began at query 0 and key 0

    def tile(self, group: Group, queries: slice, keys: slice) -> Tensor:
        """Booleans, with a size of 1 in each leading dim on which they do not depend."""
        corner = self.corner
        if corner is not None and queries.stop <= corner.size(2) and keys.stop <= corner.size(3):
            return corner[:, :, queries, keys]
        mask = self(group, queries, keys)
        if mask.dtype != torch.bool or mask.dim() != 4:
            raise TypeError(
                "flex_attention: mask_mod must return one boolean, "
                f"got {mask.dtype} of shape {tuple(mask.shape[4:])}"
            )
        mask = mask[tuple(slice(1 if step == 0 else None) for step in mask.stride()[:2])]
        if self.is_shared(group) and queries.start == keys.start == 0:
            self.corner = mask
        return mask


class Task(NamedTuple):
    score_mod: Modifier | None
    mask_mod: Mask | None
    wants_statistics: bool


class Sums(NamedTuple):
    """A softmax's sums over some of the keys, relative to the largest score."""

    largest: Tensor
    total: Tensor
    output: Tensor

    def joined(self, other: "Sums") -> "Sums":
        largest = torch.maximum(self.largest, other.largest)
        a, b = (self.largest - largest).exp(), (other.largest - largest).exp()
        return Sums(largest, self.total * a + other.total * b, self.output * a + other.output * b)


def _visible(
    mask_mod: Mask | None, group: Group, queries: slice, keys: slice
) -> tuple[slice, Tensor | None]:
    """The part of these keys that some query sees, and the mask for that part."""
    if mask_mod is None or keys.start == keys.stop:
        return keys, None
    mask = mask_mod.tile(group, queries, keys)
    seen = mask.view(torch.uint8).amax((0, 1, 2)).nonzero()
    first, end = (int(seen[0]), int(seen[-1]) + 1) if len(seen) else (0, 0)
    return slice(keys.start + first, keys.start + end), mask[..., first:end]


def _quick_weights(
    scores: Tensor, mask: Tensor | None, is_query: Tensor, is_key: Tensor | None
) -> Tensor | None:
    """The softmax in few passes. None if a query sees no key or a score is not finite."""
    hidden, zero = scores.new_tensor([-math.inf, 0])
    bias = None if mask is None else torch.where(mask, zero, hidden)
    if is_key is not None:  # A repeated query may see repeated keys, so that it sees some.
        repeats = torch.where(is_key, zero, hidden).maximum(torch.where(is_query, hidden, zero))
        bias = repeats if bias is None else repeats + bias
    weights = (scores if bias is None else scores + bias).softmax(3)
    return None if weights.detach()[..., 0].sum().isnan() else weights


def _product(a: Tensor, b: Tensor) -> Tensor:
    """(sequences, heads, m, k) @ (sequences, heads or fewer, k, n)"""
    b = b.flatten(0, 1)
    grouped = a.reshape(len(b), a.shape[:3].numel() // len(b), a.size(3))
    if not a.is_cpu:
        return torch.bmm(grouped, b).view(*a.shape[:3], b.size(2))
    # On small matrices our grouped product is faster than the CPU's BLAS.
    offsets = torch.arange(len(b) + 1, device=a.device) * grouped.size(1)
    rows: Tensor = torch.ops.jagged.matmul.default(grouped.flatten(0, 1), offsets, b)
    return rows.view(*a.shape[:3], b.size(2))


class Block(NamedTuple):
    """Some queries, and the keys that they may see."""

    queries: slice
    keys: slice


def attend_rows(
    task: Task, group: Group, place: Block, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, ...]:
    """The output of a block's queries and, if wanted, their logsumexp beside their largest score.

    The operands hold the block's rows alone.
    """
    queries = place.queries
    shape = query.shape[:3]
    lowest = torch.finfo(query.dtype).min
    step, sums = max(MOST_SCORES // shape.numel(), 64), None
    is_one_tile = step >= key.size(2)
    parts = ([x] if is_one_tile else x.split(step, 2) for x in (key, value))
    for i, (own_keys, own_values) in enumerate(zip(*parts, strict=True)):
        first = place.keys.start + i * step
        block = slice(first, first + own_keys.size(2))
        keys, mask = _visible(task.mask_mod, group, queries, block)
        if keys.start == keys.stop:
            continue
        if keys != block:
            part = slice(keys.start - block.start, keys.stop - block.start)
            own_keys, own_values = own_keys[:, :, part], own_values[:, :, part]
        scores = _product(query, own_keys.mT)
        if task.score_mod is not None:
            scores = task.score_mod(group, queries, keys, scores).to(query.dtype)
            if scores.dim() != 4:
                raise TypeError(
                    "flex_attention: score_mod must return one number, "
                    f"got shape {tuple(scores.shape[4:])}"
                )
        is_key = None if group.is_key is None else group.is_key[:, None, None, keys]
        if is_one_tile and not task.wants_statistics:
            quick = _quick_weights(scores, mask, group.is_query[:, None, queries, None], is_key)
            if quick is not None:
                return (_product(quick, own_values),)
        if is_key is not None:
            mask = is_key if mask is None else mask & is_key
        scores = scores if mask is None else torch.where(mask, scores, -math.inf)
        largest = scores.detach().amax(3, keepdim=True).clamp_min(lowest)
        weights = ((scores - largest) * math.log2(math.e)).exp2_()  # exp is slow on -inf
        tile = Sums(largest, weights.sum(3, keepdim=True), _product(weights, own_values))
        sums = tile if sums is None else sums.joined(tile)
    if sums is None:
        nothing = query[..., :0].sum(3, keepdim=True)  # zeros that have a gradient
        nothing = nothing + key[:0].sum() + value[:0].sum()
        sums = Sums(nothing.detach(), nothing, nothing.expand(*shape, value.size(3)))
    is_blind = sums.total == 0
    total = sums.total.masked_fill(is_blind, 1)
    if not task.wants_statistics:
        return (sums.output / total,)
    largest = sums.largest.masked_fill(is_blind, -math.inf)
    return sums.output / total, torch.cat([largest + total.log(), largest], 3)


def blocks_of(task: Task, group: Group, query: Tensor, key: Tensor) -> list[Block]:
    """Backward holds all the tiles of a block at once."""
    count, keys = query.size(2), key.size(2)

    def steps(span: slice, step: int) -> list[slice]:
        return [slice(n, min(n + step, span.stop)) for n in range(span.start, span.stop, step)]

    spans = steps(slice(0, count), MOST_QUERIES)
    if task.mask_mod is None or keys <= _FEW_KEYS:
        seen = [slice(0, keys)] * len(spans)
    else:
        seen = reach(task.mask_mod.function, group.sequences, group.heads, spans, keys)
    return [
        Block(queries, own)
        for span, own in zip(spans, seen, strict=True)
        for queries in steps(
            span, max(4 * MOST_SCORES // max(query.size(1) * (own.stop - own.start), 1), 16)
        )
    ]


def attend_blocks(
    task: Task, group: Group, query: Tensor, key: Tensor, value: Tensor
) -> tuple[Tensor, ...]:
    """`attend_rows` for all queries."""
    blocks = blocks_of(task, group, query, key)
    counts = [block.queries.stop - block.queries.start for block in blocks]
    queries = query.split(counts, 2) if len(blocks) > 1 else [query]

    def part(x: Tensor, keys: slice) -> Tensor:
        return x if keys == slice(0, x.size(2)) else x[:, :, keys]

    results = [
        attend_rows(task, group, block, own, part(key, block.keys), part(value, block.keys))
        for block, own in zip(blocks, queries, strict=True)
    ]
    if len(results) == 1:
        return results[0]
    return tuple(torch.cat(pieces, 2) for pieces in zip(*results, strict=True))
