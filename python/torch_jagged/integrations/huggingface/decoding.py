"""The ways to generate. All of them go through transformers' own `generate`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import (
    DynamicCache,
    EncoderNoRepeatNGramLogitsProcessor,
    EncoderRepetitionPenaltyLogitsProcessor,
    LogitsProcessorList,
    MaxLengthCriteria,
    PrefixConstrainedLogitsProcessor,
    PreTrainedModel,
    StopStringCriteria,
)

from ..._tensor.convert import from_lengths, to_padded
from ..._tensor.tensor import JaggedTensor
from .call import MASK, filling
from .growing import GrowingCache, StepFailed
from .ladder import Way, following
from .linear import faster_layers
from .rules import KNOW_NO_ROWS, ByLength, Forced, Stops, is_blind_to_padding
from .streams import Stream, holds_keys_and_values

_READ_THE_SOURCE = (EncoderNoRepeatNGramLogitsProcessor, EncoderRepetitionPenaltyLogitsProcessor)


@dataclasses.dataclass
class Request:
    """A call of `generate`."""

    model: PreTrainedModel
    own: Callable[..., Any]
    takes_mask: bool
    ids: Tensor  # jagged, or else padded on the left
    options: dict[str, Any]  # all other arguments, by name
    forced: Forced | None = None  # for a check, in place of the caller's rules

    def setting(self, name: str) -> Any:
        if name in self.options:
            return self.options[name]
        value = getattr(self.options.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    def with_mask(self, mask: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """Without a mask, transformers would take any pad token in a prompt for padding."""
        return {MASK: mask.long()} | options if self.takes_mask else options


def _join(rows: list[Tensor]) -> Tensor:
    return from_lengths(torch.cat(rows), list(map(len, rows)))


def _rules(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **_: Any
) -> Any:
    return [*logits_processor, *stopping_criteria]


class Loop(Way):
    """transformers' loop for greedy search and sampling, on a padded batch.

    With `packs`, the batch is padded only in the loop's eyes: its cache runs each step packed.
    """

    def __init__(self, *, packs: bool, fuses: bool = False) -> None:
        self.packs, self.fuses = packs, fuses
        self.shortfall = None if packs else "decodes on a padded cache"

    def run(self, request: Request) -> Any:
        ids, options = request.ids, dict(request.options)
        if ids.is_nested:
            side: Any = "right" if request.model.config.is_encoder_decoder else "left"
            for name, x in options.items():
                if isinstance(x, JaggedTensor):
                    options[name] = to_padded(x, side=side)[0]
            ids, mask = to_padded(ids, filling(request.model, "input_ids"), side=side)
            options = request.with_mask(mask, options)
        else:
            mask = options[MASK]
        # transformers hands neither of these on to a custom loop.
        streamer, tokenizer = options.pop("streamer", None), options.pop("tokenizer", None)
        if tokenizer is not None and (strings := request.setting("stop_strings")):
            criteria = [
                *options.get("stopping_criteria", ()),
                StopStringCriteria(tokenizer, strings),
            ]
            options |= {"stop_strings": None, "stopping_criteria": criteria}
        run = _Run(request, self, ids, Stream(mask != 0), options, streamer)
        layers = faster_layers(request.model) if self.packs else contextlib.nullcontext()
        with following(None), layers:
            return request.own(ids, **options, custom_generate=run.loop)


@dataclasses.dataclass
class _Run:
    request: Request
    way: Loop
    ids: Tensor
    prompts: Stream
    options: dict[str, Any]
    streamer: Any

    def loop(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        request, config, width = self.request, generation_config, input_ids.size(1)
        copies = len(input_ids) // len(self.ids)  # num_return_sequences
        mask = self.prompts.mask.repeat_interleave(copies, 0)
        rules = [*logits_processor, *stopping_criteria]
        if request.forced is not None:
            processors: Any = request.forced
            criteria = [MaxLengthCriteria(width + len(request.forced.tokens))]
        else:
            rules = self._without_padding(rules, config, copies) if request.ids.is_nested else rules
            processors = LogitsProcessorList(rules[: len(logits_processor)])
            criteria = rules[len(logits_processor) :]

        cache = None
        if self.way.packs:
            name, usual = self._usual_cache(arguments)
            arguments[name] = cache = GrowingCache(
                usual, mask, config.max_length - width, self.way.fuses
            )
        # With no stop token, the rows of a padded result go on after their end.
        may_drop = request.ids.is_nested or any(hasattr(c, "eos_token_id") for c in criteria)
        waiting = [input_ids.cpu()] if self.streamer is not None else []

        def after_step(is_finished: Tensor) -> None:
            if waiting:  # Until now, another way could still have taken over.
                self.streamer.put(waiting.pop())
            if cache is not None and may_drop:
                cache.drop(is_finished)

        stops = Stops(criteria, len(input_ids), after_step)
        output = type(model)._sample(
            model, input_ids, processors, stops, config, streamer=self.streamer, **arguments
        )
        if not request.ids.is_nested:
            return output
        sequences = output if isinstance(output, Tensor) else output.sequences
        starts = [0] * len(mask) if model.config.is_encoder_decoder else Stream(mask).starts
        spans = zip(sequences, starts, stops.ends.tolist(), strict=True)
        sequences = _join([row[start:end] for row, start, end in spans])
        if isinstance(output, Tensor):
            return sequences
        output["sequences"] = sequences
        return output

    @staticmethod
    def _usual_cache(arguments: dict[str, Any]) -> tuple[str, DynamicCache]:
        for name, cache in arguments.items():
            if isinstance(cache, DynamicCache) and holds_keys_and_values(cache) and cache.layers:
                return name, cache
        raise StepFailed("its cache holds more than keys and values")

    def _without_padding(self, rules: list[Any], config: Any, copies: int) -> list[Any]:
        if self.request.model.config.is_encoder_decoder:
            if any(isinstance(rule, _READ_THE_SOURCE) for rule in rules):
                raise StepFailed("a logits processor would read the padding of the source")
            return rules
        theirs = [
            *self.options.get("logits_processor", ()),
            *self.options.get("stopping_criteria", ()),
        ]

        @functools.cache
        def groups() -> list[tuple[list[int], int, dict[type, Any]]]:
            found = []
            for start in set(self.prompts.starts):
                rows = [row for row, own in enumerate(self.prompts.starts) if own == start]
                options = {
                    k: v
                    for k, v in self.options.items()
                    if not isinstance(v, Tensor) or v.dim() < 2
                }
                ids = self.ids[rows, start:]
                options = self.request.with_mask(torch.ones_like(ids), options)
                own = self.request.own(ids, **options, custom_generate=_rules)
                copied = [row * copies + i for row in rows for i in range(copies)]
                found.append((copied, start, {type(rule): rule for rule in own}))
            return found

        def adjusted(rule: Any) -> Any:
            # The caller's own rules may know rows by their numbers, so they get the whole batch.
            is_theirs = isinstance(rule, PrefixConstrainedLogitsProcessor) or any(
                rule is r for r in theirs
            )
            if is_theirs and type(rule) in KNOW_NO_ROWS:
                return ByLength([(rows, start, rule) for rows, start, _ in groups()])
            if is_theirs or is_blind_to_padding(rule, config):
                return rule
            return ByLength([(rows, start, own[type(rule)]) for rows, start, own in groups()])

        return list(map(adjusted, rules))


class Usual(Way):
    shortfall = "decodes on a padded cache"
    is_checked = False

    def run(self, request: Request) -> Any:
        return request.own(request.ids, **request.options)


class OneByOne(Way):
    shortfall = "generates for one prompt at a time"
    is_checked = False

    def run(self, request: Request) -> Any:
        for name in ("return_dict_in_generate", "streamer"):
            if request.setting(name):
                raise NotImplementedError(
                    f"generate: {name} needs padded prompts for this model and these options"
                )
        stops = request.setting("eos_token_id")
        stops = torch.as_tensor([] if stops is None else stops, device=request.ids.device)
        rows = []
        for i in range(len(request.ids)):
            ids, options = alone(request, i)
            first = 1 if request.model.config.is_encoder_decoder else ids.size(1)
            # Where a prompt has several results, the shorter ones are padded.
            for row in request.own(ids, **options):
                ends = torch.isin(row[first:], stops).nonzero()
                rows.append(row[: first + int(ends[0]) + 1] if len(ends) else row)
        return _join(rows)


def alone(request: Request, row: int) -> tuple[Tensor, dict[str, Any]]:
    """The ids and the options for one of the jagged prompts."""
    batch, ids = len(request.ids), request.ids[row][None]
    options: dict[str, Any] = {
        name: x[row][None] if isinstance(x, Tensor) and x.dim() > 1 and len(x) == batch else x
        for name, x in request.options.items()
    }
    if allowed := options.get("prefix_allowed_tokens_fn"):
        options["prefix_allowed_tokens_fn"] = lambda _, tokens: allowed(row, tokens)
    return ids, request.with_mask(torch.ones_like(ids), options)
