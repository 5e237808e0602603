"""Multi-head attention, whose own Python rejects nested input before it reaches an op."""

import math
from types import SimpleNamespace
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._tensor.size import RaggedSize
from .._tensor.stock import is_hidden
from .._tensor.validate import offsets_of

# The attribute in which `freeze` leaves a function to call in place of F.linear.
FROZEN_LINEAR = "frozen_linear"


def _project(
    module: nn.MultiheadAttention, query: Tensor, key: Tensor, value: Tensor
) -> list[Tensor]:
    weight, bias = module.in_proj_weight, module.in_proj_bias
    linear = getattr(module, FROZEN_LINEAR, F.linear)
    if weight is not None and query is key and key is value:
        return list(linear(query, weight, bias).chunk(3, -1))
    separate = (module.q_proj_weight, module.k_proj_weight, module.v_proj_weight)
    weights = separate if weight is None else weight.chunk(3)
    biases = (None,) * 3 if bias is None else bias.chunk(3)
    return [linear(*parts) for parts in zip((query, key, value), weights, biases, strict=True)]


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -math.inf)


def _without_padding(mask: Tensor, length: RaggedSize) -> Tensor:
    """Models build an additive mask as wide as the longest sequence from a tensor of lengths."""
    lengths = torch.tensor(length.each(), device=mask.device)
    beyond = torch.arange(mask.size(1), device=mask.device) >= lengths[:, None]
    if (
        mask.shape != beyond.shape
        or lengths.max() > mask.size(1)
        or not mask[beyond].isneginf().all()
    ):
        raise RuntimeError(
            "multi_head_attention_forward: a dense key_padding_mask must cover each sequence and "
            f"mask all beyond it, but got shape {tuple(mask.shape)} for lengths {length.each()}"
        )
    return torch.nested.nested_tensor_from_jagged(mask[~beyond], offsets_of(lengths))


def _bias(
    query: Tensor, key: Tensor, attn_mask: Tensor | None, key_padding_mask: Tensor | None
) -> Tensor | None:
    """Both masks as one term that broadcasts to (batch, heads, queries, keys)."""
    bias = None
    if attn_mask is not None:
        bias = _additive(attn_mask, query.dtype)
        if bias.dim() == 3:
            bias = bias.reshape(query.size(0), query.size(1), query.size(2), key.size(2))
    if key_padding_mask is not None:
        padding, length = _additive(key_padding_mask, query.dtype), key.size(2)
        if isinstance(length, RaggedSize) and not padding.is_nested and not is_hidden(key):
            padding = _without_padding(padding.expand(key.size(0), -1), length)
        padding = padding[:, None, None]
        bias = padding if bias is None else bias + padding
    return bias


def forward(
    original: object,
    module: nn.MultiheadAttention,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    parts = _project(module, query, key, value)
    is_unbatched = query.dim() == 2 and any(map(is_hidden, (query, key, value)))
    if is_unbatched:
        q, k, v = (part[None] for part in parts)
        key_padding_mask = None if key_padding_mask is None else key_padding_mask[None]
    else:
        q, k, v = parts if module.batch_first else [part.transpose(0, 1) for part in parts]
    q, k, v = (t.unflatten(-1, (module.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
    # is_causal promises that attn_mask is the causal mask, so that mask need not be read.
    bias = _bias(q, k, None if is_causal else attn_mask, key_padding_mask)

    extra: list[tuple[Any, Any]] = [] if module.bias_k is None else [(module.bias_k, module.bias_v)]
    extra += [(q.new_zeros(module.embed_dim),) * 2] * module.add_zero_attn
    if is_causal and (need_weights or extra):
        future = torch.ones(q.size(2), k.size(2), dtype=torch.bool, device=q.device).triu(1)
        bias = _additive(future, q.dtype) + (0 if bias is None else bias)
        is_causal = False
    for rows in extra:
        shape = (q.size(0), module.num_heads, 1, -1)
        last = [row.view(1, *shape[1:]).expand(shape) for row in rows]
        k, v = torch.cat([k, last[0]], 2), torch.cat([v, last[1]], 2)
        bias = None if bias is None else F.pad(bias, (0, 1))

    dropout = module.dropout if module.training else 0.0
    weights = None
    if need_weights:
        scores = (q * module.head_dim**-0.5) @ k.mT
        weights = F.dropout((scores if bias is None else scores + bias).softmax(-1), dropout)
        mixed = weights @ v
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, bias, dropout, is_causal)
    output = getattr(module, FROZEN_LINEAR, F.linear)(
        mixed.transpose(1, 2).flatten(2), module.out_proj.weight, module.out_proj.bias
    )
    if is_unbatched:
        return output[0], None if weights is None else weights[0]
    return (output if module.batch_first else output.transpose(0, 1)), weights


def functional(
    original: object,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    has_separate_weights: bool,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    v_weight: Tensor | None,
    static_k: Tensor | None,
    static_v: Tensor | None,
    *options: bool,
) -> tuple[Tensor, Tensor | None]:
    """F.multi_head_attention_forward, as a call of the module that has these settings."""
    if static_k is not None or static_v is not None:
        raise NotImplementedError(
            "multi_head_attention_forward: static_k and static_v must be None for jagged input"
        )
    settings = SimpleNamespace(
        batch_first=False,
        embed_dim=embed_dim,
        num_heads=num_heads,
        head_dim=embed_dim // num_heads,
        in_proj_weight=None if has_separate_weights else in_proj_weight,
        in_proj_bias=in_proj_bias,
        q_proj_weight=q_weight,
        k_proj_weight=k_weight,
        v_proj_weight=v_weight,
        bias_k=bias_k,
        bias_v=bias_v,
        add_zero_attn=add_zero_attn,
        dropout=dropout,
        training=training,
        out_proj=SimpleNamespace(weight=out_weight, bias=out_bias),
    )
    module = cast("nn.MultiheadAttention", settings)
    return forward(
        original, module, query, key, value, key_padding_mask, need_weights, attn_mask, *options
    )
