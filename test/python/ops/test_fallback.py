"""Ops without a rule run on each sequence, and say so."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, LENGTHS, check, jagged, sequences, tokens

from torch_jagged import FallbackWarning, batched


@torch.library.custom_op("fallback_test::running", mutates_args=())
def running(x: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1) * scale


def _keep_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _running_backward(ctx, grad):
    x, scale = ctx.saved_tensors
    return (grad * scale).flip(1).cumsum(1).flip(1), (grad * x.cumsum(1)).sum_to_size(scale.shape)


running.register_autograd(_running_backward, setup_context=_keep_inputs)


@torch.library.custom_op("fallback_test::centred", mutates_args=())
def centred(x: torch.Tensor) -> torch.Tensor:
    return x - x.mean(0)


@torch.library.custom_op("fallback_test::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


@torch.library.custom_op("fallback_test::positive_rows", mutates_args=())
def positive_rows(x: torch.Tensor) -> torch.Tensor:
    [rows] = (x.mv(x.new_ones(x.size(1))) > 0).nonzero().T
    return rows


@torch.library.custom_op("fallback_test::first_rows", mutates_args=())
def first_rows(x: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    if len(x) != 1:
        raise ValueError("expected a batch of one")
    return x[:, : counts[0]].clone()


def gram(x):
    return x @ x.mT + torch.eye(x.size(1))


CASES = {
    "inverse": lambda x, c: torch.linalg.inv(gram(x)),
    "determinant": lambda x, c: torch.linalg.slogdet(gram(x)).logabsdet,
    "solve": lambda x, c: torch.linalg.solve_triangular(gram(x), x, upper=True),
    "trapezoid": lambda x, c: torch.trapezoid(x, dim=1),
    "slice_scatter": lambda x, c: x.slice_scatter(x[..., :2].sin(), 2, 1, 3),
    "tensordot": lambda x, c: torch.tensordot(x, x.new_ones(4, 2).cumsum(0), 1),
    "made from the size": lambda x, c: x + (torch.arange(x.size(1)) % 2).nonzero().sum(),
    "ragged channels": lambda x, c: F.group_norm(x, 1),
    "shorter result": lambda x, c: torch.cumulative_trapezoid(x, dim=1),
    "another library": lambda x, c: running(x, x.new_full((4,), 2)),
    "a row for each sequence": lambda x, c: running(x, c[:, None]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", CASES)
def test_values_and_gradients(name, layout):
    with pytest.warns(FallbackWarning, match="runs on each sequence"):
        check(CASES[name], sequences(4), torch.randn(4, 4).double(), layout=layout, tol=1e-6)


def test_a_result_stays_jagged_when_the_lengths_agree():
    with pytest.warns(FallbackWarning):
        result = running(jagged(sequences(2, lengths=(3, 3))), torch.ones(2))
    assert result.is_nested


def test_an_op_that_takes_no_batch_dim():
    parts = sequences(2)
    with pytest.warns(FallbackWarning, match="without a batch dim"):
        got = positive_rows(jagged(parts))
    assert got.tolist() == [positive_rows(part).tolist() for part in parts]


def test_an_op_that_takes_only_a_batch_of_one():
    parts, counts = sequences(2, lengths=(4, 2, 5)), [3, 2, 1]
    with pytest.warns(FallbackWarning):
        got = first_rows(jagged(parts), torch.tensor([2]))
    assert got.tolist() == [part[:2].tolist() for part in parts]
    with pytest.raises(NotImplementedError, match="per_sequence"):
        first_rows(jagged(parts), torch.tensor(counts))
    got = batched(first_rows, per_sequence=1)(jagged(parts), torch.tensor(counts))
    assert got.tolist() == [part[:n].tolist() for part, n in zip(parts, counts, strict=True)]


@pytest.mark.parametrize("gives_lengths", [False, True])
@pytest.mark.parametrize("lengths", [(9, 14, 8), (6, 6, 6)])
def test_forced_align(lengths, gives_lengths):
    from torchaudio.functional import forced_align

    scores = [torch.randn(n, 5).log_softmax(1) for n in lengths]
    labels = [torch.tensor(own) for own in ([1, 2], [3, 1, 4], [2])]
    got = forced_align(jagged(scores), jagged(labels), *[torch.tensor(lengths)] * gives_lengths)
    for i, (x, y) in enumerate(zip(scores, labels, strict=True)):
        want = forced_align(x[None], y[None])
        torch.testing.assert_close([each[i] for each in got], [each[0] for each in want])


def test_it_warns_once_at_the_users_line():
    x = jagged(sequences(2))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(3):
            running(x, torch.ones(2))
    [warning] = caught
    assert warning.filename == __file__
    assert "fallback_test::running" in str(warning.message)


def test_strict_mode_raises():
    with warnings.catch_warnings():
        warnings.simplefilter("error", FallbackWarning)
        with pytest.raises(FallbackWarning, match="running"):
            running(jagged(sequences(2)), torch.ones(2))


def test_an_op_across_the_batch_raises():
    with pytest.raises(NotImplementedError, match="across the batch"):
        centred(jagged(sequences(2)))


def test_an_op_that_writes_raises_and_changes_nothing():
    parts = sequences(2)
    x = jagged(parts)
    with pytest.raises(NotImplementedError, match="double_ has no rule"):
        double_(x)
    assert torch.equal(x.values(), torch.cat(parts))


def test_an_error_names_the_sequence():
    x = jagged([torch.eye(2)[:1], torch.zeros(2, 2)])
    with pytest.warns(FallbackWarning), pytest.raises(RuntimeError, match="in sequence 1"):
        torch.linalg.cholesky(x @ x.mT)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unique", [torch.unique, torch.unique_consecutive])
def test_unique_along_the_ragged_dim(unique):
    check(lambda i: unique(i, dim=1), tokens(3, (0, *LENGTHS)))


@pytest.mark.filterwarnings("error")
def test_narrow_with_a_start_for_each_sequence():
    parts = sequences(2)
    starts, lengths = torch.tensor([1, 3, 0, 5]), torch.tensor([2, 3, 1, 0])
    got = torch.nested.narrow(jagged(parts), 1, starts, lengths, layout=torch.jagged)
    want = [part[a : a + n] for part, a, n in zip(parts, starts, lengths, strict=True)]
    torch.testing.assert_close(list(got.unbind()), want)
    with pytest.raises(RuntimeError, match="sequence 0"):
        torch.nested.narrow(jagged(parts), 1, starts + 1, lengths, layout=torch.jagged)


def test_int_of_a_size_needs_equal_lengths():
    assert int(jagged(sequences(lengths=(3, 3))).size(1)) == 3
    with pytest.raises(RuntimeError, match=r"torch_jagged\.batched"):
        int(jagged(sequences()).size(1))


def test_randint_stays_below_each_length():
    x = jagged(sequences(lengths=(1, 3, 2)))
    draws = torch.stack([torch.randint(x.size(1), (3,)) for _ in range(100)])
    assert [sorted(set(column)) for column in draws.T.tolist()] == [[0], [0, 1, 2], [0, 1]]


@pytest.mark.parametrize("name", ["causal_lower_right", "causal_upper_left"])
def test_causal_bias(name):
    from torch.nn.attention import bias

    def attend(q, k):
        q, k = q[:, None], k[:, None]
        return F.scaled_dot_product_attention(q, k, k, getattr(bias, name)(q.size(2), k.size(2)))

    check(attend, sequences(4, lengths=(2, 3, 1, 5)), sequences(4))


def test_a_slice_bound_that_is_a_tensor_for_each_sequence():
    def half(x):
        count = torch.as_tensor(x.size(1) / 2).ceil().long()
        return x[:, :count] + torch.arange(9)[:count, None]

    check(half, sequences(2))


def test_is_integer_raises_where_sequences_disagree():
    assert (jagged(sequences(lengths=(2, 4))).size(1) / 2).is_integer()
    with pytest.raises(RuntimeError, match="no one answer"):
        assert not (jagged(sequences(lengths=(2, 3))).size(1) / 2).is_integer()


def test_flattening_behind_leading_ones():
    def through_rows(x):
        return x[None].reshape(1, -1, 2).sin().reshape(1, *x.shape)[0]

    check(through_rows, sequences(2))


@pytest.mark.filterwarnings("ignore:var")
def test_variance_without_a_degree_of_freedom():
    check(lambda x: x.var(1, correction=3), sequences(2))


def test_an_exact_quotient_of_ragged_sizes_is_a_number():
    j = jagged(sequences(lengths=(2, 0, 5))).size(1)
    assert type((4 * j) // j) is int
    assert (4 * j) // j == 4


AS_A_NUMBER = {
    "repeat": lambda x: x + torch.arange(2.0).repeat(x.size(1))[: x.size(1), None],
    "repeat and sum": lambda x: x + torch.eye(2).repeat((x.size(1) + 1) // 2, 1).sum(0),
    "tile": lambda x: x * torch.arange(2.0).tile(x.size(1), 1),
    "pooling": lambda x: F.avg_pool1d(x.mT, x.size(1)) + F.max_pool1d(x.mT, [x.size(1)]),
    "area": lambda x: F.interpolate(x.mT, scale_factor=1.5, mode="area"),
    "roll": lambda x: x.roll(x.size(1) // 2, 1),
    "lerp": lambda x: x.lerp(x.sin(), 1 / x.size(1)),
}


@pytest.mark.parametrize("lengths", [LENGTHS, (2, 2, 2), (5,)], ids=str)
@pytest.mark.parametrize("name", AS_A_NUMBER)
def test_the_length_as_a_number(name, lengths):
    check(AS_A_NUMBER[name], sequences(2, lengths=lengths))
