"""`freeze`: packed weights and captured plans for inference on the CPU."""

from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import nn

from .._patches.multihead import FROZEN_LINEAR
from .._tensor.warnings import warn
from .layers import FrozenForward, FrozenLinear, can_pack, is_linear
from .memory import take_over_memory
from .plans import PLANS, PlannedForward, Plans

_Model = TypeVar("_Model", bound=nn.Module)

_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)


def _check_module(op: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{op}: expected a torch.nn.Module, got {type(model).__name__}")


def _layers_to_pack(model: nn.Module, dtype: torch.dtype | None) -> list[nn.Module]:
    layers = {name: layer for name, layer in model.named_modules() if is_linear(layer)}
    for name, layer in list(layers.items()):
        if not can_pack(layer.weight):
            found = f"{name or 'the model'} has {layer.weight.dtype} on {layer.weight.device}"
            if dtype is not None:
                raise TypeError(
                    f"freeze: expected float32 or bfloat16 weights on the CPU, but {found}"
                )
            del layers[name]
            warn(
                f"freeze: layers of {layer.weight.dtype} on {layer.weight.device} stay as they "
                "are, because only float32 and bfloat16 on the CPU are packed"
            )
    if not layers:
        warn(f"freeze: {type(model).__name__} stays as fast as it was: it has no layer to pack")
    return list(layers.values())


def freeze(model: _Model, *, dtype: torch.dtype | None = None) -> _Model:
    """Prepares a model for fast inference on the CPU, with jagged or dense input.

    Its linear layers multiply by packed copies of their weights. Under `torch.no_grad()`, the first
    call of each kind captures a plan, which later calls run with no Python. The model follows every
    later change of its weights and settings. A backward pass through a frozen layer raises.

    Args:
        model: Any module. It is changed in place, and put in evaluation mode.
        dtype: The type in which linear layers multiply: `torch.float32`, `torch.bfloat16` or
            `torch.int8`. By default it is that of their weights. Inputs and outputs keep their
            type, and int8 needs no calibration data.

    Returns:
        `model`.
    """
    _check_module("freeze", model)
    if dtype not in _DTYPES:
        raise ValueError(
            f"freeze: dtype must be None, torch.float32, torch.bfloat16 or torch.int8, got {dtype}"
        )
    layers = _layers_to_pack(model, dtype)
    unfreeze(model).eval()
    take_over_memory(model)
    for layer in layers:
        vars(layer)["forward"] = FrozenForward(layer, dtype)
    frozen = set(layers)
    for module in model.modules():
        if module in frozen or frozen.isdisjoint(module.modules()):
            continue
        if isinstance(module, nn.MultiheadAttention):
            setattr(module, FROZEN_LINEAR, FrozenLinear(dtype))
        elif type(module).forward is not nn.Module.forward:
            vars(module)[PLANS] = Plans()
            vars(module).setdefault("forward", PlannedForward(module))
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # or it would read its layers' weights itself
    return model


def unfreeze(model: _Model) -> _Model:
    """Undoes `freeze`, and frees the packed weights. The model stays in evaluation mode.

    Args:
        model: Any module. It is changed in place.

    Returns:
        `model`.
    """
    _check_module("unfreeze", model)
    for module in model.modules():
        thaw(module)
    return model


def thaw(module: nn.Module) -> None:
    """Gives this one module its own code back."""
    attributes = vars(module)
    attributes.pop(FROZEN_LINEAR, None)
    if isinstance(attributes.get("forward"), FrozenForward | PlannedForward):
        del attributes["forward"]
    if attributes.pop(PLANS, False) is not False and isinstance(module, nn.TransformerEncoderLayer):
        activation = module.activation
        is_relu = activation is F.relu or isinstance(activation, nn.ReLU)
        is_gelu = activation is F.gelu or isinstance(activation, nn.GELU)
        module.activation_relu_or_gelu = 1 if is_relu else 2 if is_gelu else 0
