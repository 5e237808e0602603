"""Tensors whose batch dim is later, hidden or guessed, also where sizes coincide."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from oracle import check, jagged, sequences
from torch import arange
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.devices
BATCHES = {"plain": (3, 7, 2, 5, 6), "4 of 4": (3, 7, 2, 4), "all 4": (4, 4, 4, 4), "one": (4,)}


def decay(x):
    return 0.9 ** arange(x.size(1), dtype=x.dtype)


def table(x):
    return torch.linspace(-1, 1, 32, dtype=x.dtype).view(8, 4)


def heads(x):
    return x[:, None] * arange(1, 5).view(4, 1, 1)


def alibi(x):
    j = x.size(1)
    bias = table(x)[0].view(4, 1, 1) * (arange(j)[:, None] - arange(j))
    return F.scaled_dot_product_attention(heads(x), heads(x), heads(x), bias[None])


def rotary(x):
    angles = arange(x.size(1))[:, None] * table(x)[1]
    both = torch.cat([angles, angles], -1).type_as(x)
    return torch.cat([x, x], -1) * both.cos()


def filled_in_place(x):
    code = x.new_zeros(x.size(1), 4)
    odd = code[:, 1::2]
    code[:, ::2] = decay(x)[:, None]
    odd += 2
    code.data.mul_(3)
    return x + code


def written_by_mask(x):
    weights = decay(x)
    weights[weights < 0.8] = 0
    weights[0] += 1
    weights[-1].mul_(2)
    return x * weights[:, None]


# Each takes (batch, j, 4).
CASES = {
    "features first": lambda x: x.permute(2, 0, 1).sum(2).T,
    "batch last": lambda x: x.permute(1, 2, 0).softmax(0).cumsum(1).permute(2, 0, 1),
    "late interaction": lambda x: (x[None] @ x[None].mT).amax(-1).sum(-1)[0],
    "stacked in front": lambda x: torch.stack([x, x.sin()]).mean(0),
    "time first": lambda x: F.linear(F.pad(x.transpose(0, 1), (0, 0, 0, 0, 1, 0)), table(x)).sum(0),
    "time first, positions": lambda x: (
        x.transpose(0, 1) + table(x)[:, None][arange(x.size(1))]
    ).transpose(0, 1),
    "time first, heads": lambda x: (t := x.transpose(0, 1)).view(*t.shape[:2], 2, -1).sum((0, 2)),
    "view with a leading one": lambda x: x.contiguous().view(1, *x.shape)[0],
    "normalised weights": lambda x: (x * (decay(x) / decay(x).sum())[:, None]).sum(1),
    "pooled by a sum": lambda x: (x * decay(x)[:, None]).sum(1) / decay(x).sum(),
    "whole reductions": lambda x: x * decay(x).mean() + decay(x).max() - decay(x).argmin(),
    "mean of a table": lambda x: x - table(x)[arange(x.size(1))].mean(0),
    "scalar keeps the dtype": lambda x: (x.float() * decay(x).sum()).double().round(decimals=3),
    "vector on the left": lambda x: decay(x) @ x,
    "vector on the right": lambda x: x.mT @ decay(x),
    "einsum": lambda x: torch.einsum("t,btd->db", decay(x), x).T,
    "columns of a table": lambda x: x.mT + table(x).T[:, arange(x.size(1))],
    "zeros of the features": lambda x: x.mT + torch.zeros(4, x.size(1)),
    "expanded to the batch": lambda x: decay(x)[None].expand(x.size(0), -1) + 1,
    "repeated to the batch": lambda x: decay(x)[None].repeat(x.size(0), 1).sum(1),
    "convolved alone": lambda x: x.mT * F.avg_pool1d(decay(x)[None, None], 3, 1, 1).sum(),
    "alibi": alibi,
    "rotary": rotary,
    "filled in place": filled_in_place,
    "written by a mask": written_by_mask,
}


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("name", CASES)
def test_against_the_loop(name, batch):
    check(CASES[name], sequences(4, lengths=BATCHES[batch]), layout="holes", tol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_in_inference_mode(name):
    with torch.inference_mode():
        check(CASES[name], sequences(4, lengths=BATCHES["4 of 4"]), order=0, tol=1e-6)


def test_a_dim_of_the_batch_size_is_the_batch_when_the_choice_cannot_wait():
    t = jagged(sequences(4, lengths=(3, 5))).transpose(0, 1)
    mask = arange(t.size(0))[None] < torch.tensor([[1], [2]])
    assert mask.sum().item() == 3
    assert mask.tolist() == [[True, False, False], [True, True, False, False, False]]
    assert t.new_ones(t.shape).sum().item() == torch.ones(*t.shape).sum().item() == 32


def test_a_mask_from_lengths_stores_each_row_once():
    x = jagged(sequences(lengths=(2,) * 50))
    mask = arange(x.size(1))[None] < torch.ones(50, 1)
    assert mask.untyped_storage().nbytes() == 100


class Negated(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


@pytest.mark.parametrize(
    "meddle",
    [
        lambda bias, scale: scale.data.add_(1) is None or bias,
        lambda bias, scale: scale.requires_grad_(False) is None or bias,
        lambda bias, scale: Negated.apply(bias),
        lambda bias, scale: bias.register_hook(torch.neg) is None or bias,
        lambda bias, scale: bias.detach().requires_grad_(),
    ],
    ids=["operand written", "operand frozen", "Function", "hook", "leaf"],
)
def test_a_guess_is_not_undone_where_that_would_change_a_value_or_a_gradient(meddle):
    x, scale = jagged(sequences(4)), torch.ones(4, 1, requires_grad=True)
    bias = meddle(arange(x.size(1)) * scale, scale)
    with pytest.raises(RuntimeError, match="by chance"):
        x.mT + bias


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_position_code_with_as_many_features_as_sequences_is_never_in_doubt(reentrant):
    scale = torch.randn(4, dtype=torch.float64, requires_grad=True)

    def model(x):
        code = Negated.apply(arange(x.size(1))[:, None] * scale)
        code = code / code.detach().abs().max() + code[:, 1:2]
        return checkpoint(torch.mul, x, code, use_reentrant=reentrant)

    parts = sequences(4)
    model(jagged(parts)).sum().backward()
    got, scale.grad = scale.grad, None
    sum(model(part[None]).sum() for part in parts).backward()
    torch.testing.assert_close(got, scale.grad)


def test_a_guess_is_undone_inside_a_checkpoint():
    slopes = torch.randn(4, 1, dtype=torch.float64, requires_grad=True)

    def model(x):
        bias = (slopes * arange(x.size(1))).sin()
        return checkpoint(torch.mul, x.mT, bias, use_reentrant=False)

    check(model, sequences(4), parameters=[slopes])


def test_undoing_a_guess_draws_from_the_same_seed(device):
    if device.type == "emulated":
        pytest.skip("it has no generator of its own")
    x, noises = jagged(sequences(4)).mT, []
    for _ in range(2):
        torch.manual_seed(1)
        noises.append(torch.randn(4, x.size(2)))
    assert torch.equal(x + noises[0], x + noises[1])


def test_an_op_along_the_batch_does_not_decide_the_guess():
    x = jagged(sequences(4))
    mask = arange(x.size(1))[None] < torch.tensor([[1], [2], [2], [4]])
    mask.any(0)
    assert mask.sum().item() == 9


def test_a_guess_keeps_no_operand_of_a_result_that_is_gone():
    mask = torch.ones(4, jagged(sequences(4)).size(1), 1)
    operand = torch.ones(3)
    storage = StorageWeakRef(operand.untyped_storage())
    mask * operand
    del operand
    mask + 1
    assert storage.expired()


def test_a_whole_reduction_has_a_value_for_each_sequence():
    x = jagged(sequences(lengths=(2, 3)))
    total = torch.ones(x.size(1)).sum()
    assert total.shape == ()
    assert (torch.zeros(2) + total).tolist() == [2, 3]
    assert (torch.zeros(2) + torch.ones(x.size(1)).numel()).tolist() == [2, 3]
    assert arange(x.size(1)).min().item() == 0
    with pytest.raises(RuntimeError, match="sequence 1 differs"):
        total.item()


@pytest.mark.parametrize("name", ["later", "uniform"])
def test_every_position_is_stored(name, device):
    x = jagged(sequences(4))
    y = x.permute(1, 2, 0) if name == "later" else table(x)[arange(x.size(1))].sum(0)
    meet = x.permute(1, 2, 0) if name == "later" else x
    assert torch.equal(pickle.loads(pickle.dumps(y.cpu())).to(device) * meet, y * meet)
    assert "shape=" in repr(y)


@pytest.mark.parametrize("sizes", [(2, 2, -1), (1, 4, -1), (2, 2, 3)], ids=str)
def test_a_view_may_not_move_elements_between_sequences(sizes):
    with pytest.raises(RuntimeError, match="length"):
        jagged(sequences(lengths=(1, 3, 4, 4))).view(sizes)


def test_a_view_of_two_ragged_dims_keeps_the_order_of_their_cells():
    def regroup(x):
        pairs = (x[:, :, None] * x[:, None]).contiguous()
        return pairs.view(x.size(0), x.size(1), -1).cumsum(2)

    check(regroup, sequences(3))
    check(lambda x: (x[:, :, :, None, None] * x[:, None, None]).flatten(3), sequences(3))


def test_heads_fold_into_the_batch_when_they_are_as_many_as_the_rows():
    parts = sequences(4, 2, lengths=(6, 2, 4))
    folded = jagged(parts).transpose(1, 2).reshape(3 * 4, -1, 2)
    torch.testing.assert_close(list(folded), [head for x in parts for head in x.unbind(1)])


def test_a_table_of_positions_expands_to_heads_in_the_batch():
    def by_distance(x):
        steps = torch.arange(x.size(1))
        distance = (steps[:, None] - steps[None]).clamp(0, 2)[None]
        heads = x.transpose(1, 2).flatten(0, 1)
        index = distance.expand(len(heads), heads.size(1), distance.size(-1))
        return heads.gather(-1, index).view(len(x), 2, x.size(1), -1)

    parts = sequences(2, 3)
    want = [by_distance(x[None])[0] for x in parts]
    torch.testing.assert_close(list(by_distance(jagged(parts))), want)


def test_a_target_at_the_length_can_be_ignored():
    parts, targets = sequences(), torch.tensor([3, 6, 0, 5])
    x = jagged(parts)
    got = torch.nn.functional.cross_entropy(x, targets, ignore_index=x.size(1))
    want = -(parts[1].log_softmax(0)[6] + parts[2].log_softmax(0)[0]) / 2
    torch.testing.assert_close(got, want)


def test_the_second_ragged_size_is_inferred_as_heads_enter_and_leave_the_batch():
    def through_the_batch(x):
        scores = x.transpose(1, 2) @ x.permute(0, 2, 3, 1)[..., 1:]
        return scores.view(len(x) * 2, x.size(1), -1).softmax(-1).view(len(x), 2, x.size(1), -1)

    parts = sequences(2, 3)
    want = [through_the_batch(x[None])[0] for x in parts]
    torch.testing.assert_close(list(through_the_batch(jagged(parts))), want)
