"""`enable()` and `disable()`: they apply and undo the patches that table.py lists.

Private parts of torch, and why no supported way exists:
- `TensorBase`: it is the class that holds `__getitem__`.
"""

import functools
import importlib
import inspect
import os
import sys
import threading
from types import CodeType, FunctionType
from typing import Any

import torch

from .. import _C
from .._tensor import size_calls, subscripts
from .._tensor.size import RaggedNumber, RaggedSize
from . import table
from .first_branch import with_branch
from .higher_order import let_jagged_in
from .late_import import AfterImport
from .table import Patch

_lock = threading.Lock()
_originals: dict[FunctionType, CodeType] = {}
_rebound: list[tuple[dict[str, Any], str, Any]] = []
_catches_sizes = False


def _function_of(patch: Patch) -> Any:
    return getattr(patch.owner(), patch.name, None)


# Found on import, so that it does not matter what other libraries put in their place later.
_FUNCTIONS = {patch: _function_of(patch) for patch in table.PATCHES if not patch.is_late}


@functools.cache
def _patched(patch: Patch, function: FunctionType, original: CodeType) -> CodeType:
    """One object for each, however often it is enabled, so that compiled code stays valid."""
    if patch.condition is None:
        return patch.replacement.__code__
    return with_branch(function, patch.condition, patch.replacement)


def _prepare(patch: Patch) -> tuple[FunctionType, CodeType]:
    """The function, beneath any wrappers that other libraries gave it, and its new code."""
    try:
        found = _FUNCTIONS.setdefault(patch, _function_of(patch))
        function = inspect.unwrap(getattr(found, "__func__", found))
        return function, _patched(patch, function, function.__code__)
    except (AttributeError, OSError, SyntaxError, TypeError) as error:
        raise RuntimeError(
            f"enable: cannot patch {patch.path}.{patch.name}, so torch is unchanged: "
            f"{error}. If another library replaces that function, import torch_jagged before it"
        ) from error


def _is_due(patch: Patch) -> bool:
    """A late patch waits for its module. An older torch lacks some of those functions."""
    return not patch.is_late or hasattr(sys.modules.get(patch.path), patch.name)


def _apply(prepared: dict[FunctionType, CodeType]) -> None:
    for function, code in prepared.items():
        _originals[function] = function.__code__
        function.__code__ = code


# One object for each, as in `_patched`.
_bound = functools.cache(functools.partial)


def _rebind() -> None:
    for path, name, replacement in table.REBINDINGS:
        names = vars(importlib.import_module(path))
        _rebound.append((names, name, names[name]))
        names[name] = _bound(replacement, names[name])
    _C.serve_transforms(True)
    let_jagged_in()  # An autograd.Function under a transform is such an operator.


def _apply_late(module: str) -> None:
    with _lock:
        if _originals:
            _apply(dict(_prepare(p) for p in table.PATCHES if p.path == module and _is_due(p)))


_imports = [
    AfterImport(module, functools.partial(_apply_late, module))
    for module in {patch.path for patch in table.PATCHES if patch.is_late}
]


def _restore() -> None:
    for hook in _imports:
        hook.stop()
    while _originals:
        function, code = _originals.popitem()
        function.__code__ = code
    _C.serve_transforms(False)
    while _rebound:
        names, name, original = _rebound.pop()
        names[name] = original
    release_sizes()


def release_sizes() -> None:
    """Undoes `catch_sizes()`, unless `enable()` still needs it."""
    global _catches_sizes
    if _originals:
        return
    _catches_sizes = False
    _C.catch_ragged_arguments([], [], RaggedNumber, size_calls.call)
    _C.catch_ragged_slices(torch._C.TensorBase, RaggedSize, None)


def catch_sizes() -> None:
    """The part of `enable()` that lets torch's built-in functions take a ragged size."""
    global _catches_sizes
    if not _catches_sizes:
        _C.catch_ragged_arguments(
            table.TAKE_SEVERAL_SIZES, table.TAKE_A_NUMBER, RaggedNumber, size_calls.call
        )
        _C.catch_ragged_slices(torch._C.TensorBase, RaggedSize, subscripts.get_item)
        _catches_sizes = True


def enable() -> None:
    """Makes `torch.nested` build a `JaggedTensor` wherever `layout=torch.jagged` is asked for.

    It also lets torch's Python functions, such as multi-head attention, take jagged tensors and
    ragged sizes. Dense tensors behave as before. A second call does nothing, and a spawned process
    must make its own call. If it raises, it has changed nothing.
    """
    with _lock:
        if _originals:
            return
        prepared = dict(map(_prepare, filter(_is_due, table.PATCHES)))
        try:
            _apply(prepared)
            _rebind()
            for hook in _imports:
                hook.start()
            catch_sizes()
        except BaseException:
            _restore()
            raise
        _watch_forks()


def disable() -> None:
    """Undoes `enable()`. Jagged tensors that were already made keep working in ops."""
    with _lock:
        _restore()


@functools.cache
def _watch_forks() -> None:
    """torch rebuilds a thread pool in a forked child, and fails if two threads both get there."""
    os.register_at_fork(after_in_child=lambda: torch.init_num_threads() if _originals else None)
