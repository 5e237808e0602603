"""A scope beside the rest of torch: checkpoints, Functions, autocast, compiling and threads."""

import functools
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from oracle import check, jagged, sequences
from torch import nn
from torch.utils.checkpoint import checkpoint

from torch_jagged import FallbackWarning, batched

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


class Block(nn.Module):
    def __init__(self, bound=0, dropout=0.0):
        super().__init__()
        self.linear, self.bound, self.dropout = nn.Linear(4, 4), bound, dropout

    def forward(self, x):
        x = F.dropout(self.linear(x - x.mean()), self.dropout).sin()
        return x * x.amax() if x.size(1) > self.bound else x


def gradients(function, model, parts):
    torch.manual_seed(1)
    x = jagged(parts).requires_grad_()
    model.zero_grad()
    function(x).square().sum().backward()
    return x.grad, [parameter.grad for parameter in model.parameters()]


@pytest.mark.devices
@pytest.mark.parametrize("bound", [0, 3])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_a_checkpoint_changes_no_gradient(place, reentrant, dropout, bound):
    model, parts = Block(bound, dropout).double(), sequences(4)
    saving = functools.partial(checkpoint, use_reentrant=reentrant)
    function = {
        "inside": batched(lambda x: saving(model, x)),
        "outside": lambda x: saving(batched(model), x),
    }[place]
    want = gradients(batched(model), model, parts)
    torch.testing.assert_close(gradients(function, model, parts), want)


class Centre(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return (x - x.mean()) * scale

    @staticmethod
    def backward(context, grad):
        x, scale = context.saved_tensors
        assert len(x) == len(grad) == 1
        return (grad - grad.mean()) * scale, (grad * (x - x.mean())).sum()


@pytest.mark.parametrize("bound", [0, 3])
def test_the_backward_pass_of_a_function_is_in_the_scope(bound):
    scale = torch.tensor(1.5, dtype=torch.float64, requires_grad=True)
    function = batched(lambda x: Centre.apply(x * 2 if x.size(1) > bound else x, scale))
    check(function, sequences(4), parameters=[scale])


@pytest.mark.parametrize("bound", [0, 3])
def test_autocast(bound):
    model, parts = Block(bound), sequences(4, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert batched(model)(jagged(parts)).dtype == torch.bfloat16
        check(batched(model), parts, parameters=model.parameters(), tol=0.1)


@pytest.mark.parametrize("bound", [0, 3])
@pytest.mark.parametrize("place", ["inside", "outside"])
def test_compiling(place, bound):
    torch.compiler.reset()
    model = Block(bound).double()
    wrapped = batched(model)
    if place == "inside":
        function = batched(torch.compile(model, backend="aot_eager"))
    else:
        function = torch.compile(lambda x: wrapped(x.cos()).tanh(), backend="aot_eager")
    for lengths in [(3, 7, 2, 5), (4, 1, 6)]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            warnings.simplefilter("error", FallbackWarning)
            check(function, sequences(4, lengths=lengths), parameters=model.parameters())


@pytest.mark.parametrize("bound", [0, 3])
def test_threads_share_a_wrapped_model(bound):
    model = Block(bound).double()
    wrapped, start = batched(model), threading.Barrier(4)
    batches = [sequences(4, lengths=(3, 7, 2, 5, 4)[:count]) for count in (2, 3, 4, 5)]

    def train(parts):
        start.wait()
        for _ in range(20):
            check(wrapped, parts, parameters=model.parameters())

    with ThreadPoolExecutor(4) as pool:
        assert len(list(pool.map(train, batches, timeout=120))) == 4


def test_another_thread_is_outside_the_scope_and_keeps_its_effects():
    layer, x, seen = nn.Linear(4, 4), jagged(sequences(4)), []

    def other():
        layer(torch.ones(4)).sum().backward()
        seen.append((torch.rand(2).tolist()[0], x.mean().dim(), len(x)))

    def function(x):
        thread = threading.Thread(target=other)
        thread.start()
        thread.join()
        return x * 2 if x.size(1) > 3 else x

    batched(function)(x)
    assert layer.bias.grad[0] == len(seen) == len({draw for draw, _, _ in seen}) == 3
    assert {(rank, count) for _, rank, count in seen} == {(0, 4)}
