"""Reads an Arrow column of nested lists, level by level."""

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._tensor.validate import optional_module
from .values import as_tensor

if TYPE_CHECKING:
    from numpy.typing import NDArray

_OP = "from_arrow"


class _Level(NamedTuple):
    """The lists at one depth. The next depth holds the items of those that are not null."""

    lengths: "NDArray[Any]"  # 0 for a null list
    valid: "NDArray[Any] | None"  # None if no list is null
    shape: list[int]  # the regular dims that each list stands for


class ColumnReader:
    """Reads one column, with `from_arrow`'s options."""

    def __init__(self, null_as_empty: bool, fill: float | None) -> None:
        self.arrow = optional_module(_OP, "pyarrow", "arrow")
        self.compute = optional_module(_OP, "pyarrow.compute", "arrow")
        self.numpy = optional_module(_OP, "numpy", "arrow")
        self.null_as_empty, self.fill = null_as_empty, fill
        self.levels: list[_Level] = []

    def read(self, column: Any) -> tuple[Tensor, Tensor]:
        """The values and the lengths."""
        if not isinstance(column, self.arrow.Array | self.arrow.ChunkedArray):
            raise TypeError(
                f"{_OP}: expected an Array or ChunkedArray, got {type(column).__name__}"
            )
        chunks = [chunk for chunk in getattr(column, "chunks", [column]) if len(chunk) > 0]
        chunks = chunks or [self.arrow.nulls(0, column.type)]
        if self.arrow.types.is_null(column.type):  # Arrow saw no row to take a type from
            chunks = [self.arrow.nulls(len(column), self.arrow.list_(column.type))]
        while True:
            kind, chunks = chunks[0].type, [self.decoded(chunk) for chunk in chunks]
            if not self.is_list(chunks[0].type):
                break
            self.add_level(kind, chunks)
            chunks = [chunk.flatten() for chunk in chunks]
        if not self.levels:
            raise TypeError(f"{_OP}: expected a column of lists, got type {column.type}")

        values, writable = self.numbers(chunks, column.type)
        rows, *inner = self.levels
        for level in reversed(inner):
            count = len(level.lengths) if level.valid is None else level.valid.sum()
            values = values.reshape(count, *level.shape, *values.shape[1:])
            values = self.filled(values, level.valid)
        lengths = rows.lengths
        if rows.shape:  # each row is a tensor, whose first dim is the sequence
            lengths = self.numpy.full_like(lengths, rows.shape[0])
            lengths *= 1 if rows.valid is None else rows.valid
            values = values.reshape(lengths.sum(), *rows.shape[1:], *values.shape[1:])
        return as_tensor(values, writable), as_tensor(lengths)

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

    def row_of(self, item: int) -> int:
        """The row of the column that holds this item of the depth being read."""
        for level in reversed(self.levels):
            item = int(level.lengths.cumsum().searchsorted(item, side="right"))
        return item

    def validity(self, chunks: list[Any]) -> "NDArray[Any] | None":
        """Which items are not null, if any is. It raises unless the options allow nulls here."""
        if not any(chunk.null_count for chunk in chunks):
            return None
        valid: NDArray[Any] = self.joined([chunk.is_valid() for chunk in chunks])
        start = f"{_OP}: expected no nulls, but row {self.row_of(int(valid.argmin()))}"
        if not self.levels and not self.null_as_empty:
            raise ValueError(f"{start} is null. Pass null_as_empty=True to read it as empty")
        if self.levels and self.fill is None:
            raise ValueError(f"{start} holds one. Pass fill=<number> to replace it")
        return valid

    def add_level(self, kind: Any, chunks: list[Any]) -> None:
        valid = self.validity(chunks)
        counts = [self.compute.list_value_length(chunk).fill_null(0) for chunk in chunks]
        lengths = self.joined(counts).astype("int64")
        if isinstance(kind, self.arrow.FixedShapeTensorType):
            if kind.permutation and kind.permutation != sorted(kind.permutation):
                raise TypeError(f"{_OP}: tensors must be stored in row order, got type {kind}")
            shape = list(kind.shape)
        else:
            shape = [self.common_length(chunks[0].type, lengths, valid)] if self.levels else []
        self.levels.append(_Level(lengths, valid, shape))

    def common_length(self, kind: Any, lengths: Any, valid: Any) -> int:
        known = lengths if valid is None else lengths[valid]
        size = int(known[0]) if len(known) else getattr(kind, "list_size", 0)
        if valid is not None and len(known) == 0 and not hasattr(kind, "list_size"):
            raise ValueError(
                f"{_OP}: fill needs the length of an inner list, but all {len(valid)} are null. "
                "Cast them to fixed-size lists"
            )
        odd = (lengths != size) & (True if valid is None else valid)
        if odd.any():
            raise ValueError(
                f"{_OP}: inner lists must all have one length, {size}, but row "
                f"{self.row_of(int(odd.argmax()))} has one of {lengths[odd.argmax()]}"
            )
        return size

    def numbers(self, chunks: list[Any], column_type: Any) -> tuple[Any, bool]:
        """The innermost items, and whether their memory may be written."""
        kinds, kind = self.arrow.types, chunks[0].type
        if kinds.is_null(kind):  # Arrow saw no number to take a type from
            kind = self.arrow.float64() if isinstance(self.fill, float) else self.arrow.int64()
            chunks = [chunk.cast(kind) for chunk in chunks]
        if not any(test(kind) for test in (kinds.is_integer, kinds.is_floating, kinds.is_boolean)):
            raise TypeError(f"{_OP}: expected lists of numbers, got type {column_type}")
        valid = self.validity(chunks)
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
