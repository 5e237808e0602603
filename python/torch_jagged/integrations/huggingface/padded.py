"""A padded call of a model: where its padding is, and which calls are of its kind."""

import copy
import functools
import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel

from ..._scope.modules import modules_in
from ..._tensor.internals import tree_map_only
from .caches import layers_of
from .conventions import (
    IGNORED_LABEL,
    IMPLEMENTATION,
    MASK,
    SOUND,
    TOKENS,
    first_of,
    is_causal,
    padding_tokens,
    prefix_of,
)
from .limits import sides_of
from .streams import Images, Stream

PIXEL_MASK = "pixel_mask"
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# Settings that change which code a model runs.
_SETTINGS = (
    IMPLEMENTATION,
    "_experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "use_cache",
    "is_causal",
)


def state_of(model: PreTrainedModel) -> Hashable:
    """Changes when the model may behave otherwise, as after PEFT or quantisation."""
    modules = tuple((type(module), module.training) for module in modules_in(model))
    weight = next(model.parameters(), torch.empty(0))
    return (
        hash(modules),
        weight.dtype,
        weight.device,
        torch.is_autocast_enabled("cpu" if weight.is_meta else weight.device.type),
        model.training and model.is_gradient_checkpointing,
        *(repr(getattr(model.config, name, None)) for name in _SETTINGS),
    )


def _kind_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.dim(), value.dtype
    return value if isinstance(value, bool | str) else type(value)


def _is_plain(mask: Any) -> bool:
    return type(mask) is Tensor and mask.dim() > 1 and mask.numel() > 0 and not mask.is_meta


class PaddedCall:
    def __init__(
        self, model: PreTrainedModel, parameters: list[str], given: dict[str, Any]
    ) -> None:
        self.model, self.parameters, self.given = model, parameters, given
        self.masked: dict[str, Tensor] = {}  # by prefix, the streams' positions that are masked
        self.streams: dict[str, Stream] = {}  # by prefix, those that have padding
        self.has_padding = False  # even if a shifted loss needs all of it
        for prefix, names in TOKENS.items():
            mask: Any = given.get(prefix + MASK)
            tokens = first_of(given, names if prefix else names + SOUND)
            if tokens is not None and _is_plain(mask) and self._is_mask_of(mask, tokens):
                self._add_stream(prefix, mask.flatten(0, -2) == 0)
        mask, images = given.get(PIXEL_MASK), first_of(given, ("pixel_values",))
        is_canvas = isinstance(images, Tensor) and images.dim() == 4 and _is_plain(mask)
        if is_canvas and mask.shape == images[:, 0].shape and not mask.all():
            self.masked["pixel_"], self.streams["pixel_"] = mask.flatten(1) == 0, Images(mask != 0)
        self.streams = {prefix: s for prefix, s in self.streams.items() if s.has_padding}

    @staticmethod
    def _is_mask_of(mask: Tensor, tokens: Tensor) -> bool:
        has_features = tokens.is_floating_point() and tokens.shape[:-1] == mask.shape
        return has_features or tokens.shape == mask.shape

    def _add_stream(self, prefix: str, masked: Tensor) -> None:
        if not masked.any():
            return
        self.masked[prefix], needed = masked, ~masked
        ids, tokens = self.given.get(prefix + "input_ids"), padding_tokens(self.model)
        if ids is not None and tokens is not None:
            others = torch.isin(ids.flatten(0, -2), ids.new_tensor(tokens), invert=True)
            needed = needed | others.to(needed.device)
        has_begun, will_go_on = needed.cumsum(1) > 0, needed.flip(1).cumsum(1).flip(1) > 0
        kept = has_begun & will_go_on
        self.has_padding = self.has_padding or not kept.all()
        if not has_begun[:, 0].all() and self.shifts(prefix):
            kept[:, :-1] |= kept[:, 1:].clone()  # A shifted loss reads the position before.
        if not prefix and first_of(self.given, SOUND) is not None:
            kept[kept.sum(1).argmax()] = True  # See Stream.shortened.
        self.streams[prefix] = Stream(kept)

    def shifts(self, prefix: str) -> bool:
        """Whether each position of this stream predicts the next token."""
        return prefix == "decoder_" or (not prefix and is_causal(self.model, self.parameters))

    @functools.cached_property
    def per_position(self) -> dict[str, Stream]:
        """The arguments that have a row for each position of a stream."""
        found = {}
        for name, value in self.given.items():
            prefix = "pixel_" if name.startswith("pixel_") else prefix_of(self.model, name)
            stream = self.streams.get(prefix)
            if stream and isinstance(value, Tensor) and value.dim() and stream.fits(name, value):
                found[name] = stream
        return found

    def _mask_of(self, prefix: str) -> Tensor:
        mask: Tensor = self.given[PIXEL_MASK if prefix == "pixel_" else prefix + MASK]
        return mask

    @property
    def batch(self) -> int:
        return len(self._mask_of(next(iter(self.streams))))

    @property
    def kept_columns(self) -> Tensor | slice | None:
        keep = self.given.get("logits_to_keep", 0)
        return keep if isinstance(keep, Tensor) else slice(-keep, None) if keep else None

    @property
    def needs_columns(self) -> bool:
        """Whether only the backbone can be packed: the head has choices, or counts columns."""
        has_choices = any(len(stream.lengths) != self.batch for stream in self.streams.values())
        return has_choices or self.kept_columns is not None

    @property
    def has_pair_mask(self) -> bool:
        mask, tokens = self.given.get(MASK), first_of(self.given, TOKENS[""])
        has_more_dims = isinstance(mask, Tensor) and mask.dim() > 2 and not self.caches
        return has_more_dims and getattr(mask, "shape", ()) != getattr(tokens, "shape", ())

    @property
    def caches(self) -> dict[str, Cache]:
        return {name: value for name, value in self.given.items() if isinstance(value, Cache)}

    @property
    def continues(self) -> bool:
        """Whether earlier calls have filled its cache."""
        return any(
            isinstance(x, Tensor) and x.dim() > 1 and x.numel() > 0
            for cache in self.caches.values()
            if not cache.is_compileable or all(cache.is_linear)
            for layer in layers_of(cache)
            for field in vars(layer).values()
            for x in (field.values() if isinstance(field, dict) else [field])
        )

    def obstacle(self) -> str | None:
        """Why these values need the padding, whatever the model's code."""
        if not self.streams:
            return "none of its masked positions is padding, which holds the pad or end token"
        if any(isinstance(m, _BATCH_NORMS) and m.training for m in modules_in(self.model)):
            return "batch norm counts the padding"
        if any(c.is_compileable and not all(c.is_linear) for c in self.caches.values()):
            return "its cache is static"
        if self.continues:
            return "its cache is not empty"
        return self._obstacle_in_masks() or self._obstacle_in_labels()

    @property
    def may_differentiate_hidden_states(self) -> bool:
        """Their padded copies would not lie on the way to the loss.

        In training, the answer must not depend on the grad mode, or the dropout would.
        """
        name = "output_hidden_states"
        inputs = (x for x in self.given.values() if isinstance(x, Tensor))
        sources = itertools.chain(inputs, self.model.parameters())
        return bool(self.given.get(name, getattr(self.model.config, name, False))) and (
            self.model.training
            or (torch.is_grad_enabled() and any(x.requires_grad for x in sources))
        )

    def _obstacle_in_masks(self) -> str | None:
        streams = list(self.streams.values())
        for prefix, stream in self.streams.items():
            if self.masked[prefix].all(1).any():
                return "a row of its mask has only zeros"
            if any(
                other.lengths == stream.lengths and not torch.equal(other.mask, stream.mask)
                for other in streams
            ):
                return "two of its masks have the same lengths, but other padding"
        if "" in self.streams and self.kept_columns is not None:
            if not self.streams[""].mask[:, self.kept_columns].any(1).all():
                return "logits_to_keep leaves only padding in a row"
            if any(name.endswith("labels") for name in self.given):
                return "it has both labels and logits_to_keep"
        return None

    def _obstacle_in_labels(self) -> str | None:
        for name, stream in self.per_position.items():
            if name.endswith("labels"):
                scored = stream.mask.clone()
                if name != "shift_labels" and any(stream.starts) and self.shifts(""):
                    scored[:, 1:] &= stream.mask[:, :-1]
                labels = self.given[name]
                if (labels[~scored.to(labels.device)] != IGNORED_LABEL).any():
                    return f"the loss reads the padding: {name} there are not {IGNORED_LABEL}"
        return None

    def key(self) -> Hashable:
        """Calls with one key need one trial."""
        shapes = tuple(
            (
                prefix,
                any(stream.starts),
                any(stream.rests),
                4 * min(stream.lengths) <= 3 * stream.width,  # Little padding shows little.
                sides_of(
                    self.model.config, (min(stream.lengths), max(stream.lengths), stream.width)
                ),
                self._padding_token(prefix),
            )
            for prefix, stream in self.streams.items()
        )
        kinds = frozenset((name, _kind_of(value)) for name, value in self.given.items())
        limits = self.needs_columns, self.may_differentiate_hidden_states
        return kinds, frozenset(self.per_position), limits, shapes, state_of(self.model)

    def _padding_token(self, prefix: str) -> int | None:
        """Some models find the padding by its token. None stands for several, or for no tokens."""
        ids = self.given.get(prefix + "input_ids")
        if ids is None:
            return None
        low, high = ids.flatten(0, -2)[~self.streams[prefix].mask.to(ids.device)].aminmax()
        return int(low) if low == high else None

    def sample(self) -> list[int]:
        """The rows with the most padding on each side, and any that shows the outputs' width."""
        rows = set()
        for prefix, stream in self.streams.items():
            measures = [by for by in (stream.starts, stream.rests) if any(by)]
            if not prefix and first_of(self.given, SOUND) is not None:
                measures.append(stream.lengths)
            rows |= {by.index(max(by)) * self.batch // len(by) for by in measures}
        return sorted(rows)

    def rows(self, rows: list[int], model: PreTrainedModel) -> "PaddedCall":
        """The call of another model on some rows. It shares nothing that the model could fill."""

        def select(x: Any) -> Any:
            if isinstance(x, Cache):
                return copy.deepcopy(x)
            return x[rows] if x.dim() > 0 and len(x) == self.batch else x

        given = {
            # As the boxes of each image are.
            name: [value[row] for row in rows]
            if name == "labels" and isinstance(value, list)
            else tree_map_only((Tensor, Cache), select, value)
            for name, value in self.given.items()
        }
        return PaddedCall(model, self.parameters, given)
