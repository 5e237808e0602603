"""Attention, matmul and sorting at sizes that fill a GPU, beside ATen's tuned kernels."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from harness import OURS, Contender, Row, plain
from ops import OPS, Batch, log_normal, op_row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_jagged

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


def attention_row(name: str, queries: Batch, keys: Batch, causal: bool, backward: bool) -> Row:
    """Our own kernel, which serves every call that ATen's cannot, on a call that they can serve."""
    operands = [
        torch.randn_like(b.values).unflatten(1, (b.heads, -1)).requires_grad_(backward)
        for b in (queries, keys, keys)
    ]
    bounds = (queries.offsets.int(), keys.offsets.int(), queries.longest, keys.longest)

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        result: Tensor = torch.ops.jagged.attention(
            q, k, v, queries.offsets, keys.offsets, causal=causal
        )
        return result

    def aten(q: Tensor, k: Tensor, v: Tensor) -> Any:
        kernels = torch.ops.aten
        if q.dtype == torch.float32:
            results = kernels._efficient_attention_forward(
                q[None], k[None], v[None], None, *bounds, 0.0, int(causal), backward
            )
            return results[0].squeeze(0)
        results = kernels._flash_attention_forward(q, k, v, *bounds, 0.0, causal, False)
        return results[0]

    def step(attend: Attend) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # keeps the primitive from handing the call to ATen
            output = attend(*operands)
        return torch.autograd.grad(output, operands, output)[1] if backward else output

    contenders = {"ATen": plain(partial(step, aten)), OURS: plain(partial(step, ours))}
    return Row(f"own {name}{' + backward' * backward}, {keys.name}", contenders, 2e-2)


def matmul_rows(b: Batch, columns: int) -> Iterator[Row]:
    x = torch_jagged.from_lengths(b.values, b.sizes)
    other = b.dense(len(b.values), columns)
    y = torch_jagged.from_lengths(other, b.sizes)
    matrices, ends = b.dense(len(b.sizes), b.width, columns), b.offsets[1:].int()
    padded, padded_other = b.padded(), y.to_padded_tensor(0.0)
    products = {
        "x @ (B,K,N)": {
            "padded": Contender(lambda: lambda: padded @ matrices, lambda p: p[b.mask]),
            "ATen": plain(lambda: torch._grouped_mm(b.values, matrices, ends)),
            OURS: Contender(lambda: lambda: x @ matrices, lambda result: result.values()),
        },
        "x.mT @ y": {
            "padded": plain(lambda: padded.mT @ padded_other),
            "ATen": plain(lambda: torch._grouped_mm(b.values.T, other, ends)),
            OURS: plain(lambda: x.mT @ y),
        },
    }
    for name, contenders in products.items():
        yield Row(f"{name}, {b.name}", contenders, 2e-2)


def rows(device: torch.device) -> Iterator[Row]:
    shapes = {
        "clicks": log_normal(4096, 14, 1.0, 200),
        "text": log_normal(1000, 40, 0.8, 512),
        "documents": log_normal(32, 1500, 0.7, 8192),
    }

    def batch(shape: str, width: int, dtype: torch.dtype, head_size: int = 0) -> Batch:
        detail = f"heads of {head_size}" if head_size else f"width {width}"
        name = f"large {shape}, {detail}, {str(dtype).removeprefix('torch.')}"
        b = Batch(name, shapes[shape], width, device, dtype)
        b.heads = width // (head_size or width)
        return b

    half, single = torch.bfloat16, torch.float32
    for b, causal in (
        (batch("clicks", 256, half, 32), True),
        (batch("text", 768, half, 64), False),
        (batch("documents", 1024, half, 64), False),
        (batch("documents", 1024, half, 128), True),
        (batch("text", 768, single, 64), False),
    ):
        for backward in (False, True):
            yield attention_row("causal " * causal + "attention", b, b, causal, backward)
    cache = batch("documents", 1024, half, 128)
    newest = Batch("", torch.ones(len(cache.sizes), dtype=torch.long), 1024, device, half)
    newest.heads = cache.heads
    yield attention_row("decoding", newest, cache, False, False)

    yield from matmul_rows(batch("clicks", 64, half), 64)
    yield from matmul_rows(batch("text", 256, half), 256)
    yield from matmul_rows(batch("documents", 1024, half), 1024)
    yield from matmul_rows(batch("text", 256, single), 256)

    for b, name in itertools.product(
        (batch("clicks", 64, single), batch("documents", 1, single)), ("sort", "topk")
    ):
        yield op_row(OPS[name], b, False)
