"""Formulas for FlopCounterMode. As in dense attention, masked scores count too."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .. import _C  # noqa: F401  (defines the ops)

_ops = torch.ops.jagged


def _cells(query_offsets: Tensor, key_offsets: Tensor) -> int:
    return int((query_offsets.diff().long() * key_offsets.diff()).sum())


@register_flop_formula(_ops.matmul, get_raw=True)
def _matmul(values: Tensor, offsets: Tensor, matrices: Tensor, **_: Any) -> int:
    return 2 * values.numel() * matrices.size(-1)


@register_flop_formula(_ops.contract, get_raw=True)
def _contract(a: Tensor, b: Tensor, offsets: Tensor, **_: Any) -> int:
    return 2 * a.numel() * b.size(-1)


@register_flop_formula(_ops._pair_matmul, get_raw=True)
def _pair_matmul(a: Tensor, *_: Any, out_val: Tensor, **__: Any) -> int:
    return 2 * out_val.numel() * a.size(-1)


@register_flop_formula(_ops._pair_apply, get_raw=True)
def _pair_apply(pairs: Tensor, b: Tensor, *_: Any, **__: Any) -> int:
    return 2 * pairs.numel() * b.size(-1)


@register_flop_formula(
    [_ops._attention, _ops._attention_with_remainder, _ops._attention_without_flash], get_raw=True
)
def _attention(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **_: Any) -> int:
    return 2 * _cells(*rest[:2]) * query.size(1) * (query.size(2) + value.size(2))


@register_flop_formula(
    [_ops._attention_backward, _ops._attention_backward_with_tables], get_raw=True
)
def _attention_backward(*args: Any, **_: Any) -> int:
    query, _key, value, query_offsets, key_offsets = args[3:8]
    products: int = query.size(1) * (3 * query.size(2) + 2 * value.size(2))
    return 2 * _cells(query_offsets, key_offsets) * products


@register_flop_formula(_ops._packed_linear, get_raw=True)
def _packed_linear(x: Tensor, weights: list[Tensor], *_: Any, **__: Any) -> int:
    return 2 * x.numel() * sum(weight.size(0) for weight in weights)
