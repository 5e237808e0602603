"""Runs transformers models on real tokens only.

`forward` and `generate` take the place of a model's two methods. Each tries several ways to serve a
call, fastest first, and `ladder` keeps the first that `check` finds equal to the model's own.
"""

from typing import TypeVar

import torch
from transformers import PreTrainedModel

from . import attention, trainer
from .forward import _Forward
from .generate import Generate
from .methods import Replicate

__all__ = ["adapt", "restore"]

_Model = TypeVar("_Model", bound=torch.nn.Module)

attention.install()
trainer.install()


def _models_in(op: str, module: torch.nn.Module) -> list[PreTrainedModel]:
    inner = module.modules() if isinstance(module, torch.nn.Module) else ()
    found = [model for model in inner if isinstance(model, PreTrainedModel)]
    if not found:
        raise TypeError(f"{op}: expected a transformers model, but got a {type(module).__name__}")
    return found


def adapt(model: _Model) -> _Model:
    """Makes a transformers model take jagged input, and skip the padding of padded input.

    Jagged `input_ids` give jagged outputs, in `forward` and in `generate`. A padded call gives the
    same result as before at every real position. The model's outputs at masked positions are zeros.
    If a call cannot be packed, it runs as before and gives a `FallbackWarning`.

    Args:
        model: A transformers model, or a module that holds some. It is changed in place.

    Returns:
        `model`.
    """
    for inner in _models_in("adapt", model):
        for method in (_Forward, Generate, Replicate):
            method.attach(inner)
    return model


def restore(model: _Model) -> _Model:
    """Undoes `adapt`.

    Args:
        model: A transformers model, or a module that holds some. It is changed in place.

    Returns:
        `model`.
    """
    for inner in _models_in("restore", model):
        for method in (_Forward, Generate, Replicate):
            method.detach(inner)
    return model
