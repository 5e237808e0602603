"""Compares the output of a packed call with the model's own."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..._tensor.records import contents_of
from .ladder import Differs
from .streams import Stream

_FINE, _COARSE = 3e-4, 5e-2
_FEW = 16


def tolerance(model: nn.Module) -> float:
    """The share of a row's norm by which two right ways may differ."""
    tensors = [*model.parameters(), *model.buffers()]
    device = tensors[0].device.type if tensors else "cpu"
    is_coarse = (
        any(x.dtype.itemsize < 4 and x.dtype != torch.bool and x.dim() > 1 for x in tensors)
        or torch.is_autocast_enabled(device)
        or (device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    )
    return _COARSE if is_coarse else _FINE


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in an output, each with its path."""
    if isinstance(value, Tensor | int | float):
        yield path, value
        return
    fields = contents_of(value) or {}
    if getattr(value, "is_sliding", False) is True and isinstance(fields.get("keys"), Tensor):
        # It keeps only the last columns. This puts them back in their places.
        dropped = max(value.get_seq_length() - fields["keys"].size(-2), 0)
        fields |= {name: F.pad(fields[name], (0, 0, dropped, 0)) for name in ("keys", "values")}
    for name, field in fields.items():
        yield from leaves(field, f"{path}.{name}")


def _at_real_tokens(x: Tensor, streams: list[Stream]) -> Tensor:
    """Zeros wherever a dim may run over padding. A dim that only looks so weakens the check."""
    for stream in streams:
        if x.dim() > 0 and len(x) == stream.mask.numel():
            x = x.unflatten(0, stream.mask.shape)
        for dim in range(1, x.dim()):
            if (len(x), x.size(dim)) == stream.mask.shape:
                shape = [size if d in (0, dim) else 1 for d, size in enumerate(x.shape)]
                x = x.masked_fill(~stream.mask.to(x.device).view(shape), 0)
    return x


def is_close(got: Tensor, want: Tensor, share: float) -> bool:
    if not want.is_floating_point() or want.numel() == 0:
        return torch.equal(got, want)
    is_scalar = want.dim() == 0
    got, want = (x.float().reshape(len(x) if x.dim() > 1 else 1, -1) for x in (got, want))
    # Models mark what cannot occur with an infinity or with the least number.
    is_usual = want.abs() < 1e4
    if not torch.allclose(got[~is_usual], want[~is_usual], rtol=share, equal_nan=True):
        return False
    errors, sizes = (x.masked_fill(~is_usual, 0).norm(dim=1) for x in (got - want, want))
    if share == _COARSE and want.size(1) <= _FEW:
        # A few logits may all lie near zero by chance. A loss averages its errors out.
        sizes, share = sizes.clamp(min=1), share / 4 if is_scalar else share
    return bool((errors <= share * sizes + 1e-6).all())


def _floats(output: dict[str, Any]) -> list[Tensor]:
    return [x for x in output.values() if isinstance(x, Tensor) and x.is_floating_point()]


def has_nan(output: dict[str, Any]) -> bool:
    return any(x.isnan().any() for x in _floats(output))


def is_telling(output: dict[str, Any]) -> bool:
    """Not if it is NaN, or the same for any input, as from a head whose weights are still zero."""
    is_flat = (
        len(x) > 1 and bool((x == x[0]).all()) if x.dim() else False for x in _floats(output)
    )
    return not has_nan(output) and not any(is_flat)


def expect_same(
    got: dict[str, Any], want: dict[str, Any], share: float, streams: list[Stream], of: str
) -> None:
    for path in got.keys() ^ want.keys():
        raise Differs(f"{path} would {'appear' if path in got else 'be missing'} without padding")
    for path, theirs in want.items():
        ours = got[path]
        if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
            is_same = (
                not ours.is_nested
                and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                and is_close(
                    _at_real_tokens(ours, streams), _at_real_tokens(theirs, streams), share
                )
            )
        else:
            is_same = type(ours) is type(theirs) and ours == theirs
        if not is_same:
            raise Differs(f"packed, its {path} differs from that of {of}")
