"""Tiny transformers models, with weights so large that a wrong position or mask shows."""

import copy

import torch
import transformers
from oracle import tokens

from torch_jagged.huggingface import adapt

LENGTHS = (5, 1, 9, 3)
SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 1,
}
ENCODER = SMALL | {"intermediate_size": 48}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
WINDOW = DECODER | {"sliding_window": 3}
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 1, "experts_implementation": "eager"}
HYBRID = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False}
SEQ2SEQ = {"decoder_start_token_id": 1, "decoder_layers": 1, "decoder_attention_heads": 4}
OPTIONS = {
    "Bart": SMALL | SEQ2SEQ | {"encoder_ffn_dim": 48, "decoder_ffn_dim": 48},
    "Bert": ENCODER,
    "Bloom": SMALL,
    "DebertaV2": ENCODER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
    "Esm": ENCODER | {"position_embedding_type": "absolute"},
    "FNet": ENCODER,
    "GPT2": SMALL,
    "Gemma2": WINDOW | {"attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "GptOss": WINDOW | EXPERTS,
    "Jamba": ENCODER | HYBRID | {"num_key_value_heads": 2, "num_experts": 1},
    "Llama": DECODER,
    "Llama4": DECODER | EXPERTS | {"attention_chunk_size": 4, "intermediate_size_mlp": 48},
    "MPNet": ENCODER | {"pad_token_id": 1},
    "Mamba": SMALL,
    "Mistral": WINDOW,
    "Mixtral": DECODER | {"num_local_experts": 4},
    "ModernBert": ENCODER | {"local_attention": 4, "cls_token_id": 1, "sep_token_id": 1},
    "OPT": SMALL | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "Roberta": ENCODER,
    "T5": SMALL | {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 1, "decoder_start_token_id": 0},
}


def build(name, **options):
    cls = getattr(transformers, name)
    family = max((key for key in OPTIONS if name.startswith(key)), key=len)
    model = cls(cls.config_class(**OPTIONS[family] | options)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.1)
    return model


def pair(name, **options):
    """An adapted model, and the same model as it was."""
    plain = build(name, **options)
    return adapt(copy.deepcopy(plain)), plain


def prompts(lengths=LENGTHS):
    return [row + 2 for row in tokens(48, lengths)]


def padded(rows, side="right", fill=0):
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, -1, side)
    return {"input_ids": ids.masked_fill(ids < 0, fill), "attention_mask": (ids >= 0).long()}


def watch(layer):
    """A list of the layer's inputs."""
    seen = []
    layer.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    return seen


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=2e-4, atol=2e-4)
