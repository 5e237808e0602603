"""Takes the padding out of a call's arguments, and puts it back into the outputs."""

import copy
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.generic import ModelOutput

from ..._tensor.internals import tree_map_only
from ..._tensor.size import RaggedSize
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import host_lengths
from .caches import layers_of
from .padded import PaddedCall
from .streams import Stream


class Route(Enum):
    """How a padded call skips its padding."""

    WHOLE = auto()
    BY_COLUMN = auto()  # The same, for a model that numbers the columns and not the real tokens.
    BACKBONE = auto()  # The head runs padded, and the models inside it pack their own calls.


def routes_for(call: PaddedCall, has_head: bool) -> list[Route]:
    inner = [Route.BACKBONE] if has_head else []
    if call.needs_columns:
        return inner
    stream = call.streams.get("")
    is_open = "position_ids" in call.parameters and "position_ids" not in call.given
    by_column = [Route.BY_COLUMN] if is_open and stream and any(stream.starts) else []
    return [*by_column, Route.WHOLE, *inner]


class Packing:
    def __init__(self, call: PaddedCall, route: Route) -> None:
        self.call = call
        self.streams = list(call.streams.values())  # and later, those of the outputs too
        self.given: dict[str, Any] = call.given | copy.deepcopy(call.caches)
        for name, stream in call.per_position.items():
            self.given[name] = stream.remove(self.given[name])
        if route is Route.BY_COLUMN:
            stream = call.streams[""]
            columns = torch.arange(stream.width, device=stream.mask.device)
            self.given["position_ids"] = stream.remove(columns[None])

    def padded(self, output: Any) -> Any:
        """The packed call's output in the shapes of the padded call."""
        ours = {name: self.given[name] for name in self.call.caches}
        for name in output.keys() if isinstance(output, ModelOutput) else ():
            if "router" in name:
                output[name] = tree_map_only(Tensor, self._router_rows, output[name])
            elif name == "logits" and type(self.call.model).__name__.endswith("ForCTC"):
                output[name] = self._with_blanks(output[name])
        done: set[int] = set()
        output, _ = tree_map_only(
            (JaggedTensor, Cache),
            lambda x: self._cache(x, done) if isinstance(x, Cache) else self._tensor(x),
            (output, ours),
        )
        # The caller's caches were empty, and are filled only now that nothing can fail.
        theirs = {id(ours[name]): cache for name, cache in self.call.caches.items()}
        for name, cache in self.call.caches.items():
            vars(cache).update(vars(ours[name]))
        return tree_map_only(Cache, lambda cache: theirs.get(id(cache), cache), output)

    def _stream_with(self, lengths: list[int]) -> Stream:
        for stream in self.streams:
            if stream.lengths == lengths:
                return stream
        first, *others = self.call.streams.values()
        shortened = None if others else first.shortened(lengths)
        if shortened is None:
            raise NotImplementedError("an output has other lengths than the inputs")
        self.streams.append(shortened)
        return shortened

    def _tensor(self, x: Tensor) -> Tensor:
        # With one number for each position, it holds scores of which the best is wanted.
        are_scores = x.dim() == 2 and x.is_floating_point()
        stream = self._stream_with(host_lengths(x).tolist())
        return stream.restore(x, torch.finfo(x.dtype).min if are_scores else 0)

    def _with_blanks(self, logits: Tensor) -> Tensor:
        """A CTC decoder reads every frame, and drops those where the blank wins."""
        blank = logits.new_full(logits.shape[-1:], torch.finfo(logits.dtype).min)
        blank[self.call.model.config.pad_token_id] = 0
        return self._stream_with(host_lengths(logits).tolist()).restore(logits, blank)

    def _router_rows(self, x: Tensor) -> Tensor:
        if x.is_nested or x.dim() != 2:
            return x
        found = [stream for stream in self.call.streams.values() if sum(stream.lengths) == len(x)]
        return found[0].spread(x) if found else x

    def _cache(self, cache: Cache, done: set[int]) -> Cache:
        for layer in layers_of(cache):
            if id(layer) not in done:
                done.add(id(layer))
                self._layer(layer)
        return cache

    def _layer(self, layer: Any) -> None:
        fields = vars(layer)
        seen, window = fields.get("cumulative_length"), fields.get("sliding_window")
        if isinstance(seen, RaggedSize):
            stream = self._stream_with(seen.each())
            layer.cumulative_length = stream.width
            if window is not None:  # It keeps only the last columns.
                tails = stream.tails(window - 1)
                layer.keys, layer.values = (
                    tails.restore(x)[:, :, 1 - window :] for x in (layer.keys, layer.values)
                )
        fields.update(tree_map_only(JaggedTensor, self._tensor, dict(fields)))
