"""What code in a scope does besides returning: writes, state on modules and random numbers."""

import collections
import dataclasses
import gc
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from oracle import check, jagged, sequences
from splitting import branch, whole_and_split
from torch import nn

from torch_jagged import FallbackWarning, batched

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


@whole_and_split
def test_a_write_to_an_argument_happens_once(bound):
    def function(x):
        x += 1
        return branch(x, bound).sum(1)

    parts = sequences(2)
    x = jagged(parts)
    batched(function)(x)
    torch.testing.assert_close(list(x.unbind()), [part + 1 for part in parts])


@pytest.mark.devices
@whole_and_split
def test_a_tensor_that_the_code_made_becomes_one_for_each_sequence(bound):
    def function(x):
        out = torch.zeros(len(x), 3, 2, dtype=x.dtype)
        early, row = out.flatten(1), out[:, 2]
        row += branch(x, bound).mean(1)
        out[:, 0] = x[:, 0]
        out[:, 1].copy_(F.pad(x, (0, 0, 2, 0))[:, -2:, 0])
        return out, early * 2

    check(batched(function), sequences(2))


def test_a_write_to_another_dense_tensor_is_left_to_the_loop():
    total, parts = torch.zeros(2, dtype=torch.float64), sequences(2)
    with pytest.warns(FallbackWarning, match="a dense tensor that it did not make"):
        batched(lambda x: total.add_(x.sum((0, 1))).clone())(jagged(parts))
    torch.testing.assert_close(total, torch.cat(parts).sum(0))


def test_a_backward_pass_to_shared_weights_is_left_to_the_loop():
    model = nn.Linear(2, 1).double()
    with pytest.warns(FallbackWarning, match="gradient of a tensor that all sequences share"):
        batched(lambda x: model(x).sum().backward())(jagged(sequences(2, lengths=(3, 4, 5))))
    assert model.bias.grad == 12


def test_forces_are_gradients_of_each_sequence():
    weight = torch.randn(2, dtype=torch.float64, requires_grad=True)

    def forces(x):
        energy = (x * weight - x.mean()).sin().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    check(batched(forces), sequences(2), parameters=[weight])


class Keeping(nn.Module):
    def __init__(self, bound):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()))
        self.bound, self.calls, self.keys = bound, 0, []

    def forward(self, x):
        self.steps += 1
        self.calls += 1
        self.keys.append(x + 1)
        y = branch(x, self.bound)
        self.penalty = y.square().mean()
        return y


@whole_and_split
def test_state_changes_once_and_reads_as_a_result(bound):
    model, parts = Keeping(bound), [part.requires_grad_() for part in sequences(2)]
    batched(model)(jagged(parts))
    assert (model.steps, model.calls, len(model.keys)) == (1, 1, 1)
    torch.testing.assert_close(list(model.keys[0].unbind()), [part + 1 for part in parts])
    want = torch.stack([branch(part[None], bound).square().mean() for part in parts])
    torch.testing.assert_close(model.penalty, want)
    got, want = (torch.autograd.grad(each.sum(), parts) for each in (model.penalty, want))
    torch.testing.assert_close(got, want)


def test_an_error_leaves_the_module_as_it_was():
    model = nn.Sequential(Keeping(3), nn.Linear(3, 3))
    with pytest.raises(RuntimeError):
        batched(model)(jagged(sequences(2)))
    assert (model[0].calls, model[0].keys, hasattr(model[0], "penalty")) == (0, [], False)


@whole_and_split
def test_a_cache_among_the_arguments_grows_once(bound):
    def step(x, cache):
        cache["keys"] = torch.cat([cache["keys"], x], 1)
        return branch(x, bound)

    old, new = sequences(2, lengths=(1, 2, 3, 4)), sequences(2)
    cache = {"keys": jagged(old)}
    batched(step)(jagged(new), cache)
    want = list(map(torch.cat, zip(old, new, strict=True)))
    torch.testing.assert_close(list(cache["keys"].unbind()), want)


def test_a_table_that_a_module_caches_serves_no_other_batch():
    class Cached(nn.Module):
        table, size = None, 0

        def forward(self, x):
            if self.size < x.size(1):
                self.table, self.size = torch.arange(x.size(1)).sqrt()[:, None], x.size(1)
            return x + self.table[: x.size(1)]

    wrapped = batched(Cached())
    for lengths in ((3, 6, 4), (5, 2, 4), (2, 9)):
        parts = sequences(4, lengths=lengths)
        got = wrapped(jagged(parts))
        torch.testing.assert_close(list(got.unbind()), [Cached()(p[None])[0] for p in parts])


@whole_and_split
def test_state_from_one_batch_never_reaches_the_next(bound):
    class Running(nn.Module):
        last = 0

        def forward(self, x):
            self.last = branch(x, bound).mean(1) + self.last
            return self.last

    wrapped = batched(Running())
    wrapped(jagged(sequences(2)))
    with pytest.raises(RuntimeError, match="holds the values of other sequences"):
        wrapped(jagged(sequences(2)))


def test_what_a_hook_keeps_reads_as_a_result():
    model, kept = nn.Sequential(nn.Linear(2, 3), nn.Tanh()).double(), []
    model[0].register_forward_hook(lambda _, args, y: kept.extend([y, y.mean(1)]))
    x = jagged(sequences(2))
    batched(model)(x)
    want = F.linear(x, model[0].weight, model[0].bias)
    assert [each.shape for each in kept] == [want.shape, (4, 3)]
    torch.testing.assert_close([each + 0 for each in kept], [want, want.mean(1)])


DRAWS = {
    "rand": lambda x: torch.rand(len(x), 1, 1).expand_as(x),
    "ragged rand": lambda x: torch.rand(x.shape),
    "rand_like": torch.rand_like,
    "in place": lambda x: x.new_empty(len(x), 1, 1).uniform_().expand_as(x),
    "dropout": lambda x: F.dropout(torch.ones_like(x)) / 2,
    "dropout of a shared tensor": lambda x: F.dropout(torch.ones(1, 1, 16)).expand_as(x) / 2,
    "channels": lambda x: F.dropout1d(torch.ones_like(x).mT).mT / 2,
    "bernoulli": lambda x: torch.bernoulli(torch.full_like(x, 0.5)),
    "randint": lambda x: torch.randint(2, (1, 1, 16)).expand_as(x).float(),
}


@pytest.mark.devices
@pytest.mark.parametrize("name", DRAWS)
def test_each_sequence_draws_its_own_numbers(name):
    function, x = batched(DRAWS[name]), jagged(sequences(16, lengths=(2, 5) * 50))
    first, second = function(x)[:, 0], function(x)[:, 0]
    assert len(first.unique(dim=0)) > 90
    assert abs(first.mean() - 0.5) < 0.1
    assert not first.equal(second)


@pytest.mark.parametrize("name", DRAWS)
def test_a_sequence_draws_the_same_numbers_after_a_split(name):
    x, results = jagged(sequences(16)), []
    for bound in (0, 3):
        torch.manual_seed(1)
        function = batched(lambda x, bound=bound: (DRAWS[name](x), branch(x, bound))[0])
        results.append(function(x))
    torch.testing.assert_close(*results)


def test_a_branch_on_a_draw_keeps_its_rate():
    x = jagged(sequences(lengths=(2, 3) * 200))
    own = batched(lambda x: x * 0 + (1 if torch.rand(len(x)) < 0.3 else 0))(x)
    assert abs(own[:, 0].mean() - 0.3) < 0.07


@whole_and_split
def test_a_draw_with_no_dims_is_shared(bound):
    got = batched(lambda x: torch.rand([]) + branch(x, bound)[:, 0] * 0)(jagged(sequences()))
    assert len(got.unique()) == 1


def test_a_seed_inside_the_code_gives_each_sequence_the_same_numbers():
    def function(x):
        return x + torch.randn(x.shape, generator=torch.Generator().manual_seed(3))

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        check(batched(function), sequences(2))


@pytest.mark.devices
@pytest.mark.parametrize("pooled", [False, True])
def test_batch_norm_in_training_uses_the_whole_batch_once(pooled):
    ours, theirs = nn.BatchNorm1d(3).double(), nn.BatchNorm1d(3).double()

    def expected(parts):
        rows = [part - part.mean() for part in parts]
        if pooled:
            return theirs(torch.stack([own.amax(0) for own in rows]))
        return list(theirs(torch.cat(rows)).split(list(map(len, rows))))

    def function(x):
        x = x - x.mean()
        return ours(x.amax(1)) if pooled else ours(x.mT).mT

    check(batched(function), sequences(3), expected=expected)
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_batch_norm_in_training_raises_after_a_split():
    norm = nn.BatchNorm1d(2).double()
    model = nn.Sequential(norm)
    model.forward = lambda x: norm(branch(x, 3).mT).mT
    with pytest.raises(RuntimeError, match="batch norm in training needs the whole batch"):
        batched(model)(jagged(sequences(2)))
    assert norm.running_mean.tolist() == [0, 0]
    check(batched(model.eval()), sequences(2))


def fills_a_shared_cache(x, cache):
    cache[:, : x.size(1)] = x
    return cache[:, : x.size(1)] * 1


def fills_after_a_view(x, _):
    out = torch.zeros(1, 1, dtype=x.dtype)
    wide = out.expand_as(x)
    out += x.sum()
    return wide * 1


def changes_a_table_after_a_slice(x, cache):
    rows = cache.zero_()[:, : x.size(1)]
    cache.add_(1)
    return rows * x


def fills_after_numpy(x, _):
    out = torch.zeros(1, dtype=x.dtype)
    array = out.numpy()
    out += x.detach().sum()
    return x * torch.tensor(array)


def hooks_what_it_filled(x, _):
    out = torch.zeros(1, dtype=x.dtype)
    out += x.sum()
    out.register_hook(lambda grad: grad * 3)
    return out * 1


@pytest.mark.parametrize(
    "function",
    [
        fills_a_shared_cache,
        fills_after_a_view,
        changes_a_table_after_a_slice,
        fills_after_numpy,
        hooks_what_it_filled,
    ],
)
def test_what_a_scope_cannot_follow_is_left_to_the_loop(function):
    wrapped = batched(function)
    with pytest.warns(FallbackWarning):
        check(
            lambda x: wrapped(x, torch.zeros(1, 8, dtype=x.dtype)),
            sequences(),
            order=int(function is hooks_what_it_filled),
        )


@pytest.mark.parametrize("lengths", [(3, 7, 2), (4, 4)])
def test_a_cached_table_costs_a_module_none_of_its_other_changes(lengths):
    class Model(nn.Module):
        steps, table, size = 0, None, 0

        def forward(self, x):
            self.steps += 1
            self.layer = self.layer or nn.Linear(2, 2).double()
            if self.size < x.size(1):
                self.table, self.size = torch.arange(x.size(1))[:, None], x.size(1)
            return self.layer(x) + self.table[: x.size(1)]

    model = Model()
    model.layer = None
    for _ in range(2):
        batched(model)(jagged(sequences(2, lengths=lengths)))
    assert model.steps == 2
    assert model.size == (4 if lengths == (4, 4) else 0)
    check(batched(model), sequences(2, lengths=(2, 3)))


@whole_and_split
@pytest.mark.parametrize("make", [torch.ones, torch.randn])
def test_a_parameter_that_the_first_call_makes_serves_all_sequences(bound, make):
    class Model(nn.Module):
        def forward(self, x):
            if self.weight is None:
                self.weight = nn.Parameter(make(2))
            return branch(x, bound) * self.weight

    model, parts = Model(), sequences(2)
    model.weight = None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        batched(model)(jagged(parts)).sum().backward()
    want = sum(branch(part[None], bound).sum((0, 1)) for part in parts)
    torch.testing.assert_close(model.weight.grad, want.float())
    check(batched(model), parts, parameters=model.parameters(), tol=1e-5)


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


class Counter:
    count = 0

    def __call__(self):
        self.count += 1


@whole_and_split
def test_every_kind_of_state_changes_once(bound):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.counter = nn.Parameter(torch.ones(())), Counter()
            self.queue, self.array, self.long = collections.deque(), np.zeros(2), [0] * 5000

        def forward(self, x, slotted, counter):
            slotted.count += 1
            counter()
            self.counter()
            self.queue.append(1)
            self.long.append(1)
            self.array += 1
            self.weight.data = self.weight.data * 0.5
            return branch(x, bound) * 0 + slotted.count * self.weight

    model, slotted, counter = Model(), Slotted(), Counter()
    assert batched(model)(jagged(sequences()), slotted, counter).values().unique() == 0.5
    counts = [slotted.count, counter.count, model.counter.count, len(model.queue), *model.array]
    assert (counts, len(model.long), model.weight) == ([1] * 6, 5001, 0.5)


def test_seeding_with_the_seed_from_outside():
    def function(x):
        torch.manual_seed(0)
        return x * 0 + torch.rand(1)

    x = jagged(sequences())
    state = torch.manual_seed(0).get_state()
    batched(torch.sin)(x)
    assert torch.get_rng_state().equal(state)
    with pytest.warns(FallbackWarning, match="seeds the random generator"):
        assert len(batched(function)(x).values().unique()) == 1


def test_a_model_that_keeps_a_result_of_a_function_is_freed():
    class Same(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x * 1)
        backward = staticmethod(lambda _, grad: grad)

    class Model(nn.Linear):
        def forward(self, x):
            self.penalty = Same.apply(super().forward(x)).mean()
            return x

    model = Model(2, 2).double()
    batched(model)(jagged(sequences(2)))
    model = weakref.ref(model)
    gc.collect()
    assert model() is None


def test_a_write_to_a_pooled_tensor_takes_a_gradient_of_any_strides():
    pooled = batched(lambda x: (x * 2).sum(1).add_(1).T * 1)
    check(lambda x: pooled(x).T, sequences(3, lengths=(2, 2)))
