"""One row that holds several samples end to end, as TRL's packing makes it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..._scope.modules import is_transformed
from ..._tensor.internals import assert_in_graph, is_mapped, tree_map_only
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import assemble, host_lengths, parts_of
from .context import current
from .conventions import IMPLEMENTATION, MASK, TOKENS, first_of, is_causal
from .streams import ragged_dim

# What else marks the samples of such a row.
_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def may_be_packed(given: dict[str, Any]) -> bool:
    """By the shapes alone."""
    tokens = first_of(given, TOKENS[""])
    has_marks = "cu_seq_lens_q" in given or ("position_ids" in given and MASK not in given)
    return (
        (has_marks or current.row_offsets is not None)
        and type(tokens) is Tensor
        and tokens.dim() > 1
        and len(tokens) == 1
        and tokens.size(1) > 1
        and not tokens.is_meta
    )


def _refusal(obstacle: str) -> str:
    return f"adapt: a packed row cannot be split into its samples {obstacle}. Pad the samples"


def refuse_in_graph(model: PreTrainedModel, parameters: list[str], given: dict[str, Any]) -> None:
    """Unless transformers keeps the samples apart itself, as it does by positions with no cache."""
    if not may_be_packed(given) or "flash" in str(getattr(model.config, IMPLEMENTATION, "")):
        return
    if not is_causal(model, parameters) or "position_ids" not in given:
        if "cu_seq_lens_q" in given:
            raise NotImplementedError(_refusal("in one graph"))
    elif "position_ids" not in parameters or given.get("use_cache", _has_cache(model, given)):
        positions = given["position_ids"]
        is_one = ~_are_restarts(positions, positions[..., 1:] == positions.min())
        assert_in_graph(is_one, _refusal("in one graph, except with use_cache=False"))


def _are_restarts(positions: Tensor, restarts: Tensor) -> Tensor:
    return restarts.any() & (restarts | (positions.diff() == 1)).all()


def _has_cache(model: PreTrainedModel, given: dict[str, Any]) -> bool:
    is_given = any(isinstance(value, Cache) for value in given.values())
    return is_given or bool(getattr(model.config, "use_cache", False))


def samples_in(
    model: PreTrainedModel, parameters: list[str], given: dict[str, Any]
) -> Tensor | None:
    """Their offsets, from the head's call if it had the marks. Not every head passes them on."""
    offsets = current.row_offsets
    if offsets is not None:
        return offsets if offsets[-1] == first_of(given, TOKENS[""]).size(1) else None
    if is_mapped(first_of(given, ("cu_seq_lens_q", "position_ids"))):
        return None
    offsets = _offsets_in(model, parameters, given)
    if offsets is not None and is_transformed():
        raise NotImplementedError(_refusal("under torch.func or torch.jit.trace"))
    if offsets is not None and any(isinstance(value, Cache) for value in given.values()):
        raise NotImplementedError(_refusal("when it fills a cache"))
    return offsets


def _offsets_in(
    model: PreTrainedModel, parameters: list[str], given: dict[str, Any]
) -> Tensor | None:
    """Where each sample starts, if there are several.

    An encoder's positions may start again for other reasons, as for a second sentence.
    """
    width = first_of(given, TOKENS[""]).size(1)
    if "cu_seq_lens_q" in given:
        offsets: Tensor = given["cu_seq_lens_q"].flatten().long().cpu()
        if not torch.equal(offsets, given.get("cu_seq_lens_k", offsets).flatten().long().cpu()):
            return None
        if len(offsets) < 2 or offsets[0] != 0 or offsets[-1] != width or offsets.diff().min() < 0:
            raise ValueError(
                f"adapt: cu_seq_lens_q must rise from 0 to the row's {width} tokens, "
                f"but got {offsets}"
            )
        return offsets.unique_consecutive() if len(offsets) > 2 else None
    if given["position_ids"].shape != (1, width):
        return None
    positions = given["position_ids"][0].cpu()
    restarts = positions[1:] == positions.min()
    if not _are_restarts(positions, restarts):
        return None
    if not is_causal(model, parameters):
        return None
    return F.pad(restarts, (1, 1), value=True).nonzero()[:, 0]


def as_jagged(given: dict[str, Any], offsets: Tensor) -> dict[str, Any]:
    row = (1, int(offsets[-1]))
    return {
        name: assemble("adapt", value[0], offsets)
        if isinstance(value, Tensor) and value.shape[:2] == row
        else value
        for name, value in given.items()
        if name not in _MARKS
    }


def as_row(output: Any, offsets: Tensor) -> Any:
    """Outputs with a row for each token. Others, such as a pooled one, stay one for each sample."""

    def join(x: Tensor) -> Tensor:
        if sum(isinstance(size, torch.SymInt) for size in x.shape) > 1:
            return x
        dim = ragged_dim(x)
        if not torch.equal(host_lengths(x), offsets.diff()):
            return x
        return parts_of("adapt", x.transpose(1, dim)).values[None].transpose(1, dim)

    return tree_map_only(JaggedTensor, join, output)
