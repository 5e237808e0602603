"""To and from NumPy and Arrow. Memory is shared wherever torch can address and write it."""

import functools
import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .. import _C
from .._tensor.empties import match_empty
from .._tensor.lists import join
from .._tensor.nesting import check_levels, from_nested, is_list
from .._tensor.validate import assemble, integers, native, optional_module, parts_of
from .arrow_column import ColumnReader
from .values import as_tensor, refuse_missing

if TYPE_CHECKING:
    from numpy.typing import NDArray


class _Uneven(ValueError):
    """Its lists differ in length."""


def from_numpy(values: Any, offsets: "NDArray[Any] | None" = None, *, levels: int = 1) -> Tensor:
    """A jagged tensor from NumPy arrays. A masked value or None raises.

    Args:
        values: With `offsets`, one array of shape (rows, ...), which the result views, or a
            jagged tensor. Without, an array or a list for each sequence, which the result copies.
            Lists may hold arrays or lists of any lengths.
        offsets: Where each sequence starts in `values`, then where the last ends.
        levels: How many levels of lists are ragged even if they happen to have one length.
    """
    op = "from_numpy"
    numpy = optional_module(op, "numpy", "numpy")

    def numbers(name: str, given: object) -> Tensor:
        if isinstance(given, numpy.ndarray) and given.dtype == object:  # pandas holds rows so
            given = given.tolist()
        refuse_missing(op, name, given)
        try:
            array = numpy.asarray(given)
        except ValueError as error:
            raise _Uneven(f"{op}: expected rows of one shape in {name}: {error}") from None
        if array.dtype.kind not in "biufc":
            raise TypeError(f"{op}: expected arrays of numbers, got dtype {array.dtype} in {name}")
        return as_tensor(array)

    if offsets is not None:
        edges = integers(op, "offsets", numbers("offsets", offsets))
        is_jagged = isinstance(values, Tensor) and values.is_nested
        return assemble(op, values if is_jagged else numbers("values", values), edges)
    check_levels(op, levels)
    given = list(values)
    nested = functools.partial(from_nested, op, given, functools.partial(numbers, "a list"), levels)
    try:
        sequences = match_empty([numbers(f"sequence {i}", item) for i, item in enumerate(given)])
    except _Uneven:
        return nested()
    # Unlike an array's dims, the inner lists of a list are a level of their own.
    has_lists = any(is_list(item) and len(item) and is_list(item[0]) for item in given)
    differ = len({sequence.shape[1:] for sequence in sequences}) > 1
    if (levels > 1 and any(map(is_list, given))) or (has_lists and differ):
        return nested()
    if given and all(isinstance(item, list | tuple) for item in given):
        # Lists declare no dtype, so [[1], [0.5]] is one batch of floats.
        dtypes = (sequence.numpy().dtype for sequence in sequences)
        dtype = functools.reduce(numpy.promote_types, dtypes)
        sequences = [as_tensor(s.numpy().astype(dtype, copy=False)) for s in sequences]
    return join(op, sequences)


def _to_arrays(op: str, x: Tensor) -> tuple["NDArray[Any]", "NDArray[Any]"]:
    values, offsets = parts_of(op, x)
    if values.dtype == torch.bfloat16:
        raise TypeError(f"{op}: the format has no {values.dtype}. Call float() first")
    return values.numpy(force=True), offsets.numpy(force=True)


def to_numpy(x: Tensor) -> tuple["NDArray[Any]", "NDArray[Any]"]:
    """The values and the offsets as arrays, detached and on the CPU.

    Args:
        x: A jagged tensor of shape (batch, j, ...). The values share its memory where they can.
    """
    optional_module("to_numpy", "numpy", "numpy")
    return _to_arrays("to_numpy", x)


def from_arrow(
    column: Any, *, null_as_empty: bool = False, fill: float | None = None, levels: int = 1
) -> Any:
    """A jagged tensor with a sequence for each row of an Arrow column.

    Args:
        column: An Array or ChunkedArray of lists of numbers, or of fixed-shape tensors. Lists may
            nest. The last levels become regular dims if their lists have one length. The result
            shares the memory where it can.
        null_as_empty: Whether a null list of a ragged level is empty. Otherwise it raises.
        fill: The number that replaces a null inside a row. Without it, such a null raises.
        levels: How many levels are ragged even if their lists happen to have one length.

    Returns:
        The tensor or, if the column holds structs, a dict with one for each field.
    """
    return ColumnReader(null_as_empty, fill, levels).read(column)


def to_arrow(x: Tensor) -> Any:
    """A LargeListArray, with a level of lists for each dim. A regular dim has fixed-size ones.

    Args:
        x: A jagged tensor whose ragged dims follow the batch. The array shares its memory where
            it can.
    """
    arrow = optional_module("to_arrow", "pyarrow", "arrow")
    dims, _, batch = _C.form_of(native("to_arrow", x))
    if len(dims) > 1 and 1 in dims and batch == 0:
        bounds = _C.structure_tensors(x)[dims.index(1)].numpy(force=True).copy()
        return arrow.LargeListArray.from_arrays(bounds, to_arrow(x.flatten(0, 1)))
    values, offsets = _to_arrays("to_arrow", x)
    if x.is_complex():
        raise TypeError(f"to_arrow: the format has no {x.dtype}. Call torch.view_as_real first")
    items = arrow.array(values.ravel())
    for dim in range(values.ndim - 1, 0, -1):
        kind = arrow.list_(items.type, values.shape[dim])
        items = arrow.Array.from_buffers(
            kind, math.prod(values.shape[:dim]), [None], children=[items]
        )
    return arrow.LargeListArray.from_arrays(offsets, items)
