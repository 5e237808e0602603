"""What a model's code can reach beside the model: globals, closures and the attributes of classes.

A plan watches each of these. It is refused if the user's code could reach anything that changes
unseen or has an effect, such as a list, `random` or `print`. The code of the libraries below is
trusted to depend on its arguments alone.
"""

import contextlib
import dis
import enum
import functools
import logging
import pathlib
import re
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._compile.recording import Unrecordable, is_plain
from .arguments import ATOMS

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
        "warnings",
    ]
)
_BUILT_IN_EFFECTS = {
    "__import__",
    "breakpoint",
    "eval",
    "exec",
    "globals",
    "input",
    "open",
    "print",
}
_TORCHS_EFFECTS = {"is_inference", "is_inference_mode_enabled", "load", "manual_seed", "save"}
_WRITES = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME")
_FIXED = (bytes, complex, range, slice, type(...), enum.Enum, re.Pattern, pathlib.PurePath)
_NOT_IN_A_CALL = ("__init__", "__new__", "__repr__", "__str__", "__getstate__", "__setstate__")


def package_of(owner: Any) -> str:
    """A function's globals tell where it was written. A wrapper copies its `__module__`."""
    name = owner.__globals__.get("__name__") if type(owner) is FunctionType else owner.__module__
    return str(name).partition(".")[0]


def is_fixed(value: Any) -> bool:
    """Whether it never changes, and calling it has no effect."""
    kind = type(value)
    if kind in ATOMS or isinstance(
        value, (*_FIXED, logging.Logger, torch.layout, torch.memory_format)
    ):
        return True
    if kind is BuiltinFunctionType or kind.__name__ == "method_descriptor":
        owner = getattr(value, "__self__", None)
        is_free = owner is None or isinstance(owner, ModuleType | type)
        return is_free and package_of(getattr(value, "__objclass__", value)) in _LIBRARIES
    is_field = kind.__name__ in ("_tuplegetter", "member_descriptor")
    return is_field or kind.__module__ in ("torch._ops", "typing") or kind.__name__ == "ufunc"


@functools.lru_cache(4096)
def _summary(code: CodeType) -> tuple[frozenset[str], frozenset[str], bool]:
    """Its globals, all its names, and whether it writes outside itself or catches errors."""
    steps = list(dis.get_instructions(code))
    kinds = [step.opname for step in steps]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    names = {
        *code.co_names,
        *(x for x in code.co_consts if isinstance(x, str) and x.isidentifier()),
    }
    # A handler would take the errors that only fake tensors raise for the usual ones.
    catches = "SETUP_FINALLY" in kinds or kinds.count("PUSH_EXC_INFO") > kinds.count(
        "WITH_EXCEPT_START"
    )
    writes = any(
        step.opname in _WRITES or (step.opname == "STORE_DEREF" and step.argval in code.co_freevars)
        for step in steps
    )
    inner = [_summary(x) for x in code.co_consts if isinstance(x, CodeType)]
    return (
        frozenset(loaded.union(*(own[0] for own in inner))),
        frozenset(names.union(*(own[1] for own in inner))),
        catches or writes or any(own[2] for own in inner),
    )


class Code:
    def __init__(self, watch: _C.Watch) -> None:
        self.watch = watch
        self._names = {"forward"}  # that the code which was read may look up on any object
        self._files: set[str] = set()  # in which a library defines the model's own classes
        self._owners: dict[int, tuple[Any, bool, set[str]]] = {}  # classes and Python modules
        self._seen: dict[int, Any] = {}
        self._waiting: list[tuple[Any, bool]] = []

    def add(self, value: Any, is_users: bool = True) -> None:
        self._waiting.append((value, is_users))

    def add_class(self, kind: type) -> None:
        if issubclass(kind, nn.Module) and package_of(kind) != "torch":
            self._files.add(kind.__module__)
        self.add(kind)

    def finish(self) -> None:
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.pop())
            for owner, is_users, done in self._owners.values():
                self._look_into(owner, is_users, done)

    def _look_into(self, owner: Any, is_users: bool, done: set[str]) -> None:
        is_class = isinstance(owner, type)
        for name, member in list(vars(owner).items()):
            is_special = is_class and name.startswith("__") and type(member) is FunctionType
            is_wanted = name in self._names if name[:2] != "__" else is_special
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
        loaded, names, does_more = _summary(function.__code__)
        self._names |= names
        if is_users and (does_more or loaded & _BUILT_IN_EFFECTS or names & _TORCHS_EFFECTS):
            raise Unrecordable(f"{function.__qualname__} does more than compute")
        defaults = *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()
        self._waiting += [(default, is_users) for default in defaults]
        for name in loaded:
            self.watch.add_entry(function.__globals__, name)
            self.add(function.__globals__.get(name), is_users)
