"""The options of torch.ops.jagged.attention, against their formulas on each sequence."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import TOLERANCE, check, offsets_of, sequences
from torch.profiler import ProfilerActivity, profile

ops = torch.ops.jagged
HEADS, REACH = 4, 3
LENGTHS = [(1, 9), (6, 6), (5, 2), (0, 3), (2, 0), (70, 110)]


def formula(q, k, v, mask=None, *, activation="softmax", sinks=None, **options):
    """The output and the logsumexp of one sequence."""
    option = options.get
    q, k, v = (t.repeat_interleave(q.size(1) // t.size(1), 1).transpose(0, 1) for t in (q, k, v))
    n, m = q.size(1), k.size(1)
    d = torch.arange(m) - torch.arange(n)[:, None] - (m - n) * option("align_end", False)
    scores = q @ k.mT / math.sqrt(q.size(2))
    if cap := option("softcap"):
        scores = cap * (scores / cap).tanh()
    if mask is not None:
        scores = scores + (mask if mask.dim() == 1 else mask.T[:, None])
    if "alibi_slopes" in options:
        scores = scores - options["alibi_slopes"][:, None, None] * d.abs()
    if "relative_bias" in options:
        reach = options["relative_bias"].size(1) // 2
        scores = scores + options["relative_bias"][:, d.clamp(-reach, reach) + reach]
    right = 0 if option("causal") else option("window_right", math.inf)
    seen = (d >= -option("window_left", math.inf)) & (d <= right)
    if activation == "silu":
        return ((F.silu(scores) * seen) @ v).transpose(0, 1), None
    weights = scores.exp() * seen
    total = weights.sum(2) + (0 if sinks is None else sinks[:, None].exp())
    safe = total.masked_fill(total == 0, 1)
    logsumexp = safe.log().masked_fill(total == 0, -math.inf)
    return (weights / safe[..., None] @ v).transpose(0, 1), logsumexp.T


def learned(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


OPTIONS = {
    "softcap": lambda keys: {"softcap": 0.8},
    "alibi": lambda keys: {"alibi_slopes": torch.rand(HEADS).double() / 8},
    "learned alibi": lambda keys: {"alibi_slopes": (learned(HEADS).detach() / 40).requires_grad_()},
    "relative": lambda keys: {"relative_bias": learned(HEADS, 2 * REACH + 1)},
    "relative, far": lambda keys: {"relative_bias": learned(HEADS, 401)},
    "relative, one entry": lambda keys: {"relative_bias": learned(HEADS, 1)},
    "sinks": lambda keys: {"sinks": learned(HEADS)},
    "silu": lambda keys: {"activation": "silu"},
    "mask": lambda keys: {"mask": learned(keys)},
    "mask of each head": lambda keys: {"mask": learned(keys, HEADS)},
    "causal": lambda keys: {"causal": True},
    "window": lambda keys: {"window_left": 20, "window_right": 2},
    "align_end": lambda keys: {"align_end": True},
}
EVERYTHING = ("softcap", "alibi", "relative", "sinks", "mask of each head", "window", "align_end")


def compare(names, lengths=LENGTHS, dtype=torch.float64, size=8, order=1, attend=None, key_heads=2):
    queries, keys = zip(*lengths, strict=True)
    options = {k: v for name in names for k, v in OPTIONS[name](sum(keys)).items()}
    shapes = (sum(queries), HEADS, size), *[(sum(keys), key_heads, size)] * 2
    rows = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    leaves = [t for t in (*rows, *options.values()) if torch.is_tensor(t) and t.requires_grad]
    count = 1 if "silu" in names else 2
    attend = attend or (ops.attention if count == 1 else ops.attention_with_logsumexp)
    got = attend(*rows, offsets_of(queries), offsets_of(keys), **options)
    got = [got] if count == 1 else list(got)

    mask = options.pop("mask", None)
    parts = [t.double().split(n) for t, n in zip(rows, (queries, keys, keys), strict=True)]
    parts.append([None] * len(keys) if mask is None else mask.split(keys))
    each = [formula(*part, **options)[:count] for part in zip(*parts, strict=True)]
    want = [torch.cat(column) for column in zip(*each, strict=True)]

    for done in range(order + 1):
        for a, b in zip(got, want, strict=True):
            largest = b.nan_to_num(0, 0, 0).abs().max().item() if b.numel() else 0
            margin = TOLERANCE[dtype] / 4 * max(1, largest)
            torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=margin)
        if done < order:
            weights = [torch.randn(t.shape) for t in want]
            got, want = (
                torch.autograd.grad(
                    sum(
                        (t.nan_to_num(0, 0, 0) * w).sum() for t, w in zip(ts, weights, strict=True)
                    ),
                    leaves,
                    create_graph=done + 1 < order,
                    materialize_grads=True,
                )
                for ts in (got, want)
            )


@pytest.mark.devices
@pytest.mark.parametrize("window", [(), ("causal",), ("window", "align_end")], ids=str)
@pytest.mark.parametrize("name", list(OPTIONS)[:-3])
def test_each_option(name, window, route):
    compare((name, *window))


@pytest.mark.devices
@pytest.mark.parametrize("size", [5, 64, 128, 136])
@pytest.mark.parametrize("dtype", list(TOLERANCE), ids=str)
def test_dtypes_and_head_sizes(dtype, size):
    compare(EVERYTHING, [(3, 2), (20, 67)], dtype, size)


@pytest.mark.devices
@settings(max_examples=25)
@given(
    st.sets(st.sampled_from(list(OPTIONS))).filter(lambda names: not {"silu", "sinks"} <= names),
    st.lists(st.tuples(st.integers(0, 80), st.integers(0, 80)), min_size=1, max_size=3),
)
def test_combinations(names, lengths):
    compare(sorted(names), lengths)


@settings(max_examples=60)
@given(
    st.sets(st.sampled_from(list(OPTIONS))).filter(lambda names: not {"silu", "sinks"} <= names),
    st.lists(st.tuples(st.integers(0, 130), st.integers(0, 130)), min_size=1, max_size=3),
)
def test_combinations_in_the_kernel_for_short_sequences(names, lengths):
    compare(sorted(names), lengths, torch.float32, size=16, key_heads=HEADS)


def test_large_results_do_not_share_memory_while_they_live():
    rows, offsets = torch.randn(3, 4096, 2, 64, requires_grad=True), offsets_of([16] * 256)

    def results(inputs):
        output = ops.attention(*inputs, offsets, offsets)
        return [output, *torch.autograd.grad(output.sin().sum(), inputs)]

    first = results(rows.unbind())
    copies = [result.clone() for result in first]
    for _ in range(3):
        results((-rows).unbind())
    assert all(map(torch.equal, first, copies))
    torch._lazy_clone(first[2]).zero_()
    assert torch.equal(first[2].add_(0), copies[2])
    assert torch.equal(first[1].resize_(9000, 2, 64)[:4096], copies[1])


@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_the_kernel_for_short_sequences_drops_the_same_weights(activation):
    rows, offsets = torch.randn(3, 430, 2, 16), offsets_of([3, 0, 127, 300])

    def results(inputs):
        torch.manual_seed(1)
        options = {"causal": True, "dropout_p": 0.4, "activation": activation}
        output = ops.attention(*inputs.requires_grad_(), offsets, offsets, **options)
        return output.float(), torch.autograd.grad(output.sin().sum(), inputs)[0].float()

    torch.testing.assert_close(results(rows.clone()), results(rows.double()), rtol=0, atol=1e-3)


@pytest.mark.devices
@pytest.mark.parametrize("names", [EVERYTHING, ("silu", "relative", "softcap", "causal")], ids=str)
def test_second_derivatives(names):
    compare(names, LENGTHS[:-1], order=2)


@pytest.mark.devices
@pytest.mark.parametrize("names", [(), ("causal", "align_end", "alibi", "sinks")], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_decoding(dtype, names):
    compare(names, [(1, 900), (2, 40), (1, 0)], dtype)


@pytest.mark.parametrize("size", [5, 64])
@pytest.mark.parametrize("names", [*((name,) for name in OPTIONS), EVERYTHING], ids=str)
def test_few_queries(names, size):
    compare(names, [(1, 1100), (8, 33), (9, 40), (3, 513), (1, 31)], size=size)


@pytest.mark.devices
@pytest.mark.parametrize("activation", ["softmax", "silu"])
def test_dropout_with_options(activation):
    def seeded(q, k, v, table, mask):
        torch.manual_seed(1)
        options = {"softcap": 2.0, "relative_bias": table, "activation": activation}
        return ops.attention(q, k, v, *[offsets_of([3, 2])] * 2, mask, dropout_p=0.4, **options)

    inputs = [learned(5, 2, 2), learned(5, 1, 2), learned(5, 1, 2), learned(2, 3), learned(5)]
    assert torch.autograd.gradcheck(seeded, inputs, fast_mode=True)


@pytest.mark.devices
@pytest.mark.parametrize("heads", [1, 2])
def test_a_learned_mask_over_both_ragged_dims(heads):
    def attend(x, z):
        q, k = (t.unflatten(2, (2, 3)).transpose(1, 2) for t in (x, z))
        return F.scaled_dot_product_attention(q, k, k, (q.sin() @ k.mT)[:, :heads])

    check(attend, sequences(6, lengths=(3, 70, 0)), sequences(6, lengths=(100, 9, 4)))


@pytest.mark.devices
@pytest.mark.parametrize("low", [-1e9, torch.finfo().min])
@pytest.mark.parametrize("keys", [5, 600])
def test_a_mask_that_lowers_every_score(keys, low):
    """The scores round to `low`, so the weights are equal. So does the logsumexp."""
    q, k, v = (
        torch.randn(2, 1, 4),
        torch.randn(keys, 1, 4),
        torch.randn(keys, 1, 4).requires_grad_(),
    )
    y = ops.attention(q, k, v, offsets_of([2]), offsets_of([keys]), torch.full((keys,), low))
    y.sum().backward()
    torch.testing.assert_close(y, v.mean(0).expand_as(y))
    torch.testing.assert_close(v.grad, torch.full_like(v, 2 / keys))


@pytest.mark.parametrize(("keys", "key_heads"), [(200, 2), (200, 1), (400, 2), (600, 2)])
def test_both_passes_round_scores_alike(keys, key_heads):
    """Each product is 32 or a little more, by the order of the sum. So -1e9 takes 0 or 64 of it."""
    row = torch.tensor([32.0] + [1e-6] * 63)
    q, k, offsets = row.repeat(keys, 2, 1), torch.ones(keys, key_heads, 64), offsets_of([keys])
    v, mask = torch.randn_like(k).requires_grad_(), torch.full((keys,), -1e9)
    ops.attention(q, k, v, offsets, offsets, mask, scale=1).sum().backward()
    torch.testing.assert_close(v.grad, torch.full_like(v, 2 / key_heads))


@pytest.mark.parametrize("name", ["causal", "relative", "mask"])
def test_batched_gradients(name):
    rows, offsets = learned(5, HEADS, 2), offsets_of([3, 2])
    y = ops.attention(rows, rows, rows, offsets, offsets, **OPTIONS[name](5))
    grads = torch.randn(3, *y.shape).double()
    want = [torch.autograd.grad(y, rows, grad, retain_graph=True)[0] for grad in grads]
    (got,) = torch.autograd.grad(y, rows, grads, is_grads_batched=True)
    torch.testing.assert_close(got, torch.stack(want))


def test_partial_results_merge_by_their_logsumexp():
    q, k, v = torch.randn(3, 8, 2, 4).double()
    queries = offsets_of([3, 5])
    halves = [([0, 1, 2, 3], [3, 1]), ([4, 5, 6, 7], [0, 4])]
    parts = [
        ops.attention_with_logsumexp(q, k[rows], v[rows], queries, offsets_of(lengths))
        for rows, lengths in halves
    ]
    outputs, logsumexps = map(torch.stack, zip(*parts, strict=True))
    merged = (outputs * logsumexps.softmax(0)[..., None]).sum(0)
    torch.testing.assert_close(merged, ops.attention(q, k, v, queries, queries))


@pytest.mark.parametrize("name", [n for n in OPTIONS if n != "learned alibi"])
def test_memory_is_linear(name):
    rows, offsets = learned(1500, HEADS, 2), offsets_of([1498, 2])
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        ops.attention(rows, rows, rows, offsets, offsets, **OPTIONS[name](1500)).sum().backward()
    assert 0 < max(event.self_cpu_memory_usage for event in trace.events()) <= 6 * rows.nbytes


def test_options_are_compiled():
    def attend(*arguments, **options):
        return ops.attention_with_logsumexp(*arguments, **options)

    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for lengths in (LENGTHS, LENGTHS[:3]):
        compare(EVERYTHING, lengths, attend=compiled)


def test_autocast_leaves_the_options_precise():
    rows, offsets = torch.randn(300, 1, 8).bfloat16(), offsets_of([300])
    arguments = (rows, rows, rows, offsets, offsets)
    options = {"alibi_slopes": torch.tensor([-1.003]), "sinks": torch.tensor([0.3])}
    with torch.autocast("cpu"):
        got = ops.attention_with_logsumexp(*arguments, **options)
    torch.testing.assert_close(got, ops.attention_with_logsumexp(*arguments, **options))


BAD = [
    ({"softcap": -1.0}, "softcap must be positive and finite, .* but got -1"),
    ({"softcap": 0.0}, "softcap must be positive, or None"),
    ({"softcap": math.inf}, "but got inf"),
    ({"softcap": math.nan}, "but got nan"),
    ({"alibi_slopes": torch.ones(3)}, r"alibi_slopes must have shape \(heads\) .* but got \[3\]"),
    ({"alibi_slopes": torch.ones(2).long()}, "alibi_slopes must be floating point, but got Long"),
    ({"relative_bias": torch.ones(2, 4)}, r"relative_bias must have 2R \+ 1 entries, .* but got 4"),
    ({"relative_bias": torch.ones(2, 0)}, "but got 0"),
    ({"relative_bias": torch.ones(5)}, r"relative_bias must have shape \(heads, 2R \+ 1\)"),
    ({"sinks": torch.ones(2, 1)}, r"sinks must have shape \(heads\)"),
    ({"sinks": torch.ones(2), "activation": "silu"}, "sinks need the softmax activation|logsumexp"),
    ({"activation": "relu"}, 'activation must be "softmax".* but got "relu"'),
    ({"max_seqlen": 2}, "max_seqlen must bound all lengths, but it is 2 and the longest is 3"),
    ({"max_seqlen": -1}, "max_seqlen must not be negative"),
]


@pytest.mark.parametrize(
    ("op", "bad"), list(itertools.product(["attention", "attention_with_logsumexp"], BAD)), ids=str
)
def test_bad_options(op, bad):
    rows, offsets = torch.ones(5, 2, 4), offsets_of([3, 2])
    with pytest.raises(RuntimeError, match=f"jagged::attention: .*({bad[1]})"):
        getattr(ops, op)(rows, rows, rows, offsets, offsets, **bad[0])
