"""torch.func on jagged tensors. Each transform wraps a jagged tensor's values, and not the tensor.

Each function gets the original, and then the arguments of the one that it replaces.

Private parts of torch, and why no supported way exists:
- `_pytree`: the transforms take their arguments apart with it, and it has no public name.
- An interpreter's `_cptr`: it alone can wrap a tensor for its level.
- `_nested_tensor_size`: autograd compares the shapes of nested tensors by it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import _C
from .._tensor.size import RaggedSize
from .._tensor.tensor import JaggedTensor

Original = Callable[..., Any]


def change_level(original: Original, x: Tensor, level: int) -> Any:
    if type(x) is JaggedTensor:
        return _C.with_wrapped_values(x, lambda values: original(values, level))
    return original(x, level)


def lift(_: Original, interpreter: Any, args: Any, kwargs: Any) -> Any:
    """Brings the operands of an autograd.Function to the innermost level."""
    wrap = interpreter._cptr.lift
    return tree_map_only(
        Tensor,
        lambda x: _C.with_wrapped_values(x, wrap) if type(x) is JaggedTensor else wrap(x),
        (args, kwargs),
    )


def add_batch_dim(original: Original, x: Tensor, dim: int, level: int) -> Any:
    if type(x) is JaggedTensor:
        return _C.with_dim_mapped(x, dim, lambda values, own: original(values, own, level))
    return original(x, dim, level)


def remove_batch_dim(original: Original, x: Tensor, level: int, size: int, dim: int) -> Any:
    if type(x) is JaggedTensor:
        return _C.with_dim_unmapped(x, dim, lambda values, own: original(values, level, size, own))
    return original(x, level, size, dim)


def unwrap_batched(original: Original, args: Any, level: int) -> Any:
    """For an autograd.Function under vmap. A jagged operand gets its mapped dim last."""
    if not any(type(x) is JaggedTensor for x in tree_leaves(args)):
        return original(args, level)

    def dim_of(x: Tensor) -> int | None:
        dim = original(_C.stored_values(x) if type(x) is JaggedTensor else x, level)[1]
        return x.dim() if type(x) is JaggedTensor and dim is not None else dim

    def last(values: Tensor, place: int) -> Any:
        below, dim = original(values, level)
        return below.movedim(dim, place)

    def unwrapped(x: Tensor) -> Any:
        if type(x) is JaggedTensor and dim_of(x) is not None:
            return _C.with_dim_unmapped(x, -1, last)
        return original(x, level)[0]

    dims = tree_map_only(object, lambda x: dim_of(x) if isinstance(x, Tensor) else None, args)
    return tree_map_only(Tensor, unwrapped, args), dims


def _one_for_each(args: Sequence[Any], argnums: object) -> tuple[Any, ...]:
    """In a scope, each sequence gets its own gradient, so it needs its own input."""
    if torch.compiler.is_dynamo_compiling() or not _C.is_in_scope():
        return tuple(args)
    named = argnums if isinstance(argnums, tuple) else (argnums,)
    return tuple(
        tree_map_only(Tensor, _C.for_each_sequence, x)
        if argnums is None or i in named or i - len(args) in named
        else x
        for i, x in enumerate(args)
    )


def grad(original: Original, func: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Any:
    return original(func, argnums, has_aux, _one_for_each(args, argnums), kwargs)


def vjp(original: Original, func: Any, *primals: Any, argnums: Any = None, **options: Any) -> Any:
    return original(func, *_one_for_each(primals, argnums), argnums=argnums, **options)


def standard_basis(
    original: Original, tensors: Sequence[Tensor], *rest: Any, **options: Any
) -> Any:
    """For a Jacobian. A jagged tensor's elements count in the order of a reshape."""
    if not any(type(x) is JaggedTensor for x in tensors):
        return original(tensors, *rest, **options)
    flat = [x.new_empty(x.numel()) for x in tensors]
    return (
        tuple(
            chunk.T.reshape((*x.shape, len(chunk))).movedim(-1, 0)
            for x, chunk in zip(tensors, chunks, strict=True)
        )
        for chunks in original(flat, *rest, **options)
    )


def unflatten_last(original: Original, x: Tensor, dim: int, shape: Sequence[Any]) -> Any:
    """The last dim of a Jacobian becomes the shape of its input."""
    if not any(type(size) is RaggedSize for size in shape):
        return original(x, dim, shape)
    if x.is_nested:
        raise RuntimeError(
            f"jacfwd: a Jacobian cannot have two batch dims, but the input has shape {shape} and "
            "the result is jagged too. For each sequence's own Jacobian, use vmap(jacfwd(f))"
        )
    places = tuple(range(len(shape)))
    front = x.movedim(-1, 0).reshape((*shape, *x.shape[:-1]))
    return front.movedim(places, tuple(d - len(shape) for d in places))


def shapes_of_batched_gradient(_: Original, output: Tensor, grads: Tensor, __: bool) -> Any:
    return output._nested_tensor_size(), grads[0]._nested_tensor_size()


def _values(x: Any) -> Any:
    return _C.values_view(x.contiguous()) if type(x) is JaggedTensor else x


def check_on_values(original: Original, func: Any, inputs: Any, *rest: Any, **options: Any) -> Any:
    """gradcheck and gradgradcheck, of the function from values to values."""
    inputs = tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,)
    given = tuple(x.contiguous() if type(x) is JaggedTensor else x for x in inputs)

    def on_values(*dense: Any) -> Any:
        results = func(
            *(
                _C.assemble(own, _C.structure_tensors(x), _C.form_of(x))
                if type(x) is JaggedTensor
                else own
                for x, own in zip(given, dense, strict=True)
            )
        )
        is_list = isinstance(results, tuple | list)
        return tuple(map(_values, results)) if is_list else _values(results)

    leaf_of = {  # A tensor that is given twice stays one input.
        id(x): _values(own).detach().requires_grad_(x.requires_grad)
        for x, own in zip(inputs, given, strict=True)
        if type(x) is JaggedTensor
    }
    leaves = tuple(leaf_of.get(id(x), x) for x in inputs)
    return original(on_values, leaves, *tree_map_only(JaggedTensor, _values, rest), **options)
