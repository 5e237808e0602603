"""torch.ops.jagged, called directly."""

import math

import pytest
import torch
import torch.nn.functional as F
from oracle import offsets_of

ops = torch.ops.jagged
LENGTHS = [3, 1, 4]
OFFSETS, KEY_LENGTHS = offsets_of(LENGTHS), [2, 2, 1]
CELLS = 12


def rand(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def ones(*shape):
    return torch.ones(shape, dtype=torch.float64)


def attention_fields(offsets):
    return (
        rand(8, 2, 3),
        rand(5, 1, 3),
        rand(5, 1, 2),
        offsets,
        offsets_of(KEY_LENGTHS),
        None,
        None,
        None,
        0.5,
        0.0,
        None,
        1,
        False,
    )


SIMPLE = (
    "sum",
    "mean",
    "prod",
    "amax",
    "amin",
    "argmax",
    "argmin",
    "softmax",
    "log_softmax",
    "layer_norm",
    "rms_norm",
    "cumsum",
    "cumprod",
    "logcumsumexp",
    "argsort",
    "to_padded",
)

# name: its arguments, given the offsets
ARGUMENTS = {
    **dict.fromkeys(SIMPLE, lambda o: (rand(8, 3), o)),
    **dict.fromkeys(("_add", "_sub", "_mul", "_div"), lambda o: (rand(8, 2), rand(3, 2), o)),
    "broadcast": lambda o: (rand(3, 2), o, 8),
    "from_padded": lambda o: (rand(3, 5, 2), o, 8),
    "select": lambda o: (rand(8, 2), o, -1),
    "cat": lambda o: ([rand(8, 2), rand(5, 2)], [o, offsets_of(KEY_LENGTHS)]),
    "matmul": lambda o: (rand(8, 2, 3), o, rand(3, 2, 3, 4)),
    "contract": lambda o: (rand(8, 3), rand(8, 2), o),
    "attention": lambda o: (*attention_fields(o)[:5], ones(5)),
    "recurrence": lambda o: (rand(2), rand(8, 2), o, True),
    "_recurrence": lambda o: (rand(8, 2), rand(8, 2), o, True),
    "_running_extreme": lambda o: (rand(8, 2), o, True),
    "_argtopk": lambda o: (rand(8, 2), o, 1, True),
    "_take_ranges": lambda o: (rand(6, 2), torch.tensor([2, 0, 1]), o, 8),
    "_put_ranges": lambda o: (rand(8, 2), torch.tensor([0, 4, 6]), o, 11, 2.0),
    "_pair_matmul": lambda o: (rand(8, 2, 3), rand(5, 2, 3), o, offsets_of(KEY_LENGTHS), CELLS),
    "_pair_distances": lambda o: (rand(8, 2, 3), rand(5, 2, 3), o, offsets_of(KEY_LENGTHS), CELLS),
    "_pair_apply": lambda o: (rand(2, CELLS), rand(5, 2, 3), o, offsets_of(KEY_LENGTHS), 8, False),
}
FUSED = {
    **dict.fromkeys(
        (
            "_attention",
            "_attention_with_remainder",
            "_attention_without_flash",
            "_attention_on_cache",
        ),
        attention_fields,
    ),
    **dict.fromkeys(
        ("_attention_backward", "_attention_backward_with_tables"),
        lambda o: (ones(8, 2, 2), ones(8, 2, 2), ones(8, 2), *attention_fields(o)),
    ),
    "_softmax_backward": lambda o: (ones(8, 2), ones(8, 2), o, False),
    "_norm_backward": lambda o: (ones(8, 2), ones(8, 2), o, 1e-5, True),
    **dict.fromkeys(("maxsim", "_maxsim_matches"), lambda o: (ones(8, 2), ones(8, 2), o, OFFSETS)),
    "_maxsim_backward": lambda o: (ones(3, 3), ones(8, 2), ones(8, 2), o, OFFSETS),
    "nearest": lambda o: (ones(8, 2), ones(8, 2), o, OFFSETS, 2),
    "farthest": lambda o: (ones(8, 2), o, OFFSETS, 8),
    "_transposed_cells": lambda o: (ones(CELLS, 2), o, offsets_of(KEY_LENGTHS), 8, 5),
    "_chosen": lambda o: (ones(8).bool(), o),
    "_checked_offsets": lambda o: (o, None, 8, "jagged::_checked_offsets"),
}


def test_every_op_on_offsets_is_listed():
    names = (n for n in torch._C._dispatch_get_all_op_names() if n.startswith("jagged::"))
    schemas = (getattr(ops, name.removeprefix("jagged::")).default._schema for name in names)
    found = {s.name[8:] for s in schemas if any("offsets" in a.name for a in s.arguments)}
    assert found - {"_from_values"} == {*ARGUMENTS, *FUSED, "attention_with_logsumexp"}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_opcheck(name):
    arguments = ARGUMENTS[name](OFFSETS)
    torch.library.opcheck(getattr(ops, name).default, arguments)


@pytest.mark.devices
@pytest.mark.parametrize(
    "name", [name for name in ARGUMENTS if "arg" not in name and "running" not in name]
)
def test_gradcheck(name, route):
    flat, spec = torch.utils._pytree.tree_flatten(ARGUMENTS[name](offsets_of(LENGTHS).int()))

    def call(*flat):
        return getattr(ops, name)(*torch.utils._pytree.tree_unflatten(flat, spec))

    assert torch.autograd.gradcheck(call, flat)
    assert torch.autograd.gradgradcheck(call, flat, fast_mode=True)


@pytest.mark.parametrize(
    "offsets",
    [
        [0, 5, 3, 8],
        [-1, 3, 4, 8],
        [0, 3, 4, 9],
        [0, 3, 4, 7],
        [1, 3, 4, 8],
        [0, 3, 2**62, 8],
        [0.0, 3, 4, 8],
        [[0, 3, 4, 8]],
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ARGUMENTS | FUSED)
def test_bad_offsets(name, offsets):
    with pytest.raises(RuntimeError, match=r"jagged::\w+: offsets must"):
        getattr(ops, name)(*(ARGUMENTS | FUSED)[name](torch.tensor(offsets)))


def test_a_recurrence_broadcasts_only_its_factor():
    for a, b in [(ones(3), ones(8, 2)), (ones(8, 2), ones(8, 1)), (ones(), ones())]:
        with pytest.raises(RuntimeError, match="jagged::recurrence"):
            ops.recurrence(a, b, OFFSETS)


@pytest.mark.parametrize("name", [name for name in ARGUMENTS | FUSED if name != "recurrence"])
def test_mismatched_operands(name):
    """Each operand in turn is made longer, wider, flat or of another dtype."""
    arguments = (ARGUMENTS | FUSED)[name](OFFSETS)
    dense = [i for i, a in enumerate(arguments) if torch.is_tensor(a) and a.is_floating_point()]
    changes = [lambda t: t.sum()]
    if name != "_take_ranges":
        changes.append(lambda t: torch.cat([t, t, t]))
    if len(dense) > 1 and name != "attention":
        changes.append(lambda t: t.float())
    for i in dense:
        for change in changes:
            with pytest.raises(RuntimeError, match="jagged::"):
                getattr(ops, name)(*arguments[:i], change(arguments[i]), *arguments[i + 1 :])


@pytest.mark.parametrize("rows", [0, 1, 4095, 4096, 8192, 100_001])
@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_chosen_rows(rows, share):
    mask = torch.rand(rows) < share
    inner = torch.cat([torch.randint(rows + 1, (50,)), torch.tensor([0, 0, 4096, rows, rows])])
    offsets = inner.clamp(max=rows).sort().values
    chosen, kept = ops._chosen(mask, offsets)
    assert torch.equal(chosen, mask.nonzero()[:, 0])
    assert kept.tolist() == [int(mask[:end].sum()) for end in offsets]


def test_fill_for_empty_sequences():
    values, offsets = torch.tensor([1.0, 3.0]), torch.tensor([0, 0, 2])
    assert ops.amax(values, offsets, fill=-7).tolist() == [-7, 3]
    assert ops.mean(values, offsets, fill=0).tolist() == [0, 2]
    assert ops.argmax(values, offsets, fill=-1).tolist() == [-1, 1]
    with pytest.raises(IndexError, match=r"jagged::amax: .* sequence 0 has length 0"):
        ops.amax(values, offsets)


def test_padding_never_truncates():
    with pytest.raises(RuntimeError, match="it is 3 and sequence 2 has length 4"):
        ops.to_padded(ones(8), OFFSETS, 3)
    with pytest.raises(RuntimeError, match="it is 3 and sequence 2 has length 4"):
        ops.from_padded(ones(3, 3), OFFSETS)
    assert torch.equal(
        ops.from_padded(ops.to_padded(torch.arange(8), OFFSETS, 6, -1), OFFSETS), torch.arange(8)
    )


@pytest.mark.devices
@pytest.mark.parametrize("window", [(None, None), (2, None), (0, 1)], ids=str)
@pytest.mark.parametrize("align_end", [False, True])
@pytest.mark.parametrize("causal", [False, True])
def test_attention_windows(causal, align_end, window, route):
    lengths = [(1, 9), (6, 6), (5, 2), (60, 110)]
    offsets = [offsets_of(side) for side in zip(*lengths, strict=True)]
    q, k, v = rand(72, 2, 4), rand(127, 2, 4), rand(127, 2, 3)
    keep = torch.rand(127) > 0.2
    got = ops.attention(
        q,
        k,
        v,
        *offsets,
        keep,
        causal=causal,
        align_end=align_end,
        window_left=window[0],
        window_right=window[1],
    )
    want = []
    for i, (n, m) in enumerate(lengths):
        queries, keys = (slice(o[i], o[i + 1]) for o in offsets)
        ahead = torch.arange(m) - torch.arange(n)[:, None] - (m - n) * align_end
        left, right = (math.inf if side is None else side for side in window)
        seen = keep[keys] & (ahead >= -left) & (ahead <= (0 if causal else right))
        parts = (t.transpose(0, 1) for t in (q[queries], k[keys], v[keys]))
        want.append(F.scaled_dot_product_attention(*parts, seen).transpose(0, 1))
    results = [(y, torch.autograd.grad(y.sin().sum(), (q, k, v))) for y in (got, torch.cat(want))]
    torch.testing.assert_close(*results)


def test_attention_dropout():
    offsets = offsets_of([100, 100])
    q, v = torch.zeros(200, 2, 1), torch.eye(100).repeat(2, 1)[:, None].expand(-1, 2, -1)
    weights = ops.attention(q, q, v, offsets, offsets, dropout_p=0.3) * 70
    kept = weights.round()
    torch.testing.assert_close(weights, kept)
    assert abs(kept.mean() - 0.7) < 0.01
    assert torch.corrcoef(kept.flatten(0, 1)).triu(1).abs().max() < 0.55
    assert not torch.equal(weights, ops.attention(q, q, v, offsets, offsets, dropout_p=0.3) * 70)

    def seeded(*inputs):
        torch.manual_seed(1)
        return ops.attention(*inputs, OFFSETS, offsets_of(KEY_LENGTHS), dropout_p=0.4)

    assert torch.autograd.gradcheck(seeded, attention_fields(OFFSETS)[:3])
