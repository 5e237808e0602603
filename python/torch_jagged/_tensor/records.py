"""Dicts, lists, tuples and dataclasses, all seen as named fields."""

import copy
import dataclasses
import itertools
from collections.abc import Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

Fields = dict[Any, Any]


def fields_of(record: Any) -> Fields | None:
    if isinstance(record, Mapping):
        return dict(record)
    if dataclasses.is_dataclass(record) and not isinstance(record, type):
        return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    if isinstance(record, list | tuple):
        return dict(zip(getattr(record, "_fields", itertools.count()), record, strict=False))
    return None


def is_plain(kind: Any) -> bool:
    """Whether objects of this class are safe to copy, and hold all their state in attributes."""
    return kind is SimpleNamespace or (
        kind.__new__ is object.__new__ and not hasattr(kind, "__del__")
    )


def contents_of(value: Any) -> Fields | None:
    """`fields_of`, which also opens a plain object, such as a cache."""
    fields = fields_of(value)
    if fields is None and is_plain(type(value)) and not callable(value):
        return dict(getattr(value, "__dict__", ())) or None
    return fields


def refill(record: Any, fields: Fields) -> None:
    """Gives a record that can change these fields, and no others."""
    if isinstance(record, list):
        record[:] = fields.values()
        return
    is_mapping = isinstance(record, MutableMapping)
    for name in (contents_of(record) or {}).keys() - fields.keys():
        (type(record).__delitem__ if is_mapping else object.__delattr__)(record, name)
    for name, value in fields.items():
        (type(record).__setitem__ if is_mapping else object.__setattr__)(record, name, value)


def rebuild(like: Any, fields: Fields) -> Any:
    if isinstance(like, list | tuple):
        return getattr(like, "_make", type(like))(fields.values())
    if not isinstance(like, MutableMapping) and isinstance(like, Mapping):
        return fields
    record = copy.copy(like)  # its constructor could check or convert single samples
    refill(record, fields)
    return record
