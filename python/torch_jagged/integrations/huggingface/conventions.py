"""What transformers' names say of a model's arguments, and of the model's place among others."""

from typing import Any

from torch import Tensor
from transformers import PreTrainedModel

from ..._scope.modules import modules_in

Given = dict[str, Any]  # the arguments of a call that are not None, by name

IGNORED_LABEL = -100
MASK = "attention_mask"
IMPLEMENTATION = "_attn_implementation"  # the config's attribute
# The arguments that may hold each stream's tokens, by the prefix that the stream's names have.
TOKENS = {
    "": ("input_ids", "inputs_embeds"),
    "decoder_": ("decoder_input_ids", "decoder_inputs_embeds"),
    "encoder_": ("encoder_hidden_states",),
}
SOUND = ("input_values", "input_features")  # whose outputs have fewer rows
_TARGETS = ("labels", "start_positions", "end_positions", "next_sentence_label", "return_loss")


def first_of(given: dict[str, Any], names: tuple[str, ...]) -> Any:
    for name in names:
        if isinstance(given.get(name), Tensor):
            return given[name]
    return None


def prefix_of(model: PreTrainedModel, name: str) -> str:
    """The stream to which an argument would belong."""
    if name.endswith("labels") and model.config.is_encoder_decoder:
        return "decoder_"
    return next(prefix for prefix in reversed(TOKENS) if name.startswith(prefix))


def filling(model: PreTrainedModel, name: str) -> int:
    """What an argument of this name is padded with."""
    if name.endswith("input_ids"):
        token = getattr(model.config.get_text_config(), "pad_token_id", None)
        return token if isinstance(token, int) and token >= 0 else 0
    return IGNORED_LABEL if name.endswith("labels") else 0


def padding_tokens(model: PreTrainedModel) -> list[int] | None:
    """The tokens that a masked position must hold to be padding. None stands for any."""
    config = model.config.get_text_config()
    pad, ends = (getattr(config, name, None) for name in ("pad_token_id", "eos_token_id"))
    if not isinstance(pad, int) or pad < 0:
        return None
    return [pad, *([] if ends is None else [ends] if isinstance(ends, int) else ends)]


def asks_for_loss(parameters: list[str], given: dict[str, Any]) -> bool:
    return any(
        name.endswith(_TARGETS) and given.get(name, False) is not False for name in parameters
    )


def is_head(model: PreTrainedModel, parameters: list[str]) -> bool:
    """Whether its own code only joins the models inside it, and scores their outputs."""
    has_inner = any(isinstance(inner, PreTrainedModel) for inner in modules_in(model)[1:])
    return has_inner and (
        model.base_model is not model
        or any(name.endswith(_TARGETS) for name in parameters)
        or model.config.get_text_config() is not model.config
    )


def is_causal(model: PreTrainedModel, parameters: list[str]) -> bool:
    """Whether each of its main tokens sees only those before it."""
    if model.config.is_encoder_decoder or not getattr(model.config, "is_causal", True):
        return False
    flags = [vars(inner)["is_causal"] for inner in modules_in(model) if "is_causal" in vars(inner)]
    if flags:
        return any(flags)
    return "use_cache" in parameters and bool(getattr(model.config, "is_decoder", True))
