"""Frozen transformers models, against each sequence alone in the model as it was."""

import copy
import logging

import pytest
import torch
from language_models import assert_close, build, padded, pair, prompts
from oracle import jagged

from torch_jagged import freeze
from torch_jagged.huggingface import adapt

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
PLANNED = ["BertModel", "GPT2LMHeadModel", "LlamaForCausalLM", "MPNetModel", "MistralForCausalLM"]
OTHERS = ["BloomModel", "DebertaV2Model", "Gemma2Model", "MixtralModel", "ModernBertModel"]


@pytest.fixture(autouse=True)
def _no_gradients(caplog):
    with torch.no_grad(), caplog.at_level(logging.INFO, "torch_jagged.freeze"):
        yield


@pytest.mark.parametrize("name", PLANNED + OTHERS)
def test_jagged_padded_and_dense_calls(name, caplog):
    model, plain = pair(name)
    freeze(model)
    for rows in (prompts((5, 2, 9)), prompts((3, 12, 4, 6))):
        want = [plain(row[None])[0][0] for row in rows]
        assert_close(list(model(jagged(rows))[0]), want)
        got = model(**padded(rows, fill=plain.config.pad_token_id))[0]
        assert_close([x[: len(row)] for x, row in zip(got, rows, strict=True)], want)
        alone = model(**padded(rows[:1]))
        assert_close(alone[0][0], want[0])
        assert alone.hidden_states is None
    assert name in OTHERS or not caplog.messages


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM", "MistralForCausalLM"])
def test_the_steps_of_generate_are_plans(name, caplog):
    model, plain = pair(name)
    freeze(model)
    options = {"max_new_tokens": 8, "do_sample": False, "eos_token_id": list(range(1, 50, 6))}
    for rows in (prompts((5, 2, 9)), prompts((7, 2, 2, 11, 4))):
        want = [plain.generate(row[None], **options)[0].tolist() for row in rows]
        assert model.generate(jagged(rows), **options).tolist() == want
    assert not caplog.messages


def test_a_planned_call_gives_a_cache_for_the_next(caplog):
    (model, plain), inputs, steps = pair("LlamaForCausalLM"), padded(prompts()), []
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    for each in (freeze(model), plain):
        cache = each(**inputs).cache
        assert not caplog.messages
        with caplog.at_level(logging.ERROR, "torch_jagged.freeze"):
            steps.append(each(torch.full((4, 1), 7), attention_mask=mask, cache=cache).logits)
    assert_close(*steps)


@pytest.mark.parametrize("name", ["BertModel", "LlamaModel"])
def test_int8_gives_a_text_one_result_alone_and_in_a_batch(name):
    plain, rows = build(name), prompts((40, 9, 23))
    model = adapt(freeze(copy.deepcopy(plain), dtype=torch.int8))
    for got, row in zip(model(jagged(rows))[0], rows, strict=True):
        torch.testing.assert_close(got, model(row[None])[0][0], rtol=0, atol=1e-5)
        assert torch.cosine_similarity(got, plain(row[None])[0][0]).min() > 0.995
