"""Python lists of lists, with any lengths at each level, as one tensor."""

import itertools
from collections.abc import Callable, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .convert import from_lengths
from .empties import match_empty
from .lists import join


def is_list(value: object) -> bool:
    is_objects = getattr(getattr(value, "dtype", None), "kind", None) == "O"  # NumPy's
    return isinstance(value, list | tuple) or is_objects


def _levels_in(op: str, items: Sequence[Any]) -> tuple[list[list[int]], Sequence[Any]]:
    """The lengths at each level, and what the innermost lists hold."""
    levels: list[list[int]] = []
    while len(items) and all(map(is_list, items)):
        if len(levels) == _C.most_ragged_dims:
            raise ValueError(f"{op}: lists may be nested {len(levels)} deep, but these go deeper")
        levels.append(list(map(len, items)))
        items = list(itertools.chain.from_iterable(items))
    return levels, items


def check_levels(op: str, levels: object) -> None:
    if type(levels) is not int or not 1 <= levels <= _C.most_ragged_dims:
        raise ValueError(f"{op}: levels must be from 1 to {_C.most_ragged_dims}, got {levels!r}")


def from_nested(
    op: str, rows: Sequence[Any], convert: Callable[[Any], Tensor], ragged: int = 1
) -> Tensor:
    """A sequence for each row. The last levels are regular dims if their lists have one length.

    `convert` makes a tensor of an array, or of a list of numbers. The first `ragged` levels stay
    ragged in any case.
    """
    levels, items = _levels_in(op, rows)
    are_numbers = [issubclass(kind, Number) for kind in set(map(type, items))]
    if all(are_numbers):
        values = convert(items) if len(items) else torch.empty(0, dtype=torch.long, device="cpu")
    else:
        arrays = match_empty(list(map(convert, items)))
        if len({array.dim() for array in arrays}) > 1:
            raise ValueError(f"{op}: expected numbers at one depth, but found them at several")
        is_regular = len({x.shape for x in arrays}) == 1 and len(levels) >= ragged
        values = torch.stack(arrays) if is_regular or not arrays[0].dim() else join(op, arrays)
    # Where every list is empty, nothing shows the levels inside.
    levels += [[]] * (ragged - len(levels) if levels and not len(items) else 0)
    for depth, lengths in reversed(list(enumerate(levels))[1:]):
        if depth >= ragged and not values.is_nested and len(set(lengths)) == 1 and lengths[0]:
            values = values.unflatten(0, (len(lengths), lengths[0]))
        else:
            values = from_lengths(values, lengths)
    return from_lengths(values, levels[0]) if levels else values
