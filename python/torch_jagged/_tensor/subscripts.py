"""`table[:j]`: indexing by ragged bounds and positions. See csrc/python/subscripts.h."""

import functools
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .each_sequence import with_plain_numbers
from .size import RaggedNumber, RaggedSize
from .tracing import is_tracing

_ALL = slice(None)


def _positions(dense: Tensor, slices: Mapping[int, slice]) -> dict[int, Tensor]:
    return {
        dim: torch.ops.jagged._sliced_positions.default(
            dense.size(dim), bounds.start, bounds.stop, 1 if bounds.step is None else bounds.step
        )
        for dim, bounds in slices.items()
    }


def sliced(dense: Tensor, slices: Mapping[int, slice]) -> Tensor:
    return picked(dense, _positions(dense, slices))


def sliced_as_view(dense: Tensor, slices: Mapping[int, slice]) -> Tensor:
    """The same, as a copy that takes what is later written to `dense`."""
    positions = _positions(dense, slices)
    # Only its elements show that an inference tensor has changed, so the copy watches few of them.
    if dense.is_inference() and dense.is_cpu and not (is_tracing() or _C.is_in_scope()):
        for dim, each in positions.items():
            if (taken := _C.stored_values(each)).numel():
                first, last = map(int, taken.aminmax())
                dense = dense.narrow(dim, first, last + 1 - first)
                positions[dim] = each - first if first else each
    make = functools.partial(picked, positions=positions)
    return _C.mark_as_slice(make(dense), dense, make)


def picked(dense: Tensor, positions: Mapping[int, Tensor]) -> Tensor:
    """A copy of these positions in these dims. They are taken together, to copy no more."""
    dims = list(positions)
    grids = [
        each.to(dense.device)[(_ALL, *[None] * (len(dims) - 1 - i))]
        for i, each in enumerate(positions.values())
    ]
    together = list(range(dims[0], dims[0] + len(dims)))
    index: Any = (*[_ALL] * dims[0], *grids)
    if dims == together:
        return dense[index]
    return dense.movedim(dims, together)[index].movedim(together, dims)


def _dims_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1


def _parts(index: Any) -> tuple[Any, ...]:
    return index if isinstance(index, tuple) else (index,)


def _first_dims(tensor: Tensor, parts: Sequence[Any]) -> list[int]:
    """The dim at which each part of an index begins."""
    spare = tensor.dim() - sum(map(_dims_taken, parts))
    if spare < 0:
        raise IndexError(f"too many indices for tensor of dimension {tensor.dim()}")
    taken = (spare if part is Ellipsis else _dims_taken(part) for part in parts)
    return [0, *accumulate(taken)][:-1]


def _as_size(bound: Any) -> Any:
    """A tensor with one integer for each sequence bounds a slice as a ragged size does."""
    if not isinstance(bound, Tensor) or not bound.is_nested:
        return bound
    if bound.dim() or bound.is_floating_point() or bound.is_complex():
        raise TypeError(
            "slice: a bound must be one integer for each sequence, "
            f"but got {bound.dtype} of shape {tuple(bound.shape)}"
        )
    return RaggedSize.of(_C.with_batch_first(bound).tolist())


def _is_position(part: Any) -> bool:
    """Whether it is a tensor with one integer for each sequence."""
    return (
        isinstance(part, Tensor)
        and part.is_nested
        and part.dim() == 0
        and part.dtype in (torch.int32, torch.int64)
    )


def has_ragged_position(index: Any) -> bool:
    return any(isinstance(part, RaggedNumber) for part in _parts(index))


def _as_slice(position: RaggedNumber, size: int) -> slice:
    if not isinstance(position, RaggedSize):
        raise TypeError(f"an index must be an integer, but got {position}")
    for i, own in enumerate(position.each()):
        if not -size <= own < size:
            raise IndexError(
                f"index {own} of sequence {i} is out of bounds for a dim of size {size}"
            )
    start = position % size
    return slice(start, start + 1)


def _has_ragged_bound(part: Any) -> bool:
    return isinstance(part, slice) and any(
        isinstance(_as_size(bound), RaggedSize) for bound in (part.start, part.stop)
    )


def at_ragged_position(tensor: Tensor, index: Any) -> Any:
    """`x[:, j // 2]`. As for any number in an index, the position is taken before the rest."""
    if not tensor.is_nested:
        return get_item(tensor, index)
    parts = list(_parts(index))
    dims = _first_dims(tensor, parts)
    ragged = [dim for dim, size in enumerate(tensor.shape) if isinstance(size, RaggedSize)]

    # Without its last ragged dim the tensor is dense, and no longer knows where its batch is. So
    # that dim is taken after all else that differs among sequences.
    def turn(place: int) -> int:
        if isinstance(parts[place], slice):
            return 2
        return 1 if dims[place] not in ragged else 0 if len(ragged) > 1 else 3

    place = min(
        (i for i, p in enumerate(parts) if isinstance(p, RaggedNumber) or _has_ragged_bound(p)),
        key=turn,
    )
    dim, part = dims[place], parts.pop(place)
    if isinstance(part, slice):
        taken = tensor[(*[_ALL] * dim, part)]
        parts.insert(place, _ALL)
    elif dim in ragged and isinstance(part, RaggedSize):
        taken = tensor.select(dim, part)
    else:
        taken = tensor[(*[_ALL] * dim, _as_slice(part, tensor.size(dim)))].select(dim, 0)
    rest = tuple(parts)
    return at_ragged_position(taken, rest) if has_ragged_position(rest) else taken[rest]


def get_item(tensor: Tensor, index: Any) -> Any:
    try:
        return _get_item(tensor, index)
    except (TypeError, IndexError, RuntimeError):
        if not _C.is_in_scope() or is_tracing():
            raise
    return with_plain_numbers(Tensor.__getitem__, (tensor, index), {})


def _get_item(tensor: Tensor, index: Any) -> Any:
    parts = _parts(index)
    if any(map(_is_position, parts)):
        return tensor[tuple(_as_size(part) if _is_position(part) else part for part in parts)]
    slices = [part for part in parts if isinstance(part, slice)]
    if any(isinstance(b, Tensor) and b.is_nested for s in slices for b in (s.start, s.stop)):
        return tensor[
            tuple(
                slice(_as_size(p.start), _as_size(p.stop), p.step) if isinstance(p, slice) else p
                for p in parts
            )
        ]
    if tensor.is_nested:
        return NotImplemented
    rest: list[Any] = []
    ragged = {}
    before = [_ALL] * tensor.dim()  # views, which make the copy smaller
    for dim, part in zip(_first_dims(tensor, parts), parts, strict=True):
        if isinstance(part, slice):
            if isinstance(part.start, RaggedSize) or isinstance(part.stop, RaggedSize):
                ragged[dim] = part
            else:
                before[dim] = part
            rest.append(_ALL)
        elif isinstance(part, RaggedNumber):
            ragged[dim] = _as_slice(part, tensor.size(dim))
            rest.append(0)
        elif type(part) is int and -tensor.size(dim) <= part < tensor.size(dim):
            before[dim] = slice(part, part + 1 or None)
            rest.append(0)
        else:
            rest.append(part)
    result = sliced_as_view(tensor[tuple(before)], ragged)
    # Without its ragged dim the result would be dense, so the doubt could not wait.
    if (
        has_ragged_position(parts)
        and result.is_nested
        and _C.is_undecided(result)
        and len(result) > 1
    ):
        raise IndexError(
            f"a ragged size is an index into a dense tensor of shape {tuple(tensor.shape)}, and it "
            f"is unclear whether a dim of size {len(result)} is the batch. Use gather for a batch, "
            "or table[None][:, ...] for a table"
        )
    return result if all(part is _ALL or part is Ellipsis for part in rest) else result[tuple(rest)]
