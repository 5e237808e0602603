"""A stream is a batch of token sequences, such as an encoder's or a decoder's, and its padding."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils.generic import ModelOutput

from ..._tensor.internals import is_ragged, tree_map_only
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import assemble, host_lengths, offsets_of, parts_of

KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


class Stream:
    def __init__(self, mask: Tensor) -> None:
        self.mask = mask
        self.lengths: list[int] = mask.sum(1).tolist()
        self.width = mask.size(1)

    @classmethod
    def of_lengths(cls, lengths: list[int], width: int, device: torch.device) -> "Stream":
        columns = torch.arange(width, device=device)
        return cls(columns < torch.tensor(lengths, device=device)[:, None])

    @functools.cached_property
    def starts(self) -> list[int]:
        starts: list[int] = self.mask.byte().argmax(1).tolist()
        return starts

    @functools.cached_property
    def slots(self) -> Tensor:
        return self.mask.flatten().nonzero()[:, 0]

    @functools.cached_property
    def _offsets(self) -> Tensor:
        return offsets_of(torch.tensor(self.lengths, device="cpu"))

    @property
    def has_padding(self) -> bool:
        return any(length < self.width for length in self.lengths)

    @property
    def has_gaps(self) -> bool:
        """Whether some row is other than one run of real tokens."""
        begins = self.mask[:, 1:] & ~self.mask[:, :-1]
        return bool((begins.sum(1) + self.mask[:, 0] != 1).any())

    def remove(self, padded: Tensor) -> Tensor:
        rows = padded.expand(*self.mask.shape, *padded.shape[2:]).flatten(0, 1)
        return assemble("adapt", rows.index_select(0, self.slots.to(rows.device)), self._offsets)

    def restore(self, x: Tensor, fill: float = 0) -> Tensor:
        """The inverse of `remove`, for a ragged dim at any place."""
        dim = ragged_dim(x)
        values = parts_of("adapt", x.transpose(1, dim)).values
        rows = values.new_full((self.mask.numel(), *values.shape[1:]), fill)
        rows.index_copy_(0, self.slots.to(rows.device), values)
        padded: Tensor = rows.unflatten(0, self.mask.shape).transpose(1, dim)
        return padded.contiguous()

    def tails(self, count: int) -> "Stream":
        """The last `count` real tokens of each row."""
        return Stream(self.mask & (self.mask.flip(1).cumsum(1).flip(1) <= count))


def ragged_dim(x: Tensor) -> int:
    dims = [dim for dim, size in enumerate(x.shape) if is_ragged(size)]
    if len(dims) != 1 or dims[0] == 0:
        raise NotImplementedError(f"a tensor of shape {tuple(x.shape)} cannot be padded")
    return dims[0]


def stream_with(lengths: list[int], streams: list[Stream]) -> Stream:
    for stream in streams:
        if stream.lengths == lengths:
            return stream
    raise NotImplementedError("an output has other lengths than the inputs")


def _pad(streams: list[Stream], x: Tensor) -> Tensor:
    return stream_with(host_lengths(x).tolist(), streams).restore(x)


def parts_of_cache(cache: Cache) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def holds_keys_and_values(cache: Cache) -> bool:
    """Whether it has nothing else, such as a recurrent state, and grows in the usual way."""
    return all(
        type(part) is DynamicCache
        and not part.offloading
        and all(type(layer) in KEY_VALUE_LAYERS for layer in part.layers)
        for part in parts_of_cache(cache)
    )


def without_caches(output: Any) -> Any:
    """A jagged call returns none."""
    if isinstance(output, tuple):
        return tuple(x for x in output if not isinstance(x, Cache))
    if isinstance(output, ModelOutput) and any(isinstance(x, Cache) for x in output.values()):
        return type(output)(**{name: x for name, x in output.items() if not isinstance(x, Cache)})
    return output


def _pad_cache(streams: list[Stream], cache: Cache) -> Cache:
    if not holds_keys_and_values(cache):
        raise NotImplementedError("its cache holds more than keys and values")
    layers: list[Any] = [layer for part in parts_of_cache(cache) for layer in part.layers]
    for layer in layers:
        if layer.keys is None or not layer.keys.is_nested:
            continue
        if layer.is_sliding:
            stream, kept = (
                stream_with(layer.cumulative_length.each(), streams),
                layer.sliding_window - 1,
            )
            tails = stream.tails(kept)
            layer.keys, layer.values = (
                _pad([tails], x)[:, :, -kept:] for x in (layer.keys, layer.values)
            )
            layer.cumulative_length = stream.width
        else:
            layer.keys, layer.values = _pad(streams, layer.keys), _pad(streams, layer.values)
    return cache


def pad_output(output: Any, streams: list[Stream]) -> Any:
    """A packed call's output in the shapes of the padded call. Caches change in place."""
    return tree_map_only(
        lambda x: isinstance(x, JaggedTensor | Cache),
        lambda x: _pad_cache(streams, x) if isinstance(x, Cache) else _pad(streams, x),
        output,
    )
