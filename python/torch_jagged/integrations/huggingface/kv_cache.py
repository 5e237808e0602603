"""Keys and values that grow in place. Each sequence has its rows, and room for more after them."""

from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ... import _C
from ..._tensor.size import RaggedSize
from ..._tensor.validate import offsets_of, parts_of

_ops = torch.ops.jagged

_FIRST_ROOM = 64  # new tokens for each sequence; it doubles whenever it runs out


def _ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    shifts = (starts - offsets_of(lengths)[:-1]).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


class Store:
    """Its vectors have an entry for each unfinished sequence, on the CPU."""

    def __init__(self, like: DynamicCache, lengths: list[int], most_new: int) -> None:
        self.is_sliding = like.is_sliding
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

    def keep(self, which: Tensor) -> None:
        self.starts, self.lengths = self.starts[which], self.lengths[which]

    def advance(self) -> None:
        if self.spare == 0:
            self._grow()
        self.lengths, self.spare, self.is_first_step = self.lengths + 1, self.spare - 1, False


class StepCache(DynamicCache):
    """The store as the model sees it in one step, for the sequences of one run of the scope.

    A run that starts again writes the same rows again.
    """

    def __init__(self, store: Store, sequences: Tensor) -> None:
        super().__init__()
        self.layer_class_to_replicate = None
        self.layers: list[Any] = [_Layer(self, i) for i in range(len(store.buffers))]
        self.store, self.is_hidden = store, sequences.is_nested
        shown = _C.show(sequences)
        with _C.Outside():
            starts, self.lengths = store.starts[shown], store.lengths[shown]
            self.offsets = torch.cat([starts, starts.new_tensor([store.size])])
            self.past: Any = 0
            if store.is_first_step:
                self.slots = _ranges(starts, self.lengths)
            else:
                self.slots, past = starts + self.lengths - 1, self.lengths - 1
                self.past = RaggedSize.of(past) if self.is_hidden else int(past)
            self.span = slice(int(starts[0]), int(starts[0] + self.lengths[0]))

    def extend(self, buffers: list[Tensor], new: tuple[Tensor, Tensor]) -> Any:
        """Gives all the keys and values, of shape (batch, heads, j, features)."""
        if any(x.is_nested != self.is_hidden for x in new):
            raise NotImplementedError("it caches something other than each sequence's tokens")
        shown = [_C.show(x) for x in new]
        with _C.Outside():
            tokens = (x.transpose(1, 2) for x in shown)
            rows = [parts_of("generate", x)[0] if x.is_nested else x.flatten(0, 1) for x in tokens]
            if not buffers:
                buffers += (x.new_empty(self.store.size, *x.shape[1:]) for x in rows)
            for buffer, x in zip(buffers, rows, strict=True):
                buffer.index_copy_(0, self.slots.to(buffer.device), x)
            if self.store.is_first_step:
                return new
            if not self.is_hidden:
                return [buffer[None, self.span].transpose(1, 2) for buffer in buffers]
            views = [
                _ops._from_values(buffer, self.offsets, self.lengths, 1, None, None).transpose(1, 2)
                for buffer in buffers
            ]
        return [_C.hide(x, True) for x in views]


class _Layer(DynamicLayer):
    def __init__(self, cache: StepCache, index: int) -> None:
        super().__init__()
        self.cache, self.index, self.is_updated = cache, index, False

    @property
    def is_sliding(self) -> bool:  # type: ignore[override]
        """It keeps all keys even so, and leaves the window to the mask."""
        return bool(self.cache.store.is_sliding[self.index])

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.is_updated:
            raise NotImplementedError("it extends one layer's cache twice in a step")
        buffers, self.new = self.cache.store.buffers[self.index], key_states.size(2)
        self.keys, self.values = self.cache.extend(buffers, (key_states, value_states))
        self.is_initialized = self.is_updated = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.cache.past + self.new if self.is_updated else self.cache.past

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, int]:
        return self.get_seq_length() + query_length, 0
