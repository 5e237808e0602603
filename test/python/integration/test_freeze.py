"""Frozen models, against the same models as they were."""

import copy
import pickle
import threading
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, jagged, sequences
from torch import nn
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from torch_jagged import FallbackWarning, freeze, unfreeze

ERROR = {None: 1e-5, torch.bfloat16: 1e-2, torch.int8: 3e-2}


@pytest.fixture(autouse=True)
def _no_gradients():
    with torch.no_grad():
        yield


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.up, self.down = nn.Linear(20, 70), nn.Linear(70, 20)
        self.activation, self.dropout = activation, nn.Dropout()

    def forward(self, x):
        return x + self.dropout(self.down(self.activation(self.up(x))))


class Three(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(20, 8), nn.Linear(20, 33), nn.Linear(20, 5, bias=False)

    def forward(self, x, between=lambda x: x):
        first = self.q(x)
        x = between(x)
        return torch.cat([first, self.k(x), self.v(x)], -1)


def parts():
    return sequences(20, dtype=torch.float32)


def assert_near(got, want, dtype=None):
    got, want = (torch.cat(list(x)).float() for x in (got, want))
    assert (got - want).norm() <= ERROR[dtype] * want.norm()


def loop(model, rows):
    return [model(row[None])[0] for row in rows]


def ops_of(run):
    with profile() as recorded:
        run()
    return [event.name for event in recorded.events()]


@pytest.mark.parametrize("dtype", ERROR)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_jagged_and_dense_input(dtype, layout):
    plain, rows = nn.Sequential(Block(F.gelu), Three()).eval(), parts()
    model = freeze(copy.deepcopy(plain), dtype=dtype)
    for _ in range(2):
        assert_near(model(jagged(rows, layout)), loop(plain, rows), dtype)
    assert_near(loop(model, rows), loop(plain, rows), dtype)
    assert model(torch.empty(0, 20)).shape == (0, 46)
    assert model(jagged(rows).transpose(0, 1)).transpose(0, 1)[1].shape == (7, 46)


@pytest.mark.parametrize("residual", [torch.ones(20), torch.ones(4, 1, 20), torch.tensor(2), 1.5])
def test_a_residual_may_broadcast(residual):
    class Adds(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(20, 20)

        def forward(self, x, other):
            return self.layer(x) + other

    plain, x = Adds(), jagged(parts())
    assert_near(freeze(copy.deepcopy(plain))(x, residual), plain(x, residual))


def test_hooks_training_mode_and_new_children_are_followed():
    model, x = freeze(Block(nn.ReLU())), torch.randn(3, 20)
    with model.down.register_forward_hook(lambda *_: torch.zeros(3, 20)):
        assert torch.equal(model(x), x)
    assert (model.train()(x) == x).any()
    model.eval().down = nn.AdaptiveAvgPool1d(20)
    assert_near(model(x), x + model.down(model.up(x).relu()))


@pytest.mark.parametrize("dtype", ERROR)
def test_torch_encoder(dtype):
    plain, rows = nn.TransformerEncoderLayer(20, 2, 40, batch_first=True).eval(), parts()
    model = freeze(copy.deepcopy(plain), dtype=dtype)
    assert_near(model(jagged(rows)), loop(plain, rows), dtype)
    assert "aten::addmm" not in ops_of(lambda: model(jagged(rows)))


def test_copies_and_new_weights():
    plain, other, x = (
        nn.Sequential(Block(F.gelu), Three()).eval(),
        Block(F.gelu),
        torch.randn(4, 20),
    )
    model = freeze(copy.deepcopy(plain), dtype=torch.int8)
    assert model.state_dict().keys() == plain.state_dict().keys()
    twins = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    before = model(x)
    for each in (model, plain):
        each[0].load_state_dict(other.state_dict())
    assert_near(model(x), plain(x), torch.int8)
    assert all(torch.equal(twin(x), before) for twin in twins)
    assert_near(freeze(model)(x), plain(x))


def test_a_bfloat16_model_keeps_its_dtype():
    plain, x = Block(F.gelu).eval().bfloat16(), torch.randn(4, 20).bfloat16()
    got = freeze(copy.deepcopy(plain))(x)
    assert got.dtype == torch.bfloat16
    assert_near(got, plain(x), torch.bfloat16)


@pytest.mark.parametrize("dtype", ERROR)
def test_a_row_that_is_not_finite_spoils_only_itself(dtype):
    plain, x = nn.Linear(20, 6), torch.randn(5, 20)
    x[0, 3], x[1, 19], x[2], x[3] = torch.nan, torch.inf, 0, x[3] * 1e20
    got = freeze(copy.deepcopy(plain), dtype=dtype)(x)
    assert not got[:2].isfinite().any()
    for row in range(2, 5):
        assert_near(
            got[row, None].double() / x[row].abs().max().clamp(1),
            plain(x)[row, None].double() / x[row].abs().max().clamp(1),
            dtype,
        )


@pytest.mark.parametrize("make", [lambda: torch.randn(5, 20), lambda: jagged(parts())])
def test_gradients_raise_until_it_is_unfrozen(make):
    model, x = freeze(Block(F.gelu)), make()
    want = model(x)
    with torch.enable_grad():
        got = model(x)
        assert_near(got, want)
        with pytest.raises(RuntimeError, match="frozen model has no gradients"):
            got.sum().backward()
        unfreeze(model)(x).sum().backward()
    assert model.up.weight.grad.any()
    assert [vars(m).keys() for m in model.modules()] == [
        vars(m).keys() for m in Block(F.gelu).modules()
    ]


def test_compiled_code_gets_the_passes_and_follows_the_weights():
    model, x = freeze(Block(F.gelu)), jagged(parts())
    compiled = torch.compile(model, fullgraph=True)
    for _ in range(2):
        assert_near(compiled(x), model(x))
        model.up.weight.data[3] += 1
    with profile(record_shapes=True) as recorded:
        compiled(x)
    first, second = (
        e.input_shapes for e in recorded.events() if e.name == "jagged::_packed_linear"
    )
    assert second[5] == first[0]  # the residual


def test_refusals():
    model = nn.Sequential(nn.Linear(20, 3), nn.Linear(3, 3).double())
    with pytest.raises(TypeError, match=r"1 has torch.float64"):
        freeze(model, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"got torch.float16"):
        freeze(model, dtype=torch.float16)
    with pytest.raises(TypeError, match="got function"):
        freeze(parts)
    assert model.training
    assert "forward" not in vars(model[0])
    with pytest.warns(FallbackWarning, match="float64"):
        freeze(model)
    with pytest.raises(RuntimeError, match=r"takes 20 features, but got shape \[2, 19\]"):
        model[0](torch.ones(2, 19))
    with pytest.raises(RuntimeError, match="takes 20 features"):
        model[0](jagged(parts()).mT)
    with pytest.warns(FallbackWarning, match="no layer to pack"):
        freeze(nn.LSTM(2, 2))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.up.weight.data.mul_(2),
        lambda model: model.up.weight.data[5, 7].add_(3),
        lambda model: model.up.weight.detach().numpy().fill(0.5),
        lambda model: setattr(model.up.weight, "data", model.up.weight.flip(0)),
        lambda model: model.down.bias.data.add_(1),
        lambda model: setattr(model.activation, "approximate", "tanh"),
        lambda model: setattr(model, "activation", nn.Tanh()),
        lambda model: nn.utils.parametrizations.orthogonal(
            model.up, orthogonal_map="cayley", use_trivialization=False
        ),
    ],
)
def test_a_change_after_freezing_is_followed(change):
    plain, x = Block(nn.GELU()).eval(), torch.randn(4, 20) * 3
    model = freeze(copy.deepcopy(plain))
    model(x)
    change(model), change(plain)
    assert_near(model(x), plain(x))


def test_writes_behind_torchs_back_are_followed():
    model, x = freeze(Block(F.relu)), torch.randn(4, 20)
    array = model.up.weight.detach().numpy()
    for row in range(3):
        array[row] = 1
        assert_near(model(x), unfreeze(copy.deepcopy(model))(x))


def test_inference_mode_and_functional_call_are_followed():
    with torch.inference_mode():
        model, x = freeze(Block(F.relu)), torch.randn(4, 20)
        for row in range(3):
            model.up.weight[row] = 1
            assert_near(model(x), unfreeze(copy.deepcopy(model))(x))
        for row in range(20):
            weights = {"down.weight": model.down.weight * row}
            plain = unfreeze(copy.deepcopy(model))
            assert_near(*(torch.func.functional_call(m, weights, x) for m in (model, plain)))


def test_an_encoder_keeps_its_zeros_at_the_padding():
    plain = nn.TransformerEncoder(nn.TransformerEncoderLayer(20, 2, 40, batch_first=True), 2).eval()
    x, hidden = torch.randn(2, 5, 20), torch.arange(5) >= torch.tensor([[5], [2]])
    model = freeze(copy.deepcopy(plain))
    assert_near(*(each(x, src_key_padding_mask=hidden) for each in (model, plain)))
    assert unfreeze(model).layers[0].activation_relu_or_gelu == 1


def test_other_threads_are_not_disturbed():
    other, done, results = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), threading.Event(), set()

    def serve():
        while not done.is_set():
            try:
                results.add((type(other(torch.ones(4))), torch.compiler.is_compiling()))
            except Exception as error:
                results.add(error)

    server = threading.Thread(target=serve)
    server.start()
    try:
        freeze(Block(F.gelu))(jagged(parts()))
    finally:
        done.set()
        server.join()
    assert results == {(torch.Tensor, False)}


def test_a_write_while_another_thread_serves_is_followed():
    layer, x, done = freeze(nn.Linear(512, 512)), torch.randn(2, 512), threading.Event()

    def serve():
        while not done.is_set():
            layer(x)

    server = threading.Thread(target=serve)
    server.start()
    for _ in range(5):
        layer.weight.normal_()
    done.set()
    server.join()
    assert_near(layer(x), F.linear(x, layer.weight, layer.bias))


def test_a_frozen_model_from_release_0_3_loads():
    saved = torch.load(
        Path(__file__).parents[1] / "support/data/frozen_0.3.0.pt", weights_only=False
    )
    model = pickle.loads(pickle.dumps(saved["model"]))
    model.load_state_dict(model.state_dict())
    assert_near(model(saved["x"]), saved["y"])
    assert_near(unfreeze(model)(saved["x"]), saved["y"])


def test_export_vmap_and_the_flop_counter():
    plain, x = Block(F.gelu).eval(), torch.randn(4, 20)
    model = freeze(copy.deepcopy(plain))
    assert_near(torch.export.export(model, (x,)).module()(x), plain(x))
    assert_near(torch.vmap(model)(x), plain(x))
    with FlopCounterMode(display=False) as counter:
        model(x)
    assert counter.get_total_flops() == 2 * (2 * 4 * 20 * 70)


def test_a_large_result_is_reused_only_once_it_is_freed():
    model, x = freeze(nn.Linear(4, 1000)), torch.randn(300, 4)
    first, second = model(x), model(x * 2)
    place, row, kept = second.data_ptr(), first[7], first[7].clone()
    del first, second
    assert model(torch.randn(290, 4)).data_ptr() == place
    assert torch.equal(row, kept)
