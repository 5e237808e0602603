"""Takes the padding out of a call's arguments, and puts it back into the outputs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.utils.generic import ModelOutput

from ..._tensor.internals import tree_flatten, tree_map_only
from ..._tensor.size import RaggedSize
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import host_lengths
from .caches import layers_of
from .padded import PaddedCall
from .streams import Stream


class Packing:
    def __init__(self, call: PaddedCall, prefixes: list[str], gives_columns: bool) -> None:
        """It packs the streams with these prefixes."""
        self.call, self.inputs = call, [call.streams[prefix] for prefix in prefixes]
        self.streams = list(self.inputs)  # and later, those of the outputs too
        self.given = call.given | {
            name: stream.remove(call.given[name])
            for name, stream in call.per_position.items()
            if stream in self.inputs
        }
        if gives_columns:
            stream = call.streams[""]
            columns = torch.arange(stream.width, device=stream.mask.device)
            self.given["position_ids"] = stream.remove(columns[None])

    def padded(self, output: Any, replace_cache: Callable[[Cache], Cache] | None) -> Any:
        """The packed call's output in the shapes of the padded call."""
        for name in output.keys() if isinstance(output, ModelOutput) else ():
            if "router" in name:
                output[name] = tree_map_only(Tensor, self._router_rows, output[name])
            elif name == "logits" and type(self.call.model).__name__.endswith("ForCTC"):
                output[name] = self._with_blanks(output[name])
        output = tree_map_only(JaggedTensor, self._tensor, output)
        if replace_cache is not None:
            return tree_map_only(Cache, replace_cache, output)
        caches = [x for x in tree_flatten(output)[0] if isinstance(x, Cache)]
        for layer in {id(layer): layer for cache in caches for layer in layers_of(cache)}.values():
            self._layer(layer)
        if not self.call.caches:
            return output
        # The backbone has filled a copy. The caller's is filled only now that nothing can fail.
        theirs, *others = self.call.caches.values()
        if others or len(caches) != 1 or type(caches[0]) is not type(theirs):
            raise NotImplementedError("it does not return the cache that it is given")
        vars(theirs).update(vars(caches[0]))
        return tree_map_only(Cache, lambda _: theirs, output)

    def _stream_with(self, lengths: list[int]) -> Stream:
        for stream in self.streams:
            if stream.lengths == lengths:
                return stream
        first, *others = self.inputs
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
        found = [stream for stream in self.inputs if sum(stream.lengths) == len(x)]
        return found[0].spread(x) if found else x

    def _layer(self, layer: Any) -> None:
        fields = vars(layer)
        if isinstance(count := fields.get("cumulative_length_linear"), Tensor):
            layer.cumulative_length_linear = torch.full_like(count, self.streams[0].width)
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
