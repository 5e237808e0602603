"""Attention that keeps no scores: backward computes them again, a block of queries at a time.

`torch.utils.checkpoint` would still record a graph for every tile. Its nodes land between the freed
tiles, which glibc then cannot reuse, and so the memory grows as if all scores were kept.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from .tiles import Group, Task, attend_blocks, attend_rows, blocks_of

_CHANGED = (
    "flex_attention: backward calls score_mod and mask_mod again and expects the same results, "
    "but got others. Give each call functions whose variables do not change afterwards"
)


class _Swapping(TorchFunctionMode):
    """Passes every tensor argument through a function."""

    def __init__(self, swap: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.swap = swap

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_aggregate(
            (args, kwargs or {}), lambda x: self.swap(x) if isinstance(x, Tensor) else x
        )
        return func(*args, **kwargs)


def _swapping(task: Task, swap: Callable[[Tensor], Tensor]) -> Task:
    if task.score_mod is None:
        return task
    return Task(task.score_mod.within(_Swapping(swap)), task.mask_mod, task.wants_statistics)


def _replacing(task: Task, old: Sequence[Tensor], new: Sequence[Tensor]) -> Task:
    by_id = dict(zip(map(id, old), new, strict=True))
    return _swapping(task, lambda x: by_id.get(id(x), x)) if old else task


def _needs_gradient(task: Task, group: Group, query: Tensor) -> bool:
    """Whether score_mod does so of itself, for constant scores."""
    first, scores = slice(0, 1), query.new_zeros(*query.shape[:2], 1, 1)
    return task.score_mod is not None and task.score_mod(group, first, first, scores).requires_grad


def _captures_others(task: Task, group: Group, query: Tensor, known: Sequence[Tensor]) -> bool:
    return _needs_gradient(_replacing(task, known, [x.detach() for x in known]), group, query)


def _differs(now: Tensor, before: Tensor) -> bool:
    """By more than rounding explains."""
    return before.numel() > 0 and bool((now - before).abs().max() > 1e-4 * before.abs().max())


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, task: Task, group: Group, *inputs: Tensor) -> tuple[Tensor, ...]:
        results = attend_blocks(task, group, *inputs[:3])
        ctx.task, ctx.group, ctx.captured = task, group, inputs[3:]
        ctx.save_for_backward(results[0], *inputs)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        group, again = ctx.group, torch.is_grad_enabled()
        output, query, *others = ctx.saved_tensors
        of_query, *sums = (torch.zeros_like(x) for x in (query, *others))
        with torch.enable_grad(), torch.autocast(query.device.type, enabled=False):
            if _captures_others(ctx.task, group, query, ctx.captured):
                raise RuntimeError(_CHANGED)
            for block in blocks_of(ctx.task, group, query, others[0]):
                queries = block.queries
                places = [(..., block.keys, slice(None))] * 2 + [(...,)] * len(ctx.captured)
                # A gradient stops at an alias, even if one input was computed from another.
                inputs = [query[:, :, queries], *map(Tensor.__getitem__, others, places)]
                inputs = [x if x.requires_grad else x.detach().requires_grad_() for x in inputs]
                task = _replacing(ctx.task, ctx.captured, inputs[3:])
                results = attend_rows(task, group, block, *inputs[:3])
                if _differs(results[0], output[:, :, queries]):
                    raise RuntimeError(_CHANGED)
                own = [grad[:, :, queries] for grad in grads]
                first, *rest = torch.autograd.grad(
                    results, inputs, own, create_graph=again, materialize_grads=True
                )
                of_query[:, :, queries] = first
                for total, place, part in zip(sums, places, rest, strict=True):
                    total[place].add_(part)
        return None, None, of_query, *sums


def attend_without_keeping(
    task: Task, group: Group, query: Tensor, key: Tensor, value: Tensor
) -> Any:
    """`attend_blocks`. It does keep the scores if a tensor that score_mod captures is not found."""
    captured: dict[int, Tensor] = {}

    def note(x: Tensor) -> Tensor:
        return captured.setdefault(id(x), x).detach() if x.requires_grad else x

    _needs_gradient(task, group, query)  # What it caches on first use must have its history.
    _needs_gradient(_swapping(task, note), group, query)
    if _captures_others(task, group, query, list(captured.values())):
        return attend_blocks(task, group, query, key, value)
    return _Recomputed.apply(task, group, query, key, value, *captured.values())
