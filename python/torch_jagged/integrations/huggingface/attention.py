"""Sends a model's attention to the fused kernels, whichever implementation its config names.

Where the model asks for a mask, it gets a `Band`. Where that reaches the attention interface, the
kernel runs. The config stays as it is, because models branch on the implementation's name.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from ..._scope.modules import is_in_backward
from ..._tensor.internals import is_ragged
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import offsets_of, parts_of
from .context import current

_ops = torch.ops.jagged


class Band:
    """Which keys a query sees: those up to `left` before it and `right` after it, or `pairs`.

    It is no tensor. A model that computes with its mask fails, and then runs its own attention.
    """

    def __init__(
        self, left: int | None = None, right: int | None = None, pairs: Tensor | None = None
    ) -> None:
        self.left, self.right, self.pairs = left, right, pairs

    def as_pairs(self, query: Tensor, key: Tensor) -> Tensor | None:
        if self.right is None:
            return self.pairs
        rows, columns = (torch.arange(x.size(2), device=x.device) for x in (query, key))
        distance = columns[None] - rows[:, None]
        if self.left is None:
            return distance <= self.right
        return (distance >= -self.left) & (distance <= self.right)


def _is_full(mask: Tensor | None) -> bool:
    if mask is None or any(mask is known for known in current.full_masks):
        return True
    return not torch.compiler.is_compiling() and bool(mask.all())


def _band(options: dict[str, Any]) -> Band:
    # These flags say that no other rule has been laid over the usual one.
    causal = options.get("allow_is_causal_skip")
    is_usual = causal or options.get("allow_is_bidirectional_skip")
    mask: Any = options.get("attention_mask")
    window = options.get("local_size")
    chunk = getattr(options.get("config"), "attention_chunk_size", None)
    if is_usual and _is_full(mask) and (window is None or window != chunk):
        if window is None:
            return Band(right=0 if causal else None)
        return Band(window - 1, 0) if causal else Band(window, window)
    device, batch = options.get("device"), options["batch_size"]
    queries, keys = (
        torch.arange(options[name], device=device).expand(batch, -1)
        for name in ("q_length", "kv_length")
    )
    sequences = torch.arange(batch, device=device).view(-1, 1, 1, 1)
    queries = queries[:, None, :, None] + options.get("q_offset", 0)
    head = sequences.new_zeros(1, 1, 1, 1)
    pairs = options["mask_function"](sequences, head, queries, keys[:, None, None])
    return Band(pairs=pairs if _is_full(mask) else pairs & mask[:, None, None])


def _masking(original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def make_mask(*args: Any, **options: Any) -> Any:
        # Dynamo shows whether a mask is jagged, but not whether a size is ragged.
        if current.fuses and (
            isinstance(options.get("attention_mask"), JaggedTensor)
            or is_ragged(options.get("q_length"))
            or is_ragged(options.get("kv_length"))
        ):
            return _band(options)
        return original(*args, **options)

    return make_mask


def _rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, heads, j, features) as the primitive takes it, and the offsets."""
    if x.is_nested:
        return parts_of("adapt", x.transpose(1, 2))
    return x.transpose(1, 2).flatten(0, 1), torch.arange(len(x) + 1, device=x.device) * x.size(2)


def _with_options(query: Tensor, key: Any, value: Any, **options: Any) -> Any:
    queries, offsets = _rows(query)
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if key.is_nested and key.lengths() is not None and value.offsets() is key.offsets():
        # A cache, which is read where it lies.
        keys, values = key.values(), value.values()
        key_offsets = offsets_of(key.lengths())
        options["key_starts"] = key.offsets()[:-1]
    else:
        (keys, key_offsets), (values, _) = (_rows(x.transpose(1, 2)) for x in (key, value))
    mixed: Tensor = _ops.attention(
        queries, keys, values, offsets, key_offsets, align_end=True, **options
    )
    if query.is_nested:
        return _ops._from_values(mixed, offsets, None, 1, None, None)
    return mixed.unflatten(0, (len(query), -1))


def _fused(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    band: Band,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> Any:
    s_aux = others.pop("sinks", s_aux)
    for name, other in others.items():
        if isinstance(other, Tensor) and other.is_floating_point():
            raise NotImplementedError(f"the fused attention has no argument {name}")
    has_options = bool(softcap) or s_aux is not None
    has_pairs = band.pairs is not None or position_bias is not None
    if has_options and has_pairs:
        raise NotImplementedError("a soft cap or sinks cannot be fused with a mask over all pairs")
    if has_options or (band.left is not None and not has_pairs):
        return _with_options(
            query,
            key,
            value,
            causal=band.right == 0,
            window_left=band.left,
            window_right=band.right or None,
            scale=scaling,
            dropout_p=dropout,
            softcap=softcap or None,
            sinks=s_aux,
        )
    # A dense query is one step against a cache, all of which lies before it.
    causal = band.right == 0 and query.is_nested
    mask = band.as_pairs(query, key) if has_pairs and query.is_nested else band.pairs
    if position_bias is not None:
        mask = position_bias if mask is None else torch.where(mask, position_bias, -torch.inf)
    mixed = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, causal and mask is None, scale=scaling, enable_gqa=True
    )
    return mixed.transpose(1, 2).contiguous()


def _attend(
    original: Callable[..., Any], module: torch.nn.Module, *args: Any, **kwargs: Any
) -> Any:
    if len(args) == 3 and type(kwargs.get("attention_mask")) is Band:
        args = (*args, kwargs.pop("attention_mask"))
    if len(args) == 4 and type(args[3]) is Band:
        return _fused(*args, **kwargs), None
    return original(module, *args, **kwargs)


def install() -> None:
    for name, function in list(AttentionMaskInterface().items()):
        AttentionMaskInterface.register(name, _masking(function))

    # Registering cannot serve here: each model brings its own function for "eager".
    find = AttentionInterface.get_interface

    @functools.wraps(find)
    def get_interface(self: AttentionInterface, *args: Any, **kwargs: Any) -> Any:
        original = find(self, *args, **kwargs)
        # A checkpoint runs a layer again in backward, outside the adapted call.
        may_get_band = current.fuses or (not torch.compiler.is_compiling() and is_in_backward())
        return functools.partial(_attend, original) if may_get_band else original

    AttentionInterface.get_interface = get_interface  # type: ignore[method-assign]
