"""A call of `generate`, and which of its options the packed loop is known to serve."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel

from ..._tensor.validate import host_lengths
from .conventions import MASK
from .limits import rescales_beyond

PER_TOKEN = ("position_ids", "token_type_ids")
# These act through logits processors and stopping criteria, which logits_rules.py sees to.
_THROUGH_RULES = """
    bad_words_ids begin_suppress_tokens encoder_no_repeat_ngram_size encoder_repetition_penalty
    epsilon_cutoff eta_cutoff exponential_decay_length_penalty forced_bos_token_id
    forced_eos_token_id guidance_scale logits_processor max_length max_new_tokens max_time
    min_length min_new_tokens min_p negative_prompt_attention_mask negative_prompt_ids
    no_repeat_ngram_size prefix_allowed_tokens_fn remove_invalid_values renormalize_logits
    repetition_penalty sequence_bias stop_strings stopping_criteria suppress_tokens temperature
    tokenizer top_h top_k top_p typical_p watermarking_config
"""
_READ_BY_THE_LOOP = """
    attention_mask bos_token_id decoder_input_ids decoder_start_token_id do_sample eos_token_id
    generation_config num_return_sequences output_logits output_scores pad_token_id position_ids
    return_dict_in_generate streamer token_type_ids use_cache
"""
_WITHOUT_EFFECT = """
    compile_config disable_compile early_stopping length_penalty transformers_version
"""
_KNOWN = frozenset((_THROUGH_RULES + _READ_BY_THE_LOOP + _WITHOUT_EFFECT).split())
_PLAIN_CACHES = (
    "dynamic",
    "hybrid",
    "static",
)  # They change where keys lie, and not what they are.
# A model that overrides one of these does not decode as the packed loop does.
_LOOP_METHODS = (
    "generate",
    "_sample",
    "_prefill",
    "_update_model_kwargs_for_generation",
    "_prepare_position_ids_for_generation",
)


class Unserved(Exception):
    """The packed loop cannot serve the call, for the reason given."""


@dataclasses.dataclass
class Request:
    model: Any
    own: Callable[..., Any]
    takes_mask: bool
    ids: Tensor  # jagged, or else padded on the left
    options: dict[str, Any]  # all other arguments, by name

    def setting(self, name: str) -> Any:
        if name in self.options:
            return self.options[name]
        value = getattr(self.options.get("generation_config"), name, None)
        return getattr(self.model.generation_config, name, None) if value is None else value

    def with_mask(self, mask: Tensor, options: dict[str, Any]) -> dict[str, Any]:
        """Without a mask, transformers would take any pad token in a prompt for padding."""
        return {MASK: mask.long()} | options if self.takes_mask else options

    @property
    def lengths(self) -> list[int]:
        each = host_lengths(self.ids) if self.ids.is_nested else self.options[MASK].sum(1)
        lengths: list[int] = each.tolist()
        return lengths

    def of_prompts(self, rows: list[int]) -> tuple[Tensor, dict[str, Any]]:
        """The dense ids and the options for some jagged prompts of one length."""

        def select(x: Any) -> Any:
            has_rows = isinstance(x, Tensor) and x.dim() > 1 and len(x) == len(self.ids)
            return torch.stack([x[row] for row in rows]) if has_rows else x

        ids, options = select(self.ids), {name: select(x) for name, x in self.options.items()}
        if allowed := options.get("prefix_allowed_tokens_fn"):
            options["prefix_allowed_tokens_fn"] = lambda i, tokens: allowed(rows[i], tokens)
        return ids, self.with_mask(torch.ones_like(ids), options)

    def obstacle(self) -> str | None:
        """Why the packed loop cannot serve it. An option that it does not know is such a reason."""
        defaults, is_jagged = GenerationConfig._get_default_generation_params(), self.ids.is_nested
        for name in (*self.options, *vars(GenerationConfig())):
            if name in _KNOWN or name.startswith("_"):
                continue
            value = self.setting(name)
            is_default = isinstance(value, int | float | str) and value == defaults.get(name)
            is_plain = is_jagged and name == "cache_implementation" and value in _PLAIN_CACHES
            is_off = value is None or (value is False and not defaults.get(name))
            if not (is_off or is_default or is_plain):
                return "beam search is not packed" if name == "num_beams" else f"{name} is set"
        for name, value in self.options.items():
            if isinstance(value, Tensor) and value.is_nested and name not in PER_TOKEN:
                return f"{MASK} has zeros" if name == MASK else f"{name} is jagged"
        if not is_jagged and self.setting("return_dict_in_generate"):
            return "return_dict_in_generate is set"  # whose cache must be the usual one
        return self._obstacle_in_model()

    def _obstacle_in_model(self) -> str | None:
        for name in _LOOP_METHODS:
            if getattr(type(self.model), name, None) is not getattr(GenerationMixin, name, None):
                return f"the model has its own {name}"
        # As for PEFT's soft prompts, which add tokens of their own.
        if "prepare_inputs_for_generation" in vars(self.model):
            return "prepare_inputs_for_generation has been replaced"
        new = self.setting("max_new_tokens")
        reach = max(self.lengths) + (new or 20)  # transformers' default
        reach = reach if new else max(reach, self.setting("max_length") or 0)
        if reach > rescales_beyond(self.model.config):
            return "its rotary embedding depends on the longest sequence of a batch"
        return None


def has_usual_inputs(model: PreTrainedModel) -> bool:
    """If so, a step needs nothing but the last token and the cache."""
    name = "prepare_inputs_for_generation"
    return getattr(type(model), name) is getattr(GenerationMixin, name)
