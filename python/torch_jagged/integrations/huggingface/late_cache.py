"""The cache of a packed call, for a model whose cache would hold traces of the padding.

A recurrent state runs on through padding on the right. Most such calls only score text, and never
read their cache. So it is computed, by the padded call, when it is first read.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..._scope.modules import version_of
from ..._tensor.internals import tree_flatten, tree_map_only
from .padded import PaddedCall


def _stamp(model: PreTrainedModel) -> Hashable:
    weights = tuple((id(x), x.is_inference() or version_of(x)) for x in model.parameters())
    return weights


class _Late:
    """Mixed into the class of a cache that has no attributes yet."""

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self)["names"]:
            raise AttributeError(name)
        self._compute()
        return getattr(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._compute()
        setattr(self, name, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._compute()
        return self.__reduce_ex__(protocol)

    def _compute(self) -> None:
        real = vars(self)["compute"]()
        vars(self).clear()
        vars(self).update(vars(real))
        object.__setattr__(self, "__class__", type(real))


@functools.cache
def _late_class(kind: Any) -> type:
    return type(kind.__name__, (kind, _Late), {})


def late_cache(like: Cache, call: PaddedCall, run: Callable[[dict[str, Any]], Any]) -> Cache:
    """`run` makes the padded call with these arguments."""
    model, stamp, records = call.model, _stamp(call.model), torch.is_grad_enabled()
    given = tree_map_only(Tensor, Tensor.clone, call.given)
    device = model.device.type
    casts = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def compute() -> Cache:
        if _stamp(model) != stamp:
            raise RuntimeError(
                "adapt: this cache is computed when it is first read, but the model's weights "
                "have changed since its call. To get it at once, pass an empty cache"
            )
        with torch.set_grad_enabled(records), torch.autocast(device, *casts):
            return next(x for x in tree_flatten(run(given))[0] if isinstance(x, Cache))

    kind: Any = type(like)
    cache: Cache = object.__new__(_late_class(kind))
    vars(cache).update(names=set(vars(like)), compute=compute)
    return cache
