"""Each of the `cases` under torch.func, against the same transform of the per-sequence loop."""

import pytest
import torch
from cases import EVERY, WRITES, program_of
from oracle import LAYOUTS, as_tuple, jagged
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

pytestmark = pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
each_case = pytest.mark.parametrize("case", [*EVERY, *WRITES])


def score(outputs):
    """It weighs each element of each sequence differently."""
    total = torch.zeros((), dtype=torch.float64)
    for x in filter(torch.is_floating_point, as_tuple(outputs)):
        flat = x.flatten()
        total = total + (flat * torch.arange(1, len(flat) + 1).double().sin()).sum()
    return total


class Problem:
    """The case as a function of dense leaves: its weight, and every floating argument."""

    def __init__(self, case):
        if case.uses("max_norm"):
            pytest.skip("it writes to the table")
        self.program, self.arguments, weight = program_of(case)
        self.layout = LAYOUTS[len(case.__name__) % len(LAYOUTS)]
        x, y, z, s, self.ids, c, m = self.arguments
        self.leaves = (x, y, z, s, c, m, weight.detach())

    def on_one(self, *own):
        *arguments, weight = own
        outputs = as_tuple(self.program(*(a[None] for a in arguments), weight=weight))
        return score([output[0] for output in outputs])

    def loop(self, x, y, z, s, c, m, w):
        return torch.stack(
            [self.on_one(*own, w) for own in zip(x, y, z, s, self.ids, c, m, strict=True)]
        )

    def batch(self, x, y, z, s, c, m, w):
        operands = [jagged(parts, self.layout) for parts in (x, y, z, s, self.ids)]
        outputs = as_tuple(self.program(*operands, c, m, weight=w))
        return torch.stack([score(own) for own in zip(*(o.unbind() for o in outputs), strict=True)])

    def like_leaves(self, change):
        return tuple([*map(change, x)] if isinstance(x, list) else change(x) for x in self.leaves)

    def compare(self, transform):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            try:
                want = transform(self.loop)
            except RuntimeError as error:
                pytest.skip(f"nor can dense code: {error}")
            torch.testing.assert_close(transform(self.batch), want, equal_nan=True)


@each_case
def test_grad_of_grad(case):
    """The outer level must see all that the inner one does."""
    problem = Problem(case)

    def transform(function):
        def slope(leaves):
            gradients = grad(lambda own: function(*own).sum())(leaves)
            return score([*gradients[0], *gradients[2], gradients[-1]]), gradients

        return grad(slope, has_aux=True)(problem.leaves)

    problem.compare(transform)


@each_case
def test_jvp(case):
    problem = Problem(case)
    tangents = problem.like_leaves(torch.randn_like)
    problem.compare(lambda function: jvp(function, problem.leaves, tangents))


@each_case
def test_dual_tensors(case):
    problem = Problem(case)

    def transform(function):
        with forward_ad.dual_level():
            duals = problem.like_leaves(lambda x: forward_ad.make_dual(x.clone(), x.cos()))
            result, tangent = forward_ad.unpack_dual(function(*duals))
            return result, torch.zeros_like(result) if tangent is None else tangent

    problem.compare(transform)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@each_case
def test_an_ensemble_of_gradients(case):
    problem = Problem(case)
    stacks = problem.like_leaves(lambda x: torch.stack([x, x.sin()]))
    problem.compare(lambda function: vmap(grad(lambda own: function(*own).sum()))(stacks))


@each_case
def test_per_sample_gradients(case):
    problem = Problem(case)
    *arguments, weight = (*problem.arguments, problem.leaves[-1])

    def loss(*own):
        outputs = as_tuple(problem.program(*(a[None] for a in own[:-1]), weight=own[-1]))
        return sum((x.sin().sum() for x in outputs if x.is_floating_point()), own[0].sum())

    gradient = grad(loss, (0, 2, 5, 7))
    want = [gradient(*own, weight) for own in zip(*arguments, strict=True)]
    operands = [jagged(a, problem.layout) if isinstance(a, list) else a for a in arguments]
    got = vmap(gradient, (*[0] * 7, None))(*operands, weight)
    torch.testing.assert_close(
        [*zip(*(g.unbind() for g in got), strict=True)], want, equal_nan=True
    )
