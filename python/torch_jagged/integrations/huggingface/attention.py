"""Sends the attention of a model in a scope to the fused kernels.

It stands in for transformers' own "sdpa" and "eager" functions alone. Any other runs in the scope
as it is. The config stays as it is too, because models branch on the implementation's name.
"""

import functools
import operator
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from ... import _C
from ..._scope.traced import on_whole_batch
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import offsets_of, parts_of
from .context import current
from .masks import Band, is_always, without_bands

_ops = torch.ops.jagged
_MODELS = os.path.join(os.path.dirname(transformers.__file__), "models", "")
_SDPA = sdpa_attention_forward


def _rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """(batch, j, ...) as the primitive takes it, and the offsets."""
    if x.is_nested:
        return parts_of("adapt", x)
    return x.flatten(0, 1), torch.arange(x.size(0) + 1, device=x.device) * x.size(1)


def _is_cache(x: Tensor) -> bool:
    """Whether it has room between its sequences, as the keys and values of `generate` have."""
    is_eager = not torch.compiler.is_compiling()
    return is_eager and type(x) is JaggedTensor and not x.requires_grad and _has_room(x)


def _has_room(x: Tensor) -> bool:
    return len(_C.structure_tensors(x)) == 2 and len(_C.form_of(x)[0]) == 1


def _shares_rows(a: Tensor, b: Tensor) -> bool:
    return all(map(operator.is_, _C.structure_tensors(a), _C.structure_tensors(b)))


def _in_band(query: Tensor, key: Any, value: Any, marks: Any = None, **options: Any) -> Any:
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    queries, offsets = _rows(query)
    if marks is not None:
        places = _rows(marks)[0].nonzero()[:, 0]
        keys, values = (_rows(x)[0].index_select(0, places) for x in (key, value))
        key_offsets = offsets_of(marks.sum(1))
    elif _is_cache(key) and _is_cache(value) and _shares_rows(key, value):
        keys, values = (_C.values_view(x) for x in (key, value))  # which are read where they lie
        starts, lengths = _C.structure_tensors(key)
        key_offsets, options["key_starts"] = offsets_of(lengths), starts[:-1]
    else:
        (keys, key_offsets), (values, _) = _rows(key), _rows(value)
    mixed: Tensor = _ops.attention(
        queries, keys, values, offsets, key_offsets, align_end=True, **options
    )
    if query.is_nested:
        return _ops._from_values(mixed, offsets, None, 1, None, None)
    return mixed.unflatten(0, (query.size(0), -1))


def _fused(query: Tensor, key: Tensor, value: Tensor, mask: Any, **options: Any) -> Tensor | None:
    """None if no kernel covers the call. `causal` counts only where there is no mask."""
    causal, bias = options.pop("causal"), options.pop("bias")
    has_extras = options["softcap"] is not None or options["sinks"] is not None
    if isinstance(mask, Band):
        is_simple = mask.left is None and mask.keys is None and not has_extras
        if not is_simple and bias is None:
            reach: dict[str, Any] = {"window_left": mask.left, "window_right": mask.right or None}
            attend = functools.partial(_in_band, causal=mask.right == 0, **reach, **options)
            marks = () if mask.keys is None else (mask.keys,)
            return on_whole_batch(attend, query, key, value, *marks)
        mask, causal = (None, mask.right == 0) if is_simple else (mask.as_tensor(), False)
    rows, columns = query.size(2), key.size(2)
    causal = causal and mask is None
    # One query sees all keys. To Dynamo a ragged size is an int too, but it knows two that are one.
    if causal and not (torch.compiler.is_compiling() and rows == columns):
        causal = not is_always(rows, 1)
    if has_extras or (causal and rows != columns):
        return None
    if mask is None and bias is None and not causal and _is_cache(key):
        return on_whole_batch(functools.partial(_in_band, **options), query, key, value)
    if bias is not None:
        if causal:
            places = torch.arange(rows, device=query.device)
            mask, causal = places[:, None] >= places[None], False
        if mask is None or mask.is_floating_point():
            mask = bias if mask is None else bias + mask
        else:
            mask = torch.where(mask, bias, torch.finfo(bias.dtype).min)
    mixed = F.scaled_dot_product_attention(
        query,
        key,
        value,
        mask,
        options["dropout_p"],
        causal,
        scale=options["scale"],
        enable_gqa=True,
    )
    return mixed.transpose(1, 2).contiguous()


def _as_sdpa(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> Tensor | None:
    if others.get("softcap") is not None or others.get("output_attentions"):
        return None  # for its own complaint
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options = {"dropout_p": dropout, "scale": scaling, "softcap": None, "sinks": None}
    return _fused(query, key, value, attention_mask, causal=causal, bias=position_bias, **options)


def _as_eager(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *positional: Any,
    **named: Any,
) -> Tensor | None:
    """Only a band shows that the model could have used another function, and needs no weights."""
    options = {
        "dropout_p": named.pop("dropout", 0.0) * module.training,
        "scale": named.pop("scaling", None),
        "softcap": named.pop("softcap", None) or None,
        "sinks": named.pop("sinks", named.pop("s_aux", None)),
        "bias": named.pop("position_bias", None),
    }
    has_more = any(isinstance(x, Tensor) and x.is_floating_point() for x in named.values())
    if positional or has_more or not isinstance(attention_mask, Band):
        return None
    return _fused(query, key, value, attention_mask, causal=False, **options)


def _attend(
    original: Callable[..., Any], fused: Any, module: torch.nn.Module, *args: Any, **kwargs: Any
) -> Any:
    if fused and len(args) >= 3 and all(isinstance(x, JaggedTensor) for x in args[:3]):
        mixed = fused(module, *args, **kwargs)
        if mixed is not None:
            return mixed, None
    args, kwargs = without_bands((args, kwargs))
    return original(module, *args, **kwargs)


def _is_models_own(function: Any) -> bool:
    return hasattr(function, "__code__") and function.__code__.co_filename.startswith(_MODELS)


def lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `AttentionInterface.get_interface`, since each model brings its own "eager" function."""

    def find(interface: Any, *args: Any, **kwargs: Any) -> Any:
        found = original(interface, *args, **kwargs)
        # A checkpoint runs a layer again in the scope, but outside the adapted call.
        if not (current.is_in_backbone if torch.compiler.is_compiling() else _C.is_in_scope()):
            return found
        fused = _as_sdpa if found is _SDPA else _as_eager if _is_models_own(found) else None
        return functools.partial(_attend, found, fused)

    return find
