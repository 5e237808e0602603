"""Batches of samples, for DataLoader."""

import functools
import re
import reprlib
from collections.abc import Collection, Mapping, Sequence
from numbers import Number
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from .._tensor.empties import match_empty
from .._tensor.lists import join
from .._tensor.nesting import check_levels, from_nested
from .._tensor.records import fields_of, rebuild
from ..io.values import as_tensor, refuse_missing
from .kinds import Kind, has_numeric_dtype, kind_of, kind_of_lists

Names = str | int | Collection[str | int]


def _convert(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if has_numeric_dtype(value) and not isinstance(value, Number):
        return as_tensor(value.__array__())
    if isinstance(value, list | tuple) and value and has_numeric_dtype(value[0]):
        return torch.stack([_convert(item) for item in value])
    return torch.tensor(value, device="cpu")


def _tensor(op: str, value: Any) -> Tensor:
    try:
        return _convert(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{op}: expected rows of numbers, all of one shape: {error}") from None


def _check(op: str, column: Sequence[Any], expected: str, *kinds: Kind) -> None:
    for i, value in enumerate(column):
        refuse_missing(op, f"sample {i}", value)
        if kind_of(value) not in kinds:
            raise ValueError(
                f"{op}: expected {expected} in each sample, "
                f"but sample {i} has {reprlib.repr(value)}"
            )


def _jagged(op: str, column: Sequence[Any], levels: int) -> Tensor:
    if not all(isinstance(value, list | tuple) for value in column):
        return join(op, match_empty([_tensor(op, value) for value in column]))
    return from_nested(op, column, functools.partial(_tensor, op), levels)


def _dense(op: str, column: Sequence[Any]) -> Tensor:
    tensors = [_tensor(op, value) for value in column]
    for i, tensor in enumerate(tensors):
        if tensor.shape != tensors[0].shape:
            raise ValueError(
                f"{op}: a dense field needs one shape, {tuple(tensors[0].shape)}, "
                f"but sample {i} has {tuple(tensor.shape)}"
            )
    return torch.stack(tensors)


class _Collation:
    def __init__(self, named: Names, named_are_jagged: bool, levels: Mapping[str, int]) -> None:
        names = [named] if isinstance(named, str | int) else named
        self.named, self.named_are_jagged = set(map(str, names)), named_are_jagged
        self.levels = levels
        self.paths: list[str] = []

    def kind(self, column: Sequence[Any], first: Any, path: str) -> Kind:
        """What a field is. Unless it is a NUMBER, an ARRAY or a RECORD, it is left as it is."""
        kind = kind_of(first)
        if kind is not Kind.LIST:
            return kind
        if any(kind_of(value) is Kind.ARRAY for value in column):
            return Kind.ARRAY
        is_named = path in self.named or path in self.levels
        if isinstance(first, tuple) and not (is_named and type(first) is tuple):
            return Kind.RECORD
        kind = kind_of_lists(column)
        if isinstance(first, tuple):
            return kind if kind is Kind.ARRAY else Kind.RECORD
        if is_named:
            return Kind.ARRAY if kind is not Kind.TEXT and type(first) is list else kind
        # A name such as "pair.0" says that the positions in a list are fields.
        position = re.compile(rf"{re.escape(f'{path}.' if path else '')}\d+(\.|$)")
        is_opened = any(map(position.match, self.named))
        is_whole_sample = not path and kind is Kind.OTHER  # as [image_path, mask_path] is
        return Kind.RECORD if is_opened or is_whole_sample else kind

    def batch(self, column: Sequence[Any], path: str = "", named: bool = False) -> Any:
        self.paths.append(path)
        op = f"collate: field {path!r}" if path else "collate"
        named = named or path in self.named
        first = next((value for value in column if value is not None), None)
        kind = self.kind(column, first, path)
        if kind is Kind.NUMBER:
            if path in self.named and self.named_are_jagged:
                raise ValueError(f"{op}: a jagged field needs sequences, got {first!r}")
            _check(op, column, "a number", Kind.NUMBER)
            return default_collate(list(column))
        if kind is Kind.ARRAY:
            _check(op, column, "a sequence", Kind.ARRAY, Kind.LIST)
            if named == self.named_are_jagged or path in self.levels:
                return _jagged(op, column, self.levels.get(path, 1))
            return _dense(op, column)
        if kind is not Kind.RECORD:
            return list(column)
        fields = fields_of(first) or {}
        samples = [fields_of(sample) or {} for sample in column]
        for i, sample in enumerate(samples):
            if sample.keys() != fields.keys():
                is_list = isinstance(first, list | tuple)
                raise ValueError(
                    f"{op}: expected the fields {list(fields)}, but sample {i} has {list(sample)}"
                    + ". For a list of rows, name it in `jagged`" * is_list
                )
        prefix = f"{path}." if path else ""
        batches = {
            key: self.batch([sample[key] for sample in samples], f"{prefix}{key}", named)
            for key in fields
        }
        return rebuild(first, batches)


def collate(
    samples: Sequence[Any],
    *,
    jagged: Names | None = None,
    dense: Names | None = None,
    levels: int | Mapping[str | int, int] | None = None,
) -> Any:
    """One batch with the structure of a sample, whose tensors, arrays and number lists are jagged.

    Numbers become dense vectors. Strings and other objects, and lists of them, come as lists.
    Give at most one of `jagged` and `dense`. A name is a key, a position or a dotted path such as
    "user.clicks", and covers every field below it.

    Args:
        samples: Sequences, or dicts, tuples, lists and dataclasses that hold them at any depth.
        jagged: The fields to make jagged. All others are stacked. A list of tensors is read as
            separate fields, unless it is named here: then each tensor is a row.
        dense: The fields to stack. All others are jagged.
        levels: For a field of nested lists, how many levels are ragged even if their lists happen
            to have one length. It maps names to numbers, or is one number if a sample is a list.
    """
    if jagged is not None and dense is not None:
        raise ValueError("collate: expected `jagged` or `dense`, got both")
    if isinstance(samples, Tensor) and samples.is_nested:
        samples = samples.unbind()
    if len(samples) == 0:
        raise ValueError("collate: expected at least one sample, got none")
    named = jagged if jagged is not None else dense if dense is not None else ()
    by_name = levels if isinstance(levels, Mapping) else {} if levels is None else {"": levels}
    for count in by_name.values():
        check_levels("collate", count)
    collation = _Collation(named, jagged is not None, {str(k): n for k, n in by_name.items()})
    try:
        batch = collation.batch(samples)
    except RecursionError:
        raise ValueError(
            "collate: expected samples of a few levels, but they nest too deep"
        ) from None
    if unknown := collation.named.union(collation.levels).difference(collation.paths):
        raise ValueError(
            f"collate: expected names among {collation.paths[1:]}, got {sorted(unknown)}"
        )
    return batch
