"""transformers' caches, as they pass out of a scope and back to a padded batch."""

import copy
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import Cache, DynamicCache, EncoderDecoderCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer
from transformers.utils.generic import ModelOutput

_KEY_VALUE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer)


def parts_of_cache(cache: Cache) -> list[Cache]:
    if isinstance(cache, EncoderDecoderCache):
        return [cache.self_attention_cache, cache.cross_attention_cache]
    return [cache]


def layers_of(cache: Cache) -> list[Any]:
    return [layer for part in parts_of_cache(cache) for layer in getattr(part, "layers", ())]


def layers_in(output: Any) -> list[Any]:
    """Those of all the caches in a model's output."""
    items = output.values() if isinstance(output, ModelOutput) else output
    caches = [x for x in items if isinstance(x, Cache)] if isinstance(output, dict | tuple) else []
    return [layer for cache in caches for layer in layers_of(cache)]


def holds_keys_and_values(cache: Cache) -> bool:
    """Whether it has nothing else, such as a recurrent state, and grows in the usual way."""
    return all(
        type(part) is DynamicCache and not part.offloading for part in parts_of_cache(cache)
    ) and all(type(layer) in _KEY_VALUE_LAYERS for layer in layers_of(cache))


def map_caches(change: Callable[[Cache], Cache] | None, output: Any) -> Any:
    """The output with each of its caches changed in place. With no `change`, they are left out."""
    items = output.values() if isinstance(output, ModelOutput) else output
    if not isinstance(output, ModelOutput | tuple) or not any(isinstance(x, Cache) for x in items):
        return output
    if change is not None:
        for cache in {id(x): x for x in items if isinstance(x, Cache)}.values():
            change(cache)
        return output
    if isinstance(output, tuple):
        return tuple(x for x in output if not isinstance(x, Cache))
    return type(output)(**{name: x for name, x in output.items() if not isinstance(x, Cache)})


class _Scalar:
    """A tensor with no dims, such as a count. With this batch dim, it leaves a scope as it came."""

    def __init__(self, tensor: Tensor) -> None:
        self.rows = tensor[None]


def sealed(cache: Cache) -> Cache:
    for layer in layers_of(cache):
        for name, x in vars(layer).items():
            if isinstance(x, Tensor) and x.dim() == 0:
                setattr(layer, name, _Scalar(x))
    return cache


def opened(cache: Cache) -> Cache:
    """Outside a scope, the first sequence speaks for all."""
    for layer in layers_of(cache):
        for name, x in vars(layer).items():
            if isinstance(x, _Scalar):
                setattr(layer, name, x.rows[0].clone())
    return cache


def new_like(empty: Cache) -> Cache:
    """A copy that a scope counts as made by its code, which may then fill it."""
    tensors = [
        x for layer in layers_of(empty) for x in vars(layer).values() if isinstance(x, Tensor)
    ]
    return copy.deepcopy(empty, {id(x): x.clone() for x in tensors})
