"""transformers' logits processors and stopping criteria, for prompts that were padded by us.

A rule is known to be blind to the padding, or else it runs on each length of prompt apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from ..._tensor.internals import tree_map_only
from .request import Request, Unserved

_BLIND_TO_PADDING = tuple(
    getattr(transformers, name)
    for name in (
        "EosTokenCriteria",
        "EpsilonLogitsWarper",
        "EtaLogitsWarper",
        "InfNanRemoveLogitsProcessor",
        "LogitNormalization",
        "MaxTimeCriteria",
        "MinPLogitsWarper",
        "SuppressTokensLogitsProcessor",
        "TemperatureLogitsWarper",
        "TopKLogitsWarper",
        "TopPLogitsWarper",
        "TypicalLogitsWarper",
    )
)
# These read the decoder's tokens, but keep nothing for each row. So one object serves every length.
_KNOW_NO_ROWS = tuple(
    getattr(transformers, name)
    for name in (
        "ExponentialDecayLengthPenalty",
        "ForcedBOSTokenLogitsProcessor",
        "ForcedEOSTokenLogitsProcessor",
        "MaxLengthCriteria",
        "MinLengthLogitsProcessor",
        "MinNewTokensLengthLogitsProcessor",
        "NoBadWordsLogitsProcessor",
        "NoRepeatNGramLogitsProcessor",
        "RepetitionPenaltyLogitsProcessor",
        "SequenceBiasLogitsProcessor",
        "StopStringCriteria",
        "SuppressTokensAtBeginLogitsProcessor",
    )
)


def _counts_new_tokens(rule: Any, config: GenerationConfig) -> bool:
    """For a rule that transformers has made for the padded batch."""
    if type(rule) is transformers.MaxLengthCriteria:
        return config.max_new_tokens is not None
    if type(rule) is transformers.MinLengthLogitsProcessor:
        return config.min_new_tokens is not None
    return type(rule) is transformers.MinNewTokensLengthLogitsProcessor


class _ByLength:
    """For each length of prompt, the rule that those prompts would get with no padding."""

    def __init__(self, groups: list[tuple[list[int], int, Callable[..., Tensor]]]) -> None:
        self.groups = groups  # rows, their padding, and their rule
        self.order = torch.tensor([row for rows, _, _ in groups for row in rows]).argsort()

    def __call__(self, input_ids: Tensor, scores: Any) -> Tensor:
        parts = [
            rule(input_ids[rows, padding:], scores[rows] if isinstance(scores, Tensor) else scores)
            for rows, padding, rule in self.groups
        ]
        return torch.cat(parts)[self.order]


def at_own_rows(rule: Any, prompt: int, count: int) -> Any:
    """A rule of the caller's, for one prompt alone. It may know rows by their numbers.

    So it gets a batch as large as the whole one, in which every prompt is this one.
    """
    if type(rule) in (*_BLIND_TO_PADDING, *_KNOW_NO_ROWS):
        return rule

    def repeated(x: Any) -> Any:
        return tree_map_only(Tensor, lambda rows: rows.repeat(count, 1), x)

    def on_batch(input_ids: Tensor, scores: Any) -> Any:
        result, rows = rule(repeated(input_ids), repeated(scores)), len(input_ids)
        has_rows = isinstance(result, Tensor) and result.dim() > 0
        return result[prompt * rows : (prompt + 1) * rows] if has_rows else result

    return on_batch


def _only_rules(
    model: Any, input_ids: Tensor, logits_processor: Any, stopping_criteria: Any, **_: Any
) -> Any:
    return [*logits_processor, *stopping_criteria]


def without_padding(
    request: Request, rules: list[Any], config: GenerationConfig, copies: int
) -> list[Any]:
    """The rules for jagged prompts, each of which has `copies` rows in the batch."""
    given = [
        rule
        for name in ("logits_processor", "stopping_criteria")
        for rule in request.options.get(name, ())
    ]
    lengths = request.lengths
    prompts = {n: [i for i, own in enumerate(lengths) if own == n] for n in sorted(set(lengths))}

    @functools.cache
    def rules_for(length: int) -> list[Any]:
        ids, options = request.of_prompts(prompts[length])
        own: list[Any] = request.own(ids, **options, custom_generate=_only_rules)
        if list(map(type, own)) != list(map(type, rules)):
            raise Unserved("its logits processors depend on the length of the prompt")
        return own

    def by_length(rule_for: Callable[[int], Any]) -> _ByLength:
        return _ByLength(
            [
                (
                    [i * copies + k for i in own for k in range(copies)],
                    max(lengths) - n,
                    rule_for(n),
                )
                for n, own in prompts.items()
            ]
        )

    def adjusted(place: int, rule: Any) -> Any:
        kind, is_given = type(rule), any(rule is other for other in given)
        # A class of the caller's may know rows by their numbers, so it gets the whole batch.
        if kind in _BLIND_TO_PADDING or (
            is_given and not kind.__module__.startswith("transformers.")
        ):
            return rule
        if request.model.config.is_encoder_decoder:  # whose decoder has no padding
            if kind in (*_KNOW_NO_ROWS, transformers.PrefixConstrainedLogitsProcessor):
                return rule
        elif not is_given:
            is_blind = _counts_new_tokens(rule, config)
            return rule if is_blind else by_length(lambda n: rules_for(n)[place])
        elif kind in _KNOW_NO_ROWS:
            return by_length(lambda _: rule)
        raise Unserved(f"{kind.__name__} may read the padding")

    return [adjusted(place, rule) for place, rule in enumerate(rules)]
