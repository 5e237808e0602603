"""Dicts and lists that stand for objects whose state is in none, so that a snapshot can hold it."""

from collections import deque
from types import MemberDescriptorType
from typing import Any

from .._tensor.records import is_plain

# A larger array is taken for data, which the code only reads.
_MOST_ELEMENTS = 1024


class Mirror:
    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self.pull()

    def pull(self) -> None:
        """Takes the owner's state."""
        raise NotImplementedError

    def push(self) -> None:
        """Gives the owner this state."""
        raise NotImplementedError


def _slots_of(cls: type) -> list[str]:
    members = (
        item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items()
    )
    return [name for name, member in members if type(member) is MemberDescriptorType]


class _Slots(Mirror, dict[str, Any]):
    def pull(self) -> None:
        names = (name for name in _slots_of(type(self.owner)) if hasattr(self.owner, name))
        self.clear()
        self.update((name, getattr(self.owner, name)) for name in names)

    def push(self) -> None:
        for name in _slots_of(type(self.owner)):
            if name in self:
                object.__setattr__(self.owner, name, self[name])
            elif hasattr(self.owner, name):
                object.__delattr__(self.owner, name)


class _Deque(Mirror, list[Any]):
    def pull(self) -> None:
        self[:] = self.owner

    def push(self) -> None:
        self.owner.clear()
        self.owner.extend(self)


class _Array(Mirror, list[Any]):
    """Its one item is a copy of the NumPy array."""

    def pull(self) -> None:
        if not self or self[0].tobytes() != self.owner.tobytes():
            self[:] = [self.owner.copy()]

    def push(self) -> None:
        self.owner[...] = self[0].reshape(self.owner.shape)


def _is_array(cls: type) -> bool:
    return (cls.__module__, cls.__name__) == ("numpy", "ndarray")


def has_mirror(cls: type) -> bool:
    return issubclass(cls, deque) or _is_array(cls) or (is_plain(cls) and bool(_slots_of(cls)))


def mirror_of(owner: Any) -> Mirror | None:
    if _is_array(type(owner)):
        return _Array(owner) if owner.size <= _MOST_ELEMENTS else None
    if isinstance(owner, deque):
        return _Deque(owner) if len(owner) <= _MOST_ELEMENTS else None
    return _Slots(owner)
