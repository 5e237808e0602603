"""Unwrapped code gives the loop's result or raises, whatever sizes coincide."""

import pytest
import torch
import torch.nn.functional as F
from oracle import check, jagged, sequences, tokens

pytestmark = pytest.mark.devices
LENGTHS = (9, 5, 6, 3, 7, 10)

CANNOT_WAIT = {
    "sum": lambda x, t: x * torch.ones(3, x.size(1)).sum(1),
    "total": lambda x, t: x * (t[:, None] * torch.arange(x.size(1))).sum(),
    "over the length": lambda x, t: x + t / x.size(1),
    "ridge": lambda x, t: x.mT @ x + torch.eye(3) / x.size(1),
    "over a sum": lambda x, t: x + t / torch.arange(x.size(1)).sum(),
    "first row": lambda x, t: x + torch.ones(3, x.size(1))[0][:, None],
    "flatten": lambda x, t: x * torch.ones(3, x.size(1)).flatten().mean(),
    "time first": lambda x, t: x * (torch.arange(x.size(1))[:, None] < t).sum(0),
    "factory": lambda x, t: x * torch.ones(x.size(1), 3).sum(0),
    "slice": lambda x, t: x * t[:, None].expand(3, 20)[:, : x.size(1)].sum(1),
}
WAYS_OUT = {
    "sum": lambda x, t: x * torch.ones(1, 3, x.size(1)).sum(2),
    "over the length": lambda x, t: x + t[None] / x.size(1),
    "ridge": lambda x, t: x.mT @ x + torch.eye(3)[None] / x.size(1),
    "meets the batch first": lambda x, t: (x.mT + torch.ones(3, x.size(1))).sum(2),
    "sums the dim away": lambda x, t: x * torch.ones(3, x.size(1)).sum(0)[:, None],
    "a table's rows": lambda x, t: x * t.expand(20, 3)[: x.size(1)].sum(0),
    "frequencies": lambda x, t: x * (torch.arange(x.size(1))[:, None] * t).sum(0),
    "integer frequencies": lambda x, t: x * (torch.arange(x.size(1))[:, None] * t.long()).sum(0),
}
THREE = [1.0, 2.0, 4.0]


@pytest.mark.parametrize("count", [2, 4, 5])
@pytest.mark.parametrize("name", CANNOT_WAIT)
def test_a_dim_that_could_be_the_batch_must_be_it_or_one(name, count):
    x = jagged(sequences(3, lengths=LENGTHS[:count]))
    with pytest.raises(RuntimeError, match=r"must have that size or 1.*t\[None\].*batched"):
        CANNOT_WAIT[name](x, torch.tensor(THREE))


@pytest.mark.parametrize("count", [1, 2, 3, 4])
@pytest.mark.parametrize("name", WAYS_OUT)
def test_other_programs_are_right_at_every_batch_size(name, count):
    parts = sequences(3, lengths=LENGTHS[:count])
    check(lambda x: WAYS_OUT[name](x, torch.tensor(THREE)), parts, tol=1e-6)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
def test_no_dtype_decides_which_dim_is_the_batch(dtype):
    j = jagged(sequences(lengths=(2, 4))).size(1)
    assert (torch.arange(j)[:, None] < torch.tensor([1, 3], dtype=dtype)).sum().item() == 4


@pytest.mark.parametrize(
    "unused", [lambda x, t: x[:, None] * t, lambda x, t: x * t, lambda x, t: t.sum(1)]
)
def test_an_unused_result_changes_no_later_one(unused):
    x = jagged(sequences(lengths=(2, 5)))
    table = torch.ones(2, x.size(1))
    unused(x, table)
    assert table.sum().item() == 7
    assert (x * table).shape == x.shape
    assert (x[:, None] * table).shape == (2, 2, x.size(1))


def test_a_large_operand_that_may_have_changed_is_not_used_again():
    with torch.inference_mode():
        x, slopes = jagged(sequences(2, 9000, lengths=(2, 3))).movedim(1, 3), torch.ones(2, 9000, 1)
        y = slopes * torch.arange(x.size(3))
        slopes += 1
        with pytest.raises(RuntimeError, match="must have their batch in the same dim"):
            x + y


REGROUPED = {
    "sums": lambda x, i: x.reshape(-1, 4).sum(-1).reshape(len(x), -1),
    "a layer": lambda x, i: F.linear(x.view(-1, 4), torch.ones(8, 4).to(x)).view(len(x), -1, 8),
    "heads": lambda x, i: x.flatten(0, 1).unflatten(1, (2, 2)).softmax(2).view(len(x), -1, 2),
    "unflatten": lambda x, i: x.flatten(0, 1).T.sin().T.unflatten(0, (len(x), -1)),
    "losses": lambda x, i: F.cross_entropy(x.view(-1, 4), i.view(-1), reduction="none").view(
        len(x), -1
    ),
    "codes": lambda x, i: F.embedding(x.view(-1, 4).argmax(1), torch.eye(4)).view(len(x), -1, 4),
    "top two": lambda x, i: x.view(-1, 4).topk(2).values.flatten().view(len(x), -1),
}


@pytest.mark.parametrize("lengths", [(2, 6), (3, 7, 2), (4, 4), (5, 3), (0, 3, 6)], ids=str)
@pytest.mark.parametrize("name", REGROUPED)
def test_a_flattened_batch_gives_each_sequence_its_own_rows(name, lengths):
    arguments = sequences(4, lengths=lengths), tokens(4, lengths)
    if 0 in lengths:  # the loop cannot work out the -1
        assert REGROUPED[name](*map(jagged, arguments))[0].numel() == 0
    else:
        check(REGROUPED[name], *arguments)


@pytest.mark.parametrize("name", REGROUPED)
def test_a_lone_row_is_not_shared_out_among_the_sequences(name):
    with pytest.raises(RuntimeError, match="divide a flattened batch of 2 sequences"):
        REGROUPED[name](jagged(sequences(4, lengths=(0, 1))), jagged(tokens(4, (0, 1))))


@pytest.mark.parametrize(
    "regroup",
    [
        lambda flat: flat.view(4, 3, 4),
        lambda flat: flat.view(2, 2, -1, 4),
        lambda flat: flat.view(2, -1),
        lambda flat: torch.cat([flat[:5].sin(), flat[5:].cos()]).view(4, -1, 4),
        lambda flat: flat.repeat_interleave(2, 0).view(-1, 2, 4).sum(1).view(4, -1, 4),
        lambda flat: flat.T.reshape(4, 4, -1),
        lambda flat: flat.view(-1, 8).view(4, -1),
    ],
)
def test_a_flattened_batch_is_not_cut_into_equal_parts(regroup):
    with pytest.raises(RuntimeError, match="divide a flattened batch of 4 sequences"):
        regroup(jagged(sequences(4, lengths=(1, 5, 2, 4))).view(-1, 4) * 2)


@pytest.mark.parametrize(
    "other",
    [
        lambda flat: F.one_hot(flat.argmax(1), 8).to(flat).T @ flat,
        lambda flat: flat.argmax(1).bincount(minlength=8),
        lambda flat: torch.arange(8).type_as(flat),
        lambda flat: F.linear(flat, flat.new_ones(8, 4))[[0, 1, 2]].T,
    ],
)
def test_another_dim_may_have_as_many_elements_as_there_are_rows(other):
    assert not other(jagged(sequences(4, lengths=(3, 5))).view(-1, 4)).reshape(2, -1).is_nested


def test_a_new_tensor_with_as_many_rows_leaves_a_reshape_in_doubt():
    flat = jagged(sequences(4, lengths=(3, 5))).view(-1, 4)
    with pytest.raises(RuntimeError, match="divide a flattened batch of 2 sequences"):
        flat.new_zeros(8, 4).index_add_(0, flat.argmax(1), flat).reshape(2, -1)


def test_as_many_rows_as_sequences_leave_a_reshape_in_doubt():
    flat = jagged(sequences(4, lengths=(0, 2))).view(-1, 4)
    assert flat.view(2, 2, 2).shape == (2, 2, 2)
    with pytest.raises(RuntimeError, match="divide a flattened batch of 2 sequences"):
        flat.view(2, -1, 4)


def test_a_flattened_batch_is_an_ordinary_tensor():
    x = jagged(sequences(4, lengths=(1, 5, 2, 4))).requires_grad_()
    flat = x.view(-1, 4)
    order = flat[:, 0].argsort()
    mixed = torch.zeros_like(flat).index_add_(0, order, flat[order].view(-1, 2, 4).flatten(0, 1))
    assert mixed.detach().cpu().numpy().tolist() == x.values().tolist()
    assert mixed.view(12, 2, -1).sum(0).view(4, -1).shape == (4, 1)
    assert torch.autograd.grad(mixed.sum(), x)[0].eq(1).all()


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, starts: x.view(-1, 4)[starts],
        lambda x, starts: x.values().index_select(0, starts + 1),
        lambda x, starts: x.view(-1, 4)[(x.argmax(2) * 0 + starts[:, None]).view(-1)],
        lambda x, starts: x.view(-1, 4)[torch.zeros_like(starts).add_(starts)],
    ],
)
def test_a_flat_index_from_the_ragged_size_raises_unless_the_lengths_are_equal(pick):
    x = jagged(sequences(4, lengths=(5, 2, 3)))
    with pytest.raises(RuntimeError, match=r"as in arange\(batch\) \* j"):
        pick(x, torch.arange(3) * x.size(1))
    x = jagged(sequences(4, lengths=(3, 3, 3)))
    assert pick(x, torch.arange(3) * x.size(1)).size(1) == 4


BRANCHES = [
    lambda j, k: j == 4,
    lambda j, k: j != 4,
    lambda j, k: j != k,
    lambda j, k: bool(j % 4),
    lambda j, k: j in {4, 8},
    lambda j, k: j in (4, 8),
    lambda j, k: (j / 4).is_integer(),
]


@pytest.mark.parametrize("branch", BRANCHES)
def test_a_branch_is_right_or_points_to_batched(branch):
    def sizes(*lengths):
        return (jagged(sequences(lengths=own)).size(1) for own in (lengths, (4, 4)))

    assert branch(*sizes(4, 4)) == branch(4, 4)
    assert branch(*sizes(3, 3)) == branch(3, 4)
    with pytest.raises((RuntimeError, TypeError), match="batched"):
        branch(*sizes(4, 3))


def test_a_ragged_size_is_no_key():
    with pytest.raises(TypeError, match="has no hash"):
        {4: 2}.get(jagged(sequences(lengths=(4, 4))).size(1))


def test_torch_still_checks_shapes():
    x = jagged(sequences(2, lengths=(1, 3)))
    assert torch.broadcast_shapes(x.shape, (2,)) == x.shape
    check(
        lambda x: torch.distributions.Normal(x, x.exp()).log_prob(x * 2),
        sequences(2, lengths=(1, 3)),
    )
