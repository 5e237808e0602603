"""`batched`: runs dense code on a jagged batch, which the code sees as a batch of one."""

import functools
import sys
from collections.abc import Callable, Collection
from types import MethodType
from typing import Any, TypeVar, cast

import torch
from torch import nn

from .. import _C
from .._patches.table import provided
from .._tensor.tracing import recording
from . import mapping  # noqa: F401  (provides vmap)
from .arguments import Arguments, Naming
from .call import Call, Refusals
from .modules import StandIn

Function = TypeVar("Function", bound=Callable[..., Any])
Names = str | int | Collection[str | int]


class Batched:
    def __init__(self, fn: Callable[..., Any], per_sequence: Names) -> None:
        self._fn, self._per_sequence = fn, per_sequence
        self._naming = Naming(
            fn, [per_sequence] if isinstance(per_sequence, str | int) else per_sequence
        )
        self._refusals: Refusals = {}
        functools.update_wrapper(self, fn, updated=())

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not _C.is_in_scope():  # where the code already sees one sequence
            arguments = Arguments(args, kwargs, self._naming)
            if arguments.count and recording.get():
                raise NotImplementedError("batched: a plan cannot split its batch")
            if arguments.count:
                return Call(self._fn, arguments).run(self._refusals)
        return self._fn(*args, **kwargs)

    def __get__(self, owner: object, kind: type | None = None) -> Any:
        return self if owner is None else MethodType(self, owner)

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self._fn, "__qualname__", "")
        if getattr(sys.modules.get(self.__module__), name, None) is self:  # it was a decorator
            return name
        return Batched, (self._fn, self._per_sequence)


def batched(fn: Function, *, per_sequence: Names = ()) -> Function:
    """Makes a function or module give, on jagged tensors, what it gives on each sequence alone.

    `fn` sees a batch of one, as `(1, j, D)`, and runs once for all the sequences. Where it needs
    one answer and the sequences disagree, the batch is split by the answer. If it cannot run that
    way, each sequence runs alone as a dense tensor, with a `FallbackWarning`.

    Args:
        fn: A function or a module.
        per_sequence: The dense arguments that hold one row for each sequence, given by name,
            position or a dotted path such as "batch.labels". All sequences share the others whole.

    Returns:
        A wrapper that is called like `fn`. For a module, it is a module with the same parameters.
    """
    if not callable(fn):
        raise TypeError(f"batched: expected a function or a module, got {type(fn).__name__}")
    call = Batched(fn, per_sequence)
    return cast("Function", StandIn(fn, call) if isinstance(fn, nn.Module) else call)


def _on_each_sequence(original: Callable[..., Any], *args: Any) -> Any:
    """For a function that takes only a batch of one. Each dense argument has a row for each."""
    dense = [i for i, x in enumerate(args) if isinstance(x, torch.Tensor) and not x.is_nested]
    return batched(original, per_sequence=dense)(*args)


provided["on_each_sequence"] = _on_each_sequence
