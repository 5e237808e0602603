"""Adapted transformers models under Inductor and torch.export."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import tokens
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend

import torch_jagged

transformers = pytest.importorskip("transformers")
from torch_jagged.huggingface import adapt  # noqa: E402

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
EXAMPLE = Path(__file__).parents[3] / "examples/aot_inductor"
SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


@pytest.fixture(params=["BertModel", "LlamaForCausalLM"])
def model(request):
    torch.compiler.reset()
    cls = getattr(transformers, request.param)
    return adapt(cls(cls.config_class(**SIZES)).eval())


def batches():
    return [torch_jagged.collate(tokens(50, lengths)) for lengths in ((3, 6, 4), (7, 2, 9))]


def test_forward_and_backward(model):
    if model.can_generate() and torch.__version__ < "2.12":
        pytest.xfail("torch cannot trace cross_entropy on a number of rows that the graph computes")
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True)
    parameters = list(model.parameters())

    def step(function, ids):
        labels = {"labels": ids} if model.can_generate() else {}
        loss = function(ids, **labels)[0].sin().sum()
        return loss, torch.autograd.grad(loss, parameters, materialize_grads=True)

    for ids in batches():
        torch.testing.assert_close(step(compiled, ids), step(model, ids), atol=1e-4, rtol=1e-3)
    assert counter.frame_count == 1


@torch.no_grad()
def test_compiles_without_enable(model):
    torch_jagged.disable()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for ids in batches():
        torch.testing.assert_close(compiled(ids)[0], model(ids)[0], atol=1e-4, rtol=1e-3)


def test_a_branch_that_splits_the_batch_runs_eagerly(model):
    norm = next(inner for inner in model.modules() if "Norm" in type(inner).__name__)
    norm.forward = lambda x, own=norm.forward: own(x) * (2 if x.size(1) % 2 else 1)
    compiled = torch.compile(model, backend="aot_eager")
    for ids in batches():
        want = [model(row[None])[0][0] for row in ids]
        torch.testing.assert_close(list(compiled(ids)[0]), want, atol=1e-4, rtol=1e-3)


def test_an_exported_program_gives_each_sequence_its_own_result(model):
    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model.base_model

        def forward(self, ids, offsets):
            return self.model(torch_jagged.from_cu_seqlens(ids, offsets))[0].mean(1)

    norm = next(inner for inner in model.modules() if "Norm" in type(inner).__name__)
    norm.forward = lambda x, own=norm.forward: own(x) / x.norm()
    first, second = ((ids.values(), ids.offsets()) for ids in batches())
    varies = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Encoder(), first, dynamic_shapes=(varies, varies))
    want = torch.cat([model.base_model(row[None])[0].mean(1) for row in second[0].split([7, 2, 9])])
    table = model.get_input_embeddings().weight
    results = [
        (x, torch.autograd.grad(x.sin().sum(), table)) for x in (program.module()(*second), want)
    ]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


@torch.no_grad()
@torch._inductor.config.patch(freezing=True)
def test_freezing(model):
    compiled = torch.compile(model, fullgraph=True)
    for ids in batches():
        torch.testing.assert_close(compiled(ids)[0], model(ids)[0], atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_padded_batch(model, fullgraph):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=fullgraph)
    for ids in batches():
        padded, mask = torch_jagged.to_padded(ids)
        got = compiled(padded, attention_mask=mask)[0][mask]
        torch.testing.assert_close(got, model(ids)[0].values(), atol=1e-4, rtol=1e-3)
    assert counter.op_count > 30


def test_an_exported_model_runs_from_cpp(tmp_path):
    subprocess.run([sys.executable, EXAMPLE / "export.py", tmp_path], check=True)
    prefix = f"-DCMAKE_PREFIX_PATH={Path(torch_jagged.__file__).parent}"
    subprocess.run(["cmake", "-S", EXAMPLE, "-B", tmp_path, prefix], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    assert "[5, 32]" in subprocess.check_output([tmp_path / "run", tmp_path], text=True)
    assert "python" not in subprocess.getoutput(f"ldd {tmp_path}/run | cut -d= -f1")


@pytest.mark.parametrize("activation", [nn.GELU(), nn.GELU("tanh"), nn.SiLU()], ids=str)
def test_a_training_step_has_its_activation_in_the_products(activation):
    model = nn.Sequential(nn.Linear(32, 48), activation, nn.Linear(48, 32))
    rows = [torch.randn(n, 32) for n in (5, 1, 20)]
    compiled = torch.compile(lambda x: model(x).sin().sum(), fullgraph=True)
    with torch.profiler.profile() as recorded:
        got = torch.autograd.grad(compiled(torch_jagged.collate(rows)), list(model.parameters()))
    want = torch.autograd.grad(model(torch.cat(rows)).sin().sum(), list(model.parameters()))
    torch.testing.assert_close(got, want)
    if torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        assert sum(e.name == "jagged::_fused_linear" for e in recorded.events()) >= 2


@pytest.mark.parametrize("options", [{"padding_idx": 2}, {"scale_grad_by_freq": True}], ids=str)
def test_an_embeddings_gradient_comes_from_the_eager_kernel(options):
    table = nn.Embedding(7, 20, **options)
    compiled = torch.compile(lambda ids: table(ids).sin().sum(), fullgraph=True)
    for lengths in [(5, 0, 20), (3, 9)]:
        rows = [torch.randint(7, (n,)) for n in lengths]
        with torch.profiler.profile() as recorded:
            got = torch.autograd.grad(compiled(torch_jagged.collate(rows)), table.weight)
        want = torch.autograd.grad(table(torch.cat(rows)).sin().sum(), table.weight)
        torch.testing.assert_close(got, want)
        assert "jagged::_table_gradient" in {event.name for event in recorded.events()}
