"""Single ops, each as its peers would write it."""

import importlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import OURS, Contender, Row, Thunk, plain
from torch import Tensor


class Batch:
    """One batch in every form."""

    def __init__(
        self,
        name: str,
        lengths: Tensor,
        width: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
        transposed: bool = False,
    ) -> None:
        self.name, self.width = name, width
        lengths = lengths.to(device)
        self.offsets = F.pad(lengths.cumsum(0), (1, 0))
        self.sizes, self.longest = lengths.tolist(), int(lengths.max())
        self.owner = torch.repeat_interleave(lengths)
        self.values = torch.randn(len(self.owner), width, dtype=dtype, device=device)
        if transposed:
            self.values = self.values.T.contiguous().T
        self.mask = torch.arange(self.longest, device=device) < lengths[:, None]
        self.operands: dict[tuple[int, ...], Tensor] = {}
        self.heads = max(1, width // 32)

    def nested(self, values: Tensor) -> Tensor:
        return torch.nested.nested_tensor_from_jagged(
            values, self.offsets, min_seqlen=min(self.sizes), max_seqlen=self.longest
        )

    def padded(self) -> Tensor:
        return self.values.new_zeros(*self.mask.shape, self.width).index_put_(
            (self.mask,), self.values
        )

    def dense(self, *shape: int) -> Tensor:
        if shape not in self.operands:
            self.operands[shape] = self.values.new_empty(shape).normal_()
        return self.operands[shape]

    def segments(self, values: Tensor, how: str) -> Tensor:
        return torch.segment_reduce(values, how, offsets=self.offsets, unsafe=True)


@dataclass
class Op:
    name: str
    # On a jagged tensor, or on one sequence with a batch dim; `rows` picks its dense operands.
    run: Callable[[Batch, Tensor, slice], Tensor]
    padded: Callable[[Batch, Tensor], Tensor] | None = None
    aten: Callable[[Batch, Tensor], Tensor] | None = None
    fbgemm: Callable[[Batch, Tensor], Tensor] | None = None
    backward: bool = False
    # Whether torch.nested compiles it, or fails to, within 45 seconds.
    compiles: bool = True


def hide(b: Batch, padded: Tensor) -> Tensor:
    return padded.masked_fill(~b.mask[..., None], -math.inf)


def aten_softmax(b: Batch, v: Tensor) -> Tensor:
    weights = (v - b.segments(v.detach(), "max").index_select(0, b.owner)).exp()
    return weights / b.segments(weights, "sum").index_select(0, b.owner)


def aten_sum(b: Batch, v: Tensor) -> Tensor:
    every = torch.arange(len(v), device=v.device)
    return F.embedding_bag(every, v, b.offsets, mode="sum", include_last_offset=True)


def aten_cumsum(b: Batch, v: Tensor) -> Tensor:
    totals = F.pad(v.cumsum(0), (0, 0, 1, 0))
    return totals[1:] - totals[b.offsets[:-1]].index_select(0, b.owner)


def attend(b: Batch, x: Tensor, mask: Tensor | None = None) -> Tensor:
    q: Tensor = x.unflatten(2, (b.heads, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q, q, mask).transpose(1, 2).flatten(2)


def by_hand(b: Batch, x: Tensor, mask: Tensor | None = None) -> Tensor:
    q: Tensor = x.unflatten(2, (b.heads, -1)).transpose(1, 2)
    scores = q @ q.mT
    scores = scores if mask is None else scores.masked_fill(~mask, -math.inf)
    return (scores.softmax(-1) @ q).transpose(1, 2).flatten(2)


def convolve(b: Batch, x: Tensor) -> Tensor:
    return F.conv1d(x.mT, b.dense(b.width, b.width, 3), padding=1).mT


fb = torch.ops.fbgemm
OPS = {
    op.name: op
    for op in (
        Op(
            "softmax",
            lambda b, x, _: x.softmax(1),
            lambda b, p: hide(b, p).softmax(1),
            aten_softmax,
            lambda b, v: fb.jagged_softmax(v, b.offsets, b.longest)[0],
        ),
        Op("sum", lambda b, x, _: x.sum(1), lambda b, p: p.sum(1), aten_sum),
        Op(
            "amax",
            lambda b, x, _: x.amax(1),
            lambda b, p: hide(b, p).amax(1),
            lambda b, v: b.segments(v, "max"),
        ),
        Op("layer_norm", lambda b, x, _: F.layer_norm(x, x.shape[1:])),
        Op(
            "add (B,1,D)",
            lambda b, x, rows: x + b.dense(len(b.sizes), 1, b.width)[rows],
            lambda b, p: p + b.dense(len(p), 1, b.width),
            lambda b, v: b.dense(len(b.sizes), 1, b.width)[:, 0].index_select(0, b.owner).add_(v),
        ),
        Op("cat", lambda b, x, _: torch.cat([x, x], 1)),
        Op(
            "x @ (B,K,N)",
            lambda b, x, rows: x @ b.dense(len(b.sizes), b.width, 64)[rows],
            lambda b, p: p @ b.dense(len(p), b.width, 64),
            None,
            lambda b, v: fb.jagged_dense_bmm(
                v, b.offsets, b.dense(len(b.sizes), b.width, 64), b.longest
            )[0],
        ),
        Op(
            "x.mT @ x",
            lambda b, x, _: x.mT @ x,
            lambda b, p: p.mT @ p,
            None,
            lambda b, v: fb.jagged_jagged_bmm(v, v, b.offsets, b.longest),
            compiles=False,
        ),
        Op(
            "attention",
            lambda b, x, _: attend(b, x),
            lambda b, p: attend(b, p, b.mask[:, None, None]),
            compiles=False,
        ),
        Op(
            "softmax(q @ k.mT) @ v",
            lambda b, x, _: by_hand(b, x),
            lambda b, p: by_hand(b, p, b.mask[:, None, None]),
        ),
        Op("cumsum", lambda b, x, _: x.cumsum(1), lambda b, p: p.cumsum(1), aten_cumsum),
        Op(
            "sort",
            lambda b, x, _: x.sort(1, True).values,
            lambda b, p: hide(b, p).sort(1, True).values,
        ),
        Op("topk", lambda b, x, _: x.topk(1, 1).values, lambda b, p: hide(b, p).topk(1, 1).values),
        Op("conv1d", lambda b, x, _: convolve(b, x), convolve),
    )
}
OPS |= {
    f"{name} + backward": replace(OPS[name], name=f"{name} + backward", backward=True)
    for name in ("softmax", "attention")
}


@cache
def has_fbgemm() -> bool:
    try:
        importlib.import_module("fbgemm_gpu")
    except (ImportError, OSError):
        return False
    return True


def values_of(result: Tensor) -> Tensor:
    return result.values() if result.is_nested else result


def op_row(op: Op, b: Batch, compiled: bool) -> Row:
    def timed(
        function: Callable[[Any], Tensor],
        leaf: Callable[[], Tensor],
        view: Callable[[Tensor], Any] = lambda t: t,
    ) -> Thunk:
        source = leaf().detach().requires_grad_(op.backward)
        if not op.backward:
            return partial(function, view(source))

        def step() -> Tensor:
            output = values_of(function(view(source)))
            return torch.autograd.grad(output, source, source.detach())[0]

        return step

    def loop(parts: list[Tensor]) -> Tensor:
        return torch.cat(
            [op.run(b, part[None], slice(i, i + 1))[0] for i, part in enumerate(parts)]
        )

    def whole(x: Tensor) -> Tensor:
        return op.run(b, x, slice(None))

    def unpad(result: Tensor) -> Tensor:
        return (
            result[b.mask]
            if result.shape[:2] == b.mask.shape and "mT @ x" not in op.name
            else result
        )

    def packed(
        function: Callable[[Any], Tensor], view: Callable[[Tensor], Any] = lambda t: t
    ) -> Contender:
        return Contender(lambda: timed(function, lambda: b.values, view), values_of)

    # Padded scores can take more memory than there is, and stock pads too.
    has_scores = "attention" in op.name or "q @ k" in op.name
    paddable = not has_scores or b.mask.numel() * b.longest * b.heads < 2**28
    contenders = {"loop": packed(loop, lambda v: v.split(b.sizes)), OURS: packed(whole, b.nested)}
    if paddable and not (has_scores and len(b.sizes) > 10_000):  # it makes a call a sequence
        contenders["stock"] = packed(whole, b.nested)
    if paddable and compiled and op.compiles:
        torch.compiler.reset()
        contenders["stock compiled"] = packed(torch.compile(whole, fullgraph=True), b.nested)
    if paddable and (padded := op.padded):
        contenders["padded"] = Contender(lambda: timed(partial(padded, b), b.padded), unpad)
    if op.aten:
        contenders["ATen"] = packed(partial(op.aten, b))
    if op.fbgemm and has_fbgemm():
        contenders["FBGEMM"] = packed(partial(op.fbgemm, b))
    return Row(
        f"{op.name}, {b.name}", contenders, 1e-3 if b.values.dtype == torch.float32 else 5e-2
    )


def batch_rows(b: Batch) -> Iterator[Row]:
    """Ops that have no per-sequence form."""
    parts, picks = list(b.values.split(b.sizes)), torch.randperm(len(b.sizes))

    def from_list() -> Thunk:
        return lambda: torch.nested.nested_tensor(parts, layout=torch.jagged)

    def on_nested(function: Callable[[Tensor], Tensor]) -> Contender:
        return Contender(lambda: partial(function, b.nested(b.values)), values_of)

    pad = torch.nn.utils.rnn.pad_sequence
    padding = {"loop": plain(lambda: pad(parts, batch_first=True)), "ATen": plain(b.padded)}
    if has_fbgemm():
        padding["FBGEMM"] = plain(
            lambda: fb.jagged_to_padded_dense(b.values, [b.offsets], [b.longest])
        )
    padded, lengths = b.padded(), b.offsets.diff()
    unpadding = {
        "loop": plain(lambda: torch.cat([row[:n] for row, n in zip(padded, b.sizes, strict=True)])),
        "padded": plain(lambda: padded[b.mask]),
        "ATen": plain(
            lambda: padded.flatten(0, 1).index_select(0, b.mask.flatten().nonzero()[:, 0])
        ),
    }
    if has_fbgemm():
        unpadding["FBGEMM"] = plain(
            lambda: fb.dense_to_jagged(padded, [b.offsets], len(b.values))[0]
        )

    def from_padded() -> Tensor:
        return torch.nested.narrow(padded, 1, 0, lengths, layout=torch.jagged).contiguous()

    rows = {
        "from_padded": (unpadding, Contender(lambda: from_padded, values_of)),
        "to_padded": (padding, on_nested(lambda x: x.to_padded_tensor(0.0))),
        "x[indices]": (
            {"loop": plain(lambda: torch.cat([parts[i] for i in picks.tolist()]))},
            on_nested(lambda x: x[picks]),
        ),
        "from a list": (
            {
                "padded": Contender(
                    lambda: lambda: pad(parts, batch_first=True), lambda p: p[b.mask]
                )
            },
            Contender(from_list, values_of),
        ),
    }
    for name, (peers, nested) in rows.items():
        yield Row(f"{name}, {b.name}", peers | {OURS: nested, "stock": nested})


def log_normal(count: int, median: int, sigma: float, longest: int) -> Tensor:
    return ((torch.randn(count) * sigma).exp() * median).long().clamp(1, longest)


def rows(compiled: bool, device: torch.device) -> Iterator[Row]:
    text, clicks = log_normal(64, 40, 0.8, 512), log_normal(512, 14, 1.0, 200)
    batch_of = partial(Batch, device=device)
    common = batch_of("clicks", clicks, 64)
    for op in OPS.values():
        yield op_row(op, common, compiled)
    yield from batch_rows(common)

    streaming, skewed = ("softmax", "sum"), torch.cat([torch.tensor([4500]), torch.full((100,), 5)])
    shapes = [
        (
            batch_of("text", text, 384),
            (*streaming, "x @ (B,K,N)", "attention", "attention + backward"),
        ),
        (batch_of("width 1", clicks.repeat(8), 1), (*streaming, "sort", "topk")),
        (batch_of("width 3", clicks, 3), streaming),
        (batch_of("width 100", clicks, 100), streaming),
        (batch_of("width 1024", text, 1024), streaming),
        (
            batch_of("90% in one sequence", skewed, 64),
            (*streaming, "attention", "attention + backward"),
        ),
        (
            batch_of("100,000 of 3 rows", log_normal(100_000, 3, 0.3, 8), 16),
            (*streaming, "attention"),
        ),
        (batch_of("transposed", clicks, 64, transposed=True), streaming),
        (
            batch_of("bfloat16", clicks, 64, dtype=torch.bfloat16),
            (*streaming, "x @ (B,K,N)", "attention"),
        ),
    ]
    for size in (16, 128):
        shapes.append((batch_of(f"head size {size}", text, 256), ("attention",)))
        shapes[-1][0].heads = 256 // size
    for batch, names in shapes:
        for name in names:
            yield op_row(OPS[name], batch, False)
