"""What a model's code can reach beside the model: globals, closures and the attributes of classes.

A plan watches each of these. It is refused if the user's code could reach anything that changes
unseen or has an effect, such as a list, `random` or `print`. The code of the libraries below is
trusted to depend on its arguments alone.
"""

import contextlib
import enum
import functools
import pathlib
import re
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._compile.recording import Unrecordable, is_plain
from .arguments import ATOMS
from .instructions import summary_of

_LIBRARIES = frozenset(
    [
        "_abc",
        "_collections",
        "_functools",
        "_operator",
        "abc",
        "builtins",
        "collections",
        "contextlib",
        "copy",
        "dataclasses",
        "einops",
        "enum",
        "functools",
        "huggingface_hub",
        "itertools",
        "kernels",
        "math",
        "operator",
        "torch",
        "torch_jagged",
        "transformers",
        "types",
        "typing",
    ]
)
_FIXED = (bytes, complex, range, slice, type(...), enum.Enum, re.Pattern, pathlib.PurePath)
_LOOKUPS = {"__dict__", "__getattribute__", "attrgetter", "getattr", "methodcaller", "vars"}
_NOT_IN_A_CALL = ("__init__", "__new__", "__repr__", "__str__", "__getstate__", "__setstate__")


def package_of(owner: Any) -> str:
    """A function's globals tell where it was written. A wrapper copies its `__module__`."""
    name = owner.__globals__.get("__name__") if type(owner) is FunctionType else owner.__module__
    return str(name).partition(".")[0]


def is_fixed(value: Any) -> bool:
    """Whether it never changes, and calling it has no effect."""
    kind = type(value)
    if kind in ATOMS or isinstance(value, (*_FIXED, torch.layout, torch.memory_format)):
        return True
    if kind is BuiltinFunctionType or kind.__name__ == "method_descriptor":
        owner = getattr(value, "__self__", None)
        is_free = owner is None or isinstance(owner, ModuleType | type)
        return is_free and package_of(getattr(value, "__objclass__", value)) in _LIBRARIES
    is_field = kind.__name__ in ("_tuplegetter", "member_descriptor")
    return is_field or kind.__module__ in ("torch._ops", "typing") or kind.__name__ == "ufunc"


class Code:
    def __init__(self, watch: _C.Watch) -> None:
        self.watch = watch
        self._names = {"forward"}  # that the code which was read may look up on any object
        self._files: set[str] = set()  # in which a library defines the model's own classes
        self._owners: dict[int, tuple[Any, bool, set[str]]] = {}  # classes and Python modules
        self._seen: dict[int, Any] = {}
        self._looks_up_any_name = False
        self._waiting: list[tuple[Any, bool]] = []

    def add(self, value: Any, is_users: bool = True) -> None:
        self._waiting.append((value, is_users))

    def add_class(self, kind: type) -> None:
        if issubclass(kind, nn.Module) and package_of(kind) != "torch":
            self._files.add(kind.__module__)
        self.add(kind)

    def finish(self) -> None:
        self.watch.add_table(vars(nn.functional))  # which torch's own layers call
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.pop())
            for owner, is_users, done in self._owners.values():
                self._look_into(owner, is_users, done)

    def _look_into(self, owner: Any, is_users: bool, done: set[str]) -> None:
        is_class = isinstance(owner, type)
        for name in self._names - done - vars(owner).keys() if is_users and not is_class else ():
            done.add(name)
            self.watch.add_entry(vars(owner), name)  # which may be set later
        # A library's class may call any method that a subclass overrides.
        bases = [x for x in getattr(owner, "__mro__", ()) if package_of(x) in _LIBRARIES]
        for name, member in list(vars(owner).items()):
            is_special = is_class and name.startswith("__") and type(member) is FunctionType
            overrides = any(name in vars(base) for base in bases if base is not nn.Module)
            may_run = name in self._names or (is_users and (overrides or self._looks_up_any_name))
            is_wanted = may_run if name[:2] != "__" else is_special
            if is_wanted and name not in done and name not in _NOT_IN_A_CALL:
                done.add(name)
                if not is_class:
                    self.watch.add_entry(vars(owner), name)
                self.add(member, is_users)

    def _visit(self, value: Any, is_users: bool) -> None:
        if is_fixed(value) or id(value) in self._seen:
            return
        if type(value) is FunctionType:
            self._function(value)
        elif isinstance(value, type):
            self._class(value)
        elif isinstance(value, ModuleType):
            is_library = value.__name__.partition(".")[0] in _LIBRARIES
            if is_users or is_library:
                self._owners.setdefault(id(value), (value, not is_library, set()))
        elif isinstance(value, tuple | frozenset):
            self._waiting += [(item, is_users) for item in value]
        elif isinstance(value, staticmethod | classmethod | property | functools.cached_property):
            parts = (getattr(value, name, None) for name in ("__func__", "fget", "fset", "func"))
            self._waiting += [(part, is_users) for part in parts]
        elif type(value) in (Tensor, nn.Parameter) and is_plain(value):
            self.watch.add_tensor(value, True)
        # A cache would keep fake tensors, and hand them to later calls.
        elif is_users or (hasattr(value, "cache_info") and value.__module__ in self._files):
            raise Unrecordable(f"its code can reach a {type(value).__name__} outside the model")

    def _class(self, kind: type) -> None:
        self._seen[id(kind)] = kind
        for cls in kind.__mro__:
            is_users = package_of(cls) not in _LIBRARIES
            if id(cls) in self._owners or cls.__module__ == "builtins":
                continue
            self._owners[id(cls)] = cls, is_users, set()
            self.watch.add_table(cls)
            if is_users and not issubclass(kind, nn.Module):  # The code may make one.
                self._waiting += [(vars(cls).get(name), True) for name in ("__init__", "__new__")]

    def _function(self, function: FunctionType) -> None:
        self._seen[id(function)] = function
        is_users = package_of(function) not in _LIBRARIES
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if is_users:
                self.watch.add_entry(None, cell)
            with contextlib.suppress(ValueError):  # The cell is empty.
                self.add(None if name == "__class__" else cell.cell_contents, is_users)
        if not is_users and function.__globals__.get("__name__") not in self._files:
            return
        loaded, names, does_more = summary_of(function.__code__)
        self._names |= names
        if is_users:
            if does_more:
                raise Unrecordable(f"{function.__qualname__} does more than compute")
            self._looks_up_any_name |= not _LOOKUPS.isdisjoint(names)
            for name in ("__code__", "__defaults__"):
                self.watch.add_attribute(function, name)
            for table in (function.__kwdefaults__ or {}, vars(function)):
                self.watch.add_table(table)
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._waiting += [(default, is_users) for default in defaults]
        for name in loaded:
            self.watch.add_entry(function.__globals__, name)
            self.add(function.__globals__.get(name), is_users)
