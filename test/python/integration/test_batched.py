"""`batched` gives the loop's result, and stays packed where it can."""

import copy
import dataclasses
import functools
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, check, jagged, sequences
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_jagged import FallbackWarning, batched

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
BATCHES = [(5, 11, 1, 8), (4, 4, 4), (2, 7, 2, 7, 1, 1), (6,), (1, 1), (3, 9)]


def stepping(x):
    state = x[:, 0]
    for t in range(1, x.size(1)):
        state = (state + x[:, t]).tanh()
    return state


def triangle(x):
    pairs = x[:, :, None] * x[:, None]
    return (pairs @ pairs.mT).softmax(-1) @ pairs


def swallowing(x):
    try:
        return x * 2 if x.size(1) > 4 else x
    except Exception:
        return x * 0


STAY_PACKED = {
    "no branch": lambda x: x.softmax(1),
    "length above one": lambda x: x.cumsum(1) if x.size(1) > 1 else -x,
    "crop": lambda x: x if x.size(1) <= 6 else x[:, -6:],
    "equality": lambda x: (x if x.size(1) % 2 == 0 else F.pad(x, (0, 0, 0, 1))).mean(1),
    "truth": lambda x: x * 2 if x.size(1) % 2 else x,
    "min": lambda x: x[:, : min(x.size(1), 3)].sum(1),
    "two results": lambda x: (x.mT, x.sum(1)) if x.size(1) > 4 else (x.mT * 2, x.amax(1)),
    "two ragged dims": lambda x: x @ x.mT if x.size(1) > 4 else -x @ x.mT,
    "a handler in the way": swallowing,
}
FALL_BACK = {
    "loop over time": stepping,
    "numpy": lambda x: x * torch.from_numpy(np.arange(x.size(1)))[:, None],
    "flat index": lambda x: x.reshape(-1, 4)[torch.arange(len(x)) * x.size(1)],
    "three ragged dims": triangle,
    "mixes the batch": lambda x: x - x.mean(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", STAY_PACKED)
def test_branches_give_no_warning(name, layout):
    function = batched(STAY_PACKED[name])
    for lengths in BATCHES:
        check(function, sequences(4, lengths=lengths), layout=layout)


COINCIDENCES = {
    "grid": lambda x: x + (torch.arange(4.0)[:, None] * torch.arange(x.size(1))).flatten().mean(),
    "sum": lambda x: x * torch.ones(4, x.size(1), dtype=x.dtype).sum(),
    "features": lambda x: x.sum(1) + torch.arange(4.0) / x.size(1),
    "beside a true batch": lambda x: x.sum(1) / x.size(1) + torch.arange(4.0) / x.size(1),
}


@pytest.mark.parametrize("counts", [(3, 2, 5, 4, 4, 3), (4, 4, 5)])
@pytest.mark.parametrize("name", COINCIDENCES)
def test_a_later_batch_may_have_the_size_of_another_dim(name, counts):
    function = batched(COINCIDENCES[name])
    for count in counts:
        check(function, sequences(4, lengths=(5, 11, 2, 8, 3)[:count]))


def test_equal_lengths_do_not_vouch_for_their_batch_size():
    function = batched(COINCIDENCES["features"])
    for lengths in [(5, 11, 2), (3, 3, 3, 3), (5, 11, 2, 8)]:
        check(function, sequences(4, lengths=lengths))


def test_one_branch_does_not_vouch_for_another_at_its_batch_size():
    features = COINCIDENCES["features"]
    function = batched(lambda x: features(x) if x.size(1) > 3 else x.sum(1) / x.size(1))
    for lengths in [(6, 7, 7), (2, 2, 3, 3), (8, 8, 7, 7)]:
        check(function, sequences(4, lengths=lengths))


def test_a_checkpoint_repeats_its_way_around_a_coincidence():
    function = batched(lambda x: COINCIDENCES["sum"](x) * torch.ones(3, x.size(1)).sum())
    checkpointed = functools.partial(checkpoint, function, use_reentrant=False)
    with pytest.warns(FallbackWarning, match="on a jagged batch of 4 its result differs"):
        check(checkpointed, sequences(4, lengths=(1, 8, 5, 6)))
    check(checkpointed, sequences(4, lengths=(2, 5)))
    with pytest.warns(FallbackWarning, match="on a jagged batch of 3 its result differs"):
        check(checkpointed, sequences(4, lengths=(4, 2, 3)))


def test_a_dim_that_is_taken_for_the_batch_is_checked_once_for_each_size():
    calls = []
    function = batched(lambda x: calls.append(x) or x.sum(1) / x.size(1))
    for count, is_known in [(2, False), (3, False), (2, True), (3, True)]:
        calls.clear()
        function(jagged(sequences(6, lengths=(5, 11, 2, 8, 3)[:count])))
        assert (len(calls) == 1) == is_known


@pytest.mark.parametrize("name", FALL_BACK)
def test_other_code_runs_dense(name):
    function = batched(FALL_BACK[name])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for lengths in (BATCHES[0], *BATCHES):
            check(function, sequences(4, lengths=lengths))
    assert any("runs dense" in str(warning.message) for warning in caught)


def test_one_short_sequence_leaves_the_others_packed():
    seen = []

    @batched
    def function(x):
        y = x * 2 if x.size(1) > 1 else x
        seen.append((x.is_nested, len(x)))
        return y

    function(jagged(sequences(2, lengths=BATCHES[0])))
    seen.clear()
    function(jagged(sequences(2, lengths=BATCHES[0])))
    assert sorted(seen) == [(False, 1), (True, 3)]


def test_a_refusal_is_remembered():
    seen = []
    function = batched(lambda x: (seen.append(x.is_nested), stepping(x))[1])
    with pytest.warns(FallbackWarning):
        function(jagged(sequences(2, lengths=(2, 3, 2))))
    seen.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        function(jagged(sequences(2, lengths=(2, 3, 2))))
    assert seen == [False, False]


class Flat(nn.Module):
    def forward(self, x):
        return x + FALL_BACK["flat index"](x)[:, None]


def test_the_warning_names_the_first_module_that_differs():
    model = batched(nn.Sequential(nn.Linear(4, 4), Flat(), nn.Linear(4, 4)).double())
    with pytest.warns(FallbackWarning, match=r"1 \(Flat\)"):
        check(model, sequences(4, lengths=(11, 8, 5, 4)))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.linear = nn.Linear(2, 2)

    def forward(self, x):
        self.calls += len(x)
        x = F.dropout(self.linear(x), 0.5, self.training)
        return x * 2 if x.size(1) > 3 else x


def test_buffers_count_each_sequence_once():
    model = Counting()
    batched(model)(jagged(sequences(2, dtype=torch.float32)))
    assert model.calls == 4


def test_the_check_leaves_the_random_state_alone():
    model, x = nn.Dropout(), jagged(sequences(8))
    results = []
    for call in (model, batched(model)):
        torch.manual_seed(1)
        results.append((call(x), torch.rand(2)))
    torch.testing.assert_close(*results)


def test_dense_arguments_are_shared_unless_named():
    def function(x, shift):
        return x + shift[:, None] if x.size(1) > 3 else x - shift[:, None]

    check(batched(function, per_sequence="shift"), sequences(2), torch.randn(4, 2).double())
    shift = torch.randn(1, 2)
    check(lambda x: batched(function)(x, shift), sequences(2))
    with pytest.raises(ValueError, match="name it in per_sequence"):
        batched(function)(jagged(sequences(2)), torch.randn(4, 2))
    with pytest.raises(ValueError, match="per_sequence must name arguments"):
        batched(function, per_sequence="other")


@dataclasses.dataclass
class Output:
    states: torch.Tensor
    extras: dict


def test_containers_in_and_out():
    def function(batch):
        x = batch["x"] * (2 if batch["x"].size(1) > 3 else 3)
        return Output(x, {"time first": x.transpose(0, 1), "note": "text", "none": None})

    parts = sequences(2)
    got = batched(function)({"x": jagged(parts)})
    want = jagged([part * (2 if len(part) > 3 else 3) for part in parts])
    assert torch.equal(got.states, want)
    assert torch.equal(got.extras.pop("time first").transpose(0, 1), want)
    assert got.extras == {"note": "text", "none": None}


def test_a_result_without_a_batch_dim_raises():
    with pytest.raises(ValueError, match="needs a batch dim"):
        batched(lambda x: x.mean())(jagged(sequences(2)))


def test_a_write_to_an_argument_happens_once():
    def function(x):
        x += 1
        return x.sum(1) if x.size(1) > 3 else x.mean(1)

    parts = sequences(2)
    x = jagged(parts)
    batched(function)(x)
    torch.testing.assert_close(list(x.unbind()), [part + 1 for part in parts])


def test_the_dense_error_comes_through():
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        batched(nn.Linear(3, 3).double())(jagged(sequences(2)))


def test_under_a_checkpoint():
    function = batched(STAY_PACKED["length above one"])
    for lengths in BATCHES:
        parts = sequences(2, lengths=lengths)
        check(lambda x: checkpoint(function, x.sin(), use_reentrant=False), parts)


def test_a_module_keeps_its_names_and_copies():
    model = Counting().eval()
    wrapped, x = batched(model), jagged(sequences(2, dtype=torch.float32))
    assert wrapped.state_dict().keys() == model.state_dict().keys()
    assert wrapped.linear is model.linear
    file = io.BytesIO()
    torch.save(Counting().state_dict(), file)
    wrapped.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for twin in (copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))):
        assert twin.linear is not model.linear
        assert torch.equal(twin(x), wrapped(x))
    assert wrapped.train().double().linear.weight.dtype == torch.float64
    assert model.training


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.mean(1) if x.numel() else x.sum(1),
        lambda x: x.amax(1) if x.numel() else x.sum(1),
        lambda x: x * 2 if x.size(1) in {1} else x,
    ],
)
def test_the_first_empty_or_single_row_is_checked_too(function):
    wrapped = batched(function)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        for lengths in [(4, 6, 5), (0, 4, 9), (1, 4, 9), (3, 5)]:
            check(wrapped, sequences(2, lengths=lengths))


def test_an_empty_sequence_does_not_slow_later_batches():
    function = batched(lambda x: x.amax(1) if x.numel() else x.sum(1))
    for lengths in [(3, 4, 5), (3, 0, 5), (3, 4, 5, 6)]:
        check(function, sequences(2, lengths=lengths))


def test_each_named_option_is_checked():
    function = batched(lambda x, mode: x - x.mean() if mode == "centre" else x)
    check(lambda x: function(x, "plain"), sequences(2))
    with pytest.warns(FallbackWarning):
        check(lambda x: function(x, "centre"), sequences(2))


def test_the_check_adds_no_gradients():
    model = nn.Linear(2, 1).double()

    def step(x):
        y = model(x)
        y.sum().backward()
        return y.detach()

    batched(step)(jagged(sequences(2, lengths=(3, 4, 5))))
    assert model.bias.grad == 12


@batched
def decorated(x):
    return x


def test_a_decorated_function_pickles_and_a_container_is_indexed():
    assert pickle.loads(pickle.dumps(decorated)) is decorated
    layer = nn.ReLU()
    assert batched(nn.Sequential(layer))[0] is layer
