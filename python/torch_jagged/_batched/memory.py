"""What one batched function has learnt from its calls."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._branches import Branch, Place
from .arguments import Path
from .layout import Layout

Sizes = tuple[Any, ...]

_MOST_ANSWERS = 4096
_MOST_MODES = 256


@dataclass
class Memory:
    """What holds in one mode."""

    is_new: bool = True
    changes_large_tensors: bool = True
    dead_ends: dict[frozenset[Branch], str] = field(default_factory=dict)
    # Branches that were held against the loop, each with how telling its batch was. Where the
    # batch size matters, they are paired with it.
    checked: dict[Branch | tuple[Branch | None, int] | None, int] = field(default_factory=dict)
    checked_edges: set[int] = field(default_factory=set)
    # Batch sizes at which a dim was wrongly taken for the batch.
    misleading_sizes: set[int] = field(default_factory=set)
    groups_are_right: bool | None = None
    layouts: dict[Path, Layout] = field(default_factory=dict)
    answers: dict[Place, dict[Sizes, bool]] = field(default_factory=dict)

    def note_split(self, place: Place, sizes: Iterable[Sizes], answers: list[bool]) -> None:
        known = self.answers.setdefault(place, {})
        if len(known) < _MOST_ANSWERS:
            known.update(zip(sizes, answers, strict=True))

    def foreseen_split(self, sizes: list[Sizes]) -> list[bool] | None:
        """It spares a run that would end in a split. A wrong guess costs only time."""
        for known in list(self.answers.values()):
            answers = list(map(known.get, sizes))
            if True in answers and False in answers:
                commoner = answers.count(True) > answers.count(False)
                return [commoner if answer is None else answer for answer in answers]
        return None


class History:
    def __init__(self) -> None:
        # All the modules that the function is known to use.
        self.modules: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self.memories: dict[tuple[Any, ...], Memory] = {}

    def meet(self, root: nn.Module) -> list[nn.Module]:
        """Returns those of its modules that were not known."""
        new = [module for module in root.modules() if id(module) not in self.modules]
        self.modules.update({id(module): module for module in new})
        return new

    def mode(self, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
        casts = [torch.is_autocast_enabled(device) for device in ("cpu", "cuda")]
        training = bytes(bool(module.training) for module in self.modules.values())
        return kinds, training, torch.is_grad_enabled(), *casts

    def keep(self, kinds: tuple[Any, ...], memory: Memory) -> None:
        if len(self.memories) >= _MOST_MODES:
            self.memories.clear()
        self.memories[self.mode(kinds)] = memory
