"""Generates for one jagged prompt at a time, which is right whatever the model and the options."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from .decoding import join_rows
from .logits_rules import at_own_rows
from .request import Request


def _check(request: Request) -> None:
    refused = [name for name, value in request.options.items() if isinstance(value, Cache)]
    refused += ["streamer"] if "streamer" in request.options else []
    refused = refused if len(request.ids) > 1 else []
    if request.setting("return_dict_in_generate"):
        refused += filter(request.setting, ("output_attentions", "output_hidden_states"))
    if refused:
        raise NotImplementedError(
            f"generate: {refused[0]} needs padded prompts for this model and these options"
        )


def _ends(request: Request, sequences: Tensor, first: int) -> list[int]:
    """Where a prompt has several results, the shorter ones are padded after their stop token."""
    stops = request.setting("eos_token_id")
    stops = torch.as_tensor([] if stops is None else stops, device=sequences.device)
    stopped = torch.isin(sequences[:, first:], stops)
    counts: list[int] = ((stopped.cumsum(1) - stopped.long()) == 0).sum(1).tolist()
    return [first + count for count in counts]


def _by_step(parts: list[tuple[Tensor, ...]]) -> tuple[Tensor, ...]:
    return tuple(
        torch.cat([part[step] if step < len(part) else torch.zeros_like(part[0]) for part in parts])
        for step in range(max(map(len, parts)))
    )


def _joined(outputs: list[Any], sequences: Tensor) -> Any:
    """As the packed loop gives them, with no cache."""
    fields: dict[str, Any] = {"sequences": sequences}
    for name in outputs[0].keys() & {"scores", "logits", "sequences_scores"}:
        parts = [output[name] for output in outputs]
        fields[name] = torch.cat(parts) if isinstance(parts[0], Tensor) else _by_step(parts)
    if "beam_indices" in outputs[0]:
        parts = [output.beam_indices for output in outputs]
        width, steps = max(x.size(1) for x in parts), fields.get("scores", fields.get("logits"))
        beams = len(steps[0]) // len(outputs) if steps else 0
        fields["beam_indices"] = torch.cat(
            [
                F.pad(torch.where(x < 0, x, x + i * beams), (0, width - x.size(1)), value=-1)
                for i, x in enumerate(parts)
            ]
        )
    return type(outputs[0])(**fields)


def generate_for_each(request: Request) -> Any:
    _check(request)
    outputs, rows = [], []
    for i in range(len(request.ids)):
        ids, options = request.of_prompts([i])
        for name in options.keys() & {"logits_processor", "stopping_criteria"}:
            rules = (at_own_rows(rule, i, len(request.ids)) for rule in options[name] or ())
            options[name] = type(options[name] or [])(rules)
        outputs.append(output := request.own(ids, **options))
        sequences = output if isinstance(output, Tensor) else output.sequences
        start = options.get("decoder_input_ids", ids[:, :1])
        first = (start if request.model.config.is_encoder_decoder else ids).size(1)
        ends = _ends(request, sequences, first) if len(sequences) > 1 else [sequences.size(1)]
        rows += [row[:end] for row, end in zip(sequences, ends, strict=True)]
        if not isinstance(output, Tensor) and "beam_indices" not in output:
            for name in output.keys() & {"scores", "logits"}:
                for row, end in enumerate(ends):
                    for x in output[name][end - first :]:
                        x[row] = 0
    return join_rows(rows) if isinstance(outputs[0], Tensor) else _joined(outputs, join_rows(rows))
