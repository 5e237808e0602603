"""To and from lengths, padding, cu_seqlens, batch indices and PackedSequence."""

import pytest
import torch
from oracle import LAYOUTS, LENGTHS, check, jagged, sequences
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence, unpack_sequence

import torch_jagged as tj

ROUND_TRIPS = {
    "lengths": lambda x: tj.from_lengths(*tj.to_lengths(x)),
    "cu_seqlens": lambda x: tj.from_cu_seqlens(*tj.to_cu_seqlens(x)[:2]),
    "batch index": lambda x: tj.from_batch_index(*tj.to_batch_index(x), len(x)),
    "padded": lambda x: tj.from_padded(*tj.to_padded(x, float("nan"))),
    "left padded": lambda x: tj.from_padded(*tj.to_padded(x, float("nan"), side="left", width=9)),
    "packed": lambda x: tj.from_packed_sequence(tj.to_packed_sequence(x)),
}


@pytest.mark.devices
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("lengths", [LENGTHS, (4,), (2, 2), (0, 3, 0, 1, 0), (0, 0)], ids=str)
@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_round_trips_are_differentiable(name, lengths, layout):
    parts = sequences(3, lengths=lengths)
    if name == "packed" and 0 in lengths:
        with pytest.raises(RuntimeError, match="no sequence may be empty, but sequence 0 is"):
            ROUND_TRIPS[name](jagged(parts))
        return
    expected = lambda parts: [part.sin() for part in parts]  # noqa: E731
    check(lambda x: ROUND_TRIPS[name](x).sin(), parts, layout=layout, expected=expected, order=2)


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_no_enable_is_needed_and_stock_tensors_are_read(name):
    tj.disable()
    parts = sequences(2)
    result = ROUND_TRIPS[name](jagged(parts))
    assert isinstance(result, tj.JaggedTensor)
    torch.testing.assert_close(list(result.unbind()), parts)


@pytest.mark.parametrize("name", ROUND_TRIPS)
def test_an_empty_batch(name):
    assert ROUND_TRIPS[name](tj.from_lengths(torch.ones(0, 2), [])).shape[::2] == (0, 2)


@pytest.mark.parametrize("name", ["lengths", "cu_seqlens", "batch index"])
def test_values_are_shared(name):
    x = jagged(sequences(2))
    assert ROUND_TRIPS[name](x).data_ptr() == x.data_ptr()


def test_the_forms_themselves():
    x = tj.from_lengths(torch.tensor([5, 6, 2**60 + 1]), torch.tensor([2, 0, 1], dtype=torch.uint8))
    assert tj.to_lengths(x)[1].tolist() == [2, 0, 1]
    assert tj.to_batch_index(x)[1].tolist() == [0, 0, 2]
    _, cu_seqlens, longest = tj.to_cu_seqlens(x)
    assert (cu_seqlens.dtype, cu_seqlens.tolist(), longest) == (torch.int32, [0, 2, 2, 3], 2)
    padded, mask = tj.to_padded(x, 2**60 + 3, side="left")
    assert padded.tolist() == [[5, 6], [2**60 + 3] * 2, [2**60 + 3, 2**60 + 1]]
    assert mask.tolist() == [[True, True], [False, False], [False, True]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_padding_on_one_side_is_viewed(side, dtype):
    parts = sequences(2)
    padded = pad_sequence(parts, True, padding_side=side)
    x = tj.from_padded(padded, padded[..., 0].ne(0).to(dtype))
    torch.testing.assert_close(list(x.unbind()), parts)
    assert x.data_ptr() == padded.data_ptr()


def test_any_other_mask_is_copied():
    padded, mask = torch.randn(3, 4, 2), torch.tensor([[1, 0, 1, 1], [0, 0, 0, 0], [0, 1, 1, 0]])
    for source, keep in ((padded, mask), (padded.mT.contiguous().mT, mask.sort().values)):
        want = [rows[flags == 1] for rows, flags in zip(source, keep, strict=True)]
        torch.testing.assert_close(list(tj.from_padded(source, keep).unbind()), want)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_packed_sequences_are_those_of_torch(is_sorted):
    parts = sequences(3, lengths=(7, 4, 4, 1) if is_sorted else LENGTHS)
    theirs = pack_sequence(parts, enforce_sorted=is_sorted)
    torch.testing.assert_close(list(tj.from_packed_sequence(theirs).unbind()), parts)
    torch.testing.assert_close(unpack_sequence(tj.to_packed_sequence(jagged(parts))), parts)
    gru = torch.nn.GRU(3, 2).double()
    torch.testing.assert_close(gru(tj.to_packed_sequence(jagged(parts)))[1], gru(theirs)[1])


def test_compiled_code_can_build_and_take_apart():
    def pool(values, lengths):
        return tj.to_lengths(tj.from_lengths(values, lengths).softmax(1))

    arguments = torch.randn(17, 2), torch.tensor(LENGTHS)
    compiled = torch.compile(pool, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(compiled(*arguments), pool(*arguments))
    with pytest.raises(ValueError, match=r"expected shape \(batch, j, ...\)"):
        torch.compile(lambda x: tj.to_lengths(x.mT), backend="eager")(jagged(sequences(2)))


@pytest.mark.parametrize(
    ("rows", "dtype", "want"),
    [
        ([[], [1, 2]], None, torch.int64),
        ([[[0.5, 1]], []], torch.float64, torch.float64),
        ([[1], [], [0.5]], torch.float32, torch.float32),
    ],
)
def test_nested_tensor_from_lists(rows, dtype, want):
    x = torch.nested.nested_tensor(rows, layout=torch.jagged, dtype=dtype)
    assert (x.tolist(), x.dtype) == (rows, want)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("lengths", [LENGTHS, (2, 2), (0, 3)], ids=str)
def test_a_strided_nested_tensor_becomes_jagged(lengths):
    parts = [part.requires_grad_() for part in sequences(2, lengths=lengths)]
    strided = torch.nested.as_nested_tensor(parts)
    x = torch.nested.as_nested_tensor(strided, torch.float32, layout=torch.jagged)
    assert isinstance(x, tj.JaggedTensor)
    torch.testing.assert_close(list(x.unbind()), [part.float() for part in parts])
    x.square().sum().backward()
    torch.testing.assert_close([p.grad.float() for p in parts], [2 * p.float() for p in parts])
    assert torch.nested.as_nested_tensor(strided, layout=torch.strided) is strided


ROWS = torch.ones(5, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tj.from_lengths(ROWS, [2, 2]), "from_lengths: .* the 5 rows of the values, got 4"),
        (lambda: tj.from_lengths(ROWS, [6, -1]), r"from_lengths: .* lengths\[1\] = -1"),
        (lambda: tj.from_lengths(ROWS, [2.5, 2.5]), "vector of integers, got torch.float32"),
        (lambda: tj.from_lengths([1, 2], [2]), "values must be a tensor .* got list"),
        (lambda: tj.from_cu_seqlens(ROWS, [1, 5]), "from_cu_seqlens: offsets must begin at 0"),
        (lambda: tj.from_cu_seqlens(ROWS, [0, 4]), "from_cu_seqlens: offsets must end at the 5"),
        (
            lambda: tj.from_batch_index(ROWS, torch.tensor([0, 1, 0, 1, 1])),
            r"index\[2\] = 0 follows 1",
        ),
        (lambda: tj.from_batch_index(ROWS, torch.full((5,), -1)), r"index\[0\] = -1"),
        (lambda: tj.from_batch_index(ROWS, torch.arange(4)), "an index for each row"),
        (lambda: tj.from_batch_index(ROWS, torch.arange(5), 4), "at least 5, got 4"),
        (lambda: tj.from_padded(ROWS, torch.ones(5, 3)), r"got shapes \(5, 2\) and \(5, 3\)"),
        (lambda: tj.from_padded(ROWS, ROWS * -1e9), "only 0 and 1"),
        (lambda: tj.from_packed_sequence(PackedSequence(ROWS, torch.tensor([2, 3]))), "never rise"),
        (lambda: tj.to_padded(jagged(sequences(2)), width=6), "longest sequence, 7, got 6"),
        (lambda: tj.to_padded(jagged(sequences(2)), side="top"), "got 'top'"),
        (lambda: tj.to_lengths(ROWS), "to_lengths: expected a jagged tensor, got a tensor of"),
        (lambda: tj.to_lengths(jagged(sequences(2)).mT), r"expected shape \(batch, j, ...\)"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()
