"""torch.func, forward mode and gradcheck. test_transforms_of_operators.py has each op."""

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, jagged, sequences, tokens
from torch import func, nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.testing import assert_close

import torch_jagged
from torch_jagged import FallbackWarning, batched, collate

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
WEIGHT = torch.linspace(-1, 1, 16, dtype=torch.float64).view(4, 4).sin()


def layer(weight, x):
    """It takes a batch or one sequence."""
    h = F.linear(x, weight).unsqueeze(-3)
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        return F.scaled_dot_product_attention(h, h.cos(), h, is_causal=True).squeeze(-3).softmax(-2)


def score(weight, x):
    return (layer(weight, x) * x).sum((-2, -1))


def looped(function, parts):
    return lambda weight: torch.stack([function(weight, part) for part in parts])


@pytest.mark.devices
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "transform",
    [
        func.jacrev,
        func.jacfwd,
        func.hessian,
        lambda f: func.jacrev(func.jacfwd(f)),
        lambda f: func.jacrev(func.jacrev(f), chunk_size=5),
        lambda f: func.jacfwd(func.jacfwd(f)),
        lambda f: func.grad_and_value(lambda w: f(w).sum()),
        lambda f: lambda w: func.vjp(f, w)[1](torch.arange(4.0).double()),
        lambda f: lambda w: func.vmap(f, 2, 1)(torch.stack([w, w.T], 2)),
        lambda f: lambda w: func.grad(lambda s: func.vmap(f)(s).prod())(torch.stack([w, w.T])),
        lambda f: lambda w: torch.autograd.functional.jacobian(f, w, vectorize=True),
        lambda f: torch.no_grad()(func.hessian(f)),
    ],
)
def test_jagged_data(transform, layout, device):
    parts, weight = sequences(4), WEIGHT.to(device)
    x, want = jagged(parts, layout), transform(looped(score, parts))(weight)
    assert_close(transform(lambda w: score(w, x))(weight), want)
    assert_close(transform(lambda w: func.vmap(score, (None, 0))(w, x))(weight), want)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_jagged_inputs_and_results(layout):
    parts, others = sequences(4), sequences(4)
    x, y = jagged(parts, layout), jagged(others)

    def each(function):
        return [function(a, b) for a, b in zip(parts, others, strict=True)]

    def pulled(a, b):
        return func.vjp(lambda own: layer(WEIGHT, own), a)[1](b)[0]

    def pushed(a, b):
        return func.jvp(lambda own: layer(WEIGHT, own), (a,), (b,))[1]

    def slope(a, _):
        gradient, kept = func.grad(lambda own: (score(WEIGHT, own).sum(), own * 2), has_aux=True)(a)
        assert not gradient.requires_grad
        return gradient + kept

    def dual(a, b):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(layer(WEIGHT, forward_ad.make_dual(a, b))).tangent

    for function in (pulled, pushed, slope, dual):
        assert_close(list(function(x, y)), each(function))


@pytest.mark.parametrize("jacobian", [func.jacrev, func.jacfwd])
def test_a_jacobian_has_the_batch_where_dense_code_has_it(jacobian):
    parts = sequences(4)
    x = jagged(parts)
    by_input = jacobian(lambda own: score(WEIGHT, own).cumsum(0)[1:])(x)
    for i, part in enumerate(parts):
        own = jacobian(score, 1)(WEIGHT, part)
        assert_close(by_input.select(1, i), torch.stack([own * (n >= i) for n in (1, 2, 3)]))
    assert_close(list(jacobian(layer)(WEIGHT, x)), [jacobian(layer)(WEIGHT, p) for p in parts])
    with pytest.raises(RuntimeError, match=r"batch"):
        jacobian(layer, 1)(WEIGHT, x)


def test_the_hessian_of_each_sequence():
    parts = sequences(4, lengths=(2, 3))
    hessian = func.hessian(lambda x: score(WEIGHT, x))
    with pytest.warns(FallbackWarning):
        assert_close(list(func.vmap(hessian)(jagged(parts))), [*map(hessian, parts)])


def test_plain_autograd_sees_through_a_transform():
    def penalty(weight, x):
        return func.grad(lambda own: score(weight, own).sum())(x).square().sum()

    weight, parts = WEIGHT.clone().requires_grad_(), [p.requires_grad_() for p in sequences(4)]
    losses = penalty(weight, jagged(parts)[:, 1:]), sum(penalty(weight, p[1:]) for p in parts)
    assert_close(*(torch.autograd.grad(loss, [weight, *parts]) for loss in losses))


def test_a_slice_with_a_history_of_its_own_is_data():
    parts = [p.requires_grad_() for p in sequences(4)]
    rest = jagged(parts)[:, 1:]
    got = func.grad(lambda w: score(w, rest).sum())(WEIGHT)
    want = sum(func.grad(score)(WEIGHT, p[1:]) for p in parts)
    assert_close(*(torch.autograd.grad(g.square().sum(), parts) for g in (got, want)))


def test_detach_cuts_every_level():
    def function(x):
        return (x.detach() * x.square()).sum()

    def second(x):
        return func.grad(lambda own: func.grad(function)(own).sum())(x)

    parts = sequences(2)
    assert_close(list(second(jagged(parts))), [*map(second, parts)])


def test_batched_gradients():
    parts = sequences(4)
    x, weight = jagged(parts).requires_grad_(), WEIGHT.clone().requires_grad_()
    y = layer(weight, x)
    grads = torch.stack([y.detach().sin(), y.detach().cos()])
    for outputs, seeds in ((y, grads), (y.square().sum(1), torch.randn(2, 4, 4).double())):
        options = {"retain_graph": True}
        got = torch.autograd.grad(outputs, (x, weight), seeds, is_grads_batched=True, **options)
        for i in range(2):
            want = torch.autograd.grad(outputs, (x, weight), seeds[i], **options)
            assert_close((got[0][i], got[1][i]), want)


class Doubling(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return grad * 3

    @staticmethod
    def jvp(ctx, tangent):
        return tangent * 5


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_a_custom_function_keeps_its_derivatives(transform):
    def function(weight, x):
        return Doubling.apply(x @ weight).sin().sum((-2, -1))

    parts, weights = sequences(4), torch.stack([WEIGHT, WEIGHT.T])
    x, loop = jagged(parts), looped(function, parts)
    assert_close(transform(function)(WEIGHT, x), transform(loop)(WEIGHT))
    assert_close(func.vmap(function, (0, None))(weights, x), func.vmap(loop)(weights))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradcheck(layout):
    x = jagged(sequences(4, lengths=(2, 3)), layout).detach().requires_grad_()
    weight = WEIGHT.clone().requires_grad_()
    assert torch.autograd.gradcheck(layer, (weight, x), check_forward_ad=True)
    assert torch.autograd.gradcheck(lambda w: layer(w, x.detach()), weight, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(layer, (weight, x), fast_mode=True)
    assert not torch.autograd.gradcheck(Doubling.apply, x, raise_exception=False)


def test_a_list_of_lists():
    def function(weight, x):
        return (x @ weight).softmax(-2).square().sum(-2)

    parts = sequences(4)
    x = torch_jagged.from_lengths(jagged(parts), [3, 1])
    want = func.grad(lambda w: looped(function, parts)(w).sin().sum())(WEIGHT)
    assert_close(func.grad(lambda w, own: function(w, own).sin().sum())(WEIGHT, x), want)


def test_lengths_that_depend_on_the_data():
    x = jagged(parts := sequences())
    gradient = func.grad(lambda own: own.masked_select(own > 0).square().sum(1).sum())(x)
    assert_close(list(gradient), [2 * part.relu() for part in parts])
    with pytest.raises(NotImplementedError, match="vmap"):
        func.vmap(lambda cut: x.masked_select(x > cut).sum(1))(torch.tensor([-9.0, 9.0]))


def test_a_flattened_batch_keeps_its_lengths():
    x = jagged(parts := sequences(4, lengths=(1, 3)))
    got = func.grad(lambda w: (x.view(-1, 4) @ w).view(2, -1)[0].sum())(WEIGHT)
    assert_close(got, func.grad(lambda w: (parts[0] @ w).sum())(WEIGHT))


def test_the_transforms_need_enable():
    x = jagged(sequences(4))
    torch_jagged.disable()
    with pytest.raises(NotImplementedError, match=r"needs torch_jagged\.enable"):
        func.grad(torch.sum)(x)


def test_compiling_a_transform():
    def gradient(weight, x):
        return func.vmap(func.grad(lambda w, own: (own @ w).sin().sum()), (None, 0))(weight, x)

    dense, x = torch.randn(3, 2, 4).double(), jagged(sequences(4))
    whole = torch.compile(gradient, backend="aot_eager", fullgraph=True)
    assert_close(whole(WEIGHT, dense), gradient(WEIGHT, dense))
    assert_close(torch.compile(gradient, backend="aot_eager")(WEIGHT, x), gradient(WEIGHT, x))
    total = func.grad(lambda w, own: (own @ w).sin().sum())
    assert_close(torch.compile(total, backend="aot_eager")(WEIGHT, x), total(WEIGHT, x))


# vmap over the batch


def test_vmap_hides_the_batch():
    def function(inputs, row, scale):
        x = inputs["x"]
        assert x.dim() == 2
        return x.mean(), {"rows": (x * row)[:, None] * scale, "shared": torch.ones(1, 2)}

    parts, rows = sequences(4), torch.randn(4, 4).double()
    x = jagged(parts).transpose(0, 1)
    mean, rest = func.vmap(function, (1, 1, None), (0, {"rows": 2, "shared": 1}))({"x": x}, rows, 3)
    assert_close(mean, torch.stack([part.mean() for part in parts]))
    want = [(p * rows[:, i])[:, None] * 3 for i, p in enumerate(parts)]
    assert_close(list(rest["rows"].unbind(2)), want)
    assert_close(rest["shared"], torch.ones(1, 4, 2))


@pytest.mark.parametrize("chunk_size", [None, 3])
def test_vmap_splits_on_a_branch(chunk_size):
    def function(x):
        return x.cumsum(0) if len(x.shape) == 2 and x.size(0) > 3 else -x

    parts = sequences(4)
    assert_close(
        list(func.vmap(function, chunk_size=chunk_size)(jagged(parts))), [*map(function, parts)]
    )


def test_vmap_over_a_regular_dim():
    x = jagged(sequences(4))
    assert_close(func.vmap(lambda own: own.softmax(1), 2, 2)(x), x.softmax(1))
    with pytest.raises(NotImplementedError, match="expected a regular dim"):
        func.vmap(torch.sin, 1)(x)


def test_vmap_shares_nothing_among_the_sequences():
    x = jagged(parts := sequences(4))
    draws = func.vmap(lambda own: own.sum() * 0 + torch.rand(()), randomness="different")(x)
    assert len(draws.unique()) == 4
    for randomness in ("error", "same"):
        with pytest.raises(RuntimeError, match='needs randomness="different"'):
            func.vmap(lambda own: F.dropout(own), randomness=randomness)(x)

    def normalised(own):
        return F.batch_norm(own, None, None, training=True)

    with pytest.warns(FallbackWarning, match="its own statistics"):
        assert_close(list(func.vmap(normalised)(x)), [*map(normalised, parts)])


def images():
    return [torch.randn(4, *size).double() for size in ((5, 9), (8, 6), (7, 7))]


def signals():
    return [part.T for part in sequences(4, lengths=(9, 5, 12))]


def volumes():
    return [torch.randn(4, *size).double() for size in ((3, 4, 5), (4, 3, 3))]


LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), lambda: sequences(4)),
    "embedding": (lambda: nn.Embedding(6, 3, padding_idx=2), lambda: tokens(6)),
    "layer norm": (lambda: nn.LayerNorm(4), lambda: sequences(4)),
    "rms norm": (lambda: nn.RMSNorm(4), lambda: sequences(4)),
    "group norm": (lambda: nn.GroupNorm(2, 4), images),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), signals),
    "batch norm": (lambda: nn.BatchNorm1d(4).eval(), signals),
    "prelu": (lambda: nn.PReLU(4), signals),
    "conv1d": (lambda: nn.Conv1d(4, 6, 3, 2, 1, groups=2), signals),
    "depthwise": (lambda: nn.Conv1d(4, 4, 3, padding="same", dilation=2, groups=4), signals),
    "conv2d": (lambda: nn.Conv2d(4, 2, (3, 2), (1, 2), 1), images),
    "conv3d": (lambda: nn.Conv3d(4, 2, 2, bias=False), volumes),
    "encoder": (
        lambda: nn.TransformerEncoderLayer(4, 2, 8, 0, batch_first=True),
        lambda: sequences(4),
    ),
    "classifier": (
        lambda: nn.Sequential(
            nn.Conv2d(4, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2)
        ),
        images,
    ),
}


@pytest.mark.devices
@pytest.mark.parametrize("name", LAYERS)
def test_per_sample_gradients(name):
    make, data = LAYERS[name]
    model, parts = make().double(), data()
    weights = {key: torch.randn_like(p).requires_grad_() for key, p in model.named_parameters()}

    def loss(weights, buffers, x):
        return func.functional_call(model, (weights, buffers), x[None]).sin().sum()

    gradient, buffers = func.grad(loss), dict(model.named_buffers())
    with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
        each = [gradient(weights, buffers, part) for part in parts]
    want = {key: torch.stack([own[key] for own in each]) for key in weights}
    got = func.vmap(gradient, (None, None, 0))(weights, buffers, collate(parts))
    assert_close(got, want)
    norms = (sum(g.square().sum() for g in own.values()) for own in (got, want))
    assert_close(*(torch.autograd.grad(norm, [*weights.values()]) for norm in norms))


def test_grad_inside_batched_is_for_each_sequence():
    parts = sequences(4)
    gradient = func.grad(lambda w, x: score(w, x).sum())
    assert_close(batched(gradient)(WEIGHT, jagged(parts)), looped(gradient, parts)(WEIGHT))


def test_the_gradient_of_attention_holds_no_scores():
    x = jagged([torch.randn(3000, 8), torch.randn(5, 8)])

    def loss(weight, own):
        h = (own * weight)[None]
        return F.scaled_dot_product_attention(h, h, h).square().sum()

    with torch.profiler.profile(profile_memory=True) as trace:
        func.vmap(func.grad(loss), (None, 0))(torch.ones(8), x)
    assert 0 < max(event.cpu_memory_usage for event in trace.events()) < 3000 * 3000


def test_autocast():
    def loss(weight, x):
        with torch.autocast("cpu", torch.bfloat16):
            h = F.linear(x, weight)
        assert h.dtype == torch.bfloat16
        return h.float().softmax(-2).square().sum()

    parts, weight = sequences(4, dtype=torch.float32), WEIGHT.float()
    each, x = looped(func.grad(loss), parts)(weight), jagged(parts)
    assert_close(func.grad(loss)(weight, x), each.sum(0), atol=0.05, rtol=0.05)
    assert_close(func.vmap(func.grad(loss), (None, 0))(weight, x), each, atol=0.05, rtol=0.05)


def test_our_own_functions():
    def loss(weight, x):
        h = (x @ weight).reshape(-1, *x.shape[-2:])
        found = torch_jagged.nearest(h, h.sin(), 2)[0].sum() + torch_jagged.recurrence(0.5, h).sum()
        return (
            found
            + torch_jagged.amax(h, 1, fill=0).sum()
            + torch_jagged.maxsim(h, weight[None]).sum()
        )

    x = jagged(parts := sequences(4))
    for transform in (func.jacrev, func.jacfwd, func.hessian):
        assert_close(transform(loss)(WEIGHT, x), looped(transform(loss), parts)(WEIGHT).sum(0))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_transform_differentiates_in_inference_mode(layout):
    parts = sequences(4)
    want = func.jacrev(looped(score, parts))(WEIGHT)
    of_input = [func.grad(score, 1)(WEIGHT, part) for part in parts]
    curvature = func.hessian(looped(score, parts))(WEIGHT)
    made_outside = jagged(parts, layout)
    with torch.inference_mode():
        for x in (made_outside, jagged(parts, layout)):
            assert_close(func.jacrev(score)(WEIGHT, x), want)
            assert_close(func.hessian(score)(WEIGHT, x), curvature)
            assert_close(func.vmap(func.grad(score), (None, 0))(WEIGHT, x), want)
            gradient = func.grad(lambda x: score(WEIGHT, x).sum())(x)
            assert_close(list(gradient.unbind()), of_input)


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("place", [0, (slice(None), 0), slice(None, None, 2)])
def test_a_gradient_for_each_sample_through_a_write_to_a_view(place):
    def loss(weight, x):
        h = x @ weight
        h[place] *= weight[0, 1]
        return h.sin().sum()

    parts = sequences(4)
    got = func.vmap(func.grad(loss), (None, 0))(WEIGHT, collate(parts))
    assert_close(got, looped(func.grad(loss), parts)(WEIGHT))


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd])
def test_recurrent_layers(kind, transform):
    rnn = kind(4, 3, 2, batch_first=True, bidirectional=True).double()
    parts = [torch.randn(n, 4).double() for n in (3, 1, 3, 2)]

    def summary(weight, x):
        output, state = rnn(x @ weight)
        return output.sin().sum(1) + torch.cat(list(state[0] if kind is nn.LSTM else state)[:2], 1)

    want = transform(looped(lambda w, part: summary(w, part[None])[0], parts))(WEIGHT)
    assert_close(transform(summary)(WEIGHT, collate(parts)), want)


@pytest.mark.parametrize("transform", [func.jacrev, func.jacfwd, func.hessian])
def test_flex_attention(transform):
    def flexible(weight, x):
        h = (x @ weight)[:, None]
        return flex_attention(h, h, h, lambda s, b, h, i, k: s * weight[0, 0] + k).sum((1, 2, 3))

    def plain(weight, x):
        h = x @ weight
        return ((h @ h.T / 2 * weight[0, 0] + torch.arange(len(h))).softmax(1) @ h).sum()

    parts = sequences(4)
    want = transform(looped(plain, parts))(WEIGHT)
    assert_close(transform(flexible)(WEIGHT, collate(parts)), want)


@pytest.mark.parametrize("batch_first", [False, True])
def test_multihead_attention_takes_a_sequence_without_a_batch_dim(batch_first):
    attention = nn.MultiheadAttention(4, 2, batch_first=batch_first).double()

    def attend(x):
        return attention(x, x, x, key_padding_mask=x[:, 0])

    parts = sequences(4)
    got = func.vmap(attend)(collate(parts))
    assert_close(list(zip(*got, strict=True)), list(map(attend, parts)))


def test_gradcheck_of_a_tensor_that_is_given_twice():
    x = collate(sequences(2)).requires_grad_()
    assert torch.autograd.gradcheck(lambda a, b: a * b.sin(), (x, x))
