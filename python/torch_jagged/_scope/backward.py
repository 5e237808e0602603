"""Makes the backward pass enter a scope again, wherever it runs the code that was in it.

Private parts of torch, and why no supported way exists:
- A Function's context: its `apply`, `_input_metadata`. No hook runs around one node's backward.
- `_top_saved_tensors_default_hooks`, and the push and pop beside it: a checkpoint computes again
  inside its own hook for saved tensors, and has no hook around that.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .. import _C
from .state import restore


class Interrupted(BaseException):
    """The scope has stopped the code. It is no Exception, so that the code's handlers let it by."""


@contextlib.contextmanager
def _resumed(forward: _C.Run) -> Iterator[_C.Run]:
    """What the code leaves on its modules this time is dropped."""
    run = forward.resumed()
    run.modules = forward.modules
    modules = [module() for module in forward.modules]
    snapshot = _C.Snapshot(None, modules, 0) if modules else None
    try:
        with run:
            yield run
    finally:
        run.finish()
        if snapshot:
            restore(snapshot)


def _backward(
    forward: _C.Run, context: weakref.ref[Any], are_hidden: list[bool | None], *grads: Any
) -> tuple[Any, ...]:
    with _resumed(forward) as run:
        results = BackwardCFunction.apply(context(), *grads)  # type: ignore[arg-type]
        results = [
            run.resolve(grad) if isinstance(grad, Tensor) else grad
            for grad in (results if isinstance(results, tuple) else (results,))
        ]
        for i, (grad, is_hidden) in enumerate(zip(results, are_hidden, strict=False)):
            if isinstance(grad, Tensor) and is_hidden is not None:
                if grad.is_nested and not is_hidden:
                    _refuse_shared(context(), grads)
                results[i] = run.fit_gradient(grad, is_hidden)
        return tuple(results)


def _refuse_shared(context: Any, grads: tuple[Any, ...]) -> None:
    """Such a gradient is already the sum over the sequences, and would be counted for each."""
    if any(isinstance(grad, Tensor) and not grad.is_nested and grad.any() for grad in grads):
        raise RuntimeError(
            f"batched: {context.name()} has a result that all sequences share and one for each "
            "sequence, and its backward pass mixes their gradients. Compute the two apart"
        )


def _meet_history(run: _C.Run, x: Tensor) -> None:
    context: Any = x.grad_fn
    if isinstance(context, BackwardCFunction) and "apply" not in vars(context):
        edges = (edge for edge in context.next_functions if edge[0] is not None)
        nested = (node._input_metadata[place].is_nested_tensor for node, place in edges)
        are_hidden = [next(nested) if needs else None for needs in context.needs_input_grad]
        vars(context)["apply"] = functools.partial(_backward, run, weakref.ref(context), are_hidden)


class _UnpackInScope:
    def __init__(self, run: _C.Run, unpack: Callable[[Any], Tensor]) -> None:
        self.run, self.unpack = run, unpack

    def __call__(self, packed: Any) -> Tensor:
        with _resumed(self.run):
            return self.unpack(packed)


def saving_hooks() -> Any:
    """The pair of hooks that saved tensors now go to, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def _meet_saving_hooks(run: _C.Run) -> None:
    pack, unpack = saving_hooks()
    torch._C._autograd._pop_saved_tensors_default_hooks()
    torch._C._autograd._push_saved_tensors_default_hooks(pack, _UnpackInScope(run, unpack))


def unpacking_outside(hooks: Any) -> contextlib.AbstractContextManager[None]:
    """For the hooks of a checkpoint around the call, whose own code is in no scope."""
    pack, unpack = hooks

    def outside(packed: Any) -> Any:
        with _C.Outside():
            return unpack(packed)

    return torch.autograd.graph.saved_tensors_hooks(pack, outside)


_C.attach_scope(Interrupted, _meet_history, _meet_saving_hooks, _UnpackInScope)
