"""An adapted model's generate, against each prompt alone and against the usual padded call."""

import warnings

import pytest
import torch
import transformers
from language_models import assert_close, padded, pair, prompts, watch
from oracle import jagged

from torch_jagged import FallbackWarning
from torch_jagged.huggingface import adapt

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")

GREEDY = {"max_new_tokens": 8, "do_sample": False}
STOPS = list(range(1, 50, 6))  # so many that rows end at different steps
PACKED = [
    "BloomForCausalLM",
    "GPT2LMHeadModel",
    "Gemma2ForCausalLM",
    "GptOssForCausalLM",
    "Llama4ForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "OPTForCausalLM",
]


def alone(model, rows, **options):
    return [
        result.tolist()
        for row in rows
        for result in model.generate(
            row[None], attention_mask=torch.ones(1, len(row)).long(), **options
        )
    ]


@pytest.mark.parametrize(
    "name", [*PACKED, "BartForConditionalGeneration", "T5ForConditionalGeneration"]
)
def test_greedy_tokens(name):
    model, plain = pair(name)
    options = GREEDY | {"eos_token_id": STOPS}
    for rows in (prompts(), prompts((7, 2, 2, 11, 4))):
        assert model.generate(jagged(rows), **options).tolist() == alone(plain, rows, **options)
        inputs = padded(rows, "left" if name in PACKED else "right")
        assert torch.equal(model.generate(**inputs, **options), plain.generate(**inputs, **options))


@pytest.mark.parametrize("is_jagged", [False, True])
def test_only_real_tokens_of_unfinished_rows_are_computed(is_jagged):
    model, plain = pair("LlamaForCausalLM")
    rows, options = prompts((7, 2, 2, 11, 4, 5)), GREEDY | {"eos_token_id": STOPS}
    inputs = {"input_ids": jagged(rows)} if is_jagged else padded(rows, "left")
    seen = watch(model.model.embed_tokens)
    model.generate(**inputs, **options)
    seen.clear()
    model.generate(**inputs, **options)
    results = alone(plain, rows, **options)
    assert len({len(result) - len(row) for result, row in zip(results, rows, strict=True)}) > 1
    assert sum(ids.numel() for ids in seen) == sum(len(result) - 1 for result in results)


def test_the_cache_grows_beyond_its_first_room():
    model, plain = pair("GPT2LMHeadModel", num_hidden_layers=1)
    rows, options = (
        prompts((3, 6)),
        {"max_new_tokens": 70, "min_new_tokens": 70, "no_repeat_ngram_size": 2},
    )
    assert model.generate(jagged(rows), **options).tolist() == alone(plain, rows, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 12},
        GREEDY | {"stopping_criteria": [transformers.MaxLengthCriteria(11)]},
        {"max_length": 14, "min_length": 10, "eos_token_id": STOPS, "forced_eos_token_id": 7},
        GREEDY | {"repetition_penalty": 3.0, "sequence_bias": [[[0], 2.0]]},
        GREEDY | {"no_repeat_ngram_size": 1, "min_new_tokens": 3, "eos_token_id": STOPS},
        GREEDY | {"stopping_criteria": [lambda ids, _: ids[:, -1] % 3 == 0], "eos_token_id": None},
        {
            "generation_config": transformers.GenerationConfig(
                max_new_tokens=3, suppress_tokens=STOPS
            )
        },
    ],
)
def test_rules_see_no_padding(options):
    model, plain = pair("LlamaForCausalLM")
    rows = prompts((5, 1, 9, 5))
    rows[0][2] = 0  # the pad token, as a real one
    assert model.generate(jagged(rows), **options).tolist() == alone(plain, rows, **options)
    inputs = padded(rows, "left")
    assert torch.equal(model.generate(**inputs, **options), plain.generate(**inputs, **options))


def test_sampling_draws_what_the_padded_call_draws():
    model, plain = pair("MistralForCausalLM")
    rows = prompts()
    options = {"max_new_tokens": 6, "do_sample": True, "top_p": 0.9, "num_return_sequences": 2}
    options["eos_token_id"], results = STOPS, []
    for each, inputs in (
        (plain, padded(rows, "left")),
        (model, padded(rows, "left")),
        (model, {"inputs": jagged(rows)}),
    ):
        torch.manual_seed(1)
        results.append(each.generate(**inputs, **options))
    want, got, ragged = results
    assert torch.equal(got, want)
    for i, row in enumerate(ragged):
        assert torch.equal(row, want[i, 9 - len(rows[i // 2]) :][: len(row)])


def test_streamer_and_allowed_tokens_get_the_whole_batch():
    class Streamer(list):
        put = list.append

        def end(self):
            self.append(torch.empty(0))

    def allowed(row, _):
        return [10 + row, 20 + row]

    model, plain = pair("LlamaForCausalLM")
    rows, streams = prompts(), (Streamer(), Streamer())
    options = GREEDY | {"prefix_allowed_tokens_fn": allowed}
    model.generate(jagged(rows), streamer=streams[0], **options)
    plain.generate(**padded(rows, "left"), streamer=streams[1], **options)
    assert [x.tolist() for x in streams[0]] == [x.tolist() for x in streams[1]]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LlamaForCausalLM", {"use_cache": False}),
        (
            "LlamaForCausalLM",
            {"guidance_scale": 3.0, "negative_prompt_ids": torch.tensor([[7, 9]])},
        ),
        ("LlamaForCausalLM", {"forced_bos_token_id": 5, "begin_suppress_tokens": range(4, 50)}),
        ("LlamaForCausalLM", {"encoder_repetition_penalty": 5.0, "bad_words_ids": [[3, 4]]}),
        ("LlamaForCausalLM", {"num_beams": 2}),
        ("MambaForCausalLM", {}),
    ],
)
def test_each_prompt_gets_an_option_as_it_would_alone(name, options):
    warnings.simplefilter("ignore", FallbackWarning)
    model, plain = pair(name)
    rows, options = prompts(), GREEDY | options
    assert model.generate(jagged(rows), **options).tolist() == alone(plain, rows, **options)
    if "negative_prompt_ids" in options:
        options["negative_prompt_ids"] = options["negative_prompt_ids"].expand(4, -1)
    inputs = padded(rows, "left")
    assert torch.equal(model.generate(**inputs, **options), plain.generate(**inputs, **options))


def test_a_processor_knows_its_rows_when_prompts_run_alone():
    model, _ = pair("LlamaForCausalLM")
    rule = transformers.PrefixConstrainedLogitsProcessor(lambda row, _: [10 + row], 1)
    with pytest.warns(FallbackWarning, match="one prompt at a time"):
        got = model.generate(jagged(prompts()), logits_processor=[rule], **GREEDY)
    assert got[:, -1].tolist() == [10, 11, 12, 13]


def test_an_option_that_is_not_known_is_not_packed(monkeypatch):
    original = transformers.GenerationConfig.__init__

    def with_new_option(config, **options):
        config.novelty = options.pop("novelty", None)
        original(config, **options)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", with_new_option)
    model, plain = pair("LlamaForCausalLM")
    rows = prompts()
    with pytest.warns(FallbackWarning, match="one prompt at a time, because novelty is set"):
        got = model.generate(jagged(rows), novelty=2, **GREEDY)
    assert got.tolist() == alone(plain, rows, **GREEDY)


@pytest.mark.parametrize("beams", [1, 2])
def test_a_dict_of_results_gives_transition_scores(beams):
    if beams > 1:
        warnings.simplefilter("ignore", FallbackWarning)
    model, plain = pair("LlamaForCausalLM")
    rows, options = prompts(), GREEDY | {"eos_token_id": STOPS, "num_beams": beams}
    options |= {"return_dict_in_generate": True, "output_scores": True}

    def scores(each, ids):
        output = each.generate(ids, **options)
        parts = output.sequences, output.scores, output.get("beam_indices")
        return output.sequences, each.compute_transition_scores(*parts, normalize_logits=True)

    sequences, got = scores(model, jagged(rows))
    want = [scores(plain, row[None]) for row in rows]
    assert sequences.tolist() == [x[0].tolist() for x, _ in want]
    assert_close(list(got), [x[0] for _, x in want])


def test_refusals():
    model, _ = pair("LlamaForCausalLM")
    with pytest.raises(ValueError, match="prompt 1 is"):
        model.generate(jagged(prompts((2, 0))), **GREEDY)
    with pytest.raises(ValueError, match=r"jagged attention_mask.*\(4, 9\)"):
        model.generate(jagged(prompts()), attention_mask=torch.ones(4, 9), **GREEDY)
    with pytest.raises(ValueError, match="not used by the model"):
        model.generate(jagged(prompts()), no_such_option=1, **GREEDY)


@pytest.mark.parametrize(
    ("name", "loader", "options"),
    [
        ("distilbert/distilgpt2", transformers.AutoModelForCausalLM, {"stop_strings": [" the"]}),
        ("google-t5/t5-small", transformers.AutoModelForSeq2SeqLM, {}),
    ],
)
def test_pretrained(name, loader, options):
    try:
        model, tokenizer = (
            loader.from_pretrained(name),
            transformers.AutoTokenizer.from_pretrained(name),
        )
    except OSError as error:
        pytest.skip(f"cannot get {name}: {error}")
    texts = ["translate English to German: The house is small.", "Once upon a time", "Most of"]
    rows = [torch.tensor(row) for row in tokenizer(texts).input_ids]
    options = GREEDY | options | {"tokenizer": tokenizer}
    want = alone(model, rows, **options)
    assert adapt(model).generate(jagged(rows), **options).tolist() == want


def test_padding_on_the_right_gives_what_it_gave():
    model, plain = pair("LlamaForCausalLM")
    inputs = padded(prompts())
    with pytest.warns(FallbackWarning, match="only padding"):
        assert torch.equal(model.generate(**inputs, **GREEDY), plain.generate(**inputs, **GREEDY))
