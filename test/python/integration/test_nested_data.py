"""Reading, writing and storing lists of lists."""

import copy
import io
import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors
import torch

import torch_jagged
from torch_jagged._storage import rebuild

DATA = Path(__file__).parents[1] / "support/data"
DOCUMENTS = [[[1.0, 2.0, 3.0], [], [4.0]], [], [[5.0, 6.0]]]
BOOKS = [[[[1.0], []], []], [], [[[2.0, 3.0]], [[4.0], [5.0, 6.0, 7.0]]]]
POINTS = [[[[1.0, 2.0]], []], [[[3.0, 4.0], [5.0, 6.0]]]]


READERS = {
    "nested_tensor": lambda rows: torch.nested.nested_tensor(rows, layout=torch.jagged),
    "collate": lambda rows: torch_jagged.collate([{"x": row} for row in rows])["x"],
    "numpy": torch_jagged.from_numpy,
    "arrow": lambda rows: torch_jagged.from_arrow(pa.array(rows)),
    "sliced chunks": lambda rows: torch_jagged.from_arrow(
        pa.chunked_array([pa.array(rows + rows)[len(rows) : -1], pa.array(rows)[-1:]])
    ),
    "pandas": lambda rows: torch_jagged.from_numpy(pa.array(rows).to_numpy(zero_copy_only=False)),
}


@pytest.mark.parametrize("rows", [DOCUMENTS, BOOKS, POINTS])
@pytest.mark.parametrize("reader", READERS)
def test_readers_and_writers(reader, rows):
    x = READERS[reader](rows)
    assert x.is_floating_point()
    assert x.tolist() == torch_jagged.to_arrow(x).to_pylist() == rows
    assert [part.tolist() for part in x] == rows
    assert isinstance(x.size(-1), int) == (rows is POINTS)


def test_tensors_as_inner_lists():
    documents = [[torch.ones(3, 2), torch.zeros(1, 2)], [torch.ones(2, 2)]]
    x = torch_jagged.collate([{"x": d} for d in documents], jagged="x")["x"]
    assert x.sum(2).tolist() == [[[3, 3], [0, 0]], [[2, 2]]]
    for again in (
        torch_jagged.collate(list(x)),
        torch.nested.as_nested_tensor(list(x), layout=torch.jagged),
        torch.nested.nested_tensor(documents, layout=torch.jagged),
        torch_jagged.from_numpy([[s.numpy() for s in d] for d in documents]),
        torch_jagged.from_numpy(x.values(), np.array([0, 2, 3])),
        torch_jagged.from_cu_seqlens(*torch_jagged.to_cu_seqlens(x)[:2]),
        torch_jagged.from_lengths(*torch_jagged.to_lengths(x)),
    ):
        assert torch.equal(again, x)


def test_a_parquet_file_of_structs(tmp_path):
    jets = [{"pt": 1.0, "tracks": [{"q": 1}, {"q": -1}]}, {"pt": 2.0, "tracks": []}]
    pq.write_table(pa.table({"jets": [jets, [], jets[:1]]}), tmp_path / "events.parquet")
    read = torch_jagged.from_arrow(pq.read_table(tmp_path / "events.parquet")["jets"])
    assert read["pt"].tolist() == [[1, 2], [], [1]]
    weighted = read["tracks"]["q"] * read["pt"][..., None]
    assert weighted.tolist() == [[[1, -1], []], [], [[1, -1]]]
    with pytest.raises(TypeError, match="string in field 'name'"):
        torch_jagged.from_arrow(pa.array([[{"name": "a"}]]))


@pytest.mark.parametrize(
    "read",
    [
        lambda rows: torch_jagged.collate(rows, levels=2),
        lambda rows: torch_jagged.collate([{"x": row} for row in rows], levels={"x": 2})["x"],
        lambda rows: torch_jagged.from_numpy(rows, levels=2),
        lambda rows: torch_jagged.from_numpy([[*map(np.array, row)] for row in rows], levels=2),
    ],
)
@pytest.mark.parametrize("rows", [[[[1, 5], [3, 0]], [[4, 0]]], [[[1]], [[5, 2]]], [[], []]])
def test_levels_stay_ragged_whatever_their_lengths(read, rows):
    x = read(rows)
    assert x.masked_select(x > 2).tolist() == [[[n for n in s if n > 2] for s in d] for d in rows]


@pytest.mark.parametrize("rows", [[[[1, 2], [3, 4]], [[5], [6]]], [[[2**53 + 1, 2]], [[]]]])
def test_inner_lists_that_differ_only_between_sequences(rows):
    x = torch_jagged.from_numpy(rows)
    assert x.tolist() == torch_jagged.to_arrow(x).to_pylist() == rows


def test_arrow_levels_and_nulls():
    even = pa.array([[[1, 2]], [[3, 4], [5, 6]]])
    assert torch_jagged.from_arrow(even).size(2) == 2
    assert torch_jagged.from_arrow(even, levels=2).values().is_nested
    column = pa.array([[[1]], [None, [2, None]]])
    with pytest.raises(ValueError, match=r"row 1 holds one\. Pass null_as_empty"):
        torch_jagged.from_arrow(column, fill=0)
    read = torch_jagged.from_arrow(column, null_as_empty=True, fill=0)
    assert read.tolist() == [[[1]], [[], [2, 0]]]


@pytest.mark.parametrize("reader", ["nested_tensor", "collate", "numpy", "arrow"])
@pytest.mark.parametrize("depth", [40, 400])
def test_depth_has_a_limit(reader, depth):
    rows = [[1], []]
    for _ in range(depth):
        rows = [rows, []]
    with pytest.raises(ValueError, match="deep"):
        READERS[reader](rows)


def test_numbers_at_two_depths_are_refused():
    with pytest.raises(ValueError, match="one depth"):
        torch.nested.nested_tensor([[[1], 2]], layout=torch.jagged)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding(side):
    padded, mask = torch_jagged.to_padded(torch_jagged.collate(POINTS), -1, side=side)
    assert (padded.shape, mask.shape) == ((2, 2, 2, 2), (2, 2, 2))
    assert padded[mask].tolist() == [[1, 2], [3, 4], [5, 6]]
    assert padded[~mask].eq(-1).all()
    assert mask[0].tolist() == ([[0, 1], [0, 0]] if side == "left" else [[1, 0], [0, 0]])


def test_printing():
    text = repr(torch_jagged.collate(DOCUMENTS))
    assert "[\n    tensor([5., 6.]),\n  ]" in text
    assert "lengths=[3, 0, 1]" in text


def stored_tensors():
    volumes = [torch.arange(24.0).view(2, 3, 4), torch.arange(2.0).view(1, 2, 1)]
    return {
        "books": torch_jagged.collate(BOOKS),
        "volumes": torch_jagged.collate(volumes).transpose(1, 3),
        "slice": torch_jagged.collate(DOCUMENTS)[:, :, 1:],
        "plain": torch_jagged.collate([[1, 2], [3]]),
    }


def assert_stored(loaded):
    assert {k: x.tolist() for k, x in loaded.items()} == {
        k: x.tolist() for k, x in stored_tensors().items()
    }


def test_storage(tmp_path):
    assert_stored(pickle.loads(pickle.dumps(stored_tensors())))
    assert_stored(copy.deepcopy(stored_tensors()))
    buffer = io.BytesIO()
    torch.save(stored_tensors(), buffer)
    assert_stored(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    torch_jagged.save_safetensors(stored_tensors(), tmp_path / "all")
    assert_stored(torch_jagged.load_safetensors(tmp_path / "all"))


def test_files_of_format_2_open():
    assert_stored(torch.load(DATA / "format_2.pt", weights_only=True))
    assert_stored(torch_jagged.load_safetensors(DATA / "format_2.safetensors"))


def test_what_format_1_can_hold_is_written_in_it(tmp_path):
    x = torch_jagged.collate([torch.ones(2, 3), torch.ones(1, 2)])
    assert x.__reduce_ex__(2)[1][0] == 1
    torch_jagged.save_safetensors({"x": x}, tmp_path / "x")
    with safetensors.safe_open(tmp_path / "x", "pt") as file:
        assert json.loads(file.metadata()["torch_jagged"])["format"] == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda f: f["vectors"][0][-1].add_(1), "offsets"),
        (lambda f: f["vectors"][1][1].fill_(9), "offsets"),
        (lambda f: f["vectors"][2][-1].sub_(1), "offsets"),
        (lambda f: f["vectors"].pop(), "offsets for each of 3"),
        (lambda f: f.update(depth=3), "outer levels"),
        (lambda f: f.update(depth=0), "another dim"),
        (lambda f: f.update(dims=[1, 1, 3]), "another dim"),
        (lambda f: f.update(dims=[2, 1, 3]), "each level before"),
        (lambda f: f.update(batch=1), "batch in dim 0"),
        (lambda f: f.update(dims=list(range(1, 99))), "at most 32"),
    ],
)
def test_loading_checks_every_level(change, message):
    version, fields = torch_jagged.collate(BOOKS).__reduce_ex__(2)[1]
    change(fields)
    with pytest.raises(RuntimeError, match=message):
        rebuild(version, fields)


def test_workers_of_a_loader():
    loader = torch.utils.data.DataLoader(
        DOCUMENTS * 2, batch_size=3, num_workers=1, collate_fn=torch_jagged.collate
    )
    assert [batch.tolist() for batch in loader] == [DOCUMENTS] * 2
