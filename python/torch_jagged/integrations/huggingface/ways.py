"""The ways to run a call on less than its padded batch."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.pytorch_utils import Conv1D

from ..._scope.modules import may_be_replayed
from ..._tensor.internals import tree_flatten, tree_map_only, tree_unflatten
from .call import MASK, TOKENS, Call, JaggedCall, PaddedCall, filling, ones_for, tokens_of
from .check import is_close, tolerance
from .context import Inside
from .ladder import Differs, Way
from .streams import Stream, pad_output, stream_with, without_caches


class Whole(Way):
    """The model runs on jagged tensors from end to end."""

    def __init__(self, fuses: bool, numbers_columns: bool = False) -> None:
        # With `numbers_columns` it gives the model positions, and otherwise leaves them to it.
        self.fuses, self.numbers_columns = fuses, numbers_columns

    def arguments(self, call: Call) -> tuple[dict[str, Any], Inside]:
        given = self._without_padding(call) if isinstance(call, PaddedCall) else dict(call.given)
        full = []
        for prefix in TOKENS:
            name, tokens = prefix + MASK, tokens_of(given, prefix)
            if call.implies_mask(prefix) or (
                isinstance(call, PaddedCall) and prefix in call.streams
            ):
                usual = given[name].dtype if name in given else torch.long
                given[name] = ones_for(tokens, torch.bool if self.fuses else usual)
                full.append(given[name])
        if isinstance(call, JaggedCall) and "use_cache" in call.parameters:
            given["use_cache"] = False
        if isinstance(call, JaggedCall) and self.numbers_columns:
            tokens = tokens_of(given, "")
            positions = torch.arange(tokens.size(1), device=tokens.device)
            given["position_ids"] = positions.expand(tokens.size(0), -1)
        return given, Inside(self.fuses, tuple(full))

    def _without_padding(self, call: PaddedCall) -> dict[str, Any]:
        given: dict[str, Any] = call.given | copy.deepcopy(call.caches)
        for name, stream in call.per_token.items():
            given[name] = stream.remove(given[name])
        if self.numbers_columns:
            stream = call.streams[""]
            columns = torch.arange(stream.width, device=stream.mask.device)
            given["position_ids"] = stream.remove(columns[None])
        return given

    def finish(self, call: Call, given: dict[str, Any], output: Any) -> Any:
        if not isinstance(call, PaddedCall):
            return without_caches(output)
        caches = {name: given[name] for name in call.caches}
        output, _ = pad_output((output, caches), list(call.streams.values()))
        # The caller's caches were empty, and are filled only now that nothing can fail.
        theirs = {id(caches[name]): cache for name, cache in call.caches.items()}
        for name, cache in call.caches.items():
            vars(cache).update(vars(caches[name]))
        return tree_map_only(Cache, lambda cache: theirs.get(id(cache), cache), output)

    def run(self, call: Call) -> Any:
        given, inside = self.arguments(call)
        with inside:
            output = call.own(**given)
        return self.finish(call, given, output)


class Backbone(Way):
    """The model runs padded, and leaves it to the models inside to pack their own calls."""

    def run(self, call: PaddedCall) -> Any:
        return call.own(**call.given)


class Layers(Way):
    """The model runs padded, but each linear layer takes the real rows alone."""

    shortfall = "packs only its linear layers"

    def __init__(self) -> None:
        self.others: set[str] = set()  # layers whose rows are not tokens

    def run(self, call: PaddedCall) -> Any:
        with self.hooks(call), Inside():
            return call.own(**call.given)

    @contextlib.contextmanager
    def hooks(self, call: Call) -> Iterator[None]:
        layers = {
            name: layer
            for name, layer in call.model.named_modules()
            if type(layer) in (nn.Linear, Conv1D) and name not in self.others
        }
        if not layers:
            raise NotImplementedError("it has no plain linear layers")
        streams, thread = _streams_by_shape(call), threading.get_ident()
        packed: dict[nn.Module, Stream] = {}

        def remove(name: str, layer: nn.Module, args: tuple[Any, ...]) -> Any:
            # A checkpoint's second run will have no hooks.
            if threading.get_ident() != thread or len(args) != 1 or may_be_replayed():
                return None
            if args[0].dim() != 3 or args[0].shape[:2] not in streams:
                self.others.add(name)
            elif stream := streams[args[0].shape[:2]]:
                packed[layer] = stream
                return stream.remove(args[0])
            return None

        def restore(layer: nn.Module, _: object, output: Tensor) -> Any:
            is_ours = threading.get_ident() == thread and layer in packed
            return packed.pop(layer).restore(output) if is_ours else None

        with contextlib.ExitStack() as stack:
            for name, layer in layers.items():
                stack.enter_context(
                    layer.register_forward_pre_hook(functools.partial(remove, name))
                )
                stack.enter_context(layer.register_forward_hook(restore))
            yield


def _streams_by_shape(call: Call) -> dict[torch.Size, Stream | None]:
    """Streams of one shape cannot be told apart, so a row counts if it is real in any of them."""
    masks: dict[torch.Size, Tensor] = {}
    for prefix in TOKENS:
        tokens, mask = tokens_of(call.given, prefix), call.given.get(prefix + MASK)
        if tokens is None and prefix and prefix == call.prefix_of("labels"):
            tokens = call.given.get("labels")
        if tokens is not None:
            shape = tokens.shape[:2]
            real = tokens.new_ones(shape, dtype=torch.bool)
            if isinstance(mask, Tensor) and mask.shape == shape:
                real = mask != 0
            masks[shape] = real | masks.get(shape, real)
    return {shape: None if mask.all() else Stream(mask) for shape, mask in masks.items()}


class Padded(Way):
    """Jagged input is padded, and the padding is cut from the outputs."""

    def __init__(self, layers: Layers | None) -> None:
        self.layers = layers
        self.shortfall = "pads its input" + (", except in linear layers" if layers else "")
        self.token_dims: list[tuple[int, str] | None] = []  # each output's, and whose they are

    def learn(self, call: JaggedCall) -> None:
        """Finds the dims that grow with the padding. Each stream gets another amount of it."""
        narrow, wide = (tree_flatten(self._run(call, extra)[0])[0] for extra in (0, 1))
        names = list(self._streams(call, 0))
        self.token_dims = []
        for a, b in zip(narrow, wide, strict=True):
            if isinstance(a, Tensor) and a.dim() == 0 and not is_close(a, b, tolerance(call.model)):
                raise Differs("its loss would count the padding")
            sizes = zip(a.shape, b.shape, strict=True) if isinstance(a, Tensor) else ()
            grown = [(dim, names[m - n - 1]) for dim, (n, m) in enumerate(sizes) if m != n]
            if len(grown) > 1 or (grown and grown[0][0] == 0):
                raise NotImplementedError(f"an output of shape {tuple(a.shape)} cannot be packed")
            self.token_dims.append(grown[0] if grown else None)

    def run(self, call: JaggedCall) -> Any:
        output, streams = self._run(call, 0)
        leaves, structure = tree_flatten(output)
        for i, found in zip(range(len(leaves)), self.token_dims, strict=True):
            if found:
                dim, name = found
                leaves[i] = streams[name].remove(leaves[i].transpose(1, dim)).transpose(1, dim)
        return tree_unflatten(leaves, structure)

    @staticmethod
    def _streams(call: JaggedCall, extra: int) -> dict[str, Stream]:
        streams: dict[str, Stream] = {}
        for name, lengths in call.lengths.items():
            prefix = call.prefix_of(name)
            if prefix not in streams:
                width = max(lengths) + extra * (len(streams) + 1)
                streams[prefix] = Stream.of_lengths(lengths, width, call.given[name].device)
        return streams

    def _run(self, call: JaggedCall, extra: int) -> tuple[Any, dict[str, Stream]]:
        streams, given = self._streams(call, extra), dict(call.given)
        for name, lengths in call.lengths.items():
            stream = stream_with(lengths, [streams[call.prefix_of(name)]])
            given[name] = stream.restore(given[name], filling(call.model, name))
        for prefix, stream in streams.items():
            if prefix + MASK in call.parameters:
                given.setdefault(prefix + MASK, stream.mask.long())
        padded = call.with_arguments(given)
        with self.layers.hooks(padded) if self.layers else contextlib.nullcontext(), Inside():
            return without_caches(call.own(**given)), streams
