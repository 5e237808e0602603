"""Runs transformers models on real tokens only.

`forward` and `generate` take the place of a model's two methods. Both run the backbone in a scope,
which gives each sequence its own result.
"""

from typing import Any, TypeVar

import torch
from transformers import PreTrainedModel

from . import patches
from .forward import _Forward
from .generate import Generate
from .linear_layers import remove_hooks
from .methods import Method, PaddingWarning, Replicate
from .scores import TransitionScores
from .speech import SpecAugment

__all__ = ["adapt", "restore"]

_Model = TypeVar("_Model")
_METHODS: tuple[type[Method], ...] = (
    _Forward,
    Generate,
    TransitionScores,
    SpecAugment,
    PaddingWarning,
    Replicate,
)


def _models_in(op: str, holder: Any) -> list[PreTrainedModel]:
    module = holder if isinstance(holder, torch.nn.Module) else getattr(holder, "model", None)
    inner = module.modules() if isinstance(module, torch.nn.Module) else ()
    found = [model for model in inner if isinstance(model, PreTrainedModel)]
    if not found:
        raise TypeError(
            f"{op}: expected a transformers model or pipeline, but got a {type(holder).__name__}"
        )
    return found


def adapt(model: _Model) -> _Model:
    """Makes a transformers model take jagged input, and skip the padding of padded input.

    Jagged inputs give jagged outputs, in `forward` and in `generate`. A padded call gives the same
    result as before at every real position, and its outputs at the padding are zeros. If it cannot
    skip the padding, it runs as before and gives a `FallbackWarning`.

    Args:
        model: A transformers model, a module that holds some, or a pipeline. It is changed in
            place.

    Returns:
        `model`.
    """
    for inner in _models_in("adapt", model):
        for method in _METHODS:
            method.attach(inner)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `adapt`.

    Args:
        model: A transformers model, a module that holds some, or a pipeline. It is changed in
            place.

    Returns:
        `model`.
    """
    for inner in _models_in("restore", model):
        for method in _METHODS:
            method.detach(inner)
        remove_hooks(inner)
    patches.remove_if_unused()
    return model
