"""Reads an Arrow column of nested lists, level by level."""

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .. import _C
from .._tensor.validate import assemble, offsets_of, optional_module
from .values import as_tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OP = "from_arrow"


class _Level(NamedTuple):
    """The lists at one depth. The next depth holds the items of those that are not null."""

    lengths: "NDArray[Any]"  # 0 for a null list
    valid: "NDArray[Any] | None"  # None if no list is null
    shape: list[int] | None  # the regular dims that each list stands for, if its type fixes them


class ColumnReader:
    """Reads one column, with `from_arrow`'s options."""

    def __init__(self, null_as_empty: bool, fill: float | None, least_ragged: int) -> None:
        self.arrow = optional_module(_OP, "pyarrow", "arrow")
        self.compute = optional_module(_OP, "pyarrow.compute", "arrow")
        self.numpy = optional_module(_OP, "numpy", "arrow")
        self.null_as_empty, self.fill, self.least_ragged = null_as_empty, fill, least_ragged
        self.levels: list[_Level] = []

    def read(self, column: Any) -> Any:
        if not isinstance(column, self.arrow.Array | self.arrow.ChunkedArray):
            raise TypeError(
                f"{_OP}: expected an Array or ChunkedArray, got {type(column).__name__}"
            )
        if self.least_ragged < 1:
            raise ValueError(f"{_OP}: levels must be 1 or more, got {self.least_ragged}")
        chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk) > 0]
        chunks = chunks or [self.arrow.nulls(0, column.type)]
        if self.arrow.types.is_null(column.type):  # Arrow saw no row to take a type from
            chunks = [self.arrow.nulls(len(column), self.arrow.list_(column.type))]
        return self.items(chunks, f"type {column.type}", 0)

    def items(self, chunks: list[Any], described: str, depth: int) -> Any:
        """The result, given the items of the levels that have been read."""
        if depth > _C.most_ragged_dims:
            raise ValueError(f"{_OP}: a column may nest {depth - 1} deep, but this goes deeper")
        kind, chunks = chunks[0].type, [self.decoded(chunk) for chunk in chunks]
        if self.arrow.types.is_struct(chunks[0].type):
            fields = zip(chunks[0].type, *(chunk.flatten() for chunk in chunks), strict=True)
            result = {
                field.name: self.items(own, f"type {field.type} in field {field.name!r}", depth + 1)
                for field, *own in fields
            }
            if len(result) < chunks[0].type.num_fields:
                raise TypeError(f"{_OP}: a struct's fields need distinct names, got {described}")
            return result
        if self.is_list(chunks[0].type):
            self.add_level(kind, chunks)
            result = self.items([chunk.flatten() for chunk in chunks], described, depth + 1)
            self.levels.pop()
            return result
        if not self.levels:
            raise TypeError(f"{_OP}: expected a column of lists, got {described}")
        return self.tensor(chunks, described)

    def tensor(self, chunks: list[Any], described: str) -> Tensor:
        count = max(i + 1 for i in range(len(self.levels)) if i == 0 or self.is_ragged(i))
        for depth, level in enumerate(self.levels):
            self.check_nulls(level.valid, depth, depth < count)
        values, writable = self.numbers(chunks, described)
        for level in reversed(self.levels[count:]):
            known = level.lengths if level.valid is None else level.lengths[level.valid]
            if level.shape is None and level.valid is not None and len(known) == 0:
                raise ValueError(
                    f"{_OP}: fill needs the length of an inner list, but all "
                    f"{len(level.valid)} are null. Cast them to fixed-size lists"
                )
            shape = level.shape or [int(known[0]) if len(known) else 0]
            values = self.filled(values.reshape(len(known), *shape, *values.shape[1:]), level.valid)
        x = as_tensor(values, writable)
        for level in reversed(self.levels[:count]):
            lengths = level.lengths
            if level.shape and len(level.shape) > 1:  # a tensor, whose first dim is the sequence
                lengths = self.numpy.full_like(lengths, level.shape[0])
                lengths *= 1 if level.valid is None else level.valid
                x = x.unflatten(0, (int(lengths.sum()), *level.shape[1:]))
            x = assemble(_OP, x, offsets_of(as_tensor(lengths)))
        return x

    def is_ragged(self, depth: int) -> bool:
        lengths, valid, shape = self.levels[depth]
        known = lengths if valid is None else lengths[valid]
        are_empty = valid is not None and self.null_as_empty and self.fill is None
        is_uneven = shape is None and (are_empty or bool((known != known[:1]).any()))
        return depth < self.least_ragged or is_uneven

    def decoded(self, chunk: Any) -> Any:
        if isinstance(chunk, self.arrow.ExtensionArray):
            if chunk.type.extension_name == "arrow.bool8":
                return self.compute.not_equal(chunk.storage, 0)
            return self.decoded(chunk.storage)
        if isinstance(chunk, self.arrow.DictionaryArray):
            return self.decoded(chunk.dictionary_decode())
        if isinstance(chunk, self.arrow.RunEndEncodedArray):
            return self.decoded(self.compute.run_end_decode(chunk))
        return chunk

    def is_list(self, kind: Any) -> bool:
        kinds = self.arrow.types
        lists = (kinds.is_list, kinds.is_large_list, kinds.is_fixed_size_list)
        return any(test(kind) for test in (*lists, kinds.is_list_view, kinds.is_large_list_view))

    def joined(self, chunks: list[Any]) -> Any:
        arrays = [chunk.to_numpy(zero_copy_only=False) for chunk in chunks]
        return arrays[0] if len(arrays) == 1 else self.numpy.concatenate(arrays)

    def row_of(self, item: int, depth: int) -> int:
        """The row of the column that holds this item of that depth."""
        for level in reversed(self.levels[:depth]):
            item = int(level.lengths.cumsum().searchsorted(item, side="right"))
        return item

    def validity(self, chunks: list[Any]) -> "NDArray[Any] | None":
        """Which items are not null, if any is."""
        has_nulls = any(chunk.null_count for chunk in chunks)
        return self.joined([chunk.is_valid() for chunk in chunks]) if has_nulls else None

    def check_nulls(self, valid: Any, depth: int, is_ragged: bool) -> None:
        if valid is None or (self.null_as_empty if is_ragged else self.fill is not None):
            return
        raise ValueError(
            f"{_OP}: expected no nulls, but row {self.row_of(int(valid.argmin()), depth)} "
            + ("holds one" if depth else "is null")
            + (
                ". Pass null_as_empty=True to read it as empty"
                if is_ragged
                else ". Pass fill=<number> to replace it"
            )
        )

    def add_level(self, kind: Any, chunks: list[Any]) -> None:
        counts = [self.compute.list_value_length(chunk).fill_null(0) for chunk in chunks]
        size = getattr(chunks[0].type, "list_size", None)
        shape = None if size is None else [size]
        if isinstance(kind, self.arrow.FixedShapeTensorType):
            if kind.permutation and kind.permutation != sorted(kind.permutation):
                raise TypeError(f"{_OP}: tensors must be stored in row order, got type {kind}")
            shape = list(kind.shape)
        self.levels.append(
            _Level(self.joined(counts).astype("int64"), self.validity(chunks), shape)
        )

    def numbers(self, chunks: list[Any], described: str) -> tuple[Any, bool]:
        """The innermost items, and whether their memory may be written."""
        kinds, kind = self.arrow.types, chunks[0].type
        if kinds.is_null(kind):  # Arrow saw no number to take a type from
            kind = self.arrow.float64() if isinstance(self.fill, float) else self.arrow.int64()
            chunks = [chunk.cast(kind) for chunk in chunks]
        if not any(test(kind) for test in (kinds.is_integer, kinds.is_floating, kinds.is_boolean)):
            raise TypeError(f"{_OP}: expected lists of numbers, got {described}")
        valid = self.validity(chunks)
        self.check_nulls(valid, len(self.levels), False)
        chunks = chunks if valid is None else [chunk.drop_null() for chunk in chunks]
        values, memory = self.joined(chunks), chunks[0].buffers()[1]
        if self.fill is not None and not self.holds_fill(values.dtype):
            raise ValueError(f"{_OP}: fill must be a number that {kind} holds, got {self.fill!r}")
        return self.filled(values, valid), memory is not None and memory.is_mutable

    def holds_fill(self, dtype: Any) -> bool:
        """A float may be rounded, but nothing may overflow or lose its fraction."""
        given = self.numpy.asarray(self.fill)
        if given.ndim == 0 and given.dtype.kind in "biuf":
            with (
                contextlib.suppress(FloatingPointError),
                self.numpy.errstate(all="raise", under="ignore"),
            ):
                return bool(given.astype(dtype) == given) or dtype.kind == "f"
        return False

    def filled(self, values: Any, valid: Any) -> Any:
        """`values` in the valid places, and the fill in the others."""
        if valid is None:
            return values
        result = self.numpy.full((len(valid), *values.shape[1:]), self.fill, values.dtype)
        result[valid] = values
        return result
