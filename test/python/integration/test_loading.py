"""collate and TokenBudgetSampler."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from torch_jagged import JaggedTensor, TokenBudgetSampler, collate


@dataclass(frozen=True)
class Session:
    clicks: Any
    extra: Any
    seen: Any = field(init=False, default=1)


class Pair(NamedTuple):
    text: Any
    label: Any


def sample(n):
    return {
        "tokens": list(range(n)),
        "image": torch.full((2, 2), n),
        "session": Session(np.ones((n, 3)), [torch.arange(n), 0.5]),
        "pair": Pair([[0.5, 1]] * n, np.int64(n)),
        "name": np.str_("x" * n),
        "words": ["w"] * n,
        "nothing": None,
    }


def test_the_structure_is_kept():
    batch = collate([sample(n) for n in (0, 2, 1)], dense="image")
    assert batch["tokens"].tolist() == [[], [0, 1], [0]]
    assert batch["tokens"].dtype == torch.int64
    assert (batch["image"].is_nested, batch["image"].shape) == (False, (3, 2, 2))
    assert batch["session"].clicks.sum(1).tolist() == [[0] * 3, [2] * 3, [1] * 3]
    assert batch["session"].extra[0].tolist() == [[], [0, 1], [0]]
    assert batch["session"].extra[1].tolist() == [0.5] * 3
    assert batch["session"].seen.tolist() == [1] * 3
    assert batch["pair"].text.tolist() == [[], [[0.5, 1]] * 2, [[0.5, 1]]]
    assert batch["pair"].label.tolist() == [0, 2, 1]
    assert batch["name"] == ["", "xx", "x"]
    assert batch["words"] == [[], ["w", "w"], ["w"]]
    assert batch["nothing"] == [None] * 3


@pytest.mark.parametrize("count", [1, 3])
def test_equal_lengths_change_nothing(count):
    batch = collate([sample(2)] * count, jagged=["tokens", "session", "pair.text"])
    jagged = (
        batch["tokens"],
        batch["session"].clicks,
        batch["session"].extra[0],
        batch["pair"].text,
    )
    assert all(isinstance(x, JaggedTensor) for x in jagged)
    assert not batch["image"].is_nested
    assert collate([sample(2)] * count)["image"].is_nested
    assert not collate([sample(2)] * count, jagged=())["tokens"].is_nested


def test_bare_sequences_and_positions():
    assert collate([torch.ones(2), torch.ones(1)]).tolist() == [[1, 1], [1]]
    assert collate([[1, 2], [3]]).tolist() == [[1, 2], [3]]
    tokens, target = collate([([1], [5, 6]), ([2, 3], [7, 8])], jagged=0)
    assert (tokens.tolist(), target.shape) == ([[1], [2, 3]], (2, 2))
    frames = collate([{"f": [torch.ones(3)] * n} for n in (2, 0)], jagged="f")["f"]
    assert frames.sum(1).tolist() == [[2] * 3, [0] * 3]


def test_a_named_tuple_of_records_stays_a_record():
    batch = collate([{"views": (torch.ones(n), torch.ones(1))} for n in (2, 3)], jagged="views")
    assert [view.sum(1).tolist() for view in batch["views"]] == [[2, 3], [1, 1]]


def batches_of(items):
    """Fields with equal lengths, with unequal ones, and with an empty one first."""
    for lengths in ((2, 2), (1, 1), (2,), (2, 1), (0, 2)):
        column = [items[:n] for n in lengths]
        yield column, collate([{"x": value} for value in column])["x"]


@pytest.mark.parametrize(
    ("items", "dtype"),
    [
        ([(0, 1), (1, 2)], torch.int64),
        ([Pair(0, 1), Pair(1, 2)], torch.int64),
        ([[(0.5, 1)], [(1, 2)]], torch.float32),
        (list(np.array([True, False])), torch.bool),
        (list(np.array([1, 2], np.int32)), torch.int32),
        ([tuple(row) for row in np.eye(2, dtype=bool)], torch.bool),
    ],
    ids=repr,
)
def test_lists_of_numbers_are_jagged_at_any_lengths(items, dtype):
    for column, batch in batches_of(items):
        assert isinstance(batch, JaggedTensor)
        assert batch.dtype == dtype
        assert batch.tolist() == [np.array(value).tolist() for value in column]


@pytest.mark.parametrize(
    "items",
    [
        ["a", None],
        [None, "a"],
        [["a", "b"], ["c"]],
        [("Oslo", 1), ("is", 0)],
        [["Oslo", 1], ["is", None]],
        [{"start": 0}, {"start": 4}],
        [object(), object()],
    ],
)
def test_other_lists_are_kept_at_any_lengths(items):
    for column, batch in batches_of(items):
        assert batch == column


@pytest.mark.parametrize(
    "column",
    [
        [[1, 2], [None, 3]],
        [[1, 2], [3, None, 4]],
        [[None, 1], [None, 3]],
        [[(1, 2)], [(3, None)]],
        [[(1, 2)], [None]],
        [[1], None],
        [torch.ones(1), None],
        [1, None],
        [np.ones(2), np.ma.array([1.0, 2.0], mask=[0, 1])],
        [[1.0], [np.ma.masked]],
    ],
)
def test_missing_numbers_raise_in_any_order(column):
    for values in (column, column[::-1]):
        with pytest.raises(ValueError, match=r"field 'x': expected no missing values, but sample"):
            collate([{"x": value} for value in values])


def test_lists_of_unlike_items_are_records():
    tokens, labels = collate([[[], 0], [[1, 2], 1]])
    assert (tokens.tolist(), labels.tolist()) == ([[], [1, 2]], [0, 1])
    tokens, words = collate([[[], []], [[7], ["a"]]])
    assert (tokens.tolist(), words) == ([[], [7]], [[], ["a"]])
    left, right = collate([[{"x": torch.ones(n)}, {"x": torch.ones(1)}] for n in (2, 3)])
    assert (left["x"].sum(1).tolist(), right["x"].sum(1).tolist()) == ([2, 3], [1, 1])


def as_lists(batch):
    if isinstance(batch, dict):
        return {key: as_lists(value) for key, value in batch.items()}
    return batch.tolist() if isinstance(batch, torch.Tensor) else list(map(as_lists, batch))


@pytest.mark.parametrize("lengths", [(2, 2), (1, 2)])
def test_lists_that_the_last_release_read_as_records(lengths):
    def fields(make):
        return as_lists(collate([make([7] * n) for n in lengths]))

    tokens = [[7] * n for n in lengths]
    assert fields(lambda t: {"views": [{"ids": t}] * 2}) == {"views": [{"ids": tokens}] * 2}
    assert fields(lambda t: [torch.tensor(0.5), torch.tensor(3)]) == [[0.5] * 2, [3] * 2]
    assert fields(lambda t: [t, (4, 5)]) == [tokens, [[4, 4], [5, 5]]]
    assert fields(lambda t: [(t, 0), (t, 1)]) == [[tokens, [0, 0]], [tokens, [1, 1]]]
    assert collate([[["a"] * n, ["b"]] for n in lengths])[1] == [["b"], ["b"]]


def test_a_key_with_a_dot_opens_no_list():
    assert collate([{"t": [1, 2], "t.x": [3]}] * 2, dense="t.x")["t"].tolist() == [[1, 2]] * 2


def test_a_strided_nested_tensor_holds_samples():
    assert collate(torch.nested.nested_tensor([[1, 2], [3]])).tolist() == [[1, 2], [3]]


def test_a_subclass_of_the_sampler_keeps_its_own_state():
    class Own(TokenBudgetSampler):
        def set_epoch(self, epoch):
            self.sampler = range(epoch + 1)
            super().set_epoch(epoch)

    assert Own([1, 2], 3).sampler == range(1)


def test_a_name_inside_a_list_makes_it_a_record():
    source, target = collate([{"p": [[1], [2, 3]]}, {"p": [[4, 5], [6, 7]]}], dense="p.1")["p"]
    assert (source.tolist(), target.shape) == ([[1], [4, 5]], (2, 2))


@pytest.mark.parametrize("empty", [[], np.array([]), torch.tensor([])], ids=repr)
@pytest.mark.parametrize("full", [np.array([1, 2]), torch.ones(2, 3).half()], ids=repr)
def test_an_empty_sequence_takes_after_the_others(empty, full):
    batch = collate([empty, full, empty])
    assert batch.tolist() == [[], full.tolist(), []]
    assert batch.dtype == collate([full]).dtype


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "at least one sample"),
        ([sample(1)], {"jagged": "tokens", "dense": "image"}, "got both"),
        ([sample(1)], {"dense": "imag"}, r"names among \['tokens', 'image'.*got \['imag'\]"),
        (
            [sample(1), sample(2)],
            {"dense": "tokens"},
            r"'tokens': .* \(1,\), but sample 1 has \(2,\)",
        ),
        ([sample(1)], {"jagged": "pair.label"}, "'pair.label': a jagged field needs sequences"),
        ([{"a": 1}, {"b": 1}], {}, r"the fields \['a'\], but sample 1 has \['b'\]"),
        ([torch.ones(1, 2, 3), torch.ones(2, 3)], {}, r"item 1 has \(2, 3\)"),
        ([torch.ones(1), torch.ones(1).long()], {}, "item 1 is torch.int64"),
        ([{"a": [[1]]}, {"a": [[1, [2]]]}], {"jagged": "a"}, "field 'a': .*number"),
        ([1, [2]], {}, r"a number in each sample, but sample 1 has \[2\]"),
        ([[1], ["a"]], {}, "rows of numbers"),
        ([{"a": [{"b": 1}]}], {"jagged": "a"}, "field 'a': expected rows of numbers"),
        ([{"a": [1]}, {"a": None}], {}, "field 'a': .* sample 1"),
    ],
)
def test_bad_samples(samples, options, message):
    with pytest.raises(ValueError, match=f"^collate.*{message}"):
        collate(samples, **options)


@pytest.mark.parametrize("context", ["fork", "spawn"])
def test_workers(context):
    lengths = [3, 1, 4, 1, 5, 0, 2, 6]
    loader = DataLoader(
        [{"tokens": torch.full((n,), i), "id": i} for i, n in enumerate(lengths)],
        batch_sampler=TokenBudgetSampler(lengths, 7),
        collate_fn=partial(collate, jagged="tokens"),
        num_workers=2,
        multiprocessing_context=context,
    )
    rows = {}
    for batch in loader:
        rows |= zip(batch["id"].tolist(), batch["tokens"].tolist(), strict=True)
    assert rows == {i: [i] * n for i, n in enumerate(lengths)}


@pytest.mark.devices(cpu=False)
@pytest.mark.parametrize("workers", [0, 1])
def test_pinning(workers, device):
    with torch.device("cpu"):
        samples = [{"tokens": [1, 2]}, {"tokens": [3]}]
        (batch,) = DataLoader(samples, 2, collate_fn=collate, pin_memory=True, num_workers=workers)
    assert batch["tokens"].is_pinned()
    assert batch["tokens"].to(device, non_blocking=True).sum(1).tolist() == [3, 3]


@given(
    st.lists(st.integers(0, 20), max_size=60), st.integers(20, 70), st.integers(1, 5), st.booleans()
)
def test_ranks_share_full_batches_evenly(lengths, budget, ranks, shuffle):
    samplers = [
        TokenBudgetSampler(lengths, budget, shuffle=shuffle, rank=rank, world_size=ranks)
        for rank in range(ranks)
    ]
    batches = [batch for sampler in samplers for batch in sampler]
    assert {len(sampler) for sampler in samplers} == {len(batches) // ranks}
    assert all(batch and sum(lengths[i] for i in batch) <= budget for batch in batches)
    indices = [i for batch in batches for i in batch]
    assert set(indices) == set(range(len(lengths)))
    assert len(indices) == len(lengths) or len(indices) == len(batches) < len(lengths) + ranks
    assert len(batches) <= sum(lengths) / (budget - 19) + ranks


@given(st.lists(st.integers(0, 20), max_size=40), st.integers(20, 45), st.integers(1, 3))
def test_every_epoch_has_as_many_batches(lengths, budget, ranks):
    samplers = [TokenBudgetSampler(lengths, budget, rank=r, world_size=ranks) for r in range(ranks)]
    count = len(samplers[0])
    for epoch in range(6):
        for sampler in samplers:
            sampler.set_epoch(epoch)
        assert {len(list(sampler)) for sampler in samplers} == {len(samplers[0])} == {count}
        batches = [batch for sampler in samplers for batch in sampler]
        assert all(batch and sum(lengths[i] for i in batch) <= budget for batch in batches)
        indices = [i for batch in batches for i in batch]
        assert set(indices) == set(range(len(lengths)))
        assert len(indices) == max(len(lengths), count * ranks)


def test_a_lucky_first_epoch_still_reshuffles():
    lengths = [1, 9, 2, 8, 3, 7, 4, 6]
    samplers = (TokenBudgetSampler(lengths, 10, seed=seed) for seed in range(2000))
    sampler = next(sampler for sampler in samplers if len(sampler) == 4)
    orders = set()
    for epoch in range(8):
        sampler.set_epoch(epoch)
        assert [sum(lengths[i] for i in batch) for batch in sampler] == [10] * 4
        orders.add(str(list(sampler)))
    assert len(orders) > 4


def test_epochs():
    sampler = TokenBudgetSampler(torch.arange(50), 100, seed=3)
    first = list(sampler)
    assert list(sampler) == first
    sampler.set_epoch(1)
    assert list(sampler) != first
    sampler.set_epoch(0)
    assert list(sampler) == first
    assert list(TokenBudgetSampler([2, 2, 1, 3, 1], 4, shuffle=False)) == [[0, 1], [2, 3], [4]]


def test_bad_budgets():
    with pytest.raises(ValueError, match=r"max_tokens, 4, but lengths\[1\] = 5"):
        TokenBudgetSampler([1, 5], 4)
    with pytest.raises(ValueError, match="rank must be from 0 to 1, got 2"):
        TokenBudgetSampler([1], 4, rank=2, world_size=2)
