"""Greedy search and sampling on real tokens. transformers' `generate` sets everything up for it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, StopStringCriteria
from transformers.generation.utils import GenerateDecoderOnlyOutput, GenerateEncoderDecoderOutput

from ..._scope.call import FINAL, Refusals
from ..._tensor.convert import from_lengths, to_padded
from ..._tensor.tensor import JaggedTensor
from ..._tensor.warnings import cause_of
from .backbone import run_backbone
from .conventions import MASK, filling
from .logits_rules import without_padding
from .request import Request, Unserved
from .steps import Steps


class StepFailed(Unserved):
    """The cause lies in the model, and so holds for later calls too."""


def join_rows(rows: list[Tensor]) -> Tensor:
    return from_lengths(torch.cat(rows), list(map(len, rows)))


def results_of(model: Any) -> Callable[..., Any]:
    is_pair = model.config.is_encoder_decoder
    return GenerateEncoderDecoderOutput if is_pair else GenerateDecoderOnlyOutput


class Decoding:
    def __init__(self, request: Request, refusals: Refusals) -> None:
        self.refusals, self.has_streamed = refusals, False
        options = dict(request.options)
        # transformers hands neither of these on to a custom loop.
        self.streamer, tokenizer = options.pop("streamer", None), options.pop("tokenizer", None)
        if tokenizer is not None and (strings := request.setting("stop_strings")):
            given = options.get("stopping_criteria", ())
            criteria = [*given, StopStringCriteria(tokenizer, strings)]
            options |= {"stop_strings": None, "stopping_criteria": criteria}
        if request.setting("cache_implementation"):
            options["cache_implementation"] = None
        self.request = Request(request.model, request.own, request.takes_mask, request.ids, options)

    def run(self) -> Any:
        request, model = self.request, self.request.model
        ids, options = request.ids, dict(request.options)
        if ids.is_nested:
            side: Any = "right" if model.config.is_encoder_decoder else "left"
            for name, x in options.items():
                if isinstance(x, JaggedTensor):
                    options[name] = to_padded(x, side=side)[0]
            if model.config.is_encoder_decoder:
                options["encoder_outputs"] = self._encoded()
            ids, mask = to_padded(ids, filling(model, "input_ids"), side=side)
            options = request.with_mask(mask, options)
        self.mask = mask if request.ids.is_nested else options[MASK] != 0
        return request.own(ids, **options, custom_generate=self._loop)

    def _encoded(self) -> Any:
        encoder, given = self.request.model.get_encoder(), {"input_ids": self.request.ids}
        encoded = run_backbone(self.request.model, encoder, [MASK], given, self.refusals)
        return type(encoded)(last_hidden_state=to_padded(encoded.last_hidden_state)[0])

    def _logits(self, steps: Steps, ids: Tensor) -> Tensor:
        try:
            return steps.logits(ids)
        except FINAL:
            raise
        except Exception as error:
            if self.has_streamed:
                raise
            raise StepFailed(str(error) if type(error) is Unserved else cause_of(error)) from error

    def _loop(
        self,
        model: Any,
        input_ids: Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **arguments: Any,
    ) -> Any:
        config, ids, is_jagged = generation_config, input_ids, self.request.ids.is_nested
        copies = len(ids) // len(self.mask)
        mask = self.mask.repeat_interleave(copies, 0)
        if model.config.is_encoder_decoder:
            arguments[MASK], mask = mask, torch.ones_like(ids, dtype=torch.bool)
        rules = [*logits_processor, *stopping_criteria]
        rules = without_padding(self.request, rules, config, copies) if is_jagged else rules
        process: Any = LogitsProcessorList(rules[: len(logits_processor)])
        criteria = rules[len(logits_processor) :]
        # With no stop token, the rows of a padded result go on after their end.
        pads = any(hasattr(criterion, "eos_token_id") for criterion in stopping_criteria)
        steps = Steps(model, mask, arguments, config.max_length - ids.size(1), self.refusals)
        kept: dict[str, tuple[Tensor, ...]] = {
            name: ()
            for name in ("scores", "logits")
            if config.return_dict_in_generate and getattr(config, f"output_{name}")
        }
        ends = ids.new_zeros(len(ids))
        while not ends.all():
            logits = self._logits(steps, ids)
            scores, has_ended = process(ids, logits), ends > 0
            for name, x in (("scores", scores), ("logits", logits)):
                if name in kept:  # scores.py knows a sequence's end by these zeros
                    kept[name] += (x.masked_fill(has_ended[:, None], 0),)
            tokens = (
                scores.softmax(-1).multinomial(1)[:, 0] if config.do_sample else scores.argmax(-1)
            )
            if pads:
                tokens = torch.where(has_ended, config._pad_token_tensor.to(ids.device), tokens)
            self._stream(ids, tokens)
            ids = torch.cat([ids, tokens[:, None]], 1)
            for criterion in criteria:
                stops = torch.as_tensor(criterion(ids, kept.get("scores")), device=ids.device)
                ends.masked_fill_(stops & (ends == 0), ids.size(1))
            if is_jagged or pads:
                steps.drop(ends > 0)
        if self.streamer is not None:
            self.streamer.end()
        if is_jagged:
            spans = zip(ids, (~mask).sum(1).tolist(), ends.tolist(), strict=True)
            ids = join_rows([row[start:end] for row, start, end in spans])
        return results_of(model)(sequences=ids, **kept) if config.return_dict_in_generate else ids

    def _stream(self, ids: Tensor, tokens: Tensor) -> None:
        """Until the first token, another way to generate can still take over."""
        if self.streamer is not None:
            if not self.has_streamed:
                self.streamer.put(ids.cpu())
            self.has_streamed = True
            self.streamer.put(tokens.cpu())
