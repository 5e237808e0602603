"""A cache that grows in place, and the steps of generation that use it.

transformers' loop still sees a left-padded batch. Each step takes the real tokens of the unfinished
rows from it, and hands back logits for all rows.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from ..._tensor.convert import from_lengths
from ..._tensor.size import RaggedSize
from ..._tensor.validate import offsets_of, parts_of
from .branches import Longest
from .call import MASK
from .context import Inside
from .ladder import following
from .streams import Stream

_ops = torch.ops.jagged

_FIRST_ROOM = 64  # new tokens for each sequence; it doubles whenever it runs out


class StepFailed(Exception):
    """The model's code could not run a packed step."""


def _ranges(starts: Tensor, lengths: Tensor) -> Tensor:
    shifts = (starts - offsets_of(lengths)[:-1]).repeat_interleave(lengths)
    return shifts + torch.arange(len(shifts), device="cpu")


class _Layer(DynamicLayer):
    """`keys` and `values` are buffers of shape (rows, heads, features)."""

    def __init__(self, cache: "GrowingCache", is_sliding: bool) -> None:
        super().__init__()
        self.cache, self.is_sliding = cache, is_sliding
        self.buffers: list[Tensor] = []

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        cache, new = self.cache, (key_states, value_states)
        rows = [
            parts_of("generate", x.transpose(1, 2)).values if x.is_nested else x.squeeze(2)
            for x in new
        ]
        if not self.is_initialized:
            self.buffers = [x.new_empty(cache.size, *x.shape[1:]) for x in rows]
        for buffer, x in zip(self.buffers, rows, strict=True):
            buffer.index_copy_(0, cache.slots.to(buffer.device), x)
        self.keys, self.values = map(cache.view, self.buffers) if self.is_initialized else new
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> Any:
        return self.cache.past

    def get_mask_sizes(self, query_length: Any) -> tuple[Any, int]:
        return self.cache.past + query_length, 0


class GrowingCache(DynamicCache):
    def __init__(self, like: DynamicCache, mask: Tensor, most_new: int, fuses: bool) -> None:
        super().__init__()
        self.layer_class_to_replicate = None
        self.layers: list[Any] = [_Layer(self, is_sliding) for is_sliding in like.is_sliding]
        self.prompts, self.fuses = Stream(mask != 0), fuses
        self.past: Any = 0  # inside a step, each sequence's own length; outside, the padded one
        self.rows = torch.arange(len(mask), device="cpu")  # of the batch, that are unfinished
        self.lengths = torch.tensor(self.prompts.lengths, device="cpu")
        self.room = self.spare = min(most_new, _FIRST_ROOM)
        self._lay_out()
        self.slots = _ranges(self.starts, self.lengths)  # where this step's rows go

    def _lay_out(self) -> None:
        offsets = offsets_of(self.lengths + self.spare)
        self.starts, self.size = offsets[:-1], int(offsets[-1])

    def _grow(self) -> None:
        sources = _ranges(self.starts, self.lengths)
        self.room = self.spare = 2 * self.room
        self._lay_out()
        targets = _ranges(self.starts, self.lengths)
        for layer in self.layers:
            layer.buffers = [
                old.new_empty(self.size, *old.shape[1:]).index_copy_(
                    0, targets.to(old.device), old[sources]
                )
                for old in layer.buffers
            ]

    def view(self, buffer: Tensor) -> Tensor:
        """The rows in use, of shape (batch, heads, j, features)."""
        x: Tensor = _ops._from_values(buffer, self.offsets, self.lengths, 1, None, None)
        return x.transpose(1, 2)

    def drop(self, is_finished: Tensor) -> None:
        keep = ~is_finished.cpu()[self.rows]
        self.rows, self.starts, self.lengths = (
            x[keep] for x in (self.rows, self.starts, self.lengths)
        )

    def _advance(self) -> None:
        if self.spare == 0:
            self._grow()
        self.past = RaggedSize.of(self.lengths.tolist())
        self.slots = self.starts + self.lengths
        self.lengths, self.spare = self.lengths + 1, self.spare - 1
        self.offsets = torch.cat([self.starts, self.starts.new_tensor([self.size])])

    def step(self, own: Callable[..., Any], parameters: list[str], given: dict[str, Any]) -> Any:
        """Runs the model's own forward on what transformers' loop gave for the padded batch."""
        width, ids = self.past, given["input_ids"]
        try:
            if ids.size(1) != (1 if width else self.prompts.width):
                raise NotImplementedError("it does not take one token in each step")
            if width:
                self._advance()
            given = {
                name: self._real(x) if isinstance(x, Tensor) and x.dim() > 1 else x
                for name, x in given.items()
                if name != MASK
            }
            dtype = torch.bool if self.fuses else torch.long
            ones = from_lengths(ids.new_ones(int(self.lengths.sum()), dtype=dtype), self.lengths)
            if MASK in parameters:
                given[MASK] = ones
            with Inside(self.fuses, (ones,)), following(Longest()):
                output = own(**given)
            last = output.logits[:, -1]
        except (Warning, MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise StepFailed(str(error)).with_traceback(error.__traceback__) from error
        finally:
            self.past = width + ids.size(1)
        if len(last) < len(ids):
            rows = self.rows.to(last.device)
            last = last.new_zeros(len(ids), last.size(1)).index_copy_(0, rows, last)
        output["logits"] = last[:, None]
        return output

    def _real(self, x: Tensor) -> Tensor:
        if isinstance(self.past, int):
            return self.prompts.remove(x)
        return x.expand(len(self.prompts.lengths), *x.shape[1:])[self.rows]
