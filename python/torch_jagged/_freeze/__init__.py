"""`freeze`: packed weights and fused epilogues for inference on the CPU."""

from typing import TypeVar

import torch
from torch import nn

from .._patches.multihead import FROZEN_LINEAR
from .._tensor.warnings import warn
from .fusion import FusedForward, fuse
from .layers import FrozenForward, FrozenLinear, frozen_forward, is_linear, repack
from .packed import can_pack
from .siblings import Siblings

_Model = TypeVar("_Model", bound=nn.Module)

_DTYPES = (None, torch.float32, torch.bfloat16, torch.int8)
# While these attributes are true, the modules read their layers' weights and never call them.
_FAST_PATHS = {
    nn.TransformerEncoder: "use_nested_tensor",
    nn.TransformerEncoderLayer: "activation_relu_or_gelu",
}


def freeze(model: _Model, *, dtype: torch.dtype | None = None) -> _Model:
    """Prepares a model for fast inference on the CPU, with jagged or dense input.

    It packs the weights of linear layers, runs layers that share an input together, and fuses
    biases, activations and residuals into the products. The model's parameters stay as they are.
    A backward pass through a frozen layer raises.

    Args:
        model: Any module. It is changed in place, and put in evaluation mode.
        dtype: The type in which linear layers multiply: `torch.float32`, `torch.bfloat16` or
            `torch.int8`. By default it is that of their weights. Inputs and outputs keep their
            type, and int8 needs no calibration data.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"freeze: expected a torch.nn.Module, got {type(model).__name__}")
    if dtype not in _DTYPES:
        raise ValueError(
            f"freeze: dtype must be None, torch.float32, torch.bfloat16 or torch.int8, got {dtype}"
        )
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
    for layer in layers.values():
        if not frozen_forward(layer):
            layer.register_load_state_dict_post_hook(repack)
    model.eval()
    for module in model.modules():
        thaw(module)
    for layer in layers.values():
        vars(layer)["forward"] = FrozenForward(layer, dtype)
    for module in model.modules():
        Siblings.join(module)
        fuse(module)
        if isinstance(module, nn.MultiheadAttention) and frozen_forward(module.out_proj):
            setattr(module, FROZEN_LINEAR, FrozenLinear(dtype))
        for cls, switch in _FAST_PATHS.items():
            if isinstance(module, cls) and any(map(frozen_forward, module.modules())):
                setattr(module, switch, False)
    return model


def thaw(module: nn.Module) -> None:
    """Gives this one module its own code back."""
    vars(module).pop(FROZEN_LINEAR, None)
    if isinstance(vars(module).get("forward"), FrozenForward | FusedForward):
        del vars(module)["forward"]
