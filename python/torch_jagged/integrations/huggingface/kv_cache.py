"""Keys and values that grow in place. Each sequence has its rows, and room for more after them."""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ... import _C
from ..._tensor.tracing import is_traced
from ..._tensor.validate import offsets_of, parts_of

_FIRST_ROOM = 64  # new tokens for each sequence; it doubles whenever it runs out


def _ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    shifts = (starts - offsets_of(lengths)[:-1]).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


class Rows(NamedTuple):
    """What one step needs of the store, for some of its sequences."""

    windows: list[int | None]
    buffers: list[list[Tensor]]
    is_first_step: bool
    starts: Tensor
    lengths: Tensor
    slots: Tensor  # of the step's tokens
    extent: Tensor  # As long as a buffer. A plan takes sizes only from tensors.


class Store:
    """Its vectors have an entry for each unfinished sequence, on the CPU."""

    def __init__(self, like: Any, lengths: list[int], most_new: int) -> None:
        self.windows: list[int | None] = [
            layer.sliding_window if layer.is_sliding else None for layer in like.layers
        ]
        # For each layer, keys and values of shape (rows, heads, features).
        self.buffers: list[list[Tensor]] = [[] for _ in like.layers]
        self.lengths = torch.tensor(lengths, device="cpu")  # with the tokens of this step
        self.is_first_step = True
        self.room = self.spare = min(most_new, _FIRST_ROOM)
        self._lay_out()

    def _lay_out(self) -> None:
        offsets = offsets_of(self.lengths + self.spare)
        self.starts, self.size = offsets[:-1], int(offsets[-1])

    def _grow(self) -> None:
        sources = _ranges(self.starts, self.lengths)
        self.room = self.spare = 2 * self.room
        self._lay_out()
        targets = _ranges(self.starts, self.lengths)
        for pair in self.buffers:
            pair[:] = [
                old.new_empty(self.size, *old.shape[1:]).index_copy_(
                    0, targets.to(old.device), old[sources]
                )
                for old in pair
            ]

    def rows(self, which: Tensor | slice) -> Rows:
        starts, lengths, is_first = self.starts[which], self.lengths[which], self.is_first_step
        slots = _ranges(starts, lengths) if is_first else starts + lengths - 1
        extent = starts.new_empty(self.size, dtype=torch.bool)
        return Rows(self.windows, self.buffers, is_first, starts, lengths, slots, extent)

    def keep(self, which: Tensor) -> None:
        self.starts, self.lengths = self.starts[which], self.lengths[which]

    def advance(self) -> None:
        if self.spare == 0:
            self._grow()
        self.lengths, self.spare, self.is_first_step = self.lengths + 1, self.spare - 1, False


class _Reach:
    """The keys that a layer gives in one step: all, or as many of the last as its window holds."""

    def __init__(self, rows: Rows, window: int | None, is_hidden: bool) -> None:
        self.count: Any
        self.counts = rows.lengths if window is None else rows.lengths.clamp(max=window)
        starts = rows.starts if window is None else rows.starts + rows.lengths - self.counts
        self.offsets = torch.cat([starts, starts.new_full((1,), rows.extent.size(0))])
        if is_hidden:
            count = self.view(rows.extent).size(1)
            length = count if window is None else _Reach(rows, None, True).count
        else:
            length, count = int(rows.lengths[0]), int(self.counts[0])
            self.span = slice(int(starts[0]), int(starts[0]) + count)
        is_whole = window is None or (not is_traced() and torch.equal(rows.lengths, self.counts))
        self.past, self.count, self.dropped = length - 1, count, 0 if is_whole else length - count

    def view(self, buffer: Tensor) -> Any:
        return _C.assemble(buffer, [self.offsets, self.counts], ((1,), 0, 0))


class StepCache(DynamicCache):
    """The store as the model sees it in one step, for the sequences of one run of the scope.

    A run that starts again writes the same rows again.
    """

    def __init__(self, rows: Rows, is_hidden: bool) -> None:
        super().__init__()
        self.rows, self.is_hidden = rows, is_hidden
        with _C.Outside():
            windows = () if rows.is_first_step else set(rows.windows)
            reaches = {window: _Reach(rows, window, is_hidden) for window in windows}
        self.layer_class_to_replicate = None
        self.layers: list[Any] = [
            _Layer(self, buffers, window, reaches.get(window) if buffers else None)
            for buffers, window in zip(rows.buffers, rows.windows, strict=True)
        ]

    def extend(
        self, buffers: list[Tensor], new: tuple[Tensor, Tensor], reach: _Reach | None
    ) -> Any:
        """Gives the keys and the values, of shape (batch, heads, j, features)."""
        if any(x.is_nested != self.is_hidden for x in new):
            raise NotImplementedError("it caches something other than each sequence's tokens")
        shown = [_C.show(x) for x in new]
        with _C.Outside():
            tokens = (x.transpose(1, 2) for x in shown)
            rows = [parts_of("generate", x)[0] if x.is_nested else x.flatten(0, 1) for x in tokens]
            if not buffers and self.rows.is_first_step:
                buffers += (x.new_empty(self.rows.extent.size(0), *x.shape[1:]) for x in rows)
            for buffer, x in zip(buffers, rows, strict=True):
                buffer.index_copy_(0, self.rows.slots.to(buffer.device), x)
            if reach is None:
                return new
            if not self.is_hidden:
                return [buffer[None, reach.span].transpose(1, 2) for buffer in buffers]
            views = [reach.view(x).transpose(1, 2) for x in buffers]
        return [_C.hide(x, True) for x in views]


class _Layer(DynamicLayer):
    """It answers as transformers' own layer would. With no `reach`, it has no keys yet."""

    def __init__(
        self, cache: StepCache, buffers: list[Tensor], window: int | None, reach: _Reach | None
    ) -> None:
        super().__init__()
        self.extend = functools.partial(StepCache.extend, weakref.proxy(cache), buffers)
        self.reach, self.is_sliding = reach, window is not None
        self.added: Any = None  # by this step

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.added is not None:
            raise NotImplementedError("it extends one layer's cache twice in a step")
        self.keys, self.values = self.extend((key_states, value_states), self.reach)
        self.is_initialized, self.added = True, key_states.size(2)
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        past = 0 if self.reach is None else self.reach.past
        return past if self.added is None else past + self.added

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, Any]:
        if self.added is not None:
            raise NotImplementedError("it makes a mask after it has extended its cache")
        if self.reach is None:
            return query_length, 0
        is_one = type(query_length) is int and query_length == 1
        return (
            self.reach.count if is_one else self.reach.count - 1 + query_length,
            self.reach.dropped,
        )
