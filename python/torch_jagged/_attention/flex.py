"""`flex_attention` on jagged tensors. Both entry points receive the function that they patch."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .._tensor.convert import from_lengths, to_lengths
from .._tensor.internals import is_transformed, tree_map_only
from . import compiled
from .dealing import Dealer
from .recompute import attend_without_keeping
from .tiles import MOST_QUERIES, MOST_SCORES, Function, Group, Mask, Modifier, Task, attend_blocks

_OP = "flex_attention"
_MOST_KEPT = 256  # scores for backward, on average for each query and head
_GROWTH = 1.5  # the most by which lengths in a group differ


def create_block_mask(
    original: object,
    mask_mod: Function,
    batch: int | None,
    heads: int | None,
    queries: Any,
    keys: Any,
    device: Any,
    *_: object,
) -> Any:
    """One block for everything. Which tiles are empty is found when attention runs."""
    from torch.nn.attention.flex_attention import BlockMask

    count = torch.ones(1, 1, 1, dtype=torch.int32, device=device or "cpu")
    mask = BlockMask.from_kv_blocks(count, count[None] - 1, mask_mod=mask_mod)
    mask.seq_lengths = (queries, keys)
    return mask


def _rows_of(x: Tensor, batch: int) -> tuple[Tensor, Tensor]:
    """(rows, heads, features), and the lengths."""
    if x.is_nested:
        return to_lengths(x.transpose(1, 2))
    rows = x.expand(batch, -1, -1, -1).transpose(1, 2).flatten(0, 1)
    return rows, torch.full((batch,), x.size(2), device=x.device)


def _check(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    shapes = [tuple(x.shape) for x in (query, key, value)]
    if any(
        len(shape) != 4 or not all(type(shape[d]) is int for d in (0, 1, 3)) for shape in shapes
    ):
        raise ValueError(f"{_OP}: expected shapes (batch, heads, j, features), got {shapes}")
    batch = max(shape[0] for shape in shapes)
    if (
        any(x.size(0) != batch and (x.is_nested or x.size(0) != 1) for x in (query, key, value))
        or shapes[1][1:3] != shapes[2][1:3]
        or shapes[0][3] != shapes[1][3]
    ):
        raise ValueError(
            f"{_OP}: expected one batch size, keys with the query's features, and values with "
            f"the keys' heads and lengths, got shapes {shapes}"
        )
    heads, key_heads = query.size(1), key.size(1)
    if key_heads == 0 or (heads % key_heads if enable_gqa else heads != key_heads):
        raise ValueError(
            f"{_OP}: the query needs as many heads as the keys or, with enable_gqa, a multiple, "
            f"got {heads} and {key_heads}"
        )
    if not query.dtype == key.dtype == value.dtype or not query.is_floating_point():
        raise ValueError(
            f"{_OP}: expected one floating dtype, got {query.dtype}, {key.dtype} and {value.dtype}"
        )


def _groups(queries: list[int], keys: list[int], heads: int) -> Iterator[list[int]]:
    """Sequences of similar lengths, as many as fit a tile. Those with no score are left out."""
    classes = [  # the longest first, whose mask serves the others
        [-math.ceil(math.log(max(n, 12), _GROWTH)) for n in pair]
        for pair in zip(queries, keys, strict=True)
    ]
    real = (i for i, pair in enumerate(zip(queries, keys, strict=True)) if all(pair))
    ordered = sorted(real, key=lambda i: (classes[i], keys[i]))
    for _, members in itertools.groupby(ordered, classes.__getitem__):
        alike = list(members)
        scores = heads * min(max(queries[i] for i in alike), MOST_QUERIES) * keys[alike[-1]]
        count = max(MOST_SCORES // scores, 1)
        yield from (alike[start : start + count] for start in range(0, len(alike), count))


def _places(lengths: list[int], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each sequence's positions up to the longest length, and which of them are no repeats."""
    steps = torch.arange(max(lengths), device=device)
    ends = torch.tensor(lengths, device=device)[:, None]
    return torch.minimum(steps, ends - 1), steps < ends


def _attend(task: Task, operands: list[tuple[Tensor, Tensor]], scale: float) -> list[Tensor]:
    """The results of `attend_rows`, for each query row and head."""
    (query, query_lengths), (key, key_lengths), (value, _) = operands
    device, heads = query.device, torch.arange(query.size(1), device=query.device)
    queries, keys = query_lengths.tolist(), key_lengths.tolist()
    query_starts, key_starts = (n.cumsum(0) - n for n in (query_lengths, key_lengths))
    groups, query_rows, key_rows, real_keys = [], [], [], []
    for members in _groups(queries, keys, len(heads)):
        sequences = torch.tensor(members, device=device)
        (rows, is_query), (columns, is_key) = (
            _places([lengths[i] for i in members], device) for lengths in (queries, keys)
        )
        mask = None if keys[members[0]] == keys[members[-1]] else is_key
        largest = rows.size(1), columns.size(1)
        has_largest = any((queries[i], keys[i]) == largest for i in members)
        groups.append(Group(sequences, heads, rows, columns, is_query, mask, has_largest))
        query_rows.append(query_starts[sequences, None] + rows)
        key_rows.append(key_starts[sequences, None] + columns)
        real_keys.append(is_key)

    wide = torch.promote_types(query.dtype, torch.float32)
    if not groups:
        nothing = sum(x[:0].sum() for x in (query, key, value))  # zero, with a gradient
        blind = query.new_zeros(*query.shape[:2], value.size(2), dtype=wide) + nothing
        return [blind, blind.new_full((*query.shape[:2], 2), -math.inf)]

    of_queries = Dealer(len(query), len(heads), query_rows, [group.is_query for group in groups])
    of_keys = Dealer(len(key), key.size(1), key_rows, real_keys)
    # The repeat of an infinite value would give NaN, even with a weight of 0.
    blocks = of_queries.deal(query), of_keys.deal(key), of_keys.deal(value, zeroes_repeats=True)
    results, room = [], _MOST_KEPT * len(query)
    for group, q, k, v in zip(groups, *blocks, strict=True):
        scores = group.is_query.numel() * k.size(2)
        if scores <= room or not torch.is_grad_enabled() or is_transformed():
            run, room = attend_blocks, room - scores
        else:
            run = attend_without_keeping
        results.append(run(task, group, q.to(wide) * scale, k.to(wide), v.to(wide)))
    return list(map(of_queries.collect, zip(*results, strict=True), (0, -math.inf)))


def _flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None,
    block_mask: Any,
    scale: float | None,
    enable_gqa: bool,
    return_lse: bool,
    kernel_options: object,
    *,
    return_aux: Any = None,
) -> Any:
    from torch.nn.attention.flex_attention import AuxOutput, noop_mask

    _check(query, key, value, enable_gqa)
    if return_lse and return_aux is not None:
        raise ValueError(f"{_OP}: expected return_lse or return_aux, got both")
    if block_mask and block_mask.mask_mod is noop_mask and not block_mask.to_dense().all():
        raise ValueError(f"{_OP}: a block mask for jagged input needs a mask_mod, got only blocks")
    if score_mod is None and block_mask is None and not return_lse and return_aux is None:
        return F.scaled_dot_product_attention(query, key, value, scale=scale, enable_gqa=enable_gqa)
    batch = max(x.size(0) for x in (query, key, value))
    operands = [_rows_of(x, batch) for x in (query, key, value)]
    scale = max(query.size(3), 1) ** -0.5 if scale is None else scale
    with torch.autocast(query.device.type, enabled=False):
        mask_mod, results = block_mask and block_mask.mask_mod, None
        if not is_transformed() and compiled.fits(*(rows for rows, _ in operands)):
            wants_largest = return_aux is not None and return_aux.max_scores
            options = {"scale": scale, "enable_gqa": enable_gqa, "kernel_options": kernel_options}
            results = compiled.attend(operands, score_mod, mask_mod, wants_largest, **options)
        if results is None:
            score = query.new_zeros((), dtype=torch.promote_types(query.dtype, torch.float32))
            task = Task(
                score_mod and Modifier(score_mod, score, device=query.device),
                mask_mod and Mask(mask_mod, device=query.device),
                return_lse or return_aux is not None,
            )
            results = _attend(task, operands, scale)
    output, statistics = results[0].to(query.dtype), results[1:]

    def shaped(rows: Tensor) -> Any:
        if query.is_nested:
            return from_lengths(rows, operands[0][1]).transpose(1, 2)
        return rows.unflatten(0, (batch, query.size(2))).transpose(1, 2)

    if return_aux is not None:
        return shaped(output), AuxOutput(
            lse=shaped(statistics[0][..., 0]) if return_aux.lse else None,
            max_scores=shaped(statistics[0][..., 1].detach()) if return_aux.max_scores else None,
        )
    return (shaped(output), shaped(statistics[0][..., 0])) if return_lse else shaped(output)


def _batch_of_one(function: Function, place: int) -> Function:
    """In a scope, the index of the batch is 0 for every sequence."""
    return lambda *args: function(*args[:place], args[place] * 0, *args[place + 1 :])


def _in_scope(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Function | None,
    block_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Steps out of the scope, with the real batch."""
    from torch.nn.attention.flex_attention import noop_mask

    if block_mask is not None and block_mask.mask_mod is not noop_mask:
        block_mask = copy.copy(block_mask)
        block_mask.mask_mod = _batch_of_one(block_mask.mask_mod, 0)
    score_mod = score_mod and _batch_of_one(score_mod, 1)
    try:
        query, key, value = map(_C.show, (query, key, value))
        with _C.Outside():
            results = _flex_attention(query, key, value, score_mod, block_mask, *args, **kwargs)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        _C.refuse(f"flex_attention fails: {error}")
    return tree_map_only(Tensor, lambda x: _C.hide(x, True), results)


def flex_attention(original: object, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # The tiles depend on the lengths.
        return torch.compiler.disable(_flex_attention)(*args, **kwargs)
    return (_in_scope if _C.is_in_scope() else _flex_attention)(*args, **kwargs)
