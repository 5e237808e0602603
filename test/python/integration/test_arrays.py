"""To and from NumPy and Arrow."""

import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import torch
from oracle import LAYOUTS, jagged, sequences

import torch_jagged as tj

ROWS = [[1, 2, 3], [], [4], [5, 6]]
POINTS = [[[1.0, 2.0]], [], [[3.0, 4.0], [5.0, 6.0]], [[7.0, 8.0]]]


def test_numpy_shares_memory():
    values = np.arange(12.0).reshape(6, 2)
    x = tj.from_numpy(values, np.array([0, 1, 6], np.uint32))
    x += 1
    assert values[0].tolist() == [1, 2]
    back, offsets = tj.to_numpy(x.requires_grad_())
    assert np.shares_memory(back, values)
    assert offsets.tolist() == [0, 1, 6]


@pytest.mark.parametrize(
    "values",
    [
        np.arange(3.0)[::-1],
        np.arange(3, dtype=">i4"),
        np.frombuffer(bytes(range(3)), np.uint8),
        np.ones(3, [("a", "u1"), ("b", "f4")])["b"],
    ],
    ids=["reversed", "big-endian", "read-only", "unaligned"],
)
def test_numpy_memory_that_torch_cannot_use_is_copied(values):
    before = values.tolist()
    x = tj.from_numpy(values, np.array([0, 3]))
    assert x.tolist() == [before]
    x.zero_()
    assert values.tolist() == before


def test_a_list_of_arrays_is_ragged_in_its_first_dim():
    assert tj.from_numpy([np.ones((2, 3)), np.ones((2, 3))]).sum(1).shape == (2, 3)
    assert tj.from_numpy(np.array([np.arange(2), np.arange(1)], object)).tolist() == [[0, 1], [0]]


@pytest.mark.parametrize("empty", [[], (), np.array([])], ids=repr)
@pytest.mark.parametrize(
    "full", [[1, 2], [True], np.ones(2, np.uint8), np.ones((1, 3), np.float32)], ids=repr
)
def test_an_empty_sequence_takes_after_the_others(empty, full):
    x = tj.from_numpy([empty, full, empty])
    assert x.tolist() == [[], np.asarray(full).tolist(), []]
    assert x.dtype == tj.from_numpy([full]).dtype


def test_arrays_of_rows_as_pandas_holds_them():
    assert tj.from_numpy(pa.array(POINTS).to_numpy(zero_copy_only=False)).tolist() == POINTS


def test_lists_share_one_dtype():
    assert tj.from_numpy([[1], [], [0.1]]).tolist() == [[1], [], [0.1]]
    assert tj.from_numpy([[], []]).tolist() == [[], []]


MASKED = np.ma.array([1.0, -999.0], mask=[0, 1])


@pytest.mark.parametrize(
    "arguments",
    [([MASKED],), (MASKED[None],), ([[MASKED]],), ([list(MASKED)],), (MASKED, np.array([0, 2]))],
)
def test_a_mask_is_never_dropped(arguments):
    with pytest.raises(ValueError, match=r"from_numpy: .* has masked ones.*filled\(\)"):
        tj.from_numpy(*arguments)


def test_a_masked_array_with_nothing_masked():
    assert tj.from_numpy([MASKED[:1], np.ma.array([2.0, 3.0])]).tolist() == [[1], [2, 3]]


@pytest.mark.parametrize("call", [np.asarray, lambda x: x.numpy(), lambda x: x.numpy(force=True)])
def test_numpy_names_the_conversions_that_exist(call):
    with pytest.raises(TypeError, match=r"got shape \(2, j\d+\).*to_numpy.*to_padded"):
        call(tj.collate([[1], [2, 3]]))


def encoded(rows, encode):
    column = pa.array(rows)
    return pa.ListArray.from_arrays(column.offsets, encode(column.values), mask=column.is_null())


def cut_up(column):
    rows = column.to_pylist()
    yield column, rows
    yield column[1:3], rows[1:3]
    yield column[2:2], []
    yield pa.chunked_array([column[2:], column[:0], column[:3]]), rows[2:] + rows[:3]
    yield pa.chunked_array([], column.type), []


@pytest.mark.parametrize(
    "column",
    [
        *(pa.array(ROWS, kind(pa.int32())) for kind in (pa.list_, pa.large_list, pa.list_view)),
        *(pa.array(ROWS, pa.list_(kind)) for kind in (pa.uint8(), pa.uint16(), pa.float64())),
        pa.array([[True], [], [False, True], [True] * 9]),
        pa.array([[1, 2], [3, 4], [5, 6], [7, 8]], pa.list_(pa.int64(), 2)),
        pa.array(POINTS),
        pa.array([[], [], [], []]),
        encoded([[7, 7], [], [9], [7]], pc.dictionary_encode),
        encoded([[7, 7], [], [9], [9]], pc.run_end_encode),
        pa.DictionaryArray.from_arrays([3, 0, 1, 3], pa.array(ROWS)),
        pa.array(POINTS, pa.large_list(pa.list_(pa.float32(), 2))),
    ],
    ids=lambda column: str(column.type),
)
def test_arrow_columns(column):
    for piece, rows in cut_up(column):
        x = tj.from_arrow(piece)
        assert x.tolist() == rows
        assert tj.to_arrow(x).to_pylist() == rows


def test_arrow_tensors_keep_their_shape():
    frames = np.arange(18.0).reshape(3, 2, 3)
    column = pa.ListArray.from_arrays(
        [0, 2, 3], pa.FixedShapeTensorArray.from_numpy_ndarray(frames)
    )
    assert tj.from_arrow(column).tolist() == [frames[:2].tolist(), frames[2:].tolist()]


@pytest.mark.parametrize("shape", [(3,), (3, 2), (1, 2, 3)], ids=str)
def test_each_tensor_of_a_column_is_a_sequence(shape):
    tensors = np.random.default_rng(0).random((4, *shape))
    column = pa.FixedShapeTensorArray.from_numpy_ndarray(tensors)
    assert tj.from_arrow(column).tolist() == tensors.tolist()
    assert tj.from_arrow(column[:0]).shape[2:] == shape[1:]
    with_null = column.take([2, None, 0])
    want = [tensors[2].tolist(), [], tensors[0].tolist()]
    assert tj.from_arrow(with_null, null_as_empty=True).tolist() == want


NULLS = [[1, None], None, [], [None, 4]]
NULL_POINTS = [[[1, None], None], None, [], [[3, 4]]]


@pytest.mark.parametrize(
    ("column", "want"),
    [
        *(
            (column, [[1, 9], [], [], [9, 4]])
            for column in (
                pa.array(NULLS),
                pa.array(NULLS, pa.large_list(pa.uint16())),
                pa.array(NULLS, pa.list_view(pa.float32())),
                encoded(NULLS, pc.dictionary_encode),
                encoded(NULLS, lambda items: items.dictionary_encode("encode")),
            )
        ),
        *(
            (pa.array(NULL_POINTS, pa.list_(point)), [[[1, 9], [9, 9]], [], [], [[3, 4]]])
            for point in (pa.list_(pa.int8()), pa.list_(pa.float64(), 2))
        ),
        (pa.array([[1, 2], None, [None, 4]], pa.list_(pa.int64(), 2)), [[1, 2], [], [9, 4]]),
        (
            pa.ListArray.from_arrays(
                [0, 1, 3, 4], [1, 2, 3, 4], mask=pa.array([False, True, False])
            ),
            [[1], [], [4]],
        ),
        (pa.array([[None], None]), [[9], []]),
        (pa.array([None, None]), [[], []]),
    ],
)
def test_nulls_on_request(column, want):
    pieces = [(column, want), (pa.chunked_array([column[1:], column[:1]]), want[1:] + want[:1])]
    for piece, rows in pieces:
        assert tj.from_arrow(piece, null_as_empty=True, fill=9).tolist() == rows


@pytest.mark.parametrize(
    ("kind", "fill"),
    [("int64", 0.5), ("int64", np.nan), ("uint8", -1), ("bool", 2), ("float16", 1e9), ("f4", "0")],
)
def test_the_fill_must_fit_even_where_nothing_is_null(kind, fill):
    column = pa.ListArray.from_arrays([0, 1], np.ones(1, kind))
    with pytest.raises(ValueError, match="from_arrow: fill must be a number that"):
        tj.from_arrow(column, fill=fill)


def test_parquet_with_nulls(tmp_path):
    pq.write_table(pa.table({"x": [[0.5, None], None, [2]]}), tmp_path / "x", row_group_size=2)
    x = tj.from_arrow(pq.read_table(tmp_path / "x")["x"], null_as_empty=True, fill=np.nan)
    assert x.nan_to_num(-1).tolist() == [[0.5, -1], [], [2]]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(), (3,), (2, 3), (0,)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_to_arrow_and_back(layout, shape, dtype):
    parts = sequences(*shape, dtype=dtype)
    column = tj.to_arrow(jagged(parts, layout))
    column.validate(full=True)
    torch.testing.assert_close(list(tj.from_arrow(column).unbind()), parts)


def test_arrow_shares_memory():
    column = pa.array(ROWS)
    x = tj.from_arrow(column[2:])
    assert x.data_ptr() == column.values.buffers()[1].address + 3 * 8
    assert tj.to_arrow(x).values.buffers()[1].address == x.data_ptr()


def test_parquet_and_mapped_files(tmp_path):
    table = pa.table({"tokens": ROWS, "points": POINTS})
    pq.write_table(table, tmp_path / "rows.parquet", row_group_size=3)
    with pa.ipc.new_stream(tmp_path / "rows.arrow", table.schema) as writer:
        writer.write_table(table)
    mapped = pa.ipc.open_stream(pa.memory_map(str(tmp_path / "rows.arrow"))).read_all()
    for read in (pq.read_table(tmp_path / "rows.parquet"), mapped):
        assert tj.from_arrow(read["points"]).tolist() == POINTS
        assert tj.from_arrow(read["tokens"]).tolist() == ROWS
    assert tj.from_arrow(mapped["tokens"]).zero_().sum() == 0
    assert mapped["tokens"].to_pylist() == ROWS


def test_nulls_outside_a_slice_do_not_count():
    assert tj.from_arrow(pa.array([[None], [1, 2], None])[1:2]).tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tj.from_arrow(pa.array([[1], None])), "row 1 is null. Pass null_as_empty=True"),
        (lambda: tj.from_arrow(pa.array(NULLS), fill=0), "row 1 is null"),
        (lambda: tj.from_arrow(pa.array(NULLS[1:]), null_as_empty=True), "row 2 .* Pass fill="),
        (lambda: tj.from_arrow(pa.array([[None], [[1]]])[:1], fill=0), "all 1 are null"),
        (lambda: tj.from_numpy([np.ones(1), None]), "sequence 1 has None"),
        (lambda: tj.from_arrow(pa.chunked_array([ROWS, [[], [7, None]]])), "row 5 holds one"),
        (lambda: tj.from_arrow(pa.array([[[1]], [], [[2], None]])), "row 2 holds one"),
        (lambda: tj.from_arrow(pa.array([1, 2])), "a column of lists, got type int64"),
        (lambda: tj.from_arrow(pa.array([["a"]])), "lists of numbers, got type list<item: string>"),
        (lambda: tj.from_arrow(pa.table({"a": ROWS})), "an Array or ChunkedArray, got Table"),
        (lambda: tj.to_arrow(jagged(sequences()).bfloat16()), "to_arrow: .* no torch.bfloat16"),
        (lambda: tj.from_numpy(np.ones(3), np.array([0, 2])), "from_numpy: offsets must end at"),
        (lambda: tj.from_numpy([np.ones((1, 2)), np.ones((1, 3, 1))]), r"item 1 has \(1, 3, 1\)"),
        (lambda: tj.from_numpy([np.array(["a"])]), "arrays of numbers"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ModuleNotFoundError, match=r"to_arrow needs pyarrow.*'arrow' extra"):
        tj.to_arrow(jagged(sequences()))


def test_arrow_bool8_is_read_as_bool():
    flags = pa.ExtensionArray.from_storage(pa.bool8(), pa.array([0, 2, None], pa.int8()))
    got = tj.from_arrow(pa.ListArray.from_arrays([0, 2, 3], flags), fill=True)
    assert (got.dtype, got.tolist()) == (torch.bool, [[False, True], [True]])
