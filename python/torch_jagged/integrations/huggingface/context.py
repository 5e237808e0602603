"""What the code inside a model needs to know of the adapted call around it."""

import threading
from typing import Any

from torch import Tensor


class _Current(threading.local):
    """Dynamo can trace a thread's own attributes, but not a ContextVar."""

    def __init__(self) -> None:
        self.is_inside = False  # Inner models leave their calls as they are.
        self.is_in_head = False  # Inner models leave their dense calls as they are.
        self.is_padded = False  # The jagged tensors stand for a padded call, which can take over.
        self.is_trial = False
        self.is_in_backbone = False  # so in a scope, or in its loop
        self.takes_bands = False  # The model hands its masks to an attention function.
        self.row_offsets: Tensor | None = None  # of the packed row that a head was given
        self.real_rows: Any = None  # see linear_layers.py
        self.full_masks: tuple[Tensor, ...] = ()  # known to hold only ones


current = _Current()


class Setting:
    """Gives `current` these attributes while it lasts."""

    def __init__(self, **values: Any) -> None:
        self.values = values

    def __enter__(self) -> None:
        self.before = {name: getattr(current, name) for name in self.values}
        for name, value in self.values.items():
            setattr(current, name, value)

    def __exit__(self, *error: Any) -> None:
        for name, value in self.before.items():
            setattr(current, name, value)
