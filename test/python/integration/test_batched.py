"""`batched` gives the loop's result: on the whole batch, in parts, or on each sequence alone."""

import copy
import dataclasses
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, check, jagged, sequences
from torch import nn

import torch_jagged
from torch_jagged import FallbackWarning, batched

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
BATCHES = [(5, 11, 1, 8), (4, 4, 4), (2, 7, 2, 7, 1, 1), (6,), (1, 1), (3, 9), (4, 8, 3, 4)]


def stepping(x):
    state = x[:, 0]
    for t in range(1, x.size(1)):
        state = (state + x[:, t]).tanh()
    return state


def triangle(x):
    pairs = x[:, :, None] * x[:, None]
    return (pairs[:, :, :, None] * x[:, None, None]).sum((2, 3))


def swallowing(x):
    try:
        return x * 2 if x.size(1) > 4 else x
    except Exception:
        return x * 0


def swallowing_everything(x):
    try:
        return x * 2 if x.size(1) > 4 else x
    except BaseException:
        return x * 0


def third_or_first(x):
    try:
        return x[:, 2]
    except IndexError:
        return x[:, 0]


STAY_PACKED = {
    "no branch": lambda x: x.softmax(1),
    "mean of all": lambda x: x - x.mean(),
    "flat index": lambda x: x.reshape(-1, 4)[torch.arange(len(x)) * x.size(1)],
    "features over the length": lambda x: x.sum(1) + torch.arange(4.0) / x.size(1),
    "sum of a factory": lambda x: x * torch.ones(4, x.size(1), dtype=x.dtype).sum(),
    "grid": lambda x: x + (torch.arange(4.0)[:, None] * torch.arange(x.size(1))).flatten().mean(),
    "length above one": lambda x: x.cumsum(1) if x.size(1) > 1 else -x,
    "crop": lambda x: x if x.size(1) <= 6 else x[:, -6:],
    "equality": lambda x: (x if x.size(1) % 2 == 0 else F.pad(x, (0, 0, 0, 1))).mean(1),
    "truth": lambda x: x * 2 if x.size(1) % 2 else x,
    "min": lambda x: x[:, : min(x.size(1), 3)].sum(1),
    "data": lambda x: x if x.sum() > 0 else -x,
    "item": lambda x: x * (x[0, 0, 0] > 0).item(),
    "two results": lambda x: (x.mT, x.sum(1)) if x.size(1) > 4 else (x.mT * 2, x.amax(1)),
    "two ragged dims": lambda x: x @ x.mT if x.size(1) > 4 else -x @ x.mT,
    "three ragged dims": triangle,
    "a handler in the way": swallowing,
    "a handler of everything": swallowing_everything,
    "an error that only some meet": third_or_first,
}
FALL_BACK = {
    "loop over time": stepping,
    "length in a set": lambda x: x * 2 if x.size(1) in {4, 8} else x,
    "numpy": lambda x: x * torch.from_numpy(x.detach().numpy() > 0),
    "strides": lambda x: x.contiguous().as_strided((1, 2), (1, 2)),
}


@pytest.mark.devices
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STAY_PACKED)
def test_it_stays_packed(name, layout):
    function = batched(STAY_PACKED[name])
    for lengths in BATCHES:
        check(function, sequences(4, lengths=lengths), layout=layout)


@pytest.mark.parametrize("name", FALL_BACK)
def test_other_code_runs_on_each_sequence(name):
    function = batched(FALL_BACK[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in (BATCHES[0], *BATCHES):
            check(function, sequences(4, lengths=lengths))
    assert any("runs on each sequence" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("name", [*STAY_PACKED, *FALL_BACK])
def test_it_needs_no_enable(name):
    parts = sequences(4, lengths=BATCHES[0])
    function, x = (STAY_PACKED | FALL_BACK)[name], jagged(parts)
    torch_jagged.disable()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        got = batched(function)(x)
    got, first = (got[0], lambda y: y[0]) if isinstance(got, tuple) else (got, lambda y: y)
    torch.testing.assert_close(list(got.unbind()), [first(function(p[None]))[0] for p in parts])


def test_the_code_runs_once_and_sees_a_batch_of_one():
    seen = []
    x = jagged(sequences(2))
    same = batched(lambda x: seen.append((x.is_nested, len(x), x.size(1))) or x[:])(x)
    assert seen == [(True, 1, x.size(1))]
    assert same.values().data_ptr() == x.values().data_ptr()


def test_a_split_by_a_hash_or_a_number_groups_equal_lengths():
    for function in (stepping, FALL_BACK["length in a set"]):
        check(batched(function), sequences(2, lengths=(4, 3, 4, 3, 3, 4)))


def test_a_refusal_is_remembered_for_its_training_mode():
    seen = []

    class Model(nn.Module):
        def forward(self, x):
            seen.append(x.is_nested)
            return stepping(x) if self.training else x[:, 0]

    model, x = batched(Model()), jagged(sequences(2, lengths=(2, 3, 4)))
    with pytest.warns(FallbackWarning, match="Model runs on each sequence alone, because"):
        model(x)
    assert seen == [True, False, False, False]
    seen.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model(x)
    model.eval()(x)
    assert seen == [False, False, False, True]


def test_an_empty_sequence_does_not_slow_later_batches():
    function = batched(lambda x: x.amax(1) if x.numel() else x.sum(1))
    for lengths in [(3, 4, 5), (3, 0, 5), (0, 0), (3, 4, 5, 6)]:
        check(function, sequences(2, lengths=lengths))


def test_a_gate_that_starts_at_zero_hides_nothing():
    gate = torch.zeros((), dtype=torch.float64, requires_grad=True)
    function = batched(lambda x: x + gate * x.mean())
    check(function, sequences(4), parameters=[gate])
    nn.init.ones_(gate)
    check(function, sequences(4), parameters=[gate])


def test_one_scope_inside_another_is_the_same_scope():
    inner = batched(STAY_PACKED["data"])
    check(batched(lambda x: inner(x - x[:, :1]) + inner(x)), sequences(2))


def test_dense_arguments_are_shared_unless_named():
    def function(x, shift):
        return x + shift[:, None] if x.size(1) > 3 else x - shift[:, None]

    check(batched(function, per_sequence="shift"), sequences(2), torch.randn(4, 2).double())
    check(batched(function, per_sequence=1), sequences(2), torch.randn(4, 2).double())
    shift = torch.randn(1, 2)
    check(lambda x: batched(function)(x, shift), sequences(2))
    with pytest.raises(ValueError, match="per_sequence must name arguments"):
        batched(function, per_sequence="other")
    with pytest.raises(ValueError, match="expected 4 sequences in each argument, but 'shift' has"):
        batched(function, per_sequence="shift")(jagged(sequences(2)), shift)


def test_an_error_says_that_an_argument_was_shared():
    with pytest.raises(ValueError, match="batch_size") as caught:
        batched(lambda x, y: F.cross_entropy(x.sum(1), y))(jagged(sequences(5)), torch.arange(4))
    assert "name it in per_sequence" in caught.value.__notes__[-1]


@dataclasses.dataclass
class Output:
    states: torch.Tensor
    extras: dict


@pytest.mark.parametrize("bound", [0, 3])
def test_containers_in_and_out(bound):
    def function(batch):
        x = batch["x"] * (2 if batch["x"].size(1) > bound else 3)
        batch["sum"] = x.sum((1, 2)) + batch["shift"]
        return Output(x, {"time first": x.transpose(0, 1), "note": "text", "none": None})

    parts = sequences(2)
    batch = {"x": jagged(parts), "shift": torch.arange(4)}
    got = batched(function, per_sequence="batch.shift")(batch)
    want = jagged([part * (2 if len(part) > bound else 3) for part in parts])
    assert torch.equal(got.states, want)
    assert torch.equal(got.extras.pop("time first").transpose(0, 1), want)
    assert got.extras == {"note": "text", "none": None}
    torch.testing.assert_close(batch["sum"], want.sum((1, 2)) + torch.arange(4))


def test_arguments_have_a_limit_of_depth_and_width():
    x = jagged(sequences(2))
    deep = [x]
    for _ in range(40):
        deep = [deep]
    for argument in (deep, [x] * 100_001):
        with pytest.raises(ValueError, match="may hold 100,000 items and nest 32 deep at most"):
            batched(len)(argument)
    check(lambda x: batched(lambda xs: xs[-1] - xs[0].mean())([x] * 2000), sequences(2))


@pytest.mark.parametrize("bound", [0, 3])
def test_a_result_shows_the_batch_where_the_one_went(bound):
    layer, parts = nn.LSTM(2, 3).double(), sequences(2)

    def function(x):
        x = x * 1 if x.size(1) > bound else x
        states, (last, _) = layer(x.transpose(0, 1))
        return states, last, x.mean(), x[0], x.sum(1, True).transpose(0, 1), torch.ones(2)

    got = batched(function)(jagged(parts))
    for i, part in enumerate(parts):
        states, last, mean, rows, sums, ones = function(part[None])
        own = [got[0].transpose(0, 1)[i], got[1][:, i], got[2][i], got[3][i], got[4][:, i]]
        torch.testing.assert_close(own, [states[:, 0], last[:, 0], mean, rows, sums[:, 0]])
        assert torch.equal(got[5][i], ones)


def test_a_number_in_a_result_is_one_for_each_sequence():
    x = jagged(sequences(2, lengths=(3, 7, 2)))
    assert batched(lambda x: x.size(1) + 1)(x) == x.size(1) + 1
    got = batched(lambda x: 1 if x.size(1) > 2 else 5)(x)
    assert (torch.zeros(3) + got).tolist() == [1, 1, 5]


def test_parts_that_cannot_be_joined_raise():
    with pytest.raises(ValueError, match="the result must be alike for all sequences"):
        batched(lambda x: x if x.size(1) > 3 else None)(jagged(sequences(2)))


def test_the_dense_error_comes_through():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        batched(nn.Linear(3, 3).double())(jagged(sequences(2)))
    with pytest.raises(TypeError, match="expected a function or a module, got int"):
        batched(3)


def test_a_list_for_each_sequence():
    function = batched(lambda x, scale: x * np.float64(scale[0]), per_sequence="scale")
    parts = sequences(2, lengths=(2, 3))
    with pytest.warns(FallbackWarning, match="names a list"):
        got = function(jagged(parts), [2, 3])
    torch.testing.assert_close(list(got.unbind()), [parts[0] * 2, parts[1] * 3])


def test_a_module_keeps_its_names_and_copies():
    def make():
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()

    model, x = make(), jagged(sequences(2, lengths=(2, 2, 2), dtype=torch.float32))
    wrapped = batched(model)
    assert wrapped.state_dict().keys() == model.state_dict().keys()
    assert wrapped[0] is model[0]
    file = io.BytesIO()
    torch.save(make().state_dict(), file)
    wrapped.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert twin[0] is not model[0]
        assert torch.equal(twin(x), wrapped(x))
    assert wrapped.train().double()[0].weight.dtype == torch.float64
    assert model.training


@batched
def decorated(x):
    return x


def test_a_decorated_function_pickles():
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_decorated_method():
    class Model(nn.Module):
        @batched
        def forward(self, x):
            return x - x.mean()

    check(Model(), sequences(2))


def test_a_model_that_release_0_3_pickled():
    model = batched(nn.Linear(2, 2).double())
    stored = pickle.dumps(model, protocol=2)
    stored = stored.replace(b"._scope.modules\n", b"._compat.modules\n")
    stored = stored.replace(b"._scope\n", b"._batched\n")
    assert b"_scope" not in stored
    x = jagged(sequences(2))
    assert torch.equal(pickle.loads(stored)(x), model(x))
