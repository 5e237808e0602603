"""What the code changes besides its result: modules' attributes, and the arguments' objects."""

from enum import IntEnum
from typing import Any, NamedTuple

from torch import nn

from .. import _C
from .._tensor.records import is_plain
from .mirrors import Mirror, has_mirror, mirror_of


class Kind(IntEnum):
    """How a snapshot treats the objects of a class; see csrc/python/snapshot.cpp."""

    OPAQUE = 0
    MODULE = 1
    PLAIN = 2
    CALLABLE = 3
    MIRRORED = 4


class _Kinds(dict[type, Kind]):
    def __missing__(self, cls: type) -> Kind:
        if len(self) > 4096:  # so that classes can be freed
            self.clear()
        if issubclass(cls, nn.Module):
            # A lazy module cannot become lazy again.
            is_lazy = issubclass(cls, nn.modules.lazy.LazyModuleMixin)
            self[cls] = Kind.OPAQUE if is_lazy else Kind.MODULE
        elif has_mirror(cls):
            self[cls] = Kind.MIRRORED
        elif is_plain(cls):
            self[cls] = Kind.PLAIN
        else:
            is_callable = any("__call__" in vars(base) for base in cls.__mro__)
            self[cls] = Kind.CALLABLE if is_callable else Kind.OPAQUE
        return self[cls]


_C.attach_kinds(_Kinds(), mirror_of)


class Change(NamedTuple):
    """A dict, list or set that differs from the snapshot."""

    table: Any
    before: Any  # a copy
    module: nn.Module | None  # that holds it


def changes_since(snapshot: _C.Snapshot) -> list[Change]:
    for mirror in snapshot.mirrors():
        mirror.pull()
    return [
        Change(table, _as_copy_of(table, items), module)
        for table, items, module in snapshot.changes()
    ]


def _as_copy_of(table: Any, items: list[Any]) -> Any:
    return dict(zip(items[::2], items[1::2], strict=True)) if isinstance(table, dict) else items


def new_weights(change: Change) -> list[Any]:
    """The modules and parameters that the code has added to a module."""
    if change.module is None or not isinstance(change.table, dict):
        return []
    return [
        value
        for key, value in change.table.items()
        if change.before.get(key) is None and isinstance(value, nn.Module | nn.Parameter)
    ]


def copy_of(table: Any) -> Any:
    return dict(table) if isinstance(table, dict) else list(table)


def fill(table: Any, items: Any) -> None:
    """Gives the table these items. A dict is never without a key that it keeps."""
    if isinstance(table, dict):
        for key in table.keys() - items.keys():
            del table[key]
        for key, value in items.items():
            if key not in table or table[key] is not value:
                table[key] = value
    elif isinstance(table, set):
        table.intersection_update(items)
        table.update(items)
    else:
        table[:] = items
    if isinstance(table, Mirror):
        table.push()


def restore(snapshot: _C.Snapshot) -> None:
    for change in changes_since(snapshot):
        fill(change.table, change.before)
