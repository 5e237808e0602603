"""An adapted model's forward, against the same call before `adapt`."""

import copy
import inspect
import pickle
import warnings

import pytest
import torch
import transformers
from language_models import assert_close, build, padded, pair, prompts, watch
from oracle import jagged
from torch.utils._python_dispatch import TorchDispatchMode

import torch_jagged
from torch_jagged import FallbackWarning
from torch_jagged.huggingface import adapt, restore

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")

ENCODERS = [
    "BertForMaskedLM",
    "BertForQuestionAnswering",
    "BertForSequenceClassification",
    "BertForTokenClassification",
    "DebertaV2ForMaskedLM",
    "EsmForMaskedLM",
    "MPNetForMaskedLM",
    "ModernBertForMaskedLM",
    "RobertaForMaskedLM",
]
DECODERS = [
    "BloomForCausalLM",
    "GPT2ForSequenceClassification",
    "GPT2LMHeadModel",
    "Gemma2ForCausalLM",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "OPTForCausalLM",
]
# With their eager attention, the position before a left-padded sequence attends to all the padding.
EAGER = ["BloomForCausalLM", "Gemma2ForCausalLM"]
SEQ2SEQ = ["BartForConditionalGeneration", "T5ForConditionalGeneration"]


def targets(name, rows, side="right"):
    """The labels for a padded call, and for a jagged one."""
    if "Question" in name:
        ends = torch.tensor([len(row) - 1 for row in rows])
        return ({"start_positions": ends // 2, "end_positions": ends},) * 2
    if "Sequence" in name:
        return ({"labels": torch.randint(2, (len(rows),))},) * 2
    labels = [row % 2 if "Token" in name else row.clone() for row in rows]
    if name in SEQ2SEQ:
        labels, side = prompts([len(row) % 4 + 2 for row in rows]), "right"
    for row in labels if side == "left" else ():
        row[0] = -100
    return {"labels": padded(labels, side, -100)["input_ids"]}, {"labels": jagged(labels)}


def gradients(model, output):
    return torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)


def assert_same_at(real, got, want):
    assert got.shape == want.shape
    is_per_token = got.shape[:2] == real.shape
    assert_close(*((got[real], want[real]) if is_per_token else (got, want)))


@pytest.mark.parametrize(
    ("name", "side"),
    [(name, "right") for name in ENCODERS + DECODERS + SEQ2SEQ if "Question" not in name]
    + [(name, "left") for name in [*DECODERS, "RobertaForMaskedLM"] if name not in EAGER],
)
def test_padded_calls_are_packed_and_unchanged(name, side):
    torch_jagged.disable()  # adapt alone is enough
    model, plain = pair(name)
    seen = watch(next(m for m in model.modules() if "Norm" in type(m).__name__))
    for lengths in ((5, 1, 9, 3), (2, 12, 6)):
        rows = prompts(lengths)
        inputs = padded(rows, side, plain.config.pad_token_id) | targets(name, rows, side)[0]
        got, want = model(**inputs), plain(**inputs)
        assert seen[-1].is_nested
        assert got.keys() == want.keys()
        assert_same_at(inputs["attention_mask"].bool(), got.logits, want.logits)
        assert_close(got.loss, want.loss)
        assert_close(gradients(model, got), gradients(plain, want))


@pytest.mark.parametrize("name", ENCODERS + DECODERS + SEQ2SEQ)
def test_jagged_calls_equal_the_loop(name):
    model, plain = pair(name)
    rows = prompts()
    dense, labels = targets(name, rows)
    got = model(input_ids=jagged(rows), **labels)
    assert "cache" not in got
    alone = [
        plain(input_ids=row[None], **{key: x[i][None] for key, x in labels.items()})
        for i, row in enumerate(rows)
    ]
    assert_close(list(got[1]), [output[1][0] for output in alone])
    if "Question" in name:  # Its softmax runs over the tokens, and so would count the padding.
        want = type(got)(loss=sum(output.loss for output in alone) / len(rows))
    else:
        want = plain(**padded(rows, fill=plain.config.pad_token_id), **dense)
    assert_close(got.loss, want.loss)
    assert_close(gradients(model, got), gradients(plain, want))


def test_question_answering_is_packed_unless_its_loss_reads_the_padding():
    model, plain = pair("BertForQuestionAnswering")
    rows = prompts()
    inputs, seen = padded(rows), watch(model.qa_outputs)
    real = inputs["attention_mask"].bool()
    assert_same_at(real, model(**inputs).end_logits, plain(**inputs).end_logits)
    assert seen[-1].is_nested
    inputs |= targets("Question", rows)[0]
    with pytest.warns(FallbackWarning, match="runs padded"):
        assert_close(model(**inputs).loss, plain(**inputs).loss)


@pytest.mark.parametrize("name", ["MistralForCausalLM", "Gemma2ForCausalLM", "ModernBertModel"])
def test_windows_need_no_mask_over_all_pairs(name):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor:
                self.size = max(self.size, result.numel())
            return result

    model, ids = adapt(build(name)), jagged(prompts((400, 3)))
    model(ids)
    with Largest() as largest:
        model(ids)
    assert 400 * 32 <= largest.size < 400 * 400


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("name", ["LlamaForCausalLM", "MistralForCausalLM", "GPT2LMHeadModel"])
@pytest.mark.parametrize("brings_cache", [False, True])
def test_the_cache_serves_the_next_step(name, side, brings_cache):
    model, plain = pair(name)
    seen, inputs, steps = watch(model.lm_head), padded(prompts(), side), []
    for each in (model, plain):
        cache = transformers.DynamicCache(config=each.config) if brings_cache else None
        output = each(**inputs, cache=cache)
        assert cache in (None, output.cache)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 2), value=1)
        steps.append(each(torch.full((4, 2), 7), attention_mask=mask, cache=output.cache).logits)
    assert seen[-2].is_nested
    assert_close(*steps)


def test_backbone_calls_and_logits_to_keep_are_packed():
    model, plain = pair("LlamaForCausalLM")
    seen, inputs = watch(model.model.norm), padded(prompts((5, 2, 9)), "left")
    hidden = model.model(**inputs).last_hidden_state
    assert seen[-1].is_nested
    assert hidden[:, :-1][inputs["attention_mask"][:, 1:] == 0].abs().max() == 0
    assert_close(*(each(**inputs, logits_to_keep=2).logits for each in (model, plain)))
    assert seen[-1].is_nested


def test_extra_outputs():
    model, plain = pair("BertModel", attn_implementation="eager")
    rows = prompts()
    inputs, real = padded(rows), padded(rows)["attention_mask"].bool()
    with torch.no_grad():
        got, want = (each(**inputs, output_hidden_states=True) for each in (model, plain))
    assert_close([x[real] for x in got.hidden_states], [x[real] for x in want.hidden_states])
    with pytest.warns(FallbackWarning, match="linear layers"):
        got, want = (each(**inputs, output_attentions=True).attentions for each in (model, plain))
    assert_close(*([x.transpose(1, 2)[real] for x in each] for each in (got, want)))
    got = model(jagged(rows), output_attentions=True, return_dict=False)[2]
    assert_close(got[1][2], plain(rows[2][None], output_attentions=True).attentions[1][0])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda inputs: inputs.update(labels=inputs["input_ids"]), "loss reads the padding"),
        (lambda inputs: inputs["attention_mask"][1].zero_(), "has only zeros"),
        (lambda inputs: inputs["input_ids"].clamp_(min=2), "none of its masked positions"),
    ],
)
def test_values_that_need_the_padding_keep_it(change, cause):
    model, plain = pair("GPT2LMHeadModel")
    change(inputs := padded(prompts(), "left"))
    with pytest.warns(FallbackWarning, match=cause) as caught:
        outputs = [model(**inputs)[0] for _ in range(2)]
    assert len(caught) == 1
    assert torch.equal(outputs[1], plain(**inputs)[0])


def test_a_mask_with_a_gap_is_packed():
    model, plain = pair("GPT2LMHeadModel")
    seen, inputs = watch(model.lm_head), padded(prompts())
    inputs["attention_mask"][2, 4] = 0
    assert_same_at(inputs["input_ids"] > 0, model(**inputs)[0], plain(**inputs)[0])
    assert seen[-1].is_nested


@pytest.mark.parametrize(
    ("name", "side", "cause"),
    [
        ("FNetModel", "right", "runs padded.*depends on the padding"),  # It mixes the padding in.
        ("BertModel", "left", "runs padded.*depends on the padding"),  # It pools the first column.
        *((name, "left", "runs padded.*depends on the padding") for name in EAGER),
        ("MambaForCausalLM", "left", "only in its linear layers"),
    ],
)
def test_a_trial_finds_models_that_cannot_be_packed(name, side, cause):
    model, plain = pair(name)
    inputs = padded(prompts(), side)
    with pytest.warns(FallbackWarning, match=cause):
        got = model(**inputs)
    for ours, theirs in zip(got.values(), plain(**inputs).values(), strict=True):
        if isinstance(ours, torch.Tensor):
            assert_same_at(inputs["attention_mask"].bool(), ours, theirs)


def test_jagged_input_is_padded_for_a_model_that_needs_it():
    model, plain = pair("MambaForCausalLM")
    for rows in (prompts(), prompts((32, 50, 2))):  # as long as other dims are
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            got = model(jagged(rows), labels=jagged(rows))
        assert_close(list(got.logits), [plain(row[None]).logits[0] for row in rows])
        labels = padded(rows, fill=-100)["input_ids"]
        assert_close(got.loss, plain(**padded(rows), labels=labels).loss)


def test_each_sequence_takes_its_own_branch_in_a_hook():
    model, plain = pair("BertModel")
    for each in (model, plain):
        each.encoder.layer[0].register_forward_hook(
            lambda _, x, y: y.flip(2) if y.size(1) > 9 else y
        )
    model(jagged(prompts()))
    rows = prompts((12, 4))
    assert_close(list(model(jagged(rows))[0]), [plain(row[None])[0][0] for row in rows])


def test_a_trial_leaves_no_trace():
    model = adapt(build("BertModel")).train()
    inputs, results = padded(prompts()), []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(model(**inputs))
    assert all(module.training for module in model.modules())
    assert torch.equal(results[0][0], results[1][0])


@pytest.mark.parametrize(("has_hook", "passes"), [(False, 2), (True, 3)])
def test_a_first_call_is_part_of_its_trial_unless_a_hook_could_tell(has_hook, passes):
    model, plain = pair("BertModel")
    started, ended, inputs = [], [], padded(prompts())
    model.encoder.register_forward_pre_hook(lambda *_: started.append(1))
    if has_hook:
        model.encoder.register_forward_hook(lambda *_: ended.append(1))
    real = inputs["attention_mask"].bool()
    assert_close(model(**inputs)[0][real], plain(**inputs)[0][real])
    assert (len(started), len(ended)) == (passes, has_hook)


def test_a_callers_error_is_raised_and_costs_no_speed():
    model = adapt(build("BertModel"))
    seen, inputs = watch(model.encoder), padded(prompts())
    with pytest.raises(IndexError):
        model(inputs["input_ids"] * 100, inputs["attention_mask"])
    model(**inputs)
    assert seen[-1].is_nested


def test_refusals():
    model, ids = adapt(build("LlamaForCausalLM")), jagged(prompts())
    with pytest.raises(NotImplementedError, match="use_cache"):
        model(ids, use_cache=True)
    with pytest.raises(NotImplementedError, match=r"dense one of shape \(4, 9\)"):
        model(ids, torch.ones(4, 9))
    with pytest.raises(TypeError, match="Linear"):
        adapt(torch.nn.Linear(2, 2))


def test_jagged_masks():
    model, plain = pair("BertModel")
    rows = prompts((5, 2, 9))
    for masks in (
        [torch.ones_like(row) for row in rows],
        [torch.arange(len(row)) != 1 for row in rows],
    ):
        got = model(
            **torch_jagged.collate(
                [{"input_ids": r, "attention_mask": m} for r, m in zip(rows, masks, strict=True)]
            )
        )
        assert_close(
            list(got[0]), [plain(r[None], m[None])[0][0] for r, m in zip(rows, masks, strict=True)]
        )


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_adapted_and_independent(copier):
    model, inputs = adapt(build("LlamaForCausalLM")), padded(prompts())
    want = model(**inputs).logits
    twin = copier(model)
    seen = watch(twin.lm_head)
    torch.nn.init.zeros_(model.lm_head.weight)
    assert_close(twin(**inputs).logits, want)
    assert seen[-1].is_nested


def test_a_replica_runs_its_own_modules():
    model = adapt(build("BertModel"))
    replica = model._replicate_for_data_parallel()
    replica.pooler = None
    assert replica(**padded(prompts())).pooler_output is None
    assert model(**padded(prompts())).pooler_output is not None


def test_restore_and_save_pretrained(tmp_path):
    model = build("LlamaForCausalLM")
    signature, attributes = inspect.signature(model.forward), set(vars(model))
    holder = torch.nn.Sequential(model)
    assert adapt(adapt(holder)) is holder
    assert inspect.signature(model.forward) == signature
    model.save_pretrained(tmp_path)
    assert "torch_jagged" not in (tmp_path / "config.json").read_text()
    assert restore(holder) is holder
    assert set(vars(model)) == attributes
    seen = watch(model.model.norm)
    model(**padded(prompts()))
    assert not seen[-1].is_nested


@pytest.mark.parametrize("name", ["MistralForCausalLM", "MPNetForMaskedLM"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(name, reentrant):
    still = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model, plain = (each.train() for each in pair(name, **still))
    if not model.supports_gradient_checkpointing:
        for layer in model.base_model.encoder.layer:
            layer.output.forward = lambda *args, own=layer.output.forward: (
                torch.utils.checkpoint.checkpoint(own, *args, use_reentrant=reentrant)
            )
    else:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    rows = prompts()
    inputs = padded(rows, fill=plain.config.pad_token_id) | targets(name, rows)[0]
    for each in (model, plain):
        each(**inputs).loss.backward()
    assert_close(*([p.grad for p in each.parameters()] for each in (model, plain)))


def test_torch_func_and_dynamic_quantisation():
    warnings.simplefilter("ignore")
    models, inputs = pair("BertModel"), padded(prompts())

    def gradient(model):
        def loss(parameters):
            return torch.func.functional_call(model, parameters, (), inputs)[1].sum()

        return torch.func.grad(loss)(dict(model.named_parameters()))

    assert_close(*map(gradient, models))
    quantised = [torch.ao.quantization.quantize_dynamic(m, {torch.nn.Linear}) for m in models]
    assert_close(*(model(**inputs)[1] for model in quantised))


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "distilbert/distilgpt2",
        "google-t5/t5-small",
    ],
)
def test_pretrained(name):
    try:
        model = transformers.AutoModel.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    texts = ["Hi", "Padding wastes most of a batch.", "Each of these sequences has its own length."]
    inputs = dict(tokenizer(texts, padding=True, return_tensors="pt"))
    real = inputs["attention_mask"].bool()
    if model.config.is_encoder_decoder:
        inputs |= {f"decoder_{key}": value for key, value in inputs.items()}
    results = []
    for change in (adapt, restore):
        output = change(model)(**inputs)[0]
        assert (output[~real].abs().max() == 0) == (change is adapt)
        loss = output[real].log_softmax(-1)[:, 7].mean()
        results.append(
            (output[real], torch.autograd.grad(loss, model.get_input_embeddings().weight))
        )
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-3)


def test_hidden_states_keep_their_gradients():
    inputs, results = padded(prompts()), []
    with pytest.warns(FallbackWarning, match="gradients"):
        outputs = [each(**inputs, output_hidden_states=True) for each in pair("BertModel")]
    for output in outputs:
        results.append(torch.autograd.grad(output.pooler_output.sum(), output.hidden_states[1]))
    assert_close(*results)


def test_the_backbone_of_a_multiple_choice_head_is_packed():
    model, plain = pair("BertForMultipleChoice")
    seen = watch(model.bert.encoder)
    inputs = {name: x.view(2, 2, -1) for name, x in padded(prompts()).items()}
    assert_close(model(**inputs).logits, plain(**inputs).logits)
    assert seen[-1].is_nested


def test_autocast_hides_no_small_trace_of_the_padding():
    class Normalised(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x).log_softmax(1)

    model, plain = pair("BertForQuestionAnswering")
    for each in (model, plain):
        each.qa_outputs.__class__ = Normalised
    warnings.simplefilter("ignore", FallbackWarning)
    for lengths in ((60, 59), (60, 3)):
        inputs = padded(prompts(lengths))
        with torch.autocast("cpu"):
            got, want = model(**inputs).end_logits, plain(**inputs).end_logits
    assert torch.equal(got, want)


def test_a_head_of_zeros_hides_nothing_from_a_trial():
    warnings.simplefilter("ignore", FallbackWarning)
    model, plain = pair("BertForSequenceClassification")
    inputs = padded(prompts(), "left")
    torch.nn.init.zeros_(model.classifier.weight)
    model(**inputs)
    model.load_state_dict(plain.state_dict())
    assert_close(model(**inputs).logits, plain(**inputs).logits)


def test_another_padding_token_gets_another_trial():
    model, plain = pair("GPT2ForSequenceClassification")
    model(**padded(prompts()))
    inputs = padded(prompts(), fill=1)
    with pytest.warns(FallbackWarning, match="runs padded"):
        assert_close(model(**inputs).logits, plain(**inputs).logits)


def test_a_rotary_embedding_that_depends_on_the_batch():
    warnings.simplefilter("ignore", FallbackWarning)
    rope = {"rope_type": "dynamic", "factor": 8.0, "rope_theta": 100.0}
    model, plain = pair("LlamaForCausalLM", max_position_embeddings=10, rope_parameters=rope)
    rows = prompts((3, 9))
    model(**padded(rows))
    wider = {name: torch.nn.functional.pad(x, (0, 3)) for name, x in padded(rows).items()}
    assert_same_at(wider["attention_mask"].bool(), model(**wider)[0], plain(**wider)[0])
    options = {"max_new_tokens": 8, "min_new_tokens": 8}
    want = [plain.generate(row[None], **options)[0].tolist() for row in rows]
    assert model.generate(jagged(rows), **options).tolist() == want


def test_export_on_padded_input():
    model, plain = pair("BertModel")
    inputs = padded(prompts())
    assert_close(torch.export.export(model, (), inputs).module()(**inputs)[0], plain(**inputs)[0])


@pytest.mark.parametrize("name", ["BertModel", "LlamaForCausalLM"])
def test_one_jagged_sequence(name):
    model, plain = pair(name)
    for rows in (prompts((5,)), prompts((32,))):  # as long as the model is wide
        got = model(jagged(rows))[0]
        assert got.is_nested
        assert_close(got[0], plain(rows[0][None])[0][0])
