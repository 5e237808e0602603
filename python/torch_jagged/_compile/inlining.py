"""Gives torch.export the dense ops of a function, in place of its ops on jagged tensors.

An exported graph holds the ops as the code called them. Those of a scope mean something else
outside it, so the scope is first traced into a graph of its own.

Private parts of torch, and why no supported way exists:
- `_disable_current_modes`, `_pop_mode_temporarily`: nothing public pauses an export.
- The excluded dispatch keys: only they tell a shallow copy from the code's own `detach`.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from .. import _C
from .._tensor.internals import tree_flatten, tree_unflatten
from .._tensor.tensor import JaggedTensor
from .._tensor.tracing import lowered

_from_values = torch.ops.jagged._from_values.default


class _KeepingGradients(TorchDispatchMode):
    """A rule's shallow copy reaches a mode as `detach`, without passing through autograd."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        views = torch._C.DispatchKey.ADInplaceOrView
        is_copy = not torch._C._dispatch_tls_is_dispatch_key_excluded(views)
        with torch._C._AutoDispatchBelowADInplaceOrView():
            op = (
                torch.ops.aten.alias.default
                if op is torch.ops.aten.detach.default and is_copy
                else op
            )
            return op(*args, **kwargs or {})


class _Parts:
    """A tree's tensors as dense ones, and how to make such a tree from others."""

    def __init__(self, tree: Any) -> None:
        leaves, self.structure = tree_flatten(tree)
        self.dense: list[Tensor] = []
        self.offsets: dict[int, int] = {}  # the place of each batch's, by their identity
        self.makers = [self._add(leaf) for leaf in leaves]

    def _add(self, leaf: Any) -> Callable[[Any], Any]:
        place = len(self.dense)
        if not isinstance(leaf, Tensor):
            return lambda _: leaf
        if not isinstance(leaf, JaggedTensor):
            self.dense.append(leaf)
            return lambda dense: dense[place]
        (dim, *others), _, batch = _C.form_of(leaf)
        if others or batch:
            raise NotImplementedError(
                "adapt: under torch.export, a jagged tensor needs its batch first and one ragged "
                f"dim, but got shape {tuple(leaf.shape)}"
            )
        packed: Any = leaf.contiguous()
        self.dense.append(packed.values())
        start = self.offsets.setdefault(id(_C.structure_tensors(leaf)[0]), place + 1)
        self.dense += [packed.offsets()] if start > place else []
        return lambda dense: _from_values(dense[place], dense[start], None, dim, None, None)

    def make(self, dense: Any) -> Any:
        return tree_unflatten([make(dense) for make in self.makers], self.structure)


def run_inlined(fn: Callable[[Any], Any], arguments: Any) -> Any:
    given, results = _Parts(arguments), []

    def on_dense(*dense: Tensor) -> list[Tensor]:
        with _KeepingGradients():
            results.append(_Parts(fn(given.make(dense))))
        return results[0].dense

    fakes, token = given.dense[0].fake_mode, lowered.set(True)  # type: ignore[attr-defined]
    try:
        with _disable_current_modes(), fakes, contextlib.ExitStack() as stack:
            while torch._C._len_torch_function_stack():
                stack.enter_context(torch.overrides._pop_mode_temporarily())
            graph = make_fx(on_dense, _allow_fake_constant=True)(*given.dense)
    finally:
        lowered.reset(token)
        _C.end_traced_run()
    return results[0].make(graph.forward(*given.dense))
