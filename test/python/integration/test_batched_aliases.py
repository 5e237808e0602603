"""Writes to arguments and their memory, when a split or the loop gives the code copies of them."""

import numpy as np
import pytest
import torch
from oracle import jagged, sequences
from splitting import branch, whole_and_split

from torch_jagged import FallbackWarning, batched, from_lengths

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


def test_a_write_that_a_split_hides_from_another_argument_raises():
    x = jagged(sequences(2))
    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(lambda a, b: branch(a.add_(1), 3) + b)(x, x[..., :1])


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
def test_an_argument_is_never_an_old_slice_of_a_table_that_the_code_has_changed():
    x, table = jagged(sequences(2)), torch.zeros(64, 2)

    def function(x, rows):
        table.fill_(1)
        return x + rows

    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(function)(x, table[: x.size(1)])
    table.zero_()
    assert torch.equal(batched(function)(x, table[: x.size(1)].clone()).values(), x.values())


# Each gives the argument and another tensor on its memory, from the values behind both.
ALIASES = {
    "values": lambda x, values: (x, values),
    "first rows": lambda x, _: (x, x[:, 0]),
    "slice": lambda x, _: (x, x[:, ::2].values()),
    "values of a copy": lambda x, _: (copy := x[:, ::2], copy.values()),
    "values behind a copy": lambda x, values: (x[:, ::2], values),
}


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("is_passed", [False, True], ids=["closure", "argument"])
@pytest.mark.parametrize("writes_argument", [False, True])
def test_a_split_hides_no_write_from_the_memory_behind_an_argument(
    alias, is_passed, writes_argument
):
    values = torch.zeros(9, 2)
    x, other = ALIASES[alias](from_lengths(values, [1, 2, 6]), values)

    def function(x, other=other):
        step = 1 if x.size(1) > 2 else 2
        (x if writes_argument else other).fill_(step)
        return x + other.amax()

    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(function)(*((x, other) if is_passed else (x,)))
    assert not values.any()


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("slices_argument", [False, True])
def test_a_split_hides_no_write_from_a_slice_that_the_code_made_earlier(slices_argument):
    values = torch.zeros(16, 2)

    def function(x):
        step = 1 if x.size(1) > 2 else 2
        early = x[:, 0] if slices_argument else values[: x.size(1)]
        (values if slices_argument else x).fill_(1)
        return early * step

    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(function)(from_lengths(values, [1, 2, 1, 3, 5, 4]))


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("short_ones_write", [False, True])
def test_no_part_misses_the_write_of_another(short_ones_write):
    def function(x, values):
        return x.add_(1) * 1 if (x.size(1) <= 2) == short_ones_write else x + values.amax()

    values = torch.zeros(6, 2)
    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(function)(from_lengths(values, [1, 2, 3]), values)


@whole_and_split
def test_the_code_may_write_beside_an_argument(bound):
    bank = torch.zeros(2, 3, 2)

    def function(x, state):
        y = x + state[:, None]
        bank[1].fill_(1)
        return branch(y, bound)

    x = from_lengths(torch.ones(9, 2), [2, 3, 4])
    result = batched(function, per_sequence="state")(x, bank[0])
    torch.testing.assert_close(result.unbind(), [branch(p[None], bound)[0] for p in x.unbind()])
    assert bank.flatten().tolist() == [0] * 6 + [1] * 6


def test_a_write_to_an_argument_through_numpy_reaches_the_caller():
    def function(x):
        x.numpy()[:, 0] = x.size(1)
        return x.sum(1)

    x = from_lengths(torch.zeros(6), [1, 2, 3])
    with pytest.warns(FallbackWarning, match="runs on each sequence alone"):
        batched(function)(x)
    assert x.values().tolist() == [1, 2, 0, 3, 0, 0]


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
def test_a_split_hides_no_write_to_memory_that_numpy_shares():
    array = np.zeros(6, np.float32)
    x, twin = from_lengths(torch.from_numpy(array), [1, 2, 3]), torch.from_numpy(array)
    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(lambda x: branch(x, 2) + x.fill_(1) * twin.amax())(x)
    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(lambda x: (branch(x, 2), array.fill(7), x * 1)[2])(x)


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
def test_a_call_inside_the_loop_hides_no_write_from_its_arguments():
    values, other = torch.zeros(6), from_lengths(torch.zeros(3), [1, 2])

    def function(x):
        batched(lambda y: y + values.fill_(5).amax())(other)
        return x * 1

    with pytest.raises(RuntimeError, match="shares memory with another"):
        batched(function)(from_lengths(values, [1, 2, 3]))


@whole_and_split
def test_the_memory_behind_a_changed_argument_may_serve_as_a_template(bound):
    values = torch.zeros(9)
    batched(lambda x: branch(x, bound) + x.add_(values.new_ones(1)))(
        from_lengths(values, [2, 3, 4])
    )
    assert values.tolist() == [1] * 9


@pytest.mark.parametrize("kind", [list, np.array])
def test_a_write_to_a_list_or_an_array_for_each_sequence_reaches_the_caller(kind):
    def function(x, counts):
        counts[0] += x.size(1)
        return x * 1

    counts = kind([10, 20, 30])
    with pytest.warns(FallbackWarning, match="names a list or an array"):
        batched(function, per_sequence="counts")(from_lengths(torch.zeros(6), [1, 2, 3]), counts)
    assert list(counts) == [11, 22, 33]


def test_a_list_for_each_sequence_keeps_a_write_through_another_name():
    counts = [10, 20, 30]

    def function(x, own):
        counts[0] = 99
        return x + own[0]

    with pytest.warns(FallbackWarning, match="names a list or an array"):
        batched(function, per_sequence="own")(from_lengths(torch.zeros(6), [1, 2, 3]), counts)
    assert counts == [99, 20, 30]


def test_the_loop_may_free_its_argument():
    def function(x):
        x.data_ptr()
        doubled = x * 2
        x.untyped_storage().resize_(0)
        return doubled

    with pytest.warns(FallbackWarning, match="runs on each sequence alone"):
        result = batched(function)(from_lengths(torch.ones(6), [1, 2, 3]))
    assert result.values().tolist() == [2] * 6


@pytest.mark.parametrize("view", [lambda x: x[:, 0], lambda x: x[:, 1:]], ids=["dense", "jagged"])
def test_a_view_of_an_argument_takes_no_write_after_a_split(view):
    weights = torch.ones(9, requires_grad=True)
    x = from_lengths(weights * 2, [2, 3, 4])
    result = batched(lambda x: (branch(x, 3), view(x))[1])(x)
    with pytest.raises(RuntimeError, match="Clone it first"):
        result.fill_(1)
    actual, expected = (
        torch.autograd.grad(y.sum(), weights, retain_graph=True) for y in (result, view(x))
    )
    torch.testing.assert_close(actual, expected)
