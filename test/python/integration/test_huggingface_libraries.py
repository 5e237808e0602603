"""Adapted models under Trainer, PEFT and sentence-transformers."""

import copy

import peft
import pytest
import torch
import transformers
from language_models import assert_close, build, padded, pair, prompts, watch
from oracle import jagged

import torch_jagged
from torch_jagged.huggingface import adapt, restore

strict = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


def samples():
    rows = [row.tolist() for row in prompts((5, 2, 9, 3, 7, 4))]
    return [{"input_ids": row, "attention_mask": [1] * len(row), "labels": row} for row in rows]


def pad(batch):
    rows = [torch.tensor(sample["input_ids"]) for sample in batch]
    return padded(rows) | {"labels": padded(rows, fill=-100)["input_ids"]}


def trainer(folder, model, collate, data, kind="", **options):
    arguments = getattr(transformers, f"{kind}TrainingArguments")(
        folder,
        report_to="none",
        use_cpu=True,
        max_steps=3,
        optim="sgd",
        learning_rate=0.1,
        per_device_train_batch_size=3,
        per_device_eval_batch_size=4,
        save_strategy="no",
        disable_tqdm=True,
        **options,
    )
    return getattr(transformers, f"{kind}Trainer")(
        model,
        arguments,
        collate,
        data,
        data,
        compute_metrics=lambda p: {"n": (p.label_ids >= 0).sum()},
    )


@strict
@pytest.mark.parametrize("collate", [pad, torch_jagged.collate])
def test_trainer_trains_and_predicts_as_on_padded_batches(tmp_path, collate):
    model, plain = pair("LlamaForCausalLM")
    seen, data, results = watch(model.lm_head), samples(), []
    for each, collator in ((model, collate), (plain, pad)):
        run = trainer(tmp_path, each, collator, data)
        run.train()
        results.append(run.predict(data))
    assert seen[-1].is_nested
    assert_close(model.state_dict(), plain.state_dict())
    got, want = results
    assert got.metrics["test_n"] == want.metrics["test_n"] == 30
    assert_close(got.label_ids, want.label_ids)
    assert_close(got.predictions[got.label_ids >= 0], want.predictions[want.label_ids >= 0])


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("collate", [pad, torch_jagged.collate])
@pytest.mark.parametrize("options", [{"neftune_noise_alpha": 5.0}, {"bf16": True}])
def test_trainer_options(tmp_path, collate, options):
    model = adapt(build("LlamaForCausalLM"))
    run = trainer(tmp_path, model, collate, samples(), **options)
    before = run.evaluate()["eval_loss"]
    run.train()
    assert run.evaluate()["eval_loss"] < before
    seen = watch(restore(model).lm_head)
    model(**padded(prompts()))
    assert not seen[-1].is_nested


def test_seq2seq_trainer_generates_for_jagged_batches(tmp_path):
    model, plain = pair("T5ForConditionalGeneration")
    data, options = samples(), {"predict_with_generate": True, "generation_max_length": 5}
    got = trainer(tmp_path, model, torch_jagged.collate, data, "Seq2Seq", **options).predict(data)
    want = trainer(tmp_path, plain, pad, data, "Seq2Seq", **options).predict(data)
    assert_close(got.predictions, want.predictions)


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning", "ignore:Position ids")
@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
        peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    ],
    ids=lambda config: type(config).__name__,
)
def test_peft(config):
    plain = peft.get_peft_model(build("LlamaForCausalLM"), config).eval()
    model = adapt(copy.deepcopy(plain))
    inputs, rows = pad(samples()), prompts()
    assert_close(model(**inputs).loss, plain(**inputs).loss)
    left, options = padded(rows, "left"), {"max_new_tokens": 4, "min_new_tokens": 4}
    want = plain.generate(**left, **options)
    assert torch.equal(model.generate(**left, **options), want)
    if isinstance(config, peft.LoraConfig):
        got = model.generate(input_ids=jagged(rows), **options)
        assert [row[-4:] for row in got.tolist()] == want[:, -4:].tolist()


@strict
def test_sentence_transformer():
    import sentence_transformers

    try:
        model = sentence_transformers.SentenceTransformer(
            "sentence-transformers/all-MiniLM-L6-v2", device="cpu"
        )
    except OSError as error:
        pytest.skip(f"cannot get the model: {error}")
    texts = ["word " * n for n in (1, 30, 4, 11, 2, 17, 6)]
    want = model.encode(texts, batch_size=3)
    seen = watch(adapt(model)[0].auto_model.encoder)
    assert_close(model.encode(texts[:6], batch_size=3), want[:6])
    assert seen[-1].is_nested


@strict
def test_pipeline():
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    try:
        classify = transformers.pipeline("text-classification", name, device="cpu")
    except OSError as error:
        pytest.skip(f"cannot get the model: {error}")
    texts = ["Good.", "This was far too long, and nothing in it made sense.", "I liked it a lot."]
    want = classify(texts, batch_size=3)
    seen = watch(adapt(classify).model.distilbert.embeddings.LayerNorm)
    got = classify(texts, batch_size=3)
    assert seen[-1].is_nested
    assert [x["label"] for x in got] == [x["label"] for x in want]
    assert_close(*([x["score"] for x in each] for each in (got, want)))
