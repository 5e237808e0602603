"""Puts a model's tensors in memory in which torch sees every write.

A checkpoint that is mapped from a file, or an array from NumPy, can change behind torch's back.
Such a tensor would have to be read in full before each call.
"""

import itertools

import torch
from torch import Tensor, nn


def _span(x: Tensor) -> tuple[int, int]:
    reach = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + (reach + 1) * x.itemsize


def take_over_memory(model: nn.Module) -> None:
    """Memory that processes share, or that two of the tensors share, stays where it is."""
    tensors = [
        x
        for x in (*model.parameters(), *model.buffers())
        if type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout is torch.strided
        if not x.is_nested and x.numel() and not x.untyped_storage().resizable()
        if not x.is_shared()
    ]
    tensors.sort(key=_span)
    spans = list(map(_span, tensors))
    ends = [0, *itertools.accumulate((end for _, end in spans), max)]
    for i, (x, (start, end)) in enumerate(zip(tensors, spans, strict=True)):
        if ends[i] <= start and (i + 1 == len(spans) or end <= spans[i + 1][0]):
            with torch.inference_mode(x.is_inference()):
                x.data = x.detach().clone()
