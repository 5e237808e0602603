"""Construction, and the Python class."""

import math

import pytest
import torch
from oracle import LAYOUTS, jagged, offsets_of, sequences
from torch.nested import nested_tensor_from_jagged

import torch_jagged
from torch_jagged import JaggedTensor

JAGGED = {"layout": torch.jagged}
PADDED = torch.arange(24.0).view(3, 4, 2)
VALUES = PADDED.flatten(0, 1)
OFFSETS = torch.tensor([0, 3, 3, 12])

CONSTRUCTORS = {
    "list": (lambda: torch.nested.nested_tensor([[1, 2], [3]], **JAGGED), [[1, 2], [3]]),
    "ragged last": (
        lambda: torch.nested.as_nested_tensor([VALUES.T, VALUES.T[:, :3]], **JAGGED),
        [VALUES.T, VALUES.T[:, :3]],
    ),
    "dense": (lambda: torch.nested.as_nested_tensor(PADDED, **JAGGED), PADDED),
    "offsets": (lambda: nested_tensor_from_jagged(VALUES, OFFSETS), VALUES.split([3, 0, 9])),
    "int32": (lambda: nested_tensor_from_jagged(VALUES, OFFSETS.int()), VALUES.split([3, 0, 9])),
    "strided": (lambda: nested_tensor_from_jagged(VALUES, torch.arange(13)[::4]), PADDED),
    "lengths": (
        lambda: nested_tensor_from_jagged(VALUES, lengths=OFFSETS.diff()),
        VALUES.split([3, 0, 9]),
    ),
    "inner rows": (
        lambda: nested_tensor_from_jagged(VALUES, torch.tensor([2, 4, 9])),
        [VALUES[2:4], VALUES[4:9]],
    ),
    "holes": (
        lambda: nested_tensor_from_jagged(VALUES, OFFSETS, torch.tensor([1, 0, 2])),
        [VALUES[:1], VALUES[:0], VALUES[3:5]],
    ),
    "narrow": (
        lambda: torch.nested.narrow(
            PADDED, 1, torch.tensor([1, 0, 2]), torch.tensor([3, 4, 1]), **JAGGED
        ),
        [PADDED[0, 1:], PADDED[1], PADDED[2, 2:3]],
    ),
    "masked": (lambda: torch.nested.masked_select(VALUES[:2], VALUES[:2] > 0), [[1.0], [2.0, 3.0]]),
    "empty batch": (lambda: nested_tensor_from_jagged(VALUES[:0], OFFSETS[:1]), []),
}


@pytest.mark.parametrize("name", CONSTRUCTORS)
def test_constructors(name):
    make, want = CONSTRUCTORS[name]
    x = make()
    assert type(x) is JaggedTensor
    assert x.is_nested
    assert x.layout == torch.jagged
    assert x.tolist() == [torch.as_tensor(sequence).tolist() for sequence in want]
    assert x.numel() == sum(torch.as_tensor(sequence).numel() for sequence in want)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            {"offsets": [0, 6, 3, 12]},
            r"not decrease, but offsets\[2\] = 3 follows offsets\[1\] = 6",
        ),
        ({"offsets": [-1, 12]}, r"not be negative, but offsets\[0\] = -1"),
        ({"offsets": [0, 13]}, r"not exceed the 12 rows of the values, but offsets\[1\] = 13"),
        ({"offsets": [0.0, 12.0]}, "int64 or int32, but got Float"),
        ({"offsets": [[0, 12]]}, "must have 1 dim"),
        ({"offsets": torch.zeros(0, dtype=torch.long)}, "got none"),
        ({"offsets": OFFSETS.to("meta")}, "on the device of the values"),
        ({"lengths": [1, 0, -1]}, r"lengths\[2\] = -1"),
        ({"lengths": [4, 0, 1]}, "overlap"),
        ({"lengths": [1, 0, 2**63 - 1]}, "past the values"),
        ({"lengths": [1, 0]}, "2 lengths and 4 offsets"),
        ({"max_seqlen": 8}, "it is 8 and sequence 2 has length 9"),
        ({"min_seqlen": 1}, "it is 1 and sequence 1 has length 0"),
        ({"jagged_dim": 3}, "from 1 to 2"),
    ],
)
def test_bad_construction(arguments, message):
    given = {k: torch.tensor(v) if isinstance(v, list) else v for k, v in arguments.items()}
    with pytest.raises(RuntimeError, match=f"nested_tensor_from_jagged: .*{message}"):
        nested_tensor_from_jagged(VALUES, **{"offsets": OFFSETS} | given)


def test_bad_windows_and_lists():
    with pytest.raises(RuntimeError, match="sequence 1 starts at 2 with length 3"):
        torch.nested.narrow(PADDED, 1, torch.tensor([0, 2, 0]), 3, **JAGGED)
    with pytest.raises(RuntimeError, match="sequence 1"):
        torch.nested.nested_tensor([torch.ones(2, 3, 4), torch.ones(3, 4)], **JAGGED)
    with pytest.raises(RuntimeError, match="sequence 1 has Long"):
        torch.nested.nested_tensor([torch.ones(2), torch.arange(2)], **JAGGED)


def test_offsets_cannot_be_changed_afterwards():
    offsets = OFFSETS.clone()
    x = nested_tensor_from_jagged(VALUES, offsets)
    offsets[1] = 99
    x.offsets()[1] = 99
    assert [len(sequence) for sequence in x] == [3, 0, 9]


def test_different_lengths_name_the_sequence():
    with pytest.raises(
        RuntimeError, match=r"add: .*sequence 1 has 2 rows in one and 3 in the other"
    ):
        jagged(sequences(lengths=(1, 2, 3))) + jagged(sequences(lengths=(1, 3, 2)))


def test_stock_and_native_tensors_meet():
    parts = sequences(2)
    torch_jagged.disable()
    stock = torch.nested.nested_tensor(parts, requires_grad=True, **JAGGED)
    torch_jagged.enable()
    native = jagged(parts)
    assert type(stock.sin()) is type(stock)
    (stock * native + torch.cat([native, stock], 2)[..., 2:]).sum().backward()
    torch.testing.assert_close(stock.grad.values(), native.values() + 1)


def test_repr_shows_shape_lengths_and_values():
    text = repr(nested_tensor_from_jagged(VALUES, OFFSETS).requires_grad_())
    for fact in ("shape=(3, j", "lengths=[3, 0, 9]", "[2., 3.]", "requires_grad=True"):
        assert fact in text
    assert len(repr(jagged(sequences(300, lengths=range(300))))) < 2000
    assert "meta" in repr(jagged(sequences(2)).to("meta").softmax(1))


def test_an_op_without_a_rule_is_named():
    with pytest.raises(NotImplementedError, match="aten::put_"):
        jagged(sequences(2)).put_(torch.tensor([0]), torch.ones(1))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_comparisons_see_real_elements(layout):
    parts = sequences(3)
    x, y = jagged(parts, layout), jagged(parts)
    assert torch.equal(x, y)
    assert torch.allclose(x, y + 1e-12)
    assert not torch.equal(x, y[:, 1:])
    torch.testing.assert_close(x, y)
    torch.testing.assert_close(x @ x.mT.flip(2), (y.flip(1) @ y.mT).mT)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(x, y + 1)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_padding(layout):
    parts = sequences(2)
    x = jagged(parts, layout)
    want = torch.nn.utils.rnn.pad_sequence(parts, batch_first=True, padding_value=-1)
    assert torch.equal(x.to_padded_tensor(-1), want)
    wide = torch.nested.to_padded_tensor(x.mT, -1, (5, 3, 9))
    assert torch.equal(wide, torch.nn.functional.pad(want.mT, (0, 2, 0, 1, 0, 1), value=-1))
    torch.testing.assert_close(
        (x @ x.mT).to_padded_tensor(0), x.to_padded_tensor(0) @ x.mT.to_padded_tensor(0)
    )
    with pytest.raises(RuntimeError, match="it is 6 and sequence 1 has length 7"):
        x.to_padded_tensor(0, (4, 6, 2))


def test_ragged_size_comparisons():
    j = jagged(sequences(lengths=(2, 5))).size(1)
    assert (j > 1, j >= 2, j > 5, j <= 5, j - 1 < j, j == 3) == (
        True,
        True,
        False,
        True,
        True,
        False,
    )
    assert j == jagged(sequences(3, lengths=(2, 5))).size(1)
    assert jagged(sequences(lengths=(4, 4))).size(1) == 4
    with pytest.raises(RuntimeError, match="no one answer"):
        assert j > 3


@pytest.mark.parametrize("use", [int, float, range, math.sqrt, lambda j: int(j**0.5)])
def test_ragged_size_is_never_a_plain_number(use):
    with pytest.raises((RuntimeError, TypeError), match=r"write x\.offsets"):
        use(jagged(sequences()).size(1))


def test_a_dense_tensor_cannot_hold_the_lengths():
    with pytest.raises(RuntimeError, match="a value for each sequence"):
        torch.ones(1, 2).fill_(jagged(sequences()).size(1))


def test_division_by_the_size_waits_for_a_batch():
    j = nested_tensor_from_jagged(VALUES, offsets_of([4, 8])).size(1)
    assert (torch.ones(2, 3, dtype=torch.half) / j).dtype == torch.half
    assert (torch.ones(1, 3) / j + torch.zeros(2, 1)).tolist() == [[1 / 4] * 3, [1 / 8] * 3]
