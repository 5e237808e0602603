"""Calls of torch's functions that read a ragged number as a plain one."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .. import _C
from .size import RaggedNumber, RaggedSize, split_by

Function = Callable[..., Any]


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """With `change` applied to each argument, and to what lists, tuples and slices hold."""
    if isinstance(value, dict):
        return {key: _mapped(change, item) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_mapped(change, (value.start, value.stop, value.step)))
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(_mapped(change, v) for v in value)
    return change(value)


def _leaves(value: Any) -> list[Any]:
    found: list[Any] = []
    _mapped(found.append, value)
    return found


def _call_with(func: Function, arguments: tuple[Any, Any], leaves: Sequence[Any]) -> Any:
    remaining = iter(leaves)
    args, kwargs = _mapped(lambda _: next(remaining), arguments)
    return func(*args, **kwargs)


def with_plain_numbers(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """In a scope: splits the batch until its sequences agree in the numbers, and passes those."""
    leaves = _leaves((args, kwargs))
    numbers = [leaf for leaf in leaves if isinstance(leaf, RaggedNumber)]
    cause = f"it passes a ragged size to {func.__name__}"
    if not numbers:
        _C.refuse(cause)
    split_by(numbers, cause)
    plain = [leaf.each()[0] if isinstance(leaf, RaggedNumber) else leaf for leaf in leaves]
    return _call_with(func, (args, kwargs), plain)


def _is_jagged(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_nested


def _batch_dim(x: Tensor) -> int | None:
    stored = _C.stored_dims(_C.form_of(x)[2], x.dim())
    return stored.index(0) if 0 in stored else None


def _pieces(count: int, value: Any) -> Sequence[Any]:
    if isinstance(value, RaggedNumber):
        return value.each()
    if not _is_jagged(value):
        return [value] * count
    batch, sequences = _batch_dim(value), _C.with_batch_first(value).unbind()
    return sequences if batch is None else [sequence.unsqueeze(batch) for sequence in sequences]


def _join(op: str, follows: Sequence[int], batch: int | None, pieces: Sequence[Tensor]) -> Tensor:
    sizes = zip(*(piece.shape for piece in pieces), strict=True)
    ragged = [dim for dim, own in enumerate(sizes) if len(set(own)) > 1 or dim in follows]
    if batch is None:
        return _C.with_batch_hidden(_C.join(op, pieces, ragged))
    inner = [dim - (dim > batch) for dim in ragged]
    return _C.join(op, [piece.squeeze(batch) for piece in pieces], inner).movedim(0, batch)


def on_each_sequence(func: Function, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Dense tensors are shared. The results have their batch where the first jagged operand has."""
    leaves = _leaves((args, kwargs))
    count = len(next(leaf for leaf in leaves if isinstance(leaf, RaggedNumber)).each())
    if count == 0:
        raise NotImplementedError(f"{func.__name__}: not supported on an empty batch")
    call = functools.partial(_call_with, func, (args, kwargs))
    place = next((i for i, leaf in enumerate(leaves) if _is_jagged(leaf)), None)
    with _C.Unwatched():
        rows = list(zip(*(_pieces(count, leaf) for leaf in leaves), strict=True))
        results = list(map(call, rows))
        is_single = isinstance(results[0], Tensor)
        columns = [results] if is_single else list(zip(*results, strict=True))
        shape = columns[0][0].shape
        # A dim is ragged if it follows a size, even where all sequences agree in it.
        if place is not None:
            sizes = zip(leaves[place].shape, rows[0][place].shape, shape, strict=False)
            follows = [
                d for d, (j, a, b) in enumerate(sizes) if isinstance(j, RaggedSize) and a == b
            ]
        elif any(isinstance(leaf, Tensor) for leaf in leaves):
            follows = []
        else:
            pairs = zip(leaves, rows[0], strict=True)
            larger = call([n + 2 if isinstance(leaf, RaggedSize) else n for leaf, n in pairs])
            follows = [d for d, n in enumerate(shape) if larger.size(d) != n]
        batch = None if place is None else _batch_dim(leaves[place])
        joined = [_join(func.__name__, follows, batch, column) for column in columns]
    if _C.is_in_scope():
        joined = [_C.hide(x, place is not None) for x in joined]
    return joined[0] if is_single else tuple(joined)
