"""Three or more ragged dims with a length for each sequence, and a batch of one sequence."""

import pytest
import torch
import torch.nn.functional as F
from nesting import assert_same, on_leaves, tree
from oracle import check, jagged, sequences
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_jagged

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


def pairs(x):
    return x[:, :, None] * x[:, None, 1:].cos()


def axial(x, dim):
    z = pairs(x).transpose(1, dim)
    batch, rows, columns, features = z.shape
    lines = z.reshape(batch * rows, columns, features)
    heads = lines.view(-1, columns, 2, 2).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2)
    return mixed.reshape(z.shape).sum(1)


def triangle(x, **options):
    z = x[:, :, None] * x.roll(1, -1)[:, None]
    heads = z.unflatten(-1, (2, 2)).transpose(2, 3)
    bias = z[..., :2].movedim(-1, 1)[:, None]
    return F.scaled_dot_product_attention(heads, heads.sin(), heads.cos(), bias, **options)


TRIPLES = {
    "einsum": lambda x: torch.einsum("bijc,bikc->bijk", pairs(x), pairs(x)).softmax(1),
    "einsum with a row": lambda x: torch.einsum("bijc,bkc->bijk", pairs(x), x).sum((1, 3)),
    "matmul": lambda x: (pairs(x) @ pairs(x).mT).tril() @ pairs(x),
    "outer": lambda x: (pairs(x)[:, :, :, None] + x[:, None, None]).permute(0, 3, 1, 4, 2) * 2,
    "diagonal": lambda x: (pairs(x)[:, :, :, None] + x[:, None, None]).diagonal(1, 1, 3),
    "rows": lambda x: axial(x, 1),
    "columns": lambda x: axial(x, 2),
    "flatten": lambda x: pairs(x).flatten(0, 1).cumsum(1).unflatten(0, x.shape[:2]).amax(1),
    "triangle": triangle,
    "masked rows": lambda x: F.scaled_dot_product_attention(
        pairs(x), pairs(x), pairs(x), pairs(x)[:, :, None, :, 0]
    ),
}


@pytest.mark.devices
@pytest.mark.parametrize("name", TRIPLES)
def test_pairs_and_triples(name):
    with sdpa_kernel(SDPBackend.MATH):  # The loop needs its second derivative.
        check(TRIPLES[name], sequences(4), order=2)


@pytest.mark.devices
def test_triangle_attention_in_float32():
    check(triangle, sequences(4, dtype=torch.float32))


def test_triangle_attention_never_holds_the_triples():
    parts = [x.requires_grad_() for x in sequences(4, lengths=(150, 3, 0, 90), dtype=torch.float32)]
    with torch.profiler.profile(profile_memory=True) as recorded:
        got = torch.autograd.grad(triangle(jagged(parts)).square().sum(), parts)
    want = torch.autograd.grad(sum(triangle(x[None]).square().sum() for x in parts), parts)
    torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-1)
    assert max(event.self_cpu_memory_usage for event in recorded.events()) < 150**3 * 4 / 2


def test_triangle_attention_has_the_gradient_of_its_dropout():
    def loss(values):
        torch.manual_seed(1)
        return triangle(torch_jagged.from_lengths(values, [3, 70]), dropout_p=0.3).sum()

    assert torch.autograd.gradcheck(loss, tree(73, 4), fast_mode=True)


@pytest.mark.parametrize("name", ["einsum", "triangle", "rows"])
def test_compiled(name):
    torch.compiler.reset()
    check(
        lambda x: (
            torch.compile(TRIPLES[name], backend="aot_eager", fullgraph=True)
            if x.is_nested
            else TRIPLES[name]
        )(x),
        sequences(4),
    )


LAYERS = {
    "convolution": lambda: nn.Conv3d(2, 3, 3, stride=(1, 2, 1), padding=1),
    "transposed": lambda: nn.ConvTranspose3d(2, 3, 2, stride=2),
    "max": lambda: nn.MaxPool3d(2),
    "mean": lambda: nn.AvgPool3d(3, 2, 1),
    "adaptive": lambda: nn.AdaptiveAvgPool3d((2, 1, 3)),
    "group norm": lambda: nn.GroupNorm(1, 2),
    "instance norm": lambda: nn.InstanceNorm3d(2, affine=True),
    "batch norm": lambda: nn.BatchNorm3d(2).eval(),
    "interpolation": lambda: nn.Upsample(scale_factor=1.5, mode="trilinear"),
    "padding": lambda: nn.ReflectionPad3d(1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_volumes(name):
    layer = LAYERS[name]().double()
    volumes = [tree(2, *size) for size in ((4, 6, 3), (5, 3, 4), (3, 4, 7))]
    got = layer(torch_jagged.collate(volumes))
    assert_same(got, on_leaves(layer, 1, volumes), [volumes, list(layer.parameters())])


def test_volumes_are_padded_and_cut_again():
    x = torch_jagged.collate([torch.randn(2, *size) for size in ((4, 6, 3), (5, 3, 4))])
    padded, mask = torch_jagged.to_padded(x, dims=(2, 3, 4))
    assert mask.shape == (2, 5, 6, 4)
    assert torch.equal(torch_jagged.from_padded(padded, mask), x)


@pytest.mark.devices
@pytest.mark.parametrize(
    "function",
    [
        lambda one, x: (one @ x.mT).amax(2).sum(1),
        lambda one, x: torch.einsum("bid,bjd->bij", one, x),
        lambda one, x: one[:, :, None] - x[:, None],
        lambda one, x: one * x[:, :1].sum(1, keepdim=True),
        lambda one, x: one.expand(len(x), -1, -1) + x.sum(1, keepdim=True),
        lambda one, x: F.scaled_dot_product_attention(x, one, one),
        torch.cdist,
    ],
)
def test_a_batch_of_one_sequence_broadcasts(function):
    one, many = tree([5], 4), tree([3, 7, 2], 4)
    want = [function(one[0][None], x[None])[0] for x in many]
    assert_same(function(jagged(one), jagged(many)), want, [one, many])


@pytest.mark.parametrize("dim", [1, 2])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_the_extremes_of_many_pairs(dim, is_transposed):
    def function(a, b):
        distances = torch.cdist(b, a).mT if is_transposed else torch.cdist(a, b)
        return *distances.min(dim), *distances.max(dim, keepdim=True)

    check(function, sequences(3, lengths=(1100, 30)), sequences(3, lengths=(1000, 47)), tol=1e-6)


def test_distances_in_float32_have_a_gradient_of_zero_at_zero():
    points = [torch.randint(-3, 4, (n, 3)).float() for n in (37, 150)]  # whose products are exact
    check(lambda x: torch.cdist(x, x), points, tol=1e-3)
    points[0][5] = torch.nan
    check(lambda x: torch.cdist(x, x), points, order=0)


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("other", [lambda x: x, lambda _: torch.full((4, 3), 1000.5)])
def test_a_small_cloud_keeps_its_exact_distances_beside_a_large_one(other, is_compiled):
    def distances(x):
        return torch.cdist(x, other(x))

    far = torch.rand(10, 3) + 1000
    function = torch.compile(distances, backend="aot_eager") if is_compiled else distances
    torch.testing.assert_close(function(jagged([torch.rand(50, 3), far]))[1], distances(far))


def test_the_rows_of_pairs_keep_their_lengths_under_a_minus_one():
    points = torch_jagged.collate([torch.ones(3, 1), torch.ones(6, 1)])
    z = points[:, :, None] * points[:, None]
    for sizes in ((-1, 1), (-1,)):
        rows = z.reshape(2 * z.size(1), *sizes)
        assert rows.sum(1).flatten().tolist() == [3] * 3 + [6] * 6


def test_a_minus_one_may_cover_several_sides():
    volumes = [torch.randn(2, 3, 4, 5).double(), torch.randn(2, 4, 2, 3).double()]
    norm = torch.nn.LocalResponseNorm(2)
    want = [norm(volume[None])[0] for volume in volumes]
    torch.testing.assert_close(list(norm(torch_jagged.collate(volumes))), want)
