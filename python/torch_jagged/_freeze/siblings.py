"""Runs layers that share an input, such as query, key and value, in one pass over it.

Which layers do is seen from their calls. The first then computes the results of the others too, and
each takes its own if it is called on the same, unchanged tensor.
"""

import collections
import threading
import weakref
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._scope.modules import version_of
from .layers import FrozenForward, frozen_forward
from .packed import Packed, project, stamp_of


class _Latest(NamedTuple):
    first: FrozenForward
    input: weakref.ref[Tensor]
    stamp: object
    waiting: dict[FrozenForward, tuple[Packed, Tensor]]


class Siblings:
    """The frozen layers of one parent that take the same number of features."""

    def __init__(self) -> None:
        self._followers: dict[FrozenForward, tuple[FrozenForward, ...]] = {}
        self._unreliable: set[FrozenForward] = set()  # whose result once went unused
        self._thread = threading.local()

    def __reduce__(self) -> tuple[Any, ...]:
        return Siblings, ()

    @staticmethod
    def join(parent: nn.Module) -> None:
        groups = collections.defaultdict(list)
        for layer in filter(None, map(frozen_forward, parent.children())):
            groups[layer.packed().depth].append(layer)
        for group in groups.values():
            siblings = Siblings() if len(group) > 1 else None
            for layer in group:
                layer.siblings = siblings

    def run(self, layer: FrozenForward, x: Tensor) -> Tensor:
        own = layer.packed()
        if x.is_inference():  # Nothing would show that it was written to.
            return project(x, [own])[0]
        stamp = version_of(x) if x.is_nested else stamp_of(x)
        latest: _Latest | None = getattr(self._thread, "latest", None)
        if latest and latest.input() is x and latest.stamp == stamp:
            packed, result = latest.waiting.pop(layer, (None, x))
            if packed is own:
                return result
            followers = self._followers.get(latest.first, ())
            if layer is not latest.first and layer not in followers:
                self._followers[latest.first] = (*followers, layer)
            return project(x, [own])[0]

        self._unreliable.update(latest.waiting if latest else ())
        wanted = (
            other for other in self._followers.get(layer, ()) if other not in self._unreliable
        )
        others = {
            other: other.packed()
            for other in wanted
            if other.dtype == layer.dtype and other.layer.weight.dtype == layer.layer.weight.dtype
        }
        result, *rest = project(x, [own, *others.values()])
        waiting = dict(zip(others, zip(others.values(), rest, strict=True), strict=True))
        self._thread.latest = _Latest(layer, weakref.ref(x), stamp, waiting)
        return result
