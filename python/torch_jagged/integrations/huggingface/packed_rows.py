"""One row that holds several samples end to end, as TRL's packing makes it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, PreTrainedModel

from ..._tensor.internals import tree_map_only
from ..._tensor.tensor import JaggedTensor
from ..._tensor.validate import assemble, host_lengths, parts_of
from .conventions import MASK, TOKENS, first_of, is_causal
from .streams import ragged_dim

# What else marks the samples of such a row.
_MARKS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")


def may_be_packed(given: dict[str, Any]) -> bool:
    """By the shapes alone."""
    tokens = first_of(given, TOKENS[""])
    return (
        ("cu_seq_lens_q" in given or ("position_ids" in given and MASK not in given))
        and type(tokens) is Tensor
        and tokens.dim() > 1
        and len(tokens) == 1
        and tokens.size(1) > 1
        and not tokens.is_meta
        and not any(isinstance(value, Cache) for value in given.values())
    )


def offsets_in(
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
    if not restarts.any() or not (restarts | (positions.diff() == 1)).all():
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
