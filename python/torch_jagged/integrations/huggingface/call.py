"""The arguments of one call of a model, by name, and which of them have a row for each token."""

import copy
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..._tensor.internals import tree_map_only
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import host_lengths
from .context import Inside
from .limits import sides_of
from .streams import Stream, holds_keys_and_values, without_caches

IGNORED_LABEL = -100
MASK = "attention_mask"
# The arguments that may hold each stream's tokens, by the prefix that the stream's names have.
TOKENS = {
    "": ("input_ids", "inputs_embeds"),
    "decoder_": ("decoder_input_ids", "decoder_inputs_embeds"),
    "encoder_": ("encoder_hidden_states",),
}


def tokens_of(given: dict[str, Any], prefix: str) -> Any:
    for name in TOKENS[prefix]:
        if isinstance(given.get(name), Tensor):
            return given[name]
    return None


def ones_for(tokens: Tensor, dtype: torch.dtype) -> Tensor:
    """A mask for ids or embeddings."""
    return torch.ones_like(tokens if tokens.dim() == 2 else tokens[..., 0], dtype=dtype)


def extremes_of(lengths: list[int], width: int) -> list[float]:
    """How long the batch is, and how much of its shortest row is padding."""
    shortest = min(filter(None, lengths), default=1)
    return [width, min(width / shortest - 1, 4)]


def sample_of(measures: list[list[int]], rows: list[int]) -> list[int]:
    """The rows that are least and greatest by each measure."""
    return sorted({end(rows, key=by.__getitem__) for by in measures for end in (min, max)})


def filling(model: PreTrainedModel, name: str) -> int:
    """What an argument of this name is padded with."""
    if name.endswith("input_ids"):
        token = getattr(model.config.get_text_config(), "pad_token_id", None)
        return token if isinstance(token, int) and token >= 0 else 0
    return IGNORED_LABEL if name.endswith("labels") else 0


class Call:
    def __init__(
        self,
        model: PreTrainedModel,
        own: Callable[..., Any],
        parameters: list[str],
        given: dict[str, Any],
    ) -> None:
        self.model, self.own, self.parameters, self.given = model, own, parameters, given

    def with_arguments(self, given: dict[str, Any]) -> Any:
        return type(self)(self.model, self.own, self.parameters, given)

    @property
    def batch(self) -> int:
        raise NotImplementedError

    def prefix_of(self, name: str) -> str:
        """The stream to which an argument would belong."""
        if name.endswith("labels") and self.model.config.is_encoder_decoder:
            return "decoder_"
        return next(prefix for prefix in reversed(TOKENS) if name.startswith(prefix))

    def implies_mask(self, prefix: str) -> bool:
        """Whether jagged tokens get a mask of ones, which keeps a model from guessing one.

        Positions that come without a mask may mark several documents in a sequence.
        """
        return (
            isinstance(tokens_of(self.given, prefix), JaggedTensor)
            and prefix + MASK in self.parameters
            and prefix + MASK not in self.given
            and prefix + "position_ids" not in self.given
        )

    def run_as_it_is(self) -> Any:
        with Inside():
            return self.own(**self.given)

    def rows(self, rows: list[int]) -> Any:
        """The call on some of its rows. It shares nothing that the model could fill."""

        def select(x: Any) -> Any:
            if isinstance(x, Cache):
                return copy.deepcopy(x)
            return x[rows] if x.is_nested or (x.dim() > 0 and len(x) == self.batch) else x

        return self.with_arguments(tree_map_only((Tensor, Cache), select, self.given))

    def _kinds(self) -> Hashable:
        def kind(value: Any) -> Any:
            if isinstance(value, Tensor):
                return value.dim(), value.dtype, value.is_nested
            return value if isinstance(value, bool | str) else type(value)

        return frozenset((name, kind(value)) for name, value in self.given.items())


class PaddedCall(Call):
    @functools.cached_property
    def streams(self) -> dict[str, Stream]:
        """Those that have padding, by prefix."""
        found = {}
        for prefix in TOKENS:
            mask, tokens = self.given.get(prefix + MASK), tokens_of(self.given, prefix)
            if tokens is None or type(mask) is not Tensor or mask.dim() < 2 or mask.is_meta:
                continue
            if mask.shape == (tokens.shape[:-1] if tokens.is_floating_point() else tokens.shape):
                found[prefix] = Stream(mask.flatten(0, -2).ne(0))
        return {prefix: stream for prefix, stream in found.items() if stream.has_padding}

    @functools.cached_property
    def per_token(self) -> dict[str, Stream]:
        """The arguments that have a row for each token of a padded stream."""
        found = {}
        for name, value in self.given.items():
            stream = self.streams.get(self.prefix_of(name))
            if stream and isinstance(value, Tensor) and value.dim() > 1:
                is_shared = len(value) == 1 and name.endswith("_ids")
                if value.size(1) == stream.width and (is_shared or len(value) == self.batch):
                    found[name] = stream
        return found

    @property
    def batch(self) -> int:
        return len(self.given[next(iter(self.streams)) + MASK])

    @property
    def needs_columns(self) -> bool:
        """Whether only the backbone can be packed: the head has choices, or counts columns."""
        keep = self.given.get("logits_to_keep", 0)
        has_choices = any(len(stream.lengths) != self.batch for stream in self.streams.values())
        return has_choices or isinstance(keep, Tensor) or keep > 0

    @property
    def caches(self) -> dict[str, Cache]:
        return {name: value for name, value in self.given.items() if isinstance(value, Cache)}

    def obstacle(self) -> str | None:
        """Why these values need the padding, whatever the model."""
        streams = list(self.streams.values())
        for prefix, stream in self.streams.items():
            if stream.has_gaps or (self.given[prefix + MASK].flatten(0, -2) != stream.mask).any():
                return f"a row of {prefix}{MASK} is not one run of ones"
            if any(
                other.lengths == stream.lengths and not torch.equal(other.mask, stream.mask)
                for other in streams
            ):
                return "two of its masks have the same lengths, but other padding"
        keep = self.given.get("logits_to_keep", 0)
        if "" in self.streams and (isinstance(keep, Tensor) or keep > 0):
            kept = self.streams[""].mask[
                :, keep if isinstance(keep, Tensor) else slice(-keep, None)
            ]
            if not kept.any(1).all():
                return "logits_to_keep leaves only padding in a row"
            if any(name.endswith("labels") for name in self.given):
                return "it has both labels and logits_to_keep"
        for name, stream in self.per_token.items():
            if name.endswith("labels"):
                # A decoder would predict the first real token from the padding before it.
                scored = stream.mask.clone()
                if name != "shift_labels":
                    scored[:, 1:] &= stream.mask[:, :-1]
                labels = self.given[name]
                if (labels[~scored.to(labels.device)] != IGNORED_LABEL).any():
                    return f"the loss reads the padding: {name} there are not {IGNORED_LABEL}"
        for cache in self.caches.values():
            if cache.is_compileable and not all(cache.is_linear):
                return "its cache is static"
            if holds_keys_and_values(cache) and cache.get_seq_length() > 0:
                return "its cache is not empty"
        return None

    def key(self) -> Hashable:
        shapes = tuple(
            (
                prefix,
                any(stream.starts),
                any(
                    a + n < stream.width for a, n in zip(stream.starts, stream.lengths, strict=True)
                ),
                len(set(stream.lengths)) > 1,
                sides_of(
                    self.model.config, (min(stream.lengths), max(stream.lengths), stream.width)
                ),
                self._padding_token(prefix),
            )
            for prefix, stream in self.streams.items()
        )
        return self._kinds(), frozenset(self.per_token), shapes

    def _padding_token(self, prefix: str) -> int | None:
        """Some models find the padding by its token. None stands for several, or for embeddings."""
        ids = self.given.get(prefix + "input_ids")
        if ids is None:
            return None
        low, high = ids.flatten(0, -2)[~self.streams[prefix].mask.to(ids.device)].aminmax()
        return int(low) if low == high else None

    def extremes(self) -> list[float]:
        return [n for s in self.streams.values() for n in extremes_of(s.lengths, s.width)]

    def sample(self) -> list[int]:
        streams = self.streams.values()
        count = len(next(iter(streams)).lengths)
        measures = [by for s in streams for by in (s.lengths, s.starts) if any(by)]
        return sorted(
            {row * self.batch // count for row in sample_of(measures, list(range(count)))}
        )


class JaggedCall(Call):
    @functools.cached_property
    def lengths(self) -> dict[str, list[int]]:
        """Of each jagged argument."""
        return {
            name: host_lengths(value).tolist()
            for name, value in self.given.items()
            if isinstance(value, JaggedTensor)
        }

    @property
    def batch(self) -> int:
        return len(next(iter(self.lengths.values())))

    def key(self) -> Hashable:
        shapes = frozenset(
            (
                name,
                len(set(lengths) - {0}) > 1,
                any(lengths),
                sides_of(self.model.config, (min(lengths, default=0), max(lengths, default=0))),
            )
            for name, lengths in self.lengths.items()
        )
        return self._kinds(), shapes

    def extremes(self) -> list[float]:
        by_name = sorted(self.lengths.items())
        return [n for _, lengths in by_name for n in extremes_of(lengths, max(lengths, default=0))]

    def sample(self) -> list[int]:
        """No dense model takes an empty sequence, so those are left out."""
        measures = list(self.lengths.values())
        rows = [row for row in range(self.batch) if all(by[row] for by in measures)]
        return sample_of(measures, rows) if rows else []

    def with_masks(self) -> "JaggedCall":
        masks = {}
        for prefix in filter(self.implies_mask, TOKENS):
            masks[prefix + MASK] = ones_for(tokens_of(self.given, prefix), torch.long)
        return JaggedCall(self.model, self.own, self.parameters, self.given | masks)

    def alone(self, row: int) -> Any:
        """The model's own output for one sequence, as a dense batch of one."""
        one = self.rows([row]).with_masks()
        dense = tree_map_only(JaggedTensor, lambda x: x[0][None], one.given)
        return without_caches(self.with_arguments(dense).run_as_it_is())
