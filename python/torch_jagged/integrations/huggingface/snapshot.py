"""Saves and restores what a check changes: a model's attributes, its buffers and random state."""

import random
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ... import _C
from ..._compile.generators import default_generators
from ..._scope.state import changes_since, copy_of, restore
from ..._tensor.records import fields_of
from ..._tensor.size import RaggedNumber

_MOST_ELEMENTS = 2**16  # of a buffer that is saved
_HIDDEN = (-1, 2)  # the codes in docs/storage.md


def _generators() -> list[tuple[Callable[[Any], Any], Any]]:
    states: list[tuple[Callable[[Any], Any], Any]] = [(random.setstate, random.getstate())]
    states += [(generator.set_state, generator.get_state()) for generator in default_generators()]
    if numpy := sys.modules.get("numpy.random"):
        states.append((numpy.set_state, numpy.get_state()))
    return states


def _is_made_from_sizes(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.jagged and _C.structure_dims(value)[2] in _HIDDEN
    return isinstance(value, RaggedNumber) or any(
        map(_is_made_from_sizes, (fields_of(value) or {}).values())
    )


def _is_saved(x: Tensor) -> bool:
    is_plain = type(x) is Tensor and x.layout is torch.strided and not x.is_meta
    return is_plain and not x.is_nested and x.numel() <= _MOST_ELEMENTS


class Snapshot:
    def __init__(self, model: nn.Module) -> None:
        self.generators = _generators()
        self.attributes = _C.Snapshot(model, [], 0)
        self.buffers = [(x, x.detach().clone()) for x in model.buffers() if _is_saved(x)]

    def restore(self) -> None:
        for set_state, state in self.generators:
            set_state(state)
        restore(self.attributes)
        for buffer, copy in self.buffers:
            if buffer.shape == copy.shape and not torch.equal(buffer, copy):
                with torch.inference_mode(buffer.is_inference()):
                    buffer.data.copy_(copy)  # unseen by autograd, which may have saved it

    def has_ragged_cache(self) -> bool:
        """A module may keep `arange(j)` for its next call, whose batch will be another."""
        changes = changes_since(self.attributes)
        return any(_is_made_from_sizes(copy_of(change.table)) for change in changes)
