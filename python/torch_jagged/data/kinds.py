"""Classifies a sample's fields for `collate`, by type alone, so that lengths never matter."""

from collections.abc import Sequence
from enum import Enum, auto
from numbers import Number
from typing import Any

from torch import Tensor

from .._tensor.records import fields_of
from ..io.values import are_plain_numbers


class Kind(Enum):
    NUMBER = auto()
    ARRAY = auto()  # a tensor or an array, with at least one dim
    LIST = auto()  # or, outside an outline, a tuple
    TUPLE = auto()
    RECORD = auto()
    TEXT = auto()
    MISSING = auto()
    OTHER = auto()


def has_numeric_dtype(value: object) -> bool:
    kind = getattr(getattr(value, "dtype", None), "kind", None)  # NumPy's, without importing it
    return isinstance(value, Tensor) or kind in ("b", "i", "u", "f", "c")


def kind_of(value: Any) -> Kind:
    if has_numeric_dtype(value):
        return Kind.ARRAY if getattr(value, "ndim", 1) else Kind.NUMBER
    if isinstance(value, Number):
        return Kind.NUMBER
    if isinstance(value, list | tuple):
        return Kind.LIST
    if isinstance(value, str | bytes):
        return Kind.TEXT
    if value is None:
        return Kind.MISSING
    return Kind.OTHER if fields_of(value) is None else Kind.RECORD


Outline = frozenset[tuple[int, Kind]]


def _holds_sequence(record: Any) -> bool:
    return any(
        kind in (Kind.ARRAY, Kind.LIST) or (kind is Kind.RECORD and _holds_sequence(field))
        for field in (fields_of(record) or {}).values()
        for kind in [kind_of(field)]
    )


def _outline(value: Any) -> Outline:
    """The kinds in a value, each with its depth in lists.

    Any tensor counts as an ARRAY, and so does a record that holds a sequence.
    """
    kind = kind_of(value)
    if isinstance(value, Tensor) or (kind is Kind.RECORD and _holds_sequence(value)):
        kind = Kind.ARRAY
    inner = frozenset().union(*_item_outlines(value)) if kind is Kind.LIST else frozenset()
    own = Kind.TUPLE if isinstance(value, tuple) else kind
    return frozenset({(0, own), *((depth + 1, each) for depth, each in inner)})


def _item_outlines(items: list[Any] | tuple[Any, ...]) -> set[Outline]:
    if are_plain_numbers(items):  # one of each type, if it is not empty, speaks for all
        filled = list(filter(None, items))
        examples = dict(zip(map(type, items), items, strict=True))
        examples |= zip(map(type, filled), filled, strict=True)
        return set(map(_outline, examples.values()))
    return set(map(_outline, items))


def kind_of_lists(column: Sequence[Any]) -> Kind:
    """What the lists of one field stand for: an ARRAY of numbers, a RECORD, flat TEXT or OTHER.

    A list is a record if it holds arrays, as [image, crop] does, or items that are unlike one
    another, as [tokens, label] does. None is like any item, and [] is like any list.
    """
    contents: list[set[Kind]] = []
    is_flat = True
    for value in column:
        outlines = _item_outlines(value) if isinstance(value, list | tuple) else set()
        known = {frozenset(p for p in each if p[1] is not Kind.MISSING) for each in outlines}
        parts = frozenset().union(*known)
        kinds = {kind for outline in outlines for _, kind in outline} - {Kind.LIST, Kind.TUPLE}
        is_uneven = kinds == {Kind.NUMBER} and sum(kind in kinds for _, kind in parts) > 1
        if Kind.ARRAY in kinds or is_uneven or (known and parts not in known):
            return Kind.RECORD
        contents.append(kinds)
        is_flat &= not any(depth for depth, _ in parts)
    present = [kinds - {Kind.MISSING} for kinds in contents]
    if {Kind.NUMBER} in present or not any(contents):
        return Kind.ARRAY
    return Kind.TEXT if is_flat and {Kind.TEXT} in present else Kind.OTHER
