"""Adapting and calling a model changes nothing for other code, threads or processes."""

import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from language_models import assert_close, build, padded, pair, prompts
from oracle import jagged

import torch_jagged
from torch_jagged.huggingface import adapt

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")

UNTOUCHED = """
import sys, torch, transformers, accelerate.accelerator, transformers.trainer_seq2seq

config = transformers.LlamaConfig(
    vocab_size=9, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
)
model, ids = transformers.LlamaForCausalLM(config).eval(), torch.tensor([[0, 5, 6], [7, 8, 4]])
model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=2)

def state():
    names = [name for name in sys.modules if name.split(".")[0] in ("transformers", "accelerate")]
    owners = [torch, torch.Tensor, *model.modules(), *(sys.modules[name] for name in names)]
    owners += [x for owner in owners for x in vars(owner).values() if isinstance(x, type)]
    return {
        (id(owner), name): (owner, x)
        for owner in owners for name, x in vars(owner).items() if callable(x)
    }

def changed():
    now = state()
    return [key[1] for key, (_, x) in before.items() if now.get(key, (0, 0))[1] is not x]

before, finders = state(), list(sys.meta_path)
import torch_jagged
from torch_jagged.huggingface import adapt, restore
assert not changed(), changed()
adapt(model)(torch_jagged.collate([[5, 6], [7]]))
model.generate(ids, attention_mask=(ids > 0).long(), max_new_tokens=2)
assert changed()
restore(model)
assert not changed(), changed()
assert sys.meta_path == finders
"""


def test_importing_patches_nothing_and_restore_leaves_nothing():
    done = subprocess.run([sys.executable, "-c", UNTOUCHED], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_hook_gets_each_row_once():
    model, plain = pair("BertModel")
    inputs, collected = padded(prompts()), ([], [])
    for each, rows in zip((model, plain), collected, strict=True):
        each.encoder.register_forward_hook(lambda _, x, y, rows=rows: rows.append(y[0][:, 0]))
        each(**inputs)
    assert_close(*collected)


def test_other_threads_keep_their_dropout_and_weights_during_a_trial():
    model = adapt(torch_jagged.freeze(build("BertModel"), dtype=torch.int8)).train()
    layer, x, results = model.encoder.layer[0].intermediate.dense, torch.randn(3, 32), []

    def in_another_thread(*_):
        with ThreadPoolExecutor(1) as pool:
            results.append(pool.submit(lambda: (layer(x), model.embeddings.dropout.training)))

    model.encoder.register_forward_pre_hook(in_another_thread)
    with torch.no_grad():
        model(**padded(prompts()))
    assert len(results) > 1
    for output, is_training in (future.result() for future in results):
        assert is_training
        assert torch.equal(output, layer(x))


def test_generating_in_several_threads():
    model, plain = pair("LlamaForCausalLM")
    batches = [padded(prompts((3, n)), "left") for n in (4, 8, 16, 32, 5, 9)]
    attributes = [set(vars(layer)) for layer in model.modules()]
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda x: model.generate(**x, max_new_tokens=3), batches))
    assert attributes == [set(vars(layer)) for layer in model.modules()]
    assert_close(results, [plain.generate(**x, max_new_tokens=3) for x in batches])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_while_another_thread_is_in_a_trial():
    busy, other, inputs = adapt(build("BertModel")), adapt(build("BertModel")), padded(prompts())
    inside, forked = threading.Event(), threading.Event()

    def wait(*_):
        inside.set()
        forked.wait()

    def call():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        other(**inputs)
        other(jagged(prompts()))

    busy.encoder.register_forward_pre_hook(wait)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(busy, **inputs)
        inside.wait()
        child = multiprocessing.get_context("fork").Process(target=call)
        child.start()
        forked.set()
    child.join(60)
    status = child.exitcode
    child.kill()
    assert status == 0
