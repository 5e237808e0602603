import warnings

import asserting
import pytest
import torch
import torch.nn.functional as F
from oracle import jagged, offsets_of, sequences, tokens
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nested import nested_tensor_from_jagged
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from torch_jagged import FallbackWarning

WIDTH, VOCABULARY = 8, 11
pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 3 * WIDTH),
            nn.Linear(WIDTH, WIDTH),
        )

    def forward(self, x):
        batch, length, _ = x.shape
        q, k, v = (
            t.view(batch, length, 2, -1).transpose(1, 2)
            for t in self.qkv(self.norm(x)).chunk(3, -1)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + F.gelu(self.out(mixed.transpose(1, 2).reshape(batch, length, WIDTH)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(16, WIDTH)
        self.block, self.head = Block(), nn.Linear(WIDTH, VOCABULARY)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
        self.stack = nn.TransformerEncoder(layer, 2)

    def encoder(self, ids):
        return self.stack(self.embed(ids))

    def decoder(self, ids):
        logits = self.head(self.block(self.embed(ids) + self.place(torch.arange(ids.size(1)))))
        return F.cross_entropy(logits[:, :-1].reshape(-1, VOCABULARY), ids[:, 1:].reshape(-1))

    def recommender(self, ids):
        x = self.embed(ids)
        weights = (x * x[:, -1].unsqueeze(1)).sum(-1, keepdim=True).softmax(1)
        return self.head((weights * x).sum(1) + x.sum(1) / ids.size(1) + x.amax(1))


def outcome(function, inputs, leaves):
    y = function(*inputs)
    # A gradient with another layout than the output's, as the compiled backward may get.
    loss = y.flip(1).sin().sum() if y.is_nested else y.sin().sum()
    return y.detach(), torch.autograd.grad(
        loss, leaves, materialize_grads=True, retain_graph=function.__name__ == "eager"
    )


def assert_same(function, compiled, inputs, leaves):
    def eager(*args):
        return function(*args)

    want = outcome(eager, inputs, leaves)
    torch.testing.assert_close(outcome(compiled, inputs, leaves), want, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("name", ["encoder", "decoder", "recommender"])
def test_models_need_few_graphs(name):
    if name == "decoder" and torch.__version__ < "2.12":
        pytest.skip("this torch's cross_entropy cannot trace sizes that depend on data")
    model, counter = Model(), CompileCounterWithBackend("inductor")
    compiled = torch.compile(getattr(model, name), backend=counter, fullgraph=True)
    for _ in range(20):
        lengths = torch.randint(2, 16, (int(torch.randint(2, 9, ())),)).tolist()
        ids = torch.nested.nested_tensor(tokens(VOCABULARY, lengths), layout=torch.jagged)
        assert_same(getattr(model, name), compiled, [ids], list(model.parameters()))
    assert counter.frame_count <= 3


def with_writes(x):
    y = x * 2
    y[..., :2].mul_(3)
    y[:, 0] = 1
    return y


def causal(x):
    steps = torch.arange(x.size(1))
    lower = torch.ones(x.size(1), x.size(1), dtype=x.dtype).tril()
    return (x @ x.mT).masked_fill(steps[:, None] < steps, 0) * lower


PROGRAMS = {
    "masks": causal,
    "a bound": asserting.bounded,
    "size arithmetic": lambda x: x.narrow(1, 0, (x.size(1) + 1) // 2).sum(1) / (2 * x.size(1) - 1),
    "rows by size": lambda x: x.reshape(x.size(0) * x.size(1), -1).sin(),
    "batch second": lambda x: F.layer_norm(x.transpose(0, 1).cumsum(0), (WIDTH,)).transpose(0, 1),
    "normalised weights": lambda x: (w := 0.9 ** torch.arange(x.size(1)).double()) / w.sum() @ x,
    "checkpoint": lambda x: checkpoint(lambda y: y.softmax(1).sin(), x, use_reentrant=False),
    "softmax": lambda x: x.softmax(1),
    "norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "slice": lambda x: x[:, 1:].cumsum(1),
    "cat": lambda x: torch.cat([x.mean(1, keepdim=True), x], 1),
    "expand": lambda x: torch.cat([x.mean(1, keepdim=True).expand_as(x), x], 2),
    "like": lambda x: torch.ones_like(x) + x.new_zeros(x.shape) + x,
    "padded": lambda x: x.to_padded_tensor(0.0),
    "pairs": lambda x: (x @ x.mT.cos()).softmax(2),
    "view": lambda x: x.mT,
    "viewed back": lambda x: x.reshape(-1, WIDTH).sin().view(x.shape),
    "built inside": lambda x: nested_tensor_from_jagged(
        x.contiguous().values(), x.contiguous().offsets()
    ).sum(1),
    "writes": with_writes,
}


@pytest.mark.parametrize("layout", ["packed", "holes"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_rules_trace(name, layout):
    compiled = torch.compile(PROGRAMS[name], backend="aot_eager", fullgraph=True)
    for lengths in ((4, 4, 4), (1, 6, 2, 3)):
        parts = [part.requires_grad_() for part in sequences(WIDTH, lengths=lengths)]
        assert_same(PROGRAMS[name], compiled, [jagged(parts, layout)], parts)


def test_convolution_needs_few_graphs():
    layers = nn.Conv1d(3, 4, 3, 2, 1), nn.Conv1d(4, 4, 2, padding="same", groups=2)
    convolution = nn.Sequential(*layers, nn.ConvTranspose1d(4, 2, 3, 2, output_padding=1))
    counter = CompileCounterWithBackend("inductor")

    def pooled(x):
        return convolution(x.mT).relu().mean(2)

    compiled = torch.compile(pooled, backend=counter, fullgraph=True)
    for longest in range(5, 11):
        x = jagged(sequences(3, lengths=(4, longest, 2), dtype=torch.float32))
        assert_same(pooled, compiled, [x], list(convolution.parameters()))
    assert counter.frame_count == 1


@pytest.mark.parametrize("layout", ["packed", "holes"])
def test_a_write_to_an_input(layout):
    def scale(x, factor):
        x.mul_(factor)[:, 0] = 1
        return x.sum(1)

    compiled, factor = torch.compile(scale, backend="aot_eager", fullgraph=True), torch.randn(3)
    for lengths in ((2, 3), (4, 1, 2)):
        parts = [part.requires_grad_() for part in sequences(3, lengths=lengths)]
        outcomes = []
        for function in (scale, compiled):
            x = jagged(parts, layout)
            loss = function(x, factor).sin().sum() + x.cos().sum()
            outcomes.append((x, torch.autograd.grad(loss, parts)))
        torch.testing.assert_close(*outcomes)


def test_a_write_to_a_view_that_is_an_input_reaches_its_source():
    x = jagged(sequences(lengths=(2, 3))).zero_()
    add = torch.compile(lambda y: y.add_(1), backend="aot_eager")
    add(x[:, 1:])
    with pytest.warns(FallbackWarning, match="a copy that stands for a view"):
        add(x[:, ::2])
    with pytest.warns(FallbackWarning, match="a copy that stands for a view"):
        torch.compile(lambda y, _: y.add_(1) * _[:, 0], backend="aot_eager")(x[:, 0], x * 1)
    assert x.tolist() == [[2, 1], [2, 1, 2]]


def test_a_write_to_an_output_reaches_its_source_or_raises():
    x = jagged(sequences(lengths=(2, 3))).fill_(1)
    views = torch.compile(
        lambda x: (x[:, 1:], x[:, ::2], x[:, 0], (x * 2)[:, 0]), backend="aot_eager"
    )
    tail, *copies, own = views(x)
    for copy in copies:
        with pytest.raises(RuntimeError, match=r"cannot write .* result of a compiled function"):
            copy.zero_()
        assert copy.eq(1).all()
    assert tail.zero_().values().tolist() == [0] * 3
    for copy in copies:
        with pytest.raises(RuntimeError, match="the original has changed"):
            copy.sum()
    assert (own.add_(1).tolist(), x.tolist()) == ([3, 3], [[1, 0], [1, 0, 0]])


def stale(x):
    x = x * 1
    views = x[:, 1:], x[:, ::2], x[:, -1]
    x[:, 0].mul_(2)
    x.add_(1)
    return tuple(view + 0 for view in views)


def regrouped_after_a_break(x):
    flat = x.reshape(-1, 2).sin()
    torch._dynamo.graph_break()
    return flat.view(x.size(0), -1)


@pytest.mark.parametrize(
    "function",
    [
        stale,
        lambda x: x[:, 1:].values().sum() * 0 + x.reshape(-1, 2).sum(1).view(len(x), -1),
        regrouped_after_a_break,
    ],
)
def test_views_and_flattened_batches_mean_what_they_do_in_eager_code(function):
    compiled = torch.compile(function, backend="aot_eager")
    for lengths in [(2, 6), (3, 2, 4), (5, 3)]:
        x = jagged(sequences(2, lengths=lengths))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FallbackWarning)
            torch.testing.assert_close(compiled(x), function(x))


def test_a_slice_that_is_an_input_keeps_its_parts_packed():
    x = jagged(sequences(2))[:, 1:]
    parts = torch.compile(lambda x: (x.values() * 1, x.offsets()), backend="aot_eager")(x)
    torch.testing.assert_close(parts, (x.values(), x.offsets()))


def test_an_output_remembers_that_it_is_flattened():
    x = jagged(sequences(2, lengths=(3, 2, 7)))
    sums = torch.compile(lambda x: x.view(-1, 2).sum(1), backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(sums(x).view(3, -1), x.sum(2))
    starts = torch.compile(lambda x: torch.arange(len(x)) * x.size(1), backend="aot_eager")
    with pytest.raises(RuntimeError, match="multiplying a batch of integers"):
        x.values()[starts(x)]


def test_a_flat_index_is_refused():
    first = torch.compile(
        lambda x: x.view(-1, 2)[torch.arange(len(x)) * x.size(1)], backend="aot_eager"
    )
    with pytest.raises(RuntimeError, match="multiplying a batch of integers"):
        first(jagged(sequences(2, lengths=(5, 2, 3))))


def test_a_ragged_size_crosses_a_graph_break():
    def mean(x):
        shape, steps = x.shape, x.size(1) - 1
        torch._dynamo.graph_break()
        return x.sum(1) / (steps + 1) + x.new_ones(shape).sum(1)

    compiled = torch.compile(mean, backend="aot_eager")
    for lengths in ((2, 3), (4, 1, 2)):
        x = jagged(sequences(3, lengths=lengths))
        torch.testing.assert_close(compiled(x), mean(x))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_branch_on_an_inputs_size_is_guarded(fullgraph):
    def branch(x):
        return x * 0 if x.size(1) == 2 else x + 1 if x.size(1) > 1 else x - 1

    compiled = torch.compile(branch, backend="aot_eager", fullgraph=fullgraph)
    for lengths in ((3, 4), (2, 2), (1, 1), (5, 3)):
        x = jagged(sequences(lengths=lengths))
        torch.testing.assert_close(compiled(x), branch(x))
    with pytest.raises(RuntimeError, match=r"no one answer"):
        compiled(jagged(sequences(lengths=(1, 3))))


@pytest.mark.xfail(torch.__version__ < "2.14", reason="such an assert is refused there")
def test_a_bound_on_a_derived_size_is_checked_when_the_graph_runs():
    compiled = torch.compile(asserting.bounded_after_a_cut, backend="aot_eager", fullgraph=True)
    compiled(jagged(sequences(lengths=(2, 4))))
    with pytest.raises(RuntimeError, match="assertion failed"):
        compiled(jagged(sequences(lengths=(5, 6))))


def test_what_a_graph_cannot_serve_runs_eagerly_and_warns():
    compiled = torch.compile(lambda x: x * x[:, :1], backend="aot_eager", fullgraph=True)
    x = jagged(sequences(3))
    with pytest.warns(FallbackWarning, match="the compiled one failed"):
        torch.testing.assert_close(compiled(x), x * x[:, :1])


def test_inference_mode():
    compiled = torch.compile(lambda x: (x.softmax(1), x.mT), backend="aot_eager", fullgraph=True)
    with torch.inference_mode():
        x = jagged(sequences(3))
        torch.testing.assert_close(compiled(x), (x.softmax(1), x.mT))


def test_a_graph_still_checks_lengths_and_offsets():
    add = torch.compile(lambda x, y: (x + y).sum(), fullgraph=True)
    add(jagged(sequences(lengths=(2, 3))), jagged(sequences(lengths=(2, 3))))
    with pytest.raises(RuntimeError, match="sequence 0 has 2 rows in one and 3"):
        add(jagged(sequences(lengths=(2, 3))), jagged(sequences(lengths=(3, 2))))
    build = torch.compile(lambda v, o: nested_tensor_from_jagged(v, o).sum(1), backend="aot_eager")
    with pytest.raises(RuntimeError, match="must not decrease"):
        build(torch.ones(5), torch.tensor([0, 4, 3, 5]))


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    class Pooled(Block):
        def forward(self, values, offsets):
            x = super().forward(nested_tensor_from_jagged(values, offsets))
            x = asserting.bounded(x)
            return x[:, 1:].sum(1) / (x.size(1) + 1) + torch.ones_like(x).sum(1)

    module, varies = Pooled(), {0: torch.export.Dim.DYNAMIC}
    example = torch.randn(9, WIDTH), offsets_of([2, 3, 4])
    program = torch.export.export(module, example, dynamic_shapes=(varies, varies), strict=strict)
    other = torch.randn(14, WIDTH), offsets_of([5, 1, 2, 6])
    for form in (program, program.run_decompositions()):
        torch.testing.assert_close(form.module()(*other), module(*other))
        with pytest.raises(RuntimeError, match=r"ragged size|assertion failed"):
            form.module()(torch.randn(17, WIDTH), offsets_of([9, 8]))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, m: x @ m[..., :3],
        lambda x, m: x.mT @ x,
        lambda x, m: (x @ x.mT) @ x,
        lambda x, m: F.scaled_dot_product_attention(x, x, x),
    ],
)
@pytest.mark.parametrize("inference", [False, True])
def test_flops_match_the_dense_count(function, inference):
    def count(x, m):
        with (
            torch.inference_mode(inference and x.is_nested),
            FlopCounterMode(display=False) as counter,
        ):
            function(x, m)
        return counter.get_total_flops()

    parts, m = sequences(WIDTH), torch.randn(4, WIDTH, WIDTH, dtype=torch.float64)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert count(jagged(parts), m) == sum(count(part[None], m[:1]) for part in parts) > 0


def test_padding_a_dense_op_and_unpadding():
    def through_padding(x):
        padded = x.to_padded_tensor(0.0).sin()
        return torch.nested.narrow(padded, 1, 0, x.offsets().diff(), layout=torch.jagged) * 2

    compiled = torch.compile(through_padding)
    for lengths in ((3, 6, 4), (9, 1, 2)):
        parts = [part.requires_grad_() for part in sequences(3, lengths=lengths)]
        assert_same(through_padding, compiled, [jagged(parts)], parts)
