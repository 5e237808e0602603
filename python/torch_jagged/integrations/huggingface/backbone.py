"""Runs a model's own code in a scope, where it sees one sequence."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, PreTrainedModel
from transformers.utils.generic import ModelOutput

from ..._scope.arguments import Arguments, Naming
from ..._scope.call import Call, Refusals
from ..._scope.traced import run_traced
from ..._tensor.internals import tree_flatten
from ..._tensor.tensor import JaggedTensor
from ..._tensor.tracing import is_traced
from ..._tensor.validate import parts_of
from .caches import layers_in, map_caches, new_like, opened, sealed
from .context import Setting, current
from .conventions import MASK, TOKENS, first_of

_eager: Any = torch.compiler.disable
# A model with any of these leaves the meaning of its masks to the attention function.
_ATTENTION_BACKENDS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")


def as_backbone(model: PreTrainedModel, given: dict[str, Any], **more: Any) -> Setting:
    wants_weights = given.get(
        "output_attentions", getattr(model.config, "output_attentions", False)
    )
    takes_bands = not wants_weights and any(getattr(model, name) for name in _ATTENTION_BACKENDS)
    return Setting(is_inside=True, is_in_backbone=True, takes_bands=takes_bands, **more)


@functools.cache
def _naming(names: tuple[str, ...]) -> Naming:
    return Naming(lambda **_: None, names)


@_eager  # type: ignore[untyped-decorator]
def run_in_scope(
    fn: Callable[..., Any],
    given: dict[str, Any],
    per_sequence: tuple[str, ...],
    refusals: Refusals,
    count: int = 0,
) -> Any:
    arguments = Arguments((), given, _naming(per_sequence), count)
    if not arguments.count:
        return fn(**given)
    return Call(fn, arguments, may_loop=not current.is_padded).run(refusals)


class _OneSequence:
    """The model's forward. Its results are in a form that the scope can join."""

    def __init__(self, model: PreTrainedModel, own: Callable[..., Any], bare: list[str]) -> None:
        self.model, self.own, self.bare = model, own, bare
        self.__qualname__ = type(model).__name__

    def __call__(self, **given: Any) -> tuple[Any, Any, list[dict[str, Tensor]]]:
        # A graph knows a full mask only by its identity, which turning it to bool would lose.
        dtype = torch.bool if torch.compiler.is_compiling() else torch.long
        given |= {name: new_like(x) for name, x in given.items() if isinstance(x, Cache)}
        masks = {}
        for prefix in self.bare:
            tokens = first_of(given, TOKENS[prefix])
            masks[prefix + MASK] = tokens.new_ones(tokens.shape[:2], dtype=dtype)
        with as_backbone(self.model, given, full_masks=tuple(masks.values())):
            output = self.own(**given, **masks)
        flat = []
        for name in _router_fields(output):
            flat += [(name, i) for i, x in enumerate(output[name]) if _has_rows(x)]
            output[name] = tuple(x[None] if _has_rows(x) else x for x in output[name])
        output = map_caches(sealed if current.is_padded else None, output)
        # A traced scope does not look into objects for its tensors.
        layers = layers_in(output) if is_traced() else []
        cached = [{k: x for k, x in vars(y).items() if isinstance(x, Tensor)} for y in layers]
        return output, tuple(flat), cached


def _router_fields(output: Any) -> list[str]:
    names = output.keys() if isinstance(output, ModelOutput) else ()
    return [name for name in names if "router" in name and isinstance(output[name], tuple)]


def _has_rows(x: Any) -> bool:
    """Most routers give a row for each token of the batch, with no batch dim."""
    return isinstance(x, Tensor) and x.dim() == 2


def _bare_streams(given: dict[str, Any], parameters: list[str]) -> list[str]:
    """The jagged streams that get a mask of ones, which keeps a model from guessing one.

    Positions that come without a mask may mark several documents in a sequence.
    """
    return [
        prefix
        for prefix, names in TOKENS.items()
        if isinstance(first_of(given, names), JaggedTensor)
        and prefix + MASK in parameters
        and (
            any(given[prefix + MASK] is mask for mask in current.full_masks)
            if prefix + MASK in given
            else prefix + "position_ids" not in given
        )
    ]


def _with_batch(given: dict[str, Any]) -> tuple[str, ...]:
    """The arguments with something for each sequence. transformers has the batch in dim 0."""
    tensors = {
        name: [x for x in tree_flatten(value)[0] if isinstance(x, Tensor)]
        for name, value in given.items()
    }
    batch = next(x for own in tensors.values() for x in own if isinstance(x, JaggedTensor)).size(0)
    return tuple(
        name
        for name, own in tensors.items()
        if own
        and not isinstance(given[name], list)
        and all(x.is_nested or (x.dim() > 0 and x.size(0) == batch) for x in own)
    )


def run_backbone(
    model: PreTrainedModel,
    own: Callable[..., Any],
    parameters: list[str],
    given: dict[str, Any],
    refusals: Refusals,
) -> Any:
    """What the model gives on each sequence alone. Only a padded call gets a cache."""
    wants_tuple = given.get("return_dict") is False
    given = given | {"return_dict": True} if wants_tuple else given
    bare = _bare_streams(given, parameters)
    given = {name: x for name, x in given.items() if name not in [p + MASK for p in bare]}
    fn, names = _OneSequence(model, own, bare), _with_batch(given)
    eagerly = functools.partial(run_in_scope, fn, given, names, refusals)
    output, flat, cached = run_traced(fn, given, names, eagerly)
    for layer, tensors in zip(layers_in(output), cached, strict=False):
        for name, x in tensors.items():
            setattr(layer, name, x)
    for name, i in flat:
        layers, x = list(output[name]), output[name][i]
        layers[i] = parts_of("adapt", x).values if x.is_nested else x.flatten(0, 1)
        output[name] = tuple(layers)
    output = map_caches(opened, output)
    return output.to_tuple() if wants_tuple and isinstance(output, ModelOutput) else output
