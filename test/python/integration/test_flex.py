"""flex_attention on jagged tensors, against its formula on each sequence."""

import functools
import math

import pytest
import torch
import torch.nn.functional as F
from oracle import LAYOUTS, check, jagged, sequences
from torch.nn.attention import flex_attention as flex

from torch_jagged._attention import flex as ours
from torch_jagged._attention import tiles
from torch_jagged._attention.reach import reach

HEADS = 4
QUERIES, KEYS = (3, 0, 21, 19, 4, 1, 7), (5, 2, 23, 18, 0, 1, 6)
TABLE = torch.randn(HEADS, 7, dtype=torch.float64, requires_grad=True)
GAINS = torch.randn(len(KEYS), dtype=torch.float64, requires_grad=True)
STARTS = torch.tensor([0, *KEYS]).cumsum(0)
SEGMENTS = torch.randint(2, (sum(KEYS),))

SCORES = {
    "none": None,
    "table": lambda s, b, h, i, k: s + TABLE[h, (k - i).clamp(-3, 3) + 3],
    "chained index": lambda s, b, h, i, k: s.sin() * TABLE[h][k % 7],
    "sequence": lambda s, b, h, i, k: s + GAINS[b] * (STARTS[b + 1] - STARTS[b] - k).log(),
}
MASKS = {
    "none": None,
    "window": lambda b, h, i, k: (k < i) & (i - k <= 2 + h),
    "segments": flex.and_masks(lambda b, h, i, k: SEGMENTS[STARTS[b] + k] == i % 2),
    "first sequence": lambda b, h, i, k: (k <= i) | (b == 0),
}


def formula(b, q, k, v, score_mod, mask_mod):
    """Operands are (rows, heads, features)."""
    k, v = (t.repeat_interleave(HEADS // t.size(1), 1) for t in (k, v))
    scores = torch.einsum("ihd,khd->hik", q, k) / math.sqrt(q.size(2))
    if scores.numel():
        places = torch.meshgrid(*map(torch.arange, scores.shape), indexing="ij")
        flat = torch.full((scores.numel(),), b), *(place.flatten() for place in places)
        if score_mod:
            scores = torch.vmap(score_mod)(scores.flatten(), *flat).view_as(scores)
        if mask_mod:
            scores = scores.masked_fill(~torch.vmap(mask_mod)(*flat).view_as(scores), -math.inf)
    blind = scores.isneginf().all(2, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    output = scores.softmax(2).masked_fill(blind, 0) @ v.transpose(0, 1)
    return output, scores.logsumexp(2).masked_fill(blind[..., 0], 0)


@pytest.fixture(params=["kept", "recomputed"])
def scores(request, monkeypatch):
    if request.param == "recomputed":
        monkeypatch.setattr(ours, "_MOST_KEPT", 0)
        monkeypatch.setattr(tiles, "MOST_QUERIES", 16)


def verify(score_mod, mask_mod, layout="packed", order=1):
    def attend(q, k, v):
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        mask = mask_mod and flex.create_block_mask(
            mask_mod, None, None, q.size(2), k.size(2), "cpu"
        )
        wanted = flex.AuxRequest(lse=True)
        y, aux = flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True, return_aux=wanted)
        alone = flex.flex_attention(q, k, v, score_mod, mask, enable_gqa=True)
        return y, aux.lse.masked_fill(aux.lse == -math.inf, 0), alone

    def expected(*columns):
        rows = [
            formula(b, *own, score_mod, mask_mod)
            for b, own in enumerate(zip(*columns, strict=True))
        ]
        y, lse = map(list, zip(*rows, strict=True))
        return y, lse, y

    operands = [
        sequences(HEADS, 3, lengths=QUERIES),
        *(sequences(2, n, lengths=KEYS) for n in (3, 5)),
    ]
    check(
        attend, *operands, expected=expected, parameters=[TABLE, GAINS], layout=layout, order=order
    )


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("score", SCORES)
def test_values_and_gradients(score, mask, scores):
    verify(SCORES[score], MASKS[mask])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_and_double_backward(layout, scores):
    verify(SCORES["table"], MASKS["window"], layout, order=2)


class Doubled(torch.autograd.Function):
    """The same values, with twice the gradient."""

    generate_vmap_rule = True
    forward = staticmethod(lambda x: x * 1)
    setup_context = staticmethod(lambda *_: None)
    backward = staticmethod(lambda _, grad: grad * 2)


def test_captured_tensors_of_every_kind(scores):
    def gradient(attend):
        derived = TABLE.exp()
        linear = torch.nn.Linear(1, 1).double()
        linear.weight = torch.nn.Parameter(TABLE[:1, :1].detach())
        functions = [
            lambda s, b, h, i, k: s * derived[h, 0] + TABLE[h, k % 7],
            lambda s, b, h, i, k: s * Doubled.apply(TABLE)[h, k % 7],
            lambda s, b, h, i, k: linear(s[None])[0],
        ]
        return torch.autograd.grad(
            sum(attend(f).sin().sum() for f in functions), [TABLE, linear.weight]
        )

    rows = sequences(HEADS, 3, lengths=(5, 20))
    x = jagged(rows).transpose(1, 2)
    torch.testing.assert_close(
        gradient(lambda f: flex.flex_attention(x, x, x, f)),
        gradient(lambda f: torch.cat([formula(0, r, r, r, f, None)[0] for r in rows], 1)),
    )


def test_a_function_that_changes_its_indices(scores):
    def score_mod(s, b, h, i, k):
        h += 1
        return s - (i - k).abs() * 0.1 * h

    verify(score_mod, None)


@pytest.mark.parametrize("uses_sequence", [False, True])
def test_a_function_that_caches_on_first_use(uses_sequence, scores):
    x = jagged(sequences(HEADS, 3)).transpose(1, 2)

    def gradient(table):
        def score_mod(s, b, h, i, k):
            return s * (GAINS[b] if uses_sequence else 1) * table()[h, 0]

        return torch.autograd.grad(flex.flex_attention(x, x, x, score_mod).sin().sum(), TABLE)

    torch.testing.assert_close(gradient(functools.cache(TABLE.exp)), gradient(TABLE.exp))


def test_functions_see_only_real_pairs():
    q, k = (jagged(sequences(1, 3, lengths=n)).transpose(1, 2) for n in ((12, 2), (2, 12)))
    ones = torch.ones(13)
    got = flex.flex_attention(q, k, k, lambda s, b, h, i, k: s * ones[i + k])
    torch.testing.assert_close(got, flex.flex_attention(q, k, k))


@pytest.mark.parametrize("make", [lambda: TABLE[0, 0] + 1, lambda: torch.rand(()) + 1])
def test_a_variable_that_changes_before_backward(make, monkeypatch):
    monkeypatch.setattr(ours, "_MOST_KEPT", 0)
    x = jagged(sequences(2, 4)).transpose(1, 2).requires_grad_()
    gain = make()
    y = flex.flex_attention(x, x, x * 1e-4, lambda s, *_: s * gain)
    gain = make()
    with pytest.raises(RuntimeError, match="variables do not change"):
        y.sum().backward()


def long_operands():
    return [
        jagged(sequences(1, 4, lengths=(300, 2))).transpose(1, 2).requires_grad_() for _ in "qkv"
    ]


def test_long_sequences_skip_tiles_and_keep_no_scores(monkeypatch):
    monkeypatch.setattr(tiles, "MOST_SCORES", 1)
    monkeypatch.setattr(tiles, "MOST_QUERIES", 32)
    q, k, v = long_operands()
    calls, saved = [], []

    def run(mask_mod):
        calls.clear()
        mask = flex.create_block_mask(mask_mod, None, None, q.size(2), k.size(2), "cpu")
        return flex.flex_attention(q, k, v, lambda s, *_: (calls.append(1), s)[1], mask)

    with torch.autograd.graph.saved_tensors_hooks(lambda t: (saved.append(t), t)[1], lambda t: t):
        got = run(lambda b, h, i, k: k <= i)
    causal = len(calls)
    run(lambda b, h, i, k: k >= 0)
    assert causal < 0.7 * len(calls)
    distinct = {t.untyped_storage().data_ptr(): t.numel() for t in saved if not t.is_nested}
    assert sum(distinct.values()) < 300 * 300 / 4
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    torch.testing.assert_close(got, want)
    torch.testing.assert_close(
        *(torch.autograd.grad(y.sin().sum(), (q, k, v)) for y in (got, want))
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_dense_queries_and_the_plain_call(dtype):
    k = jagged(sequences(2, 4, dtype=dtype)).transpose(1, 2)
    q = torch.randn(4, 2, 3, 4, dtype=dtype)
    got = flex.flex_attention(q, k, k, lambda s, *_: s * 2)
    torch.testing.assert_close(got, flex.flex_attention(q, k, k, scale=1.0), atol=2e-2, rtol=0)


def test_keys_that_are_all_hidden_get_a_gradient_of_zero():
    leaves = torch.randn(3, 2, 1, 4).unbind()
    q, k, v = (jagged(x.requires_grad_().split(1)).transpose(1, 2) for x in leaves)
    mask = flex.create_block_mask(lambda b, h, i, k: k < i, None, None, q.size(2), k.size(2), "cpu")
    gradients = torch.autograd.grad(flex.flex_attention(q, k, v, None, mask).sum(), (q, k, v))
    assert not any(gradient.values().any() for gradient in gradients)


def test_an_infinite_value_stays_infinite_beside_a_longer_sequence():
    rows = torch.randn(3, 8, 1, 4)
    rows[2, 2] = math.inf
    q, k, v = (jagged(x.split([3, 5])).transpose(1, 2) for x in rows)
    assert flex.flex_attention(q, k, v, lambda s, *_: s)[0].isposinf().all()


def test_under_torch_compile():
    def attend(q):
        mask = flex.create_block_mask(MASKS["window"], None, None, q.size(2), q.size(2), "cpu")
        return flex.flex_attention(q.sin(), q, q, SCORES["table"], mask)

    fast = torch.compile(attend, backend="aot_eager")
    for lengths in [(3, 5), (9, 2, 4)]:
        q = jagged(sequences(HEADS, 2, lengths=lengths)).transpose(1, 2)
        torch.testing.assert_close(fast(q), attend(q))


def test_bad_calls():
    x = jagged(sequences(2, 4)).transpose(1, 2)
    for message, operands in {
        "expected shapes": (x.transpose(1, 2), x, x),
        "heads and lengths": (x, x, x[:, :, 1:]),
        "as many heads": (x, x[:, :1], x[:, :1]),
        "one floating dtype": (x, x.float(), x),
    }.items():
        with pytest.raises(ValueError, match=message):
            flex.flex_attention(*operands)
    mask = flex.create_block_mask(lambda b, h, i, k: i - k, None, None, x.size(2), x.size(2), "cpu")
    with pytest.raises(TypeError, match="one boolean"):
        flex.flex_attention(x, x, x, block_mask=mask)
    blocks = flex.BlockMask.from_kv_blocks(torch.ones(2).int(), torch.eye(2).int().flip(0))
    with pytest.raises(ValueError, match="needs a mask_mod"):
        flex.flex_attention(x, x, x, block_mask=blocks)


WINDOWS = torch.tensor([3, 40])
LOCAL_MASKS = {
    "window": lambda b, h, q, k: (q >= k) & (q - k < 50),
    "both sides": lambda b, h, q, k: torch.abs(q - k) <= 30,
    "for each head": lambda b, h, q, k: (q - k).abs() < WINDOWS[h],
    "blocks": lambda b, h, q, k: q // 64 == k // 64,
    "joined": flex.and_masks(
        lambda b, h, q, k: ~(k > q), lambda b, h, q, k: (k + 70 > q) | (k == q)
    ),
    "with an unknown step": lambda b, h, q, k: (
        ((q - k) % 2 == 0) & (2 * k >= 2 * q - 90) & (k <= q)
    ),
}


@pytest.mark.parametrize("name", LOCAL_MASKS)
def test_a_local_mask_is_tried_only_near_each_query(name):
    pairs = []

    def counted(b, h, q, k):
        pairs.append(isinstance(q, torch.Tensor))
        return LOCAL_MASKS[name](b, h, q, k)

    blocks = [slice(n, n + 128) for n in range(0, 4096, 128)]
    spans = reach(counted, torch.arange(2), torch.arange(2), blocks, 4096)
    assert not any(pairs)
    steps = torch.arange(4096)
    seen = LOCAL_MASKS[name](torch.tensor(0), torch.tensor(1), steps[:, None], steps)
    for block, span in zip(blocks, spans, strict=True):
        assert span.stop - span.start < 256
        assert seen[block, span].sum() == seen[block].sum()


@pytest.mark.parametrize(
    "mask",
    [
        LOCAL_MASKS["window"],
        lambda b, h, q, k: (q - k).float().abs().sqrt() < 5,
        lambda b, h, q, k: (k < 3) | (k == q),
        lambda b, h, q, k: (torch.abs_(gaps := q - k), gaps > 200)[1],
        lambda b, h, q, k: (k > q + 300) & (k < q + 310),
    ],
)
def test_a_long_sequence_under_a_mask(mask):
    def attend(x):
        x, j = x[:, None], x.size(1)
        if x.is_nested:
            blocks = flex.create_block_mask(mask, None, None, j, j, "cpu")
            return flex.flex_attention(x, x, x, block_mask=blocks)
        steps = torch.arange(j)
        return F.scaled_dot_product_attention(x, x, x, mask(0, 0, steps[:, None], steps))

    check(attend, sequences(4, lengths=(1300, 5)), tol=1e-7)
