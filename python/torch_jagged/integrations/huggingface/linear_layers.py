"""Lets the linear layers of a model that must run padded take the real rows alone.

The two hooks stay on a layer until `restore`, and act only for the thread that has set them going.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..._scope.modules import hook_last, may_be_replayed, modules_in, unhook
from .context import Setting, current
from .conventions import TOKENS, first_of, prefix_of
from .padded import PaddedCall
from .streams import Stream


def linear_layers_in(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in modules_in(model) if type(layer) in (nn.Linear, Conv1D)]


def _masks_of(call: PaddedCall) -> list[Tensor]:
    """The positions that are computed, for each stream with or without padding."""
    masks = []
    for prefix, names in TOKENS.items():
        tokens, stream = first_of(call.given, names), call.streams.get(prefix)
        if tokens is None and prefix and prefix == prefix_of(call.model, "labels"):
            tokens = call.given.get("labels")
        if stream is not None:
            masks.append(stream.mask)
        elif tokens is not None:
            masks.append(tokens.new_ones(tokens.shape[:2], dtype=torch.bool))
    return masks


class RealRows(Setting):
    """While it lasts, the layers that are not among `others` skip the padding of this call.

    `others` holds places in `linear_layers_in(model)`. A layer joins it once it gets something
    other than tokens, so that a later call cannot take that for tokens by a chance of sizes.
    """

    def __init__(self, call: PaddedCall, others: set[int]) -> None:
        super().__init__(is_inside=True, real_rows=self)
        layers = linear_layers_in(call.model)
        self.places = {id(layer): i for i, layer in enumerate(layers) if i not in others}
        self.masks, self.others = _masks_of(call), others
        self.streams: dict[tuple[int, int], Stream | None] = {}
        self.packed: dict[int, Stream] = {}
        if not self.places or all(mask.all() for mask in self.masks):
            raise NotImplementedError("it has no linear layers that take its tokens")
        for layer in layers:
            if id(layer) in self.places:
                hook_last(layer, before, after)

    def stream_for(self, first: int, second: int) -> Stream | None:
        """For an input with these first sizes, unless they cannot be the batch and its tokens.

        A model may take the batch second, and may add padding of its own on the right. Where
        several readings fit, a row is computed if any of them needs it.
        """
        if (first, second) not in self.streams:
            readings = [
                F.pad(mask, (0, width - mask.size(1))).transpose(0, place)
                for mask in self.masks
                for place, (batch, width) in enumerate(((first, second), (second, first)))
                if batch == len(mask) and width >= mask.size(1)
            ]
            self.streams[first, second] = Stream(torch.stack(readings).any(0)) if readings else None
        return self.streams[first, second]


def before(layer: nn.Module, args: tuple[Any, ...]) -> Tensor | None:
    rows: RealRows | None = current.real_rows
    # A checkpoint's second run comes after the call.
    if rows is None or id(layer) not in rows.places or len(args) != 1 or may_be_replayed():
        return None
    stream = rows.stream_for(*args[0].shape[:2]) if args[0].dim() == 3 else None
    if stream is None:
        rows.others.add(rows.places.pop(id(layer)))
    elif stream.has_padding:
        rows.packed[id(layer)] = stream
        return stream.remove(args[0])
    return None


def after(layer: nn.Module, _: object, output: Tensor) -> Tensor | None:
    rows: RealRows | None = current.real_rows
    if rows is None or id(layer) not in rows.packed:
        return None
    return rows.packed.pop(id(layer)).restore(output)


def remove_hooks(model: nn.Module) -> None:
    for layer in linear_layers_in(model):
        unhook(layer, before, after)
