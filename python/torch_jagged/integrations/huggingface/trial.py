"""Shows whether a model mixes its padding into its results, which nothing but a run can tell."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache

from ..._scope.call import NeedsLoop
from ..._tensor.records import contents_of
from ..._tensor.warnings import cause_of
from .context import Setting
from .twin import WithoutChance, twin_of

_FINE, _COARSE = 3e-4, 5e-2
_FEW = 16

Leaves = dict[str, Any]


class Differs(Exception):
    """Without its padding, the model gives another result."""


class CacheDiffers(Differs):
    """Only its cache is another."""


def described(error: Exception) -> str:
    return str(error) if isinstance(error, Differs | NeedsLoop) else cause_of(error)


def in_cache(path: str) -> bool:
    return ".cache." in path


def leaves(value: Any, path: str = "output") -> Iterator[tuple[str, Any]]:
    """The tensors and numbers in an output, each with its path."""
    if isinstance(value, Tensor | int | float):
        yield path, value
        return
    # Copying a late cache computes it.
    fields = contents_of(copy.copy(value) if isinstance(value, Cache) else value) or {}
    if getattr(value, "is_sliding", False) is True and isinstance(fields.get("keys"), Tensor):
        # It keeps only the last columns. This puts them back in their places.
        dropped = max(value.get_seq_length() - fields["keys"].size(-2), 0)
        fields |= {name: F.pad(fields[name], (0, 0, dropped, 0)) for name in ("keys", "values")}
    for name, field in fields.items():
        yield from leaves(field, f"{path}.{name}")


def _tolerance(model: nn.Module) -> float:
    """The share of a row's norm by which two right results may differ."""
    tensors = [*model.parameters(), *model.buffers()]
    device = tensors[0].device.type if tensors else "cpu"
    is_coarse = (
        any(x.dtype.itemsize < 4 and x.dtype != torch.bool and x.dim() > 1 for x in tensors)
        or torch.is_autocast_enabled(device)
        or (device == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32")
    )
    return _COARSE if is_coarse else _FINE


def at_marked(x: Tensor, masks: list[Tensor]) -> Tensor:
    """Zeros wherever a dim may run over the positions that a mask leaves out."""
    for mask in masks:
        if x.dim() > 1 and len(x) == mask.numel():
            x = x.unflatten(0, mask.shape)
        for dim in range(1, x.dim()):
            if (len(x), x.size(dim)) == mask.shape:
                shape = [size if d in (0, dim) else 1 for d, size in enumerate(x.shape)]
                x = x.masked_fill(~mask.to(x.device).view(shape), 0)
                break
    return x


def _is_close(got: Tensor, want: Tensor, share: float) -> bool:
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


class Trial:
    """Each of its functions gets a twin of the model, and gives that twin's output."""

    def __init__(self, model: nn.Module, padded: Callable[[Any], Any]) -> None:
        self.twin, self.keeps_autocast, self.chance = twin_of(model), False, WithoutChance()
        self.devices = {p.device.type for p in model.parameters()} - {"meta"}
        try:
            self.want = self.run(padded)
        except RuntimeError:  # The weights or the inputs may be of mixed types.
            if not any(map(torch.is_autocast_enabled, self.devices)):
                raise
            self.keeps_autocast = True
            self.want = self.run(padded)

    def run(self, function: Callable[[Any], Any]) -> Leaves:
        with contextlib.ExitStack() as stack:
            for context in (torch.no_grad(), Setting(is_trial=True), self.chance):
                stack.enter_context(context)
            for device in () if self.keeps_autocast else self.devices:
                stack.enter_context(torch.autocast(device, enabled=False))
            self.share = _tolerance(self.twin)
            return dict(leaves(function(self.twin)))

    @property
    def is_telling(self) -> bool:
        """Not if a result is NaN, as a loss is with no labels, or comes from weights of zero."""
        results = [
            x
            for path, x in self.want.items()
            if isinstance(x, Tensor) and x.is_floating_point() and not in_cache(path)
        ]
        return not any(x.isnan().any() or (x.numel() > 1 and not x.any()) for x in results)

    def expect_same(self, got: Leaves, compared: Callable[[str, Tensor], Tensor]) -> None:
        """`compared` gets each tensor with its path, and blanks what may differ."""
        for path in sorted(got.keys() | self.want.keys(), key=in_cache):
            error = CacheDiffers if in_cache(path) else Differs
            if (path in got) != (path in self.want):
                raise error(
                    f"without padding, its {path} {'appears' if path in got else 'is lost'}"
                )
            theirs = self.want[path]
            ours = got[path]
            if isinstance(ours, Tensor) and isinstance(theirs, Tensor):
                is_same = (
                    not ours.is_nested
                    and (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
                    and _is_close(compared(path, ours), compared(path, theirs), self.share)
                )
            else:
                is_same = type(ours) is type(theirs) and ours == theirs
            if not is_same:
                raise error(f"its {path} depends on the padding")
