"""`to_padded` and `from_padded` for any ragged dims. Each sequence fills a rectangular region."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C
from .validate import native


def _checked(op: str, dims: Sequence[int], rank: int) -> list[int]:
    own = [d % rank for d in dims if -rank < d < rank and d != 0]
    if not dims or len(own) < len(dims) or own != sorted(set(own)):
        raise ValueError(
            f"{op}: dims must be some of the dims 1 to {rank - 1}, in order, got {dims}"
        )
    return own


def _outer(lines: Sequence[Tensor]) -> Tensor:
    """From a (batch, size) mask for each dim, the mask of the boxes."""
    return functools.reduce(
        lambda box, line: box[..., None] & line.unflatten(0, (len(line),) + (1,) * (box.dim() - 1)),
        lines,
    )


def _pad_lists(
    x: Tensor, fill: float, side: str, width: int | None, dims: list[int]
) -> tuple[Tensor, Tensor]:
    op, ragged = "to_padded", sorted(_C.form_of(x)[0])
    if dims != ragged:
        raise ValueError(f"{op}: dims must be the ragged dims of {tuple(x.shape)}, got {dims}")
    sizes = list(x.shape)
    for d, offsets in zip(_C.form_of(x)[0], _C.structure_tensors(x.contiguous()), strict=True):
        longest = int(F.pad(offsets.diff(), (0, 1)).max())
        if width is not None and width < longest:
            raise ValueError(f"{op}: width must hold the longest list, {longest}, got {width}")
        sizes[d] = longest if width is None else width
    mask_sizes = [sizes[d] for d in (0, *dims)]
    turned = dims if side == "left" else []
    for d in turned:
        x = x.flip(d)
    real = x.new_ones([x.size(d) for d in (0, *dims)], dtype=torch.bool)
    padded, mask = x.to_padded_tensor(0.0, sizes), real.to_padded_tensor(0.0, mask_sizes)
    if fill != 0:
        spread = mask.view([size if d in (0, *dims) else 1 for d, size in enumerate(sizes)])
        padded = padded.masked_fill(~spread, fill)
    return (padded.flip(dims), mask.flip(list(range(1, mask.dim())))) if turned else (padded, mask)


def pad(
    given: Tensor, fill: float, side: str, width: int | None, dims: Sequence[int] | None
) -> tuple[Tensor, Tensor]:
    op = "to_padded"
    x = native(op, given)
    ragged, depth, batch = _C.form_of(x)
    if depth:
        return _pad_lists(x, fill, side, width, _checked(op, dims or sorted(ragged), x.dim()))
    if batch != 0 or x.size(0) == 0:
        raise ValueError(f"{op}: expected shape (batch, ...) and a sequence, got {tuple(x.shape)}")
    if dims is None:  # Which dims are ragged changes when the samples happen to agree in one.
        raise ValueError(
            f"{op}: shape {tuple(x.shape)} is not (batch, j, ...), so name the dims that the mask "
            "should cover, as in dims=(2, 3) for images"
        )
    dims = _checked(op, dims, x.dim())
    sequences = x.unbind()
    sizes = torch.tensor([s.shape for s in sequences], device="cpu")
    if any(d + 1 not in dims and (column != column[0]).any() for d, column in enumerate(sizes.T)):
        raise ValueError(f"{op}: dims must name each ragged dim of {tuple(x.shape)}, got {dims}")
    gaps, lines = torch.zeros_like(sizes), []
    for d in dims:
        lengths = sizes[:, d - 1]
        longest = int(lengths.max())
        if width is not None and width < longest:
            raise ValueError(f"{op}: width must hold the longest sequence, {longest}, got {width}")
        gaps[:, d - 1] = (width or longest) - lengths
        line = torch.arange(width or longest, device="cpu") < lengths[:, None]
        lines.append((line.flip(1) if side == "left" else line).to(x.device))
    amounts = F.pad(gaps.flip(1)[..., None], (0, 1) if side == "left" else (1, 0)).flatten(1)
    padded = [F.pad(s, own, value=fill) for s, own in zip(sequences, amounts.tolist(), strict=True)]
    return torch.stack(padded), _outer(lines)


def _fitting_dims(op: str, padded: Tensor, mask: Tensor, dims: Sequence[int] | None) -> list[int]:
    rank = padded.dim()
    count = mask.dim() - 1
    usual = {(*range(1, count + 1),), (*range(rank - count, rank),)} if rank > count else set()
    choices = usual if dims is None else {tuple(_checked(op, dims, rank))}
    fitting = sorted(c for c in choices if tuple(padded.size(d) for d in (0, *c)) == mask.shape)
    if len(fitting) > 1:
        raise ValueError(
            f"{op}: a mask of shape {tuple(mask.shape)} fits both the dims {fitting[0]} and "
            f"{fitting[1]} of shape {tuple(padded.shape)}. Choose with `dims`"
        )
    if padded.is_nested or not fitting or len(mask) == 0:
        raise ValueError(
            f"{op}: expected a dense batch and a mask over its dim 0 and "
            f"{dims or 'its next or its last dims'}, "
            f"got shapes {tuple(padded.shape)} and {tuple(mask.shape)}"
        )
    return list(fitting[0])


def cut(padded: Tensor, keep: Tensor, dims: Sequence[int] | None) -> Tensor:
    op = "from_padded"
    dims = _fitting_dims(op, padded, keep, dims)
    lines = [keep.movedim(d, 1).unsqueeze(-1).flatten(2).any(2) for d in range(1, keep.dim())]
    if wrong := (_outer(lines) != keep).flatten(1).any(1).nonzero().flatten().tolist():
        raise ValueError(f"{op}: each mask must be a rectangle, but mask {wrong[0]} is not")
    sequences = list(padded.unbind())
    for d, line in zip(dims, lines, strict=True):
        kept = line.nonzero()[:, 1].to(padded.device).split(line.sum(1).tolist())
        sequences = [s.index_select(d - 1, own) for s, own in zip(sequences, kept, strict=True)]
    return _C.join(op, sequences, [d - 1 for d in dims])
