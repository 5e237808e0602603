"""The CPU's own kernel for linear layers, against ATen's."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_jagged


@pytest.mark.parametrize("rows", [(300, 1, 500), (20, 30)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_linear_on_its_own_kernel(rows, has_bias):
    layer = torch.nn.Linear(150, 170, has_bias)
    values = torch.randn(sum(rows), 150, requires_grad=True)
    leaves, results = [values, *layer.parameters()], []
    with torch.profiler.profile() as recorded:
        ours = layer(torch_jagged.from_lengths(values, rows)).values()
    assert "jagged::_linear" in {event.name for event in recorded.events()}
    for y in (ours, layer(values)):
        first = torch.autograd.grad(y.sin().mean(), leaves, create_graph=True)
        results.append((y, first, torch.autograd.grad(sum(g.norm() for g in first), leaves)))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_weights_gradient_from_an_expanded_gradient(is_transposed):
    layer = torch.nn.Linear(70, 90)
    values = torch.randn(70, 900).T if is_transposed else torch.randn(900, 70)
    layer(torch_jagged.from_lengths(values, [100, 0, 800])).values().sum().backward()
    torch.testing.assert_close(layer.weight.grad, values.sum(0).expand(90, 70), rtol=0, atol=1e-3)


def test_a_fixed_layer_does_not_keep_its_input():
    layer = torch.nn.Linear(64, 64).requires_grad_(False)
    values = torch.randn(300, 64, requires_grad=True)
    x = torch_jagged.from_lengths(values, [100, 200]) * 1
    x += layer(x)
    x.sum().backward()
    torch.testing.assert_close(values.grad[0], layer.weight.sum(0) + 1)


def test_a_mode_may_cover_only_one_run_of_a_checkpoint():
    layer, values = torch.nn.Linear(64, 64), torch.randn(300, 64, requires_grad=True)
    with FlopCounterMode(display=False):
        x = torch_jagged.from_lengths(values, [100, 200])
        y = checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False)
    got, want = (torch.autograd.grad(z.sum(), values) for z in (y, layer(values).sin()))
    torch.testing.assert_close(got, want)


@pytest.mark.parametrize("groups", [1, 8, 64])
@pytest.mark.parametrize("holes", [False, True])
@torch.no_grad()
def test_convolution_and_group_norm_on_long_sequences(groups, holes):
    layers = torch.nn.Sequential(
        torch.nn.Conv1d(3, 64, 5, 2), torch.nn.GroupNorm(groups, 64), torch.nn.Conv1d(64, 32, 3, 3)
    )
    torch.nn.init.normal_(layers[1].weight), torch.nn.init.normal_(layers[1].bias)
    rows = [torch.randn(n, 3) + 5 for n in (9000, 12, 6001)]
    x = torch_jagged.collate(rows)
    x, rows = (x[:, 1:], [row[1:] for row in rows]) if holes else (x, rows)
    with torch.profiler.profile() as recorded:
        got = layers(x.mT)
    assert "aten::mkldnn_convolution" not in {event.name for event in recorded.events()}
    want = [layers(row.T[None])[0] for row in rows]
    torch.testing.assert_close(list(got), want, rtol=1e-4, atol=1e-4)
