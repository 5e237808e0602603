"""Lists of lists, against the loop over their innermost lists and against plain Python."""

import collections
import warnings

import pytest
import torch
import torch.nn.functional as F
from nesting import as_tree, assert_same, check_inner, leaves, nested, on_leaves, run_chain, tree
from oracle import jagged
from torch import nn

import torch_jagged

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")

FILLED = [[3, 1], [4], [2, 6, 5]]
# As many inner lists as sequences, so that no count tells the two levels apart.
WITH_EMPTY = [[3, 0], [], [2]]
DEEP = [[[2, 1], [3]], [[4]], [[1], [2, 2, 5]]]
WEIGHT = torch.linspace(-1, 1, 12, dtype=torch.float64).view(3, 4)


def with_heads(x, **options):
    heads = x.unflatten(-1, (2, 2)).transpose(-2, -3)
    shared = heads[..., :1, :, :]
    mixed = F.scaled_dot_product_attention(heads, shared, shared, enable_gqa=True, **options)
    return mixed.transpose(-2, -3).flatten(-2)


def written(x):
    y = x.clone()
    y[..., 1:, :] *= 2
    y[..., ::2, 0] = 7
    y[y < -1] = 0
    return y


ANY_LENGTH = {
    "pointwise": lambda x: torch.where(x > 0, x.sin(), x * x) + WEIGHT[0].to(x.device),
    "layers": lambda x: F.layer_norm(F.linear(x, WEIGHT.to(x.device)), (3,)),
    "table": lambda x: (
        WEIGHT.to(x.device)[(x > 0).long()] + F.embedding((x < 0).long(), WEIGHT.to(x.device))
    ),
    "sum": lambda x: x.sum(-2),
    "norm": lambda x: x.norm(dim=(-2, -1), keepdim=True) * x,
    "softmax": lambda x: x.softmax(-2),
    "scan": lambda x: x.cumsum(-2),
    "sort": lambda x: x.sort(-2).values,
    "slice": lambda x: x[..., 1:, :2],
    "step": lambda x: x[..., ::2, :],
    "half": lambda x: x[..., : x.size(-2) // 2, :],
    "cat": lambda x: torch.cat([x.sum(-2, keepdim=True), x, x.flip(-2)], -2),
    "pad": lambda x: F.pad(x, (0, 1, 2, 0)),
    "attention": lambda x: with_heads(x, is_causal=True),
    "pairs": lambda x: (x @ x.mT).softmax(-1) @ x,
    "einsum": lambda x: torch.einsum("...wd,...vd->...wv", x, x),
    "distances": lambda x: torch.cdist(x, x + 1),
    "view": lambda x: x.reshape(*x.shape[:-1], 2, 2).flatten(-3, -2),
    "like": lambda x: torch.ones_like(x) + torch.zeros(x.shape, dtype=x.dtype, device=x.device),
    "size": lambda x: x.sum(-2) / (x.size(-2) + 1),
    "positions": lambda x: x + torch.arange(x.size(-2), device=x.device)[:, None],
    "columns": lambda x: x[..., [2, 0]],
    "writes": written,
}
NOT_EMPTY = {
    "mean": lambda x: x - x.mean(-2, keepdim=True),
    "max": lambda x: x.max(-2).values,
    "first": lambda x: x[..., 0, :],
    "top": lambda x: x.topk(1, -2).values,
}


@pytest.mark.devices
@pytest.mark.parametrize("layout", ["packed", "holes"])
@pytest.mark.parametrize("name", ANY_LENGTH | NOT_EMPTY)
def test_ops_on_the_inner_lists(name, layout):
    for lengths in (FILLED, DEEP, *[WITH_EMPTY] * (name in ANY_LENGTH)):
        check_inner((ANY_LENGTH | NOT_EMPTY)[name], tree(lengths, 4), layout=layout)


def joined(document):
    return torch.cat(leaves(document) or [torch.zeros(0, 4, dtype=torch.float64)])


# An op, and what it does to the Python list of documents.
OUTER = {
    "one": (lambda x: x[2], lambda t: t[2]),
    "range": (lambda x: x[1:], lambda t: t[1:]),
    "every other": (lambda x: x[::2], lambda t: t[::2]),
    "index": (lambda x: x[torch.tensor([2, 0, 2])], lambda t: [t[2], t[0], t[2]]),
    "mask": (lambda x: x[torch.tensor([True, False, True])], lambda t: [t[0], t[2]]),
    "split": (lambda x: x.split([1, 2])[1], lambda t: t[1:]),
    "flip": (lambda x: x.flip(0), lambda t: t[::-1]),
    "batches": (lambda x: torch.cat([x, x[:1]]), lambda t: t + t[:1]),
    "rows": (lambda x: x.flatten(0, 1), lambda t: [s for d in t for s in d]),
    "values": (lambda x: x.values(), lambda t: [s for d in t for s in d]),
    "rows by sizes": (
        lambda x: x.reshape(x.size(0) * x.size(1), *x.shape[2:]).reshape(x.shape),
        lambda t: t,
    ),
    "again": (lambda x: x.flatten(0, 1).unflatten(0, x.shape[:2]), lambda t: t),
    "later lists": (lambda x: x[:, 1:], lambda t: [d[1:] for d in t]),
    "reversed lists": (lambda x: x.flip(1), lambda t: [d[::-1] for d in t]),
    "more lists": (lambda x: torch.cat([x, x[:, :1]], 1), lambda t: [d + d[:1] for d in t]),
    "merged": (lambda x: x.flatten(1, -2), lambda t: list(map(joined, t))),
    "merged by sizes": (lambda x: x.reshape(3, -1, 4), lambda t: list(map(joined, t))),
    "elements": (lambda x: x.reshape(-1, 4), joined),
    "total": (lambda x: x.sum(), lambda t: joined(t).sum()),
    "columns": (lambda x: x.var(tuple(range(x.dim() - 1))), lambda t: joined(t).var(0)),
    "of documents": (
        lambda x: x.sum(tuple(range(1, x.dim() - 1))),
        lambda t: [joined(d).sum(0) for d in t],
    ),
    "elements by mask": (lambda x: x[x > 0], lambda t: joined(t)[joined(t) > 0]),
}


@pytest.mark.devices
@pytest.mark.parametrize("layout", ["packed", "holes"])
@pytest.mark.parametrize("name", OUTER)
def test_ops_on_the_outer_levels(name, layout):
    ours, plain = OUTER[name]
    for lengths in (FILLED, WITH_EMPTY, DEEP):
        value = tree(lengths, 4)
        assert_same(ours(nested(value, layout)), plain(value), value)


@pytest.mark.devices
def test_inner_lists_are_picked_by_position_mask_and_order():
    value = tree(FILLED, 4)
    x = nested(value)
    assert_same(x[:, -1], [d[-1] for d in value], value)
    assert_same(nested(value)[[2, 0], [1, 0]], [value[2][1], value[0][0]], value)
    assert torch.equal(x[[2, 0], [1, 0], [5, 2]], torch.stack([value[2][1][5], value[0][0][2]]))
    scores = x.detach().sum((2, 3))
    assert_same(nested(value)[scores > 0], [s for s in leaves(value) if s.sum() > 0], value)
    order = scores.argsort(1)[..., None, None]
    by_score = [sorted(d, key=lambda s: s.sum().item()) for d in value]
    assert_same(nested(value).take_along_dim(order, 1), by_score, value)


@pytest.mark.devices
def test_a_value_for_each_level_broadcasts_inwards():
    value, of_lists = tree(WITH_EMPTY, 4), tree([2, 0, 1], 4)
    of_documents = tree(3, 4)
    got = nested(value) * jagged(of_lists)[:, :, None] + of_documents[:, None, None]
    want = [
        [s * of_lists[i][k] + of_documents[i] for k, s in enumerate(d)] for i, d in enumerate(value)
    ]
    assert_same(got, want, [value, of_lists, of_documents])


@pytest.mark.devices
def test_each_document_has_its_own_queries():
    value, queries = tree([[3, 1], [], [2]], 4), tree([2, 3, 1], 4)
    got = (nested(value) @ jagged(queries)[:, None].mT).amax(2).sum(1)
    want = [
        sum(((s @ q.T).amax(0) for s in d), q[:, 0] * 0)
        for d, q in zip(value, queries, strict=True)
    ]
    assert_same(got, want, [value, queries])


@pytest.mark.devices
def test_a_cut_keeps_the_levels_and_fill_serves_the_empty_lists():
    x = torch_jagged.collate([[[1.0, 5.0], [2.0]], [], [[7.0, 9.0, 8.0]]]).to(torch.empty(0).device)
    cut = x.masked_select(x > 4)
    assert cut.tolist() == [[[5], []], [], [[7, 9, 8]]]
    assert torch_jagged.amax(cut, 2, fill=-1).tolist() == [[5, -1], [], [9]]
    assert torch_jagged.amin(cut, (1, 2), fill=99).tolist() == [5, 99, 7]
    assert torch_jagged.argmax(cut, -1, True, fill=-1).tolist() == [[[0], [-1]], [], [[1]]]
    assert torch_jagged.argmin(cut.sum(2), 1, fill=-1).tolist() == [1, -1, 0]
    assert cut.gt(7).nonzero().tolist() == [[2, 0, 1], [2, 0, 2]]
    with pytest.raises(IndexError, match="empty"):
        cut.amax(2)


def test_fill_on_dense_tensors_pairs_and_in_a_scope():
    assert torch_jagged.amax(torch.ones(2, 0), 1, fill=3).tolist() == [3, 3]
    assert torch_jagged.argmax(torch.eye(2), 1, fill=3).tolist() == [0, 1]
    x = torch_jagged.collate([[1.0, 4.0], []])
    pairs = (x + 1)[:, :, None] * torch_jagged.collate([[], [2.0]])[:, None]
    assert torch_jagged.amax(pairs, 2, fill=-1).tolist() == [[-1, -1], []]
    assert torch_jagged.batched(lambda y: torch_jagged.amax(y, 1, fill=0))(x).tolist() == [4, 0]
    y = x.detach().requires_grad_()
    torch_jagged.amax(y, 1, fill=0).sum().backward()
    assert y.grad.tolist() == [[0, 1], []]


def test_writes_through_outer_levels_reach_the_tensor():
    x = torch_jagged.collate([[[1, 2], [3]], [[4, 5, 6]], [[7], [8], [9]]])
    x[:, 1:].mul_(10)
    x[1].add_(1)
    x[:, 0].neg_()
    x[:, :, 0] = 0
    x.flatten(0, 1)[-1] = 1
    assert x.tolist() == [[[0, -2], [0]], [[0, -6, -7]], [[0], [0], [1]]]
    later = x[:, 1:]
    x.flatten(1).add_(1)
    assert later.tolist() == [[[1]], [], [[1], [2]]]


def test_recurrence_and_the_fallback_run_on_the_inner_lists():
    check_inner(lambda x: torch_jagged.recurrence(x.sigmoid(), x, dim=-2), tree(FILLED, 4))
    with pytest.warns(torch_jagged.FallbackWarning):
        check_inner(lambda x: torch.trapezoid(x, dim=-2), tree(FILLED, 4))


@pytest.mark.parametrize(
    "op",
    [
        lambda x: x.sum(1),
        lambda x: x.softmax(1),
        lambda x: x.transpose(1, 2),
        lambda x: x.sort(1),
        lambda x: x.sum((0, 2)),
        lambda x: torch.linalg.qr(x),
    ],
)
def test_an_op_with_no_meaning_says_so(op):
    with pytest.raises(RuntimeError, match=r"no meaning on lists of unequal length.* list 1 has"):
        op(nested(tree(FILLED, 4)))


def test_other_refusals():
    x = nested(tree([[3, 3, 3], [3]], 4))
    with pytest.raises(RuntimeError, match="must have equal lengths"):
        x + nested(tree([[3, 3], [3, 3]], 4))
    with pytest.raises(RuntimeError, match="keepdim"):
        x + x.sum(2)
    with pytest.raises(RuntimeError, match="equal parts"):
        x.flatten(0, 1).view(2, -1, 4)
    with pytest.raises(ValueError, match="list of lists"):
        torch_jagged.batched(torch.sin)(x)
    with pytest.raises(ValueError, match="add up to the 4 rows"):
        torch_jagged.from_lengths(x.values(), [1, 1])
    for _ in range(30):
        x = torch_jagged.from_lengths(x, [len(x)])
    with pytest.raises(RuntimeError, match="at most 32 ragged dims"):
        torch_jagged.from_lengths(x, [len(x)])


def test_pooled_inner_lists_go_back_to_their_documents():
    value = tree([[3, 1, 2], [4]], 4)
    pooled = nested(value).flatten(0, 1).sum(1).tanh()
    want = on_leaves(lambda s: s.sum(-2).tanh(), 2, value)
    assert_same(pooled.view(2, -1, 4), want, value)


@pytest.mark.parametrize("compiler", ["aot_eager", "inductor"])
def test_one_compiled_graph_serves_every_batch(compiler):
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True).double()

    def model(x):
        words = layer(x.flatten(0, 1)).unflatten(0, x.shape[:2])
        weights = (words - x.mean((1, 2), keepdim=True)).softmax(2)
        return weights[:, :, 1:], layer((weights * words).sum(2)).amax(1)

    torch.compiler.reset()
    compiled = torch.compile(model, backend=compiler, fullgraph=True)
    for i, lengths in enumerate([FILLED, [[2, 2, 1], [7, 3], [1, 1, 4]]]):
        x = nested(tree(lengths, 4)).detach().requires_grad_()
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = compiled(x), model(x)
        torch.testing.assert_close(*(as_tree(own[0], tree(lengths)) for own in results))
        gradients = (torch.autograd.grad(a.sin().sum() + b.sin().sum(), x) for a, b in results)
        torch.testing.assert_close(*gradients)


def test_chains_match_the_loop(threads):
    threads(1)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch_jagged.FallbackWarning)
        outcomes = list(map(run_chain, range(1500)))
    assert not [text for _, outcome, text in outcomes if outcome in ("wrong", "broken")]
    right = collections.Counter(kind for kind, outcome, _ in outcomes if outcome == "right")
    assert min(right["tree"], right["box"], right["box as lists"]) > 490


def counting(outer, inner):
    rows = torch_jagged.from_lengths(torch.arange(float(sum(inner))), inner)
    return torch_jagged.from_lengths(rows, outer)


def test_a_reshape_keeps_each_list_in_its_sequence():
    x, other = counting([2, 2], [3, 1, 2, 1]), counting([1, 3], [3, 1, 2, 1])
    for source in (x, x.flatten(1)):
        assert torch.equal(source.view_as(x), x)
        with pytest.raises(RuntimeError, match="must keep its elements"):
            source.view_as(other)
    with pytest.raises(RuntimeError, match=r"use x\.flatten\(0, 1\)"):
        x.view(4, -1)


def test_inner_levels_can_be_merged():
    x = torch_jagged.from_lengths(counting([2, 0, 2, 1], [3, 1, 2, 1, 0]), [1, 0, 3])
    want = [[[0, 1, 2, 3]], [], [[], [4, 5, 6], []]]
    assert x.flatten(2, 3).tolist() == x.reshape(3, x.size(1), -1).tolist() == want


def test_layers_and_losses_over_all_the_rows():
    rows = torch.randn(6, 4)
    x = torch_jagged.from_lengths(torch_jagged.from_lengths(rows, [1, 2, 3]), [1, 2])
    channels, labels = x.movedim(3, 1), rows.argmax(1)
    for got, want in (
        (
            F.cross_entropy(channels, x.argmax(3), reduction="none"),
            F.cross_entropy(rows, labels, reduction="none"),
        ),
        (torch.nn.BatchNorm2d(4)(channels).movedim(1, 3), torch.nn.BatchNorm1d(4)(rows)),
        (x.tile((2,)), rows.tile((2,))),
        (torch.searchsorted(x.sort(3).values, x), torch.searchsorted(rows.sort(1).values, rows)),
    ):
        torch.testing.assert_close(got.values().values(), want)
    torch.testing.assert_close(
        F.cross_entropy(channels, x.argmax(3)), F.cross_entropy(rows, labels)
    )
