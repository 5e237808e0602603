"""Captured plans: what each pass does, and which code must keep running as it is."""

import copy
import gc
import logging
import math
import random
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from oracle import jagged, sequences
from torch import nn
from torch.profiler import profile

from torch_jagged import freeze
from torch_jagged._freeze import capture

SCALE = 2.0
CALLS = []


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def captures(monkeypatch):
    """A list with an item for each attempt: whether it gave a plan."""
    outcomes, original = [], capture.capture

    def counted(*args):
        outcomes.append(False)
        result = original(*args)
        outcomes[-1] = True
        return result

    monkeypatch.setattr(capture, "capture", counted)
    return outcomes


class Model(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(16, 16) for _ in range(3))
        self.norm, self.table = nn.LayerNorm(16), nn.Parameter(torch.randn(16))
        self.body, self.settings, self.log = body, SimpleNamespace(scale=1.0), []

    def forward(self, x):
        return self.body(self, x)


def pair(body):
    plain = Model(body).eval()
    return freeze(copy.deepcopy(plain)), plain


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-5)


def steps_of(run):
    with profile() as recorded:
        run()
    names = [event.name.partition("::")[2] for event in recorded.events() if not event.cpu_parent]
    return [name.replace("_packed_linear", "product") for name in names]


def written_gelu(x):
    return 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x)))


def written_rms_norm(m, x):
    return m.table * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-3))


def rotated(m, x):
    y = m.a(x)
    return y * m.table + torch.cat([-y[..., 8:], y[..., :8]], -1) * x


def added_in_place(m, x):
    y = m.a(x)
    y += x
    return y


def norm_with_a_write(m, x):
    squares = x * x
    squares[..., :4].zero_()
    return m.a(x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-3))


def written_through_a_view(m, x):
    y = m.a(x)
    before = m.b(y)
    y[..., :3].zero_()
    return m.c(y) * before


# fmt: off
STEPS = {
    "aliases": (lambda m, x: m.a(x.detach().mT.mT[:].float()).contiguous(), "product"),
    "views of a fused step": (lambda m, x: m.c(F.silu(m.a(x)).mT.mT), "product product"),
    "constants": (lambda m, x: m.a(x) * m.b(m.table.exp()), "product mul"),
    "equal steps": (lambda m, x: m.a(x.sin() / x.sin()), "sin div product"),
    "siblings": (lambda m, x: m.a(x).maximum(m.b(x)) - m.c(x), "product maximum sub"),
    "relu": (lambda m, x: m.a(x).relu_(), "product"),
    "gelu": (lambda m, x: F.gelu(m.a(x)), "product"),
    "erf": (lambda m, x: (y := m.a(x)) * 0.5 * (1 + torch.erf(y / math.sqrt(2))), "product"),
    "tanh": (lambda m, x: written_gelu(m.a(x)), "product"),
    "silu": (lambda m, x: (y := m.a(x)) * y.sigmoid(), "product"),
    "near silu": (lambda m, x: (y := m.a(x)) * (1.01 * y).sigmoid(), "product mul sigmoid mul"),
    "used twice": (lambda m, x: F.relu(y := m.a(x)) - y, "product relu sub"),
    "gate": (lambda m, x: m.b(x) * F.silu(m.a(x)), "product"),
    "residual": (lambda m, x: x + F.dropout(m.a(x), training=False), "product"),
    "residual in place": (added_in_place, "product"),
    "scaled residual": (lambda m, x: torch.add(m.a(x), x, alpha=2), "product add"),
    "layer norm": (lambda m, x: m.c(m.b(y := m.norm(m.a(x) + x))) + y, "product " * 3),
    "rms norm": (lambda m, x: m.a(written_rms_norm(m, x)), "product"),
    "last norm": (lambda m, x: F.rms_norm(m.a(x), (16,)), "product _row_norm"),
    "rotation": (rotated, "product _rotary"),
    "written norm": (norm_with_a_write, "mul slice zero_ mean add rsqrt mul product"),
    "parameter": (lambda m, x: m.a(x) if isinstance(m.table, nn.Parameter) else x, "product"),
    "writes": (written_through_a_view, "product product slice zero_ product mul"),
}
# fmt: on


@pytest.mark.parametrize("name", STEPS)
def test_passes(name):
    body, steps = STEPS[name]
    (model, plain), x = pair(body), torch.randn(2, 5, 16) * 3
    assert_close(model(x), plain(x))
    assert steps_of(lambda: model(x)) == steps.split()
    rows = sequences(16, dtype=torch.float32)
    assert_close(list(model(jagged(rows))), [plain(row[None])[0] for row in rows])


def test_one_capture_serves_all_sizes_and_threads(captures):
    model, plain = pair(lambda m, x: m.b(m.norm(m.a(x)).cumsum(1)) / x.size(1))
    inputs = [torch.randn(batch, length, 16) for batch in (3, 1, 8) for length in (4, 1, 50)]
    model(inputs[0])
    with ThreadPoolExecutor(3) as pool:
        assert_close(
            list(pool.map(torch.no_grad()(model), inputs * 5)), list(map(plain, inputs * 5))
        )
    assert captures == [True]


def test_a_branch_on_a_size_gets_a_plan_for_each_side(captures):
    model, plain = pair(lambda m, x: (m.a if x.size(1) % 2 else m.b)(x).squeeze(0).dim() * x)
    for shape in [(2, 3), (2, 4), (3, 7), (1, 7), (5, 8)]:
        x = torch.randn(*shape, 16)
        assert_close(model(x), plain(x))
    assert captures == [True] * 3


def test_captures_are_bounded(captures):
    model, plain = pair(lambda m, x: m.a(x) * math.sqrt(x.size(0)) * m.settings.scale)
    for n in range(1, 30):
        assert_close(model(x := torch.randn(n, 16)), plain(x))
    assert len(captures) == 6
    for n in range(100):
        model.settings.scale = plain.settings.scale = n + 0.5
        assert_close(model(x), plain(x))
    assert len(captures) < 20


def catches(m, x):
    try:
        return m.a(x) * x.tolist()[0][0]
    except Exception:
        return x


def counts(m, x):
    m.settings.scale += 1
    return m.a(x) * m.settings.scale


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
        lambda m, x: m.a(x) * random.random(),
        lambda m, x: m.a(x) * torch.rand(16),
        lambda m, x: m.log.append(1) or m.a(x) * len(m.log),
        lambda m, x: CALLS.append(type(x)) or m.a(x),
        lambda m, x: m.a(x.add_(1)),
        lambda m, x: m.a(x) * m.table.add_(1),
        lambda m, x: m.a(x).sum() * 0 if x.dim() > 2 else x[0],
        lambda m, x: m.a(x) if isinstance(x.size(0), int) else x,
        lambda m, x: m.a(x) * len(f"{x.size(0)}"),
        lambda m, x: logging.getLogger().debug("seen") or m.a(x),
        catches,
        counts,
    ],
)
def test_code_that_no_plan_can_stand_for_runs_as_it_is(body, captures):
    results = []
    for each in pair(body):
        random.seed(0), torch.manual_seed(0), CALLS.clear()
        inputs = [torch.randn(3, 16) + sign for sign in (1, -1, 1)]
        results.append(([each(x) for x in inputs], inputs))
        assert set(CALLS) <= {torch.Tensor}
    assert_close(*results)
    assert not any(captures)


def test_settings_globals_classes_and_constants_are_followed(monkeypatch, captures):
    class Own(Model):
        offset = 0.0

    plain = Own(lambda m, x: m.a(x) * m.settings.scale * SCALE + m.offset + m.table.exp()).eval()
    model, x = freeze(copy.deepcopy(plain)), torch.randn(3, 16)
    changes = [
        lambda m: None,
        lambda m: setattr(m.settings, "scale", 3.0),
        lambda m: monkeypatch.setitem(globals(), "SCALE", 5.0),
        lambda m: setattr(Own, "offset", 1.0),
        lambda m: m.table.data[2].zero_(),
        lambda m: m.double(),
    ]
    for change in changes:
        change(model), change(plain)
        for _ in range(2):
            assert_close(model(x.to(model.table.dtype)), plain(x.to(model.table.dtype)))
    assert captures == [True] * len(changes)


def test_results_keep_their_form_and_are_the_callers_own():
    def body(m, x):
        y = m.a(x)
        return {
            "pair": (y, y),
            "other": [m.a(x), m.table * 2],
            "size": x.size(0),
            "x": x,
            "no": None,
        }

    (model, plain), x = pair(body), torch.randn(3, 16)
    for _ in range(2):
        got = model(x)
        assert_close(got, plain(x))
        assert got["pair"][0] is got["pair"][1]
        assert got["x"] is x
        got["other"][0].zero_(), got["other"][1].zero_()
        assert got["pair"][0].any()


def test_a_callers_error_keeps_its_message_and_costs_no_plan(captures):
    model, _ = pair(lambda m, x: m.a(x).relu())
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"takes 16 features, but got shape \[2, 5\]"):
            model(torch.ones(2, 5))
        assert steps_of(lambda: (model(torch.ones(2, 16)), None))[-1] == "product"
    assert captures.count(True) == 1


def test_methods_that_no_code_names_are_watched_too(monkeypatch):
    class Layer(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return self.linear2(self.linear1(x)) * SCALE

    class Dynamic(Model):
        def scaled(self, x):
            return self.a(x) * SCALE

    dynamic = Dynamic(lambda m, x: getattr(m, m.mode)(x))
    dynamic.mode, x = "scaled", torch.randn(2, 3, 16)
    for plain in (Layer(16, 2, 16).eval(), dynamic.eval()):
        model = freeze(copy.deepcopy(plain))
        for scale in (2.0, 7.0):
            monkeypatch.setitem(globals(), "SCALE", scale)
            assert_close(model(x), plain(x))


def test_a_capture_leaves_nothing_in_a_class():
    class Lazy(Model):
        made = None

        def forward(self, x):
            if Lazy.made is None:
                Lazy.made = torch.arange(16.0)
            return self.a(x) + Lazy.made

    assert type(freeze(Lazy(None))(torch.ones(2, 16))) is type(Lazy.made) is torch.Tensor


def test_a_model_with_a_plan_can_be_freed():
    model, _ = pair(lambda m, x: m.a(x).relu())
    model(torch.ones(2, 16))
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_input_of_any_strides():
    model, plain = pair(lambda m, x: m.a(x) + x)
    for x in (torch.randn(16, 3, 2).permute(2, 1, 0), torch.randn(16).expand(2, 3, 16)):
        assert_close(model(x), plain(x))


def test_a_primitive_is_not_taken_for_atens_op_of_its_name(captures):
    frozen, plain = pair(lambda m, x: F.group_norm(m.a(x).mT, 2))
    x = jagged(sequences(16, dtype=torch.float32))
    for _ in range(2):
        torch.testing.assert_close(frozen(x).unbind(), plain(x).unbind(), rtol=1e-4, atol=1e-4)
    assert captures == [True]
