"""nearest, farthest and maxsim, against all the pairs of each sequence."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, check, jagged, sequences

from torch_jagged import batched, collate, farthest, maxsim, nearest

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")
on_devices = pytest.mark.devices


def all_pairs(query, points, k, radius=math.inf):
    squares = (query[..., None, :] - points[..., None, :, :]).square().sum(-1)
    counts = squares.isfinite() & (squares.sqrt() <= radius)
    ranked, order = F.pad(squares.where(counts, math.inf), (0, k), value=math.inf).sort(stable=True)
    ranked, order = ranked[..., :k], order[..., :k]
    is_plain = ranked.isfinite() & (ranked > 0)
    distances = ranked.where(is_plain, 1).sqrt().where(is_plain, ranked.detach())
    return distances, order.where(ranked.isfinite(), -1)


def picks_of(points, count):
    squares = torch.where(points.isfinite().all(1), math.inf, 0).to(points.dtype)
    picks = [0]
    while len(picks) < count:
        squares = squares.fmin((points - points[picks[-1]]).square().sum(1))
        squares[picks] = -1
        picks.append(int(squares.argmax()))
    return picks[:count]


def grids(lengths, width, dtype=torch.float32, side=5):
    """Small integers, whose distances are exact and often equal."""
    return [torch.randint(side, (n, width)).to(dtype) for n in lengths]


def assert_nearest(queries, clouds, k, radius=None):
    distances, indices = nearest(jagged(queries), jagged(clouds), k, radius=radius)
    for i, pair in enumerate(zip(queries, clouds, strict=True)):
        want = all_pairs(*pair, k, math.inf if radius is None else radius)
        torch.testing.assert_close((distances[i], indices[i]), want)


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("radius", [None, 0, 2, 9.5])
@pytest.mark.parametrize("k", [0, 1, 7, 70, 130])
@pytest.mark.parametrize("width", [0, 1, 3, 8, 9, 33])
def test_nearest_with_ties(width, k, radius, dtype):
    queries = grids((5, 0, 37, 3, 70), width, dtype)
    assert_nearest(queries, grids((0, 4, 300, 1100, 16), width, dtype), k, radius)


@pytest.mark.parametrize("width", [2, 20])
@pytest.mark.parametrize(("centre", "scale"), [(0, 1), (1e4, 1), (0, 2.0**60), (0, 2.0**-60)])
def test_nearest_is_exact_at_any_scale(width, centre, scale):
    clouds = [centre + scale * grid for grid in grids((200, 1500), width, side=3)]
    assert_nearest([cloud[:90] for cloud in clouds], clouds, 5)


def test_a_large_cloud_is_split_among_threads(threads):
    [cloud] = grids([40_000], 3, side=60)
    x = jagged([cloud])
    results = []
    for count in (1, 3):
        threads(count)
        results.append([part[0] for part in nearest(x, x, 4)])
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close([r[:50] for r in results[0]], [*all_pairs(cloud[:50], cloud, 4)])


def test_duplicates_do_not_make_it_visit_all_pairs():
    x = jagged([torch.zeros(1_000_000, 3)])
    assert nearest(x, x, 3)[1][0].eq(torch.arange(3)).all()


@on_devices
@pytest.mark.parametrize("width", [3, 12])
def test_rows_that_are_not_finite(width):
    clouds = grids((40, 30, 2), width)
    clouds[0][::3, 0], clouds[0][1, 1], clouds[2][:] = math.nan, math.inf, -math.inf
    assert_nearest(clouds, clouds, 4)
    picks = farthest(jagged(clouds), jagged(clouds).size(1))
    assert picks.tolist() == [picks_of(cloud, len(cloud)) for cloud in clouds]
    scores = maxsim(jagged(clouds[:2]), jagged(clouds[:2]))
    assert scores.isnan().tolist() == [[True, True], [True, False]]


@on_devices
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("width", [3, 40])
def test_gradients_of_distances(width, layout):
    def distances(query, points):
        search = nearest if query.is_nested else all_pairs
        both = search(query, points, 3)[0], search(query, query, 3)[0]
        return [found.nan_to_num(posinf=0) for found in both]

    others = sequences(width, lengths=(0, 2, 6, 5))
    check(distances, sequences(width), others, layout=layout, order=2, tol=1e-7)


@on_devices
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize("width", [0, 3, 5])
def test_farthest(width, dtype):
    clouds = grids((9, 0, 700, 1), width, dtype)
    x = jagged(clouds)
    assert farthest(x, x.size(1) // 4).tolist() == [picks_of(c, len(c) // 4) for c in clouds]
    dense = farthest(jagged(clouds[::2]), 9)
    assert not dense.is_nested
    assert dense.tolist() == [picks_of(cloud, 9) for cloud in clouds[::2]]


def test_threads_share_the_steps_of_a_large_cloud(threads):
    threads(3)
    [cloud] = grids([60_000], 3, side=100)
    assert farthest(cloud[None], 20).tolist() == [picks_of(cloud, 20)]


def scores_of(queries, documents):
    def score(q, d):
        return (q @ d.T).max(1).values.sum() if len(d) else q.new_full([len(q)], -math.inf).sum()

    return torch.stack([torch.stack([score(q, d) for d in documents]) for q in queries])


@on_devices
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(
    "lengths", [((3, 0, 17), (5, 1, 0, 200)), ((600, 500, 1100), (97, 2)), ((), (2,))], ids=str
)
def test_maxsim(lengths, order):
    queries, documents = (sequences(7, lengths=(1, *own)) for own in lengths)
    check(
        lambda q, d: maxsim(q, d).clamp(min=-1e6),
        queries,
        documents,
        expected=lambda q, d: scores_of(q, d).clamp(min=-1e6),
        order=order,
        tol=1e-7,
    )


def test_the_gradient_of_maxsim_is_made_in_parts():
    queries, documents = sequences(64, lengths=[30] * 8), sequences(64, lengths=[3, 9] * 300)
    check(maxsim, queries, documents, expected=scores_of)


@on_devices
def test_dense_batches_and_a_batch_of_one():
    dense, x = torch.randn(4, 6, 3).double(), jagged(parts := sequences(3))
    torch.testing.assert_close(nearest(dense, dense, 2), all_pairs(dense, dense, 2))
    for query, points in ((dense, x), (x, dense), (x, dense[:1]), (x[:1], x), (dense[:1], x)):
        got = nearest(query, points, 2)
        assert got[0].is_nested == query.is_nested
        for i in range(4):
            want = all_pairs(query[i % len(query)], points[i % len(points)], 2)
            torch.testing.assert_close((got[0][i], got[1][i]), want)
    torch.testing.assert_close(maxsim(dense[:2], x), scores_of(dense[:2], parts))


def features(x):
    distances, indices = nearest(x, x, 2)
    centres = x.gather(1, farthest(x, 2)[..., None].expand(-1, -1, 3))
    return distances * indices, centres


def test_inside_batched():
    check(batched(features), sequences(3))


def test_half_types_are_searched_in_float32():
    [cloud] = grids([50], 20, torch.bfloat16, 40)
    distances, indices = nearest(cloud[None], cloud[None], 5)
    want = all_pairs(cloud.float(), cloud.float(), 5)
    torch.testing.assert_close((distances[0], indices[0]), (want[0].bfloat16(), want[1]))


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_compiled(compiler):
    def loss(x):
        distances, centres = features(x)
        quarter = farthest(x, x.size(1) // 2).sum()
        return distances.sum() + centres.sum() * quarter + maxsim(x, x.sin()).square().sum()

    compiled = torch.compile(loss, backend=compiler, fullgraph=True, dynamic=True)
    for lengths in ((3, 7, 4), (5, 2, 9, 6, 4)):
        x = jagged(sequences(3, lengths=lengths)).requires_grad_()
        torch.testing.assert_close(*(torch.autograd.grad(f(x), x) for f in (compiled, loss)))


X = torch.ones(2, 3, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nearest(X, X, -1), "k must not be negative, but got -1"),
        (lambda: nearest(X, X, 1, radius=-1), "radius must be 0 or more, but got -1"),
        (lambda: nearest(X, X, 1, radius=math.nan), "radius must be 0 or more, but got nan"),
        (lambda: nearest(X, X[..., :2], 1), r"points must have shape \[6, 4\], but got \[6, 2\]"),
        (lambda: nearest(X, X.double(), 1), "points must have dtype Float"),
        (lambda: nearest(X, torch.ones(3, 3, 4), 1), "nearest: .*2.*3"),
        (lambda: nearest(X.long(), X.long(), 1), "must be floating point"),
        (lambda: nearest(X[0], X, 1), r"query must have shape \(batch, j, features\)"),
        (lambda: nearest(X, [1], 1), "points must be a tensor, got list"),
        (lambda: farthest(X, -1), "count must not be negative, got -1"),
        (lambda: farthest(collate([X[0], X[0, :1]]), 2), "it is 2 for cloud 1, which has 1"),
        (lambda: maxsim(X, X[..., :2]), r"documents must have shape \[6, 4\]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((RuntimeError, TypeError, ValueError), match=message):
        call()


@on_devices
def test_nan_reaches_no_gradient_through_the_other_scores():
    queries, documents = sequences(4), sequences(4)
    queries[2][0, 0] = documents[1][0, 0] = math.nan
    inputs = [collate(parts).requires_grad_() for parts in (queries, documents)]
    got = torch.autograd.grad(maxsim(*inputs)[0, 0], inputs)
    alone = [parts[0].requires_grad_() for parts in (queries, documents)]
    want = torch.autograd.grad((alone[0] @ alone[1].T).amax(1).sum(), alone)
    for gradient, first in zip(got, want, strict=True):
        torch.testing.assert_close(gradient[0], first)
        assert not gradient[1:].any()


@pytest.mark.parametrize("radius", [None, 0.0])
def test_duplicates_in_many_dims(radius):
    points = torch.randn(3, 16)[torch.arange(2500) // 1023]
    distances, indices = nearest(points[None, ::500], points[None], 4, radius=radius)
    assert not distances.any()
    assert indices[0].tolist() == [list(range(n, n + 4)) for n in (0, 0, 0, 1023, 1023)]
