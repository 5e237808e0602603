"""A scope in a traced graph, whose nodes enter and leave it.

A graph cannot start again, so whatever would split the batch is an error while it is traced.
Importing this file imports Dynamo.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._compile.inlining import run_inlined
from .._tensor.internals import tree_flatten, tree_unflatten
from .._tensor.tracing import current_translator, is_traced, recording

_one_node: Any = torch.compiler.allow_in_graph


@_one_node  # type: ignore[untyped-decorator]
def enter(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Gives each with a batch of one."""
    if (translator := current_translator()) is not None:
        translator.output.add_cleanup_hook(_C.end_traced_run)
    return tuple(_C.enter_traced_run(list(tensors)))


@_one_node  # type: ignore[untyped-decorator]
def leave(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Gives each with its batch shown."""
    return tuple(_C.leave_traced_run(list(tensors)))


class _Unbroken:
    """Dynamo breaks no graph inside a context of this kind. It runs the whole function eagerly."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, *error: object) -> None:
        pass


def _map_tensors(convert: Callable[..., tuple[Tensor, ...]], tree: Any) -> Any:
    leaves, structure = tree_flatten(tree)
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    for i, tensor in zip(places, convert(*[leaves[i] for i in places]), strict=True):
        leaves[i] = tensor
    return tree_unflatten(leaves, structure)


def run_traced(
    fn: Callable[..., Any],
    given: dict[str, Any],
    per_sequence: Collection[str],
    run_eagerly: Callable[[], Any],
) -> Any:
    """`fn(**given)` in a scope. Every tensor in the named arguments has the batch."""
    if not is_traced():  # as when Dynamo has given up on this function
        return run_eagerly()
    shown = {name: given[name] for name in per_sequence}
    if not torch.compiler.is_dynamo_compiling() and not recording.get():
        return run_inlined(functools.partial(_in_scope, fn, given), shown)
    with _Unbroken():
        return _in_scope(fn, given, shown)


def _in_scope(fn: Callable[..., Any], given: dict[str, Any], shown: dict[str, Any]) -> Any:
    return _map_tensors(leave, fn(**given | _map_tensors(enter, shown)))


def is_in_scope() -> bool:
    """While a graph is traced, the caller must know by other means that there is one."""
    return is_traced() or _C.is_in_scope()


def on_whole_batch(fn: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Steps out of the scope for `fn`, which must give each sequence what it would get alone.

    The tensors are jagged ones of the scope, with the batch of one in dim 0.
    """
    if torch.compiler.is_compiling():
        result: Tensor = enter(fn(*leave(*tensors)))[0]
        return result
    shown = [_C.show(x) for x in tensors]
    with _C.Outside():
        result = fn(*shown)
    return _C.hide(result, True)
