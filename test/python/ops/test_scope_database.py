"""torch's database of dense ops, with each sample run inside `batched` and in the loop.

The sequences are noisy copies of the sample's tensors, cut to different lengths in one dim.
"""

import itertools
import os
import re
import warnings

import pytest
import torch
from oracle import jagged, loss_of, sequences
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from torch_jagged import batched

SAMPLES = int(os.environ.get("JAGGED_SAMPLES", "3"))
LEFT_OUT = (
    "empty|resize|as_strided",  # The operands do not set the result.
    "jiterator|sparse",  # These need a GPU or another layout.
    "batch_norm",  # It works across the batch.
    "segment_reduce|ctc_loss|flash",  # The dense op crashes on sizes that no longer fit.
)
DATABASE = [
    op
    for op in op_db
    if torch.float64 in op.supported_dtypes("cpu") and not re.search("|".join(LEFT_OUT), op.name)
]


def copies_of(x, dim, size):
    """One for each sequence. The last two are shorter, if `dim` has this size."""
    if x.is_floating_point() or x.is_complex():
        copies = [x.detach() * scale for scale in (1, 0.9, 0.7)]
    else:
        copies = [x, x, x]
    if dim is None or x.dim() < -dim or x.size(dim) != size:
        return copies, None
    return [own.narrow(dim, 0, max(size - i, 1)) for i, own in enumerate(copies)], dim


def as_batch(copies, dim):
    if dim is None:
        return torch.stack(copies)
    return jagged([own.movedim(dim, 0) for own in copies]).movedim(1, dim)


def described(result):
    """For each tensor or number in a result: its sizes, and its elements with a batch dim."""
    tensors = [torch.as_tensor(leaf) for leaf in tree_leaves(result) if leaf is not None]
    return [(tuple(x.shape), x.reshape(1, x.numel()).clone()) for x in tensors]


def compare(op, sample, dim, shares_others):
    """Returns whether the loop takes the sample, and always gives the same for it."""
    leaves, tree = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [i for i, x in enumerate(leaves) if torch.is_tensor(x)]
    if not places or any(leaves[i].layout != torch.strided for i in places):
        return False
    first = leaves[places[0]]
    if not first.isfinite().all():
        return False
    if dim is not None and (first.dim() < -dim or first.size(dim) < 2):
        return False
    places = places[:1] if shares_others else places
    columns = [copies_of(leaves[i], dim, dim and first.size(dim)) for i in places]
    inputs = [x for copies, _ in columns for x in copies if x.is_floating_point()]
    inputs = [x.requires_grad_() for x in inputs if op.supports_autograd and x.is_leaf]

    def function(*own):
        filled = list(leaves)
        for place, x in zip(places, own, strict=True):
            filled[place] = x[0]
        x, args, kwargs = tree_unflatten(filled, tree)
        return described(op.op(x, *args, **kwargs))

    def with_gradients(results):
        loss = loss_of([[x.real if x.is_complex() else x for _, x in own] for own in results])
        if not getattr(loss, "requires_grad", False) or not inputs:
            return results, tuple(map(torch.zeros_like, inputs))
        return results, torch.autograd.grad(loss, inputs, materialize_grads=True)

    def loop():
        rows = zip(*(copies for copies, _ in columns), strict=True)
        return with_gradients([function(*(x[None].clone() for x in row)) for row in rows])

    try:
        state, want = torch.get_rng_state(), loop()
        kinds = {str([(len(shape), x.dtype) for shape, x in own]) for own in want[0]}
        if not state.equal(torch.get_rng_state()) or len(kinds) > 1:
            return False
    except Exception:
        return False
    scoped = batched(lambda _, *own: function(*own), per_sequence=range(1, len(columns) + 1))
    results = scoped(jagged(sequences(lengths=(1, 2, 3))), *itertools.starmap(as_batch, columns))
    got = [
        [
            (tuple(n if type(n) is int else n.each()[i] for n in shape), x[i][None])
            for shape, x in results
        ]
        for i in range(3)
    ]
    torch.testing.assert_close(with_gradients(got), want, rtol=1e-5, atol=1e-5, equal_nan=True)
    return True


@pytest.mark.parametrize("op", DATABASE, ids=lambda op: op.full_name)
def test_in_a_scope(op, threads):
    threads(1)
    samples = list(op.sample_inputs("cpu", torch.float64))
    chosen = samples[:: max(len(samples) // SAMPLES, 1)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compared = 0
        for sample, dim, shares in itertools.product(chosen, (None, -1, -2, -3), (False, True)):
            try:
                compared += compare(op, sample, dim, shares)
            except Exception as error:
                raise AssertionError(f"{sample.summary()}, {dim=}, {shares=}") from error
    if not compared:
        pytest.skip("it is random, or takes no tensor")
