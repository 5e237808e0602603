"""Writes through slices of the ragged dim, which are copies."""

import contextlib
import gc

import pytest
import torch
from oracle import LAYOUTS, check, jagged, sequences
from torch.multiprocessing.reductions import StorageWeakRef

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


def through_two_slices(x):
    outer = x[:, 1:]
    outer.mT[:, :2, ::2].mul_(3)
    outer += 1
    return x, outer


def through_a_slice_that_is_gone(x):
    inner = x[:, 1:][:, :-1]
    inner -= 2
    return x


def through_two_ragged_dims(x):
    pairs = x @ x.mT
    pairs[:, -1].mul_(2)
    return pairs


WRITES = {
    "two slices": through_two_slices,
    "a slice that is gone": through_a_slice_that_is_gone,
    "two ragged dims": through_two_ragged_dims,
    "unfold": lambda x: (x.unfold(2, 1, 2).zero_(), x)[1],
    "ragged unfold": lambda x: (x.unfold(1, 1, 2).mul_(2), x)[1],
    "narrow": lambda x: (x.narrow(1, 1, 1).mul_(2), x)[1],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_source(name, layout, mode):
    with mode():
        order = int(torch.is_grad_enabled())
        check(lambda x: WRITES[name](x * 1), sequences(4), layout=layout, order=order)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", [lambda x: x.add_(1), lambda x: x.data.add_(1)])
def test_a_write_to_a_stale_slice_raises_and_changes_nothing(change, mode):
    with mode():
        x = jagged(sequences(4))
        stale = x[:, 1:]
        change(x)
        before = x.clone()
        with pytest.raises(RuntimeError, match="has changed since"):
            stale += 1
        assert torch.equal(x, before)


def test_slices_that_do_not_overlap_take_writes_in_any_order():
    def write(x):
        x = x.clone()
        head, tail = x[:, :1], x[:, 1:]
        head += 1
        tail[..., 0] = float("nan")
        tail *= 2
        return x

    check(write, sequences(4), order=0)


@pytest.mark.parametrize(
    "view", [lambda x: x.unfold(1, 2, 1), lambda x: (x @ x.mT).diagonal(0, 1, 2)[:, 1:]]
)
def test_a_write_that_cannot_reach_its_source_raises(view):
    with pytest.raises(RuntimeError, match="would not reach"):
        view(jagged(sequences(4))).zero_()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_slicing_in_a_loop_frees_the_earlier_slices(mode):
    with mode():
        root = x = jagged(sequences(2, lengths=(30, 40)))
        storages = []
        for _ in range(20):
            x = x[:, 1:]
            storages.append(StorageWeakRef(x.untyped_storage()))
        gc.collect()
        assert [storage.expired() for storage in storages] == [True] * 19 + [False]
        x.zero_()
        assert (root == 0).sum((1, 2)).tolist() == [20, 40]


@pytest.mark.parametrize(
    ("statement", "error", "message"),
    [
        ("table[j].zero_()", RuntimeError, "it is a copy"),
        ("table[j, 0] = 0", (TypeError, RuntimeError), "batched"),
        ("table[j + 5]", IndexError, "index 10 of sequence 1 is out of bounds"),
        ("table[:3, j].zero_()", IndexError, "unclear whether a dim of size 3 is the batch"),
        ("table[:3].select(1, j).zero_()", IndexError, "unclear whether a dim of size 3"),
        ("x.select(0, j % 3).zero_()", IndexError, "batch dim must be one number"),
        ("x[:, j] = 0", IndexError, "out of bounds"),
        ("x[:, j / 2] = 0", TypeError, "must be an integer"),
        ("x[j % 3] = 0", IndexError, "batch dim must be one number"),
    ],
)
def test_a_bad_ragged_position_changes_nothing(statement, error, message):
    x, table = jagged([torch.ones(n, 6) for n in (3, 5, 2)]), torch.ones(9, 6)
    with pytest.raises(error, match=message):
        exec(statement, {"x": x, "table": table, "j": x.size(1)})
    assert x.eq(1).all()
    assert table.eq(1).all()
