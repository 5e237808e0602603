"""Adapted models under code that reads the padding, brings its own parts, or packs its samples."""

import copy
import warnings

import pytest
import torch
import transformers
from language_models import assert_close, build, padded, pair, prompts, watch
from oracle import jagged

from torch_jagged import FallbackWarning
from torch_jagged.huggingface import adapt

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


class Backbone(transformers.PreTrainedModel):
    config_class = transformers.PreTrainedConfig

    def __init__(self, body):
        super().__init__(self.config_class())
        self.embed, self.gate, self.body = torch.nn.Embedding(50, 8), torch.nn.PReLU(init=0), body

    def forward(self, input_ids, attention_mask=None):
        return transformers.modeling_outputs.BaseModelOutput(self.body(self, self.embed(input_ids)))


@pytest.mark.parametrize(
    "body",
    [
        lambda _, x: -x if x.size(1) % 2 else x,
        lambda _, x: x / x.norm(),
        lambda model, x: x + model.gate.weight * x.mean(),  # which only a gradient shows
        lambda model, x: x / x.abs().max() if model.training else x,
    ],
)
def test_any_backbone_gives_each_sequence_its_own_result(body):
    plain, rows = Backbone(body).train(), prompts((4, 5, 8, 3))
    model = adapt(copy.deepcopy(plain))
    results = []
    for each, outputs in (
        (model, list(model(jagged(rows))[0])),
        (plain, [plain(row[None])[0][0] for row in rows]),
    ):
        loss = sum(output.square().sum() for output in outputs)
        gradients = torch.autograd.grad(loss, list(each.parameters()), materialize_grads=True)
        results.append((outputs, gradients))
    assert_close(*results)


@pytest.mark.parametrize(
    "change", [lambda layer, q: q / 4 if layer.training else q, lambda _, q: q.detach()]
)
def test_a_registered_attention_function_is_kept(change):
    usual = transformers.AttentionInterface()["sdpa"]

    def attend(layer, query, *args, **kwargs):
        return usual(layer, change(layer, query), *args, **kwargs)

    masks = transformers.AttentionMaskInterface
    transformers.AttentionInterface.register("changed", attend)
    masks.register("changed", masks()["sdpa"])
    inputs, results = padded(prompts()), []
    for each in pair("LlamaForCausalLM", attn_implementation="changed"):
        logits = each.train()(**inputs).logits[inputs["attention_mask"].bool()]
        table = each.get_input_embeddings().weight
        results.append((logits, torch.autograd.grad(logits.sin().sum(), table)))
    assert_close(*results)


def test_the_padding_never_wins_an_answer_span():
    model, plain = pair("BertForQuestionAnswering")
    for each in (model, plain):
        torch.nn.init.constant_(each.qa_outputs.bias, -20)
    inputs = padded(prompts())
    want = plain(**inputs).start_logits.masked_fill(inputs["attention_mask"] == 0, -torch.inf)
    assert_close(model(**inputs).start_logits.softmax(1), want.softmax(1))


def test_masked_tokens_that_are_not_padding_keep_their_outputs():
    model, plain = pair("BertModel")
    seen = watch(model.encoder)
    ids = torch.tensor([[5, 6, 4, 4, 0, 0], [8, 9, 10, 11, 12, 4]])
    got, want = (each(ids, (ids > 4).long())[0] for each in (model, plain))
    assert seen[-1].is_nested
    assert_close(got[ids > 0], want[ids > 0])
    assert got[ids == 0].abs().max() == 0


def test_a_shifted_loss_outside_the_model_is_unchanged_under_left_padding():
    model, plain = pair("LlamaForCausalLM", eos_token_id=2)
    rows, seen = prompts(), watch(model.lm_head)
    inputs, labels = padded(rows, "left", fill=2), padded(rows, "left", -100)["input_ids"]
    smoother = transformers.trainer_pt_utils.LabelSmoother(0.1)
    assert_close(*(smoother(each(**inputs), labels, shift_labels=True) for each in (model, plain)))
    assert seen[-1].is_nested


@pytest.mark.parametrize("hidden_states", [False, True])
def test_passes_with_and_without_gradients_draw_the_same_dropout(hidden_states):
    model, inputs, results = adapt(build("BertModel")).train(), padded(prompts()), []
    warnings.simplefilter("ignore", FallbackWarning)
    for records in (False, True):
        torch.manual_seed(3)
        with torch.set_grad_enabled(records):
            results.append(model(**inputs, output_hidden_states=hidden_states)[0])
    assert torch.equal(*results)


def test_a_mixture_of_experts_stays_packed_with_its_auxiliary_loss():
    model, plain = pair("MixtralForCausalLM", output_router_logits=True, router_aux_loss_coef=1.0)
    rows, seen = prompts(), watch(model.model.norm)
    inputs = padded(rows) | {"labels": padded(rows, fill=-100)["input_ids"]}
    real, want = inputs["attention_mask"].flatten().bool(), plain(**inputs)
    router = "model.layers.0.mlp.gate.weight"
    (gradient,) = torch.autograd.grad(want.loss, plain.get_parameter(router))
    for given in (inputs, {"input_ids": jagged(rows), "labels": jagged(rows)}):
        got = model(**given)
        assert seen[-1].is_nested
        assert_close((got.loss, got.aux_loss), (want.loss, want.aux_loss))
        assert_close(torch.autograd.grad(got.loss, model.get_parameter(router))[0], gradient)
        logits = got.router_logits[1]
        assert_close(logits[real] if given is inputs else logits, want.router_logits[1][real])


def flattened(rows, **options):
    collator = transformers.DataCollatorWithFlattening(**options)
    return collator([{"input_ids": row.tolist()} for row in rows])


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("has_offsets", [False, True])
def test_a_packed_row_is_a_jagged_batch(name, has_offsets):
    model, plain = pair(name)
    rows, seen = prompts(), watch(model.get_input_embeddings())
    got = model(**flattened(rows, return_flash_attn_kwargs=has_offsets))
    assert seen[-1].is_nested
    assert_close(got.logits, torch.cat([plain(row[None]).logits for row in rows], 1))
    labels = padded(rows, fill=-100)["input_ids"]
    assert_close(got.loss, plain(**padded(rows), labels=labels).loss)


def test_only_offsets_split_an_encoders_row():
    model, plain = pair("BertModel")
    rows = prompts()
    inputs = flattened(rows, return_flash_attn_kwargs=True)
    del inputs["labels"]
    got, alone = model(**inputs), [plain(row[None]) for row in rows]
    assert_close(got[0], torch.cat([output[0] for output in alone], 1))
    assert_close(got.pooler_output, torch.cat([output.pooler_output for output in alone]))
    inputs = {name: inputs[name] for name in ("input_ids", "position_ids")}
    assert_close(model(**inputs)[0], plain(**inputs)[0])


def test_offsets_that_miss_the_row_are_refused():
    inputs = flattened(prompts(), return_flash_attn_kwargs=True)
    inputs["cu_seq_lens_q"][-1] += 1
    inputs["cu_seq_lens_k"] = inputs["cu_seq_lens_q"]
    with pytest.raises(ValueError, match="from 0 to the row's 18 tokens"):
        adapt(build("LlamaForCausalLM"))(**inputs)


def test_a_recurrent_state_is_computed_when_it_is_read():
    model, plain = pair("JambaForCausalLM")
    inputs, steps = padded(prompts()), []
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    seen = watch(model.model.embed_tokens)
    caches = [each(**inputs, use_cache=True).cache for each in (model, plain)]
    assert seen[-1].is_nested
    for each, cache in zip((model, plain), caches, strict=True):
        steps.append(each(torch.full((4, 1), 7), attention_mask=mask, cache=cache).logits)
    assert_close(*steps)


def test_a_late_cache_comes_from_the_model_as_it_was():
    model, plain = pair("JambaForCausalLM")
    inputs = padded(prompts())
    caches = [each(**inputs, use_cache=True).cache for each in (model, plain)]
    model.model.layers[0].input_layernorm.variance_epsilon = 5.0
    real = inputs["attention_mask"].bool()
    assert_close(*(cache.layers[1].keys.transpose(1, 2)[real] for cache in caches))


@pytest.mark.parametrize("name", ["BloomForCausalLM", "MPNetForMaskedLM"])
def test_a_head_need_not_pass_on_the_marks_of_a_row(name):
    model, plain = pair(name)
    rows = prompts()
    inputs = flattened(rows, return_flash_attn_kwargs=True, return_position_ids=False)
    assert_close(model(**inputs).logits, torch.cat([plain(row[None]).logits for row in rows], 1))


def test_a_row_that_cannot_be_split_is_refused():
    model, inputs = adapt(build("LlamaForCausalLM")), flattened(prompts())
    with pytest.raises(NotImplementedError, match="when it fills a cache"):
        model(**inputs, cache=transformers.DynamicCache())
    with pytest.raises(NotImplementedError, match=r"under torch\.func"):
        torch.func.grad(lambda x: model(**inputs).loss * x)(torch.ones(()))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match="in one graph"):
        compiled(**inputs)
    assert_close(compiled(**inputs, use_cache=False).logits, model(**inputs).logits)


def test_hidden_states_keep_the_gradient_of_an_input():
    inputs, results = padded(prompts()), []
    embedded = torch.randn(*inputs.pop("input_ids").shape, 32, requires_grad=True)
    warnings.simplefilter("ignore", FallbackWarning)
    for each in pair("BertModel"):
        output = each.requires_grad_(False)(
            inputs_embeds=embedded, output_hidden_states=True, **inputs
        )
        results.append(torch.autograd.grad(output.pooler_output.sum(), output.hidden_states[1]))
    assert_close(*results)


def test_a_batch_with_much_padding_gets_a_trial_of_its_own():
    plain = Backbone(lambda _, x: x + x.size(1) * 2e-4)
    model = adapt(copy.deepcopy(plain))
    model(**padded(prompts((100, 99))))
    inputs = padded(prompts((100, 3)))
    with pytest.warns(FallbackWarning, match="depends on the padding"):
        assert_close(model(**inputs)[0], plain(**inputs)[0])
