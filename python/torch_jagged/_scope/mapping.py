"""torch.vmap over the batch of a jagged tensor: a scope, without the batch of one.

Private parts of torch, and why no supported way exists:
- `_pytree`: vmap takes its arguments and results apart with it, and it has no public name.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import (
    TreeSpec,
    _broadcast_to_and_flatten,
    tree_flatten,
    tree_map_only,
    tree_unflatten,
)

from .. import _C
from .._patches.table import provided
from .._tensor.tensor import JaggedTensor
from .arguments import Arguments, Naming
from .call import Call


def _maps_sequences(x: Any, dim: int | None) -> bool:
    return type(x) is JaggedTensor and dim is not None and dim == _C.describe_batch(x)[2]


def _placed(name: str, results: Any, out_dims: Any) -> Any:
    leaves, spec = tree_flatten(results)
    if isinstance(results, Tensor) and isinstance(out_dims, tuple) and len(out_dims) == 1:
        [out_dims] = out_dims
    dims = _broadcast_to_and_flatten(out_dims, spec)
    if dims is None:
        raise ValueError(f"vmap({name}): out_dims must fit the results, {spec}, got {out_dims}")
    for x, dim in zip(leaves, dims, strict=True):
        if isinstance(x, Tensor) == (dim is None):
            raise ValueError(
                f"vmap({name}): over a jagged batch, each tensor needs an out_dim and nothing "
                f"else takes one, but a {type(x).__name__} has {dim}"
            )
    moved = [x.movedim(0, dim) if dim else x for x, dim in zip(leaves, dims, strict=True)]
    return tree_unflatten(moved, spec)


def flat_vmap(
    original: Callable[..., Any],
    func: Callable[..., Any],
    size: int,
    dims: list[int | None],
    args: list[Any],
    spec: TreeSpec,
    out_dims: Any,
    randomness: str,
    /,
    **kwargs: Any,
) -> Any:
    if not any(_maps_sequences(x, dim) for x, dim in zip(args, dims, strict=True)):
        return original(func, size, dims, args, spec, out_dims, randomness, **kwargs)
    # A compiled caller may have left this frame to Python, and would still compile the next.
    run = torch.compiler.disable(_in_scope) if "torch._dynamo" in sys.modules else _in_scope
    return run(func, size, dims, args, spec, out_dims, randomness, kwargs)


def _in_scope(
    func: Callable[..., Any],
    size: int,
    dims: list[int | None],
    args: list[Any],
    spec: TreeSpec,
    out_dims: Any,
    randomness: str,
    kwargs: dict[str, Any],
) -> Any:
    name = getattr(func, "__name__", type(func).__name__)
    if _C.is_in_scope():
        _C.refuse("it maps over another jagged batch")
    for x, dim in zip(args, dims, strict=True):
        if type(x) is JaggedTensor and dim is not None and not _maps_sequences(x, dim):
            raise ValueError(
                f"vmap({name}): over a jagged batch, in_dims must name the batch dim of each "
                f"jagged argument, but got {dim} for shape {tuple(x.shape)}"
            )

    def on_one(*mapped: Tensor) -> Any:
        own = iter(mapped)
        all_args = [
            x if d is None else next(own).squeeze(0) for x, d in zip(args, dims, strict=True)
        ]
        results = func(*tree_unflatten(all_args, spec), **kwargs)
        return tree_map_only(Tensor, _C.with_batch_in_front, results)

    on_one.__qualname__ = name
    mapped = [x.movedim(d, 0) if d else x for x, d in zip(args, dims, strict=True) if d is not None]
    call = Call(on_one, Arguments(tuple(mapped), {}, Naming(on_one, range(len(mapped))), size))
    call.runs[0].map(randomness == "different")
    return _placed(name, call.run({}), out_dims)


provided["vmap"] = flat_vmap
