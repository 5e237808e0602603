import pytest
import torch
from oracle import LAYOUTS, TOLERANCE, check, jagged, sequences

from torch_jagged import collate, recurrence

pytestmark = pytest.mark.devices
LENGTHS = (3, 0, 70, 1)


def stepwise(a, b, reverse):
    a, b = torch.broadcast_tensors(torch.as_tensor(a, dtype=b.dtype), b)
    state, states = 0, {}
    for t in range(len(b))[:: -1 if reverse else 1]:
        state = states[t] = a[t] * state + b[t]
    return torch.stack([states[t] for t in range(len(b))]) if states else b


FACTORS = {
    "number": lambda a: 0.9,
    "whole": lambda a: a.sin(),
    "each step": lambda a: a[..., :1].sin(),
    "each feature": lambda a: torch.linspace(-1, 1, a.size(-1), dtype=a.dtype),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("name", FACTORS)
def test_against_the_steps(name, reverse, layout, route):
    factor = FACTORS[name]
    check(
        lambda a, b: recurrence(factor(a), b, reverse=reverse),
        *(sequences(19, lengths=LENGTHS) for _ in "ab"),
        expected=lambda a, b: [stepwise(factor(x), y, reverse) for x, y in zip(a, b, strict=True)],
        layout=layout,
        order=2,
    )


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_long_discounted_returns(dtype):
    ones = jagged([torch.ones(n, dtype=dtype) for n in (5, 2500)])
    got = recurrence(0.94, ones, reverse=True)[1]
    want = (1 - 0.94 ** torch.arange(2500, 0, -1, dtype=torch.float64)) / 0.06
    torch.testing.assert_close(got, want.to(dtype), rtol=TOLERANCE[dtype] / 10, atol=0)


def test_dense_operands_and_a_moved_ragged_dim():
    check(lambda b: recurrence(0.5, b), sequences(3))
    x = jagged(sequences(3))
    torch.testing.assert_close(recurrence(0.5, x.mT, dim=2).mT, recurrence(0.5, x))
    with pytest.raises(RuntimeError, match="dim= must name the steps"):
        recurrence(0.5, x.mT)


@pytest.mark.parametrize("lengths", [(5, 6), (5, 5)])
def test_the_steps_do_not_depend_on_which_dim_collate_takes_for_ragged(lengths):
    samples = [torch.randn(8, n) for n in lengths]
    got = recurrence(0.5, collate(samples), dim=-1)
    torch.testing.assert_close(got[0], recurrence(0.5, samples[0].T[None])[0].T)


def test_a_factor_from_the_length():
    check(lambda b: recurrence(1 - 1 / b.size(1), b), sequences(3))


def test_bad_operands():
    x = jagged(sequences(3))
    with pytest.raises(TypeError, match="recurrence: expected a tensor or a number"):
        recurrence([0.5], x)
    with pytest.raises(RuntimeError, match="recurrence"):
        recurrence(jagged(sequences(3, lengths=(2, 2, 2, 2))), x)
    with pytest.raises(RuntimeError, match="one ragged dim"):
        recurrence(0.5, x @ x.mT)
