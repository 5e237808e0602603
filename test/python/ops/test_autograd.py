import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, LENGTHS, check, jagged, offsets_of, sequences
from torch.nested import nested_tensor_from_jagged
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint


def leaf(layout="packed", dtype=torch.float64):
    return jagged(sequences(4, dtype=dtype), layout).detach().requires_grad_()


def block(x):
    return F.scaled_dot_product_attention(x, x.sin(), x).softmax(1)[:, 1:]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("create_graph", [False, True])
def test_a_leaf_accumulates(layout, create_graph):
    x = leaf(layout)
    for _ in range(3):
        x.square().sum().backward(create_graph=create_graph)
    torch.testing.assert_close(x.grad, 6 * x)
    x.grad = None


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_a_jagged_parameter_trains(optimizer):
    x = torch.nn.Parameter(leaf())
    dense = torch.nn.Parameter(x.values().detach().clone())
    for parameter in (x, dense):
        steps = optimizer([parameter], lr=0.1)
        for _ in range(3):
            steps.zero_grad()
            parameter.sin().sum().backward()
            steps.step()
    torch.testing.assert_close(x.values(), dense)


def test_hooks_and_retain_grad():
    x = leaf()
    y = x * 2
    y.retain_grad()
    y.register_hook(lambda grad: grad * 10)
    y.sum(1).sum().backward()
    assert torch.equal(y.grad, torch.full_like(x, 10))
    assert torch.equal(x.grad, torch.full_like(x, 20))


def test_a_gradient_of_other_lengths_is_refused():
    y = leaf() * 2

    class Reverses(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.sum())
        backward = staticmethod(lambda ctx, _: jagged(sequences(4, lengths=LENGTHS[::-1])))

    with pytest.raises(RuntimeError, match="sequence 0 has 3 rows in one and 5"):
        Reverses.apply(y).backward()


def test_custom_function():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return grad * 3 * ctx.saved_tensors[0] ** 2

    check(Cube.apply, sequences(4), layout="holes", order=2)


def test_custom_function_with_an_unused_output():
    class Both(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, first, second):
            return first * 2 + second * 3

    check(lambda x: Both.apply(x)[0], sequences(4))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    x = leaf("holes")
    (want,) = torch.autograd.grad(block(x).square().sum(), x)
    checkpoint(block, x, use_reentrant=reentrant).square().sum().backward()
    torch.testing.assert_close(x.grad, want)


def test_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        block(leaf("holes")).sum().backward()
        with (
            pytest.raises(RuntimeError, match="nan"),
            pytest.warns(UserWarning, match="Error detected"),
        ):
            (leaf() * 0).sqrt().mul(0).sum().backward()


def test_autocast():
    weight = torch.randn(4, 4, requires_grad=True)

    def model(x, m):
        with torch.autocast("cpu", dtype=torch.bfloat16):
            return F.linear(x, weight), x @ m, x @ x.mT, F.scaled_dot_product_attention(x, x, x)

    check(
        model, sequences(4, dtype=torch.float32), torch.randn(4, 4, 4), parameters=[weight], tol=0.1
    )


def test_tensors_cross_the_edge_of_inference_mode():
    x = leaf("holes")
    with torch.inference_mode():
        made_inside = block(x.mT.mT)
        (x @ x.mT).softmax(2)
    assert made_inside.is_inference()
    torch.testing.assert_close(made_inside.mT * 2, block(x).mT * 2)
    block(x).sum().backward()
    assert x.grad.isfinite().all()


def test_writes_to_saved_tensors_and_leaves_are_caught():
    x = leaf()
    y = x.softmax(1)
    y.mT.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    for write in (lambda: x.add_(1), lambda: x[:, 1:].add_(1), lambda: x.__setitem__((..., 0), 1)):
        before = x.detach().clone()
        with pytest.raises(RuntimeError, match="leaf Variable"):
            write()
        assert torch.equal(x, before)


def test_writes_reach_the_values_and_spare_the_holes():
    padded = torch.ones(2, 3)
    x = torch.nested.narrow(padded, 1, 0, torch.tensor([1, 2]), layout=torch.jagged)
    x += 1
    torch.mul(x, 3, out=x)
    x[1][0] = 9
    assert padded.tolist() == [[6, 1, 1], [9, 6, 1]]


def test_a_write_through_values_gives_the_dense_gradient_or_raises():
    def gradient(base):
        scale = torch.ones(2, requires_grad=True)
        x = nested_tensor_from_jagged(base, offsets_of([1, 2]))
        x.values()[1:].mul_(scale)
        return torch.autograd.grad(x.sum(), scale)[0]

    assert gradient(torch.arange(6.0).view(3, 2).clone()).tolist() == [6, 8]
    with pytest.raises(RuntimeError, match="part-way into its storage"):
        gradient(torch.arange(8.0)[2:].view(3, 2).detach())


def test_out_arguments():
    x = jagged(sequences(4))
    total = torch.empty(0, dtype=x.dtype)
    assert torch.sum(x, 1, out=total) is total
    assert torch.equal(total, x.sum(1))
    with pytest.raises(RuntimeError, match="result's shape"):
        torch.exp(x[..., :1], out=x)
    with pytest.raises(RuntimeError, match="automatic differentiation"):
        torch.exp(leaf(), out=x)


def test_assignment_to_data():
    x, other = leaf(), jagged(sequences(2, lengths=(1, 2), dtype=torch.float32))
    x.data = other
    assert x.requires_grad
    assert torch.equal(x, other)
    x.data.zero_()
    assert not other.any()
    with pytest.raises(RuntimeError, match="incompatible tensor type"):
        x.data = torch.ones(3)


class CountingElements(TorchDispatchMode):
    """Adds up the sizes of the new tensors that ops return."""

    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.count += result.numel()
        return result


@pytest.mark.parametrize("layout", ["packed", "holes"])
@pytest.mark.parametrize(
    "cut",
    [
        lambda x: x.split(2),
        lambda x: x.chunk(20),
        lambda x: [x[i] for i in range(len(x))],
        lambda x: [x[i : i + 2] for i in range(len(x))],
        lambda x: x.split(1, 1),
    ],
    ids=["split", "chunk", "x[i]", "x[i:k]", "ragged split"],
)
def test_backward_through_many_pieces_is_linear(cut, layout):
    x = jagged(sequences(16, lengths=(40,) * 40), layout).detach().requires_grad_()
    pieces = cut(x)
    loss = sum(piece.sum() * weight for weight, piece in enumerate(pieces))
    with CountingElements() as work:
        loss.backward()
    assert work.count < 15 * x.numel()
    # The loss is linear in x.
    torch.testing.assert_close((x.grad * x.detach()).sum(), loss.detach())


def test_sequences_taken_one_by_one_follow_a_write_and_keep_their_hooks():
    x = leaf()
    y = x * 2
    first, second = y[0], y[1]
    first.register_hook(torch.neg)  # it gets no gradient, so it must not run
    y[2].sum().backward(retain_graph=True)
    y.mul_(3)
    second.sum().backward()
    assert [part.unique().tolist() for part in x.grad] == [[0], [6], [2], [0]]


def test_sequences_taken_one_by_one_have_their_own_gradients():
    def use(x):
        return x[2].sum(0) * x[0][0] + x[2].square().sum(0) + x[1:3].sum((0, 1))

    def expected(s):
        return s[2].sum(0) * s[0][0] + s[2].square().sum(0) + torch.cat(s[1:3]).sum(0)

    check(use, sequences(4), layout="holes", expected=expected, order=2)


@pytest.mark.parametrize("reduce", [torch.var, torch.std, torch.nanmean])
def test_a_gradient_that_dense_code_makes_nan_is_nan(reduce):
    first = torch.tensor([float("nan") if reduce is torch.nanmean else 1.0])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the dense op warns of too few degrees of freedom
        check(lambda x: reduce(x, 1), [first, torch.tensor([1.0, 3.0])])


def test_a_variance_overflows_no_sooner_than_the_dense_one():
    check(lambda x: x.var(1) / 1e30, [torch.rand(70, 8) * 1e19, torch.rand(3, 8)], order=0)
    check(lambda x: x.std(1) / 1e20, [torch.tensor([1e20, -1e20, 5e19]).bfloat16()], order=0)


@pytest.mark.parametrize("equation", ["btd,btd->bt", "btd,bte->bde", "btd,btd->btd"])
def test_einsum_under_autocast(equation):
    with torch.autocast("cpu"):
        check(lambda x: torch.einsum(equation, x, x), sequences(4, dtype=torch.float32), tol=0.1)


def test_nothing_outlives_its_last_reference():
    gc.disable()
    try:
        x = leaf("holes")
        y = x * 2
        y[:, 1:] += 1
        y.mT.mul_(2)
        z = block(y)
        z.sum().backward(retain_graph=True)
        watched = [weakref.ref(t) for t in (x, y, z, x.grad, z._values, z._offsets)]
        del x, y, z
        assert [ref() for ref in watched] == [None] * len(watched)
    finally:
        gc.enable()
