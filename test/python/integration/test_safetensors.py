import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
from oracle import LAYOUTS, jagged, sequences

import torch_jagged as tj


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, tensor in want.items():
        assert got[name].shape == tensor.shape
        torch.testing.assert_close(got[name], tensor.detach(), rtol=0, atol=0)


def forms(x):
    return {"x": x, "again": x, "mT": x.mT, "pairs": x @ x[:, 1:].mT, "dense": x.sum(1).T}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
def test_round_trip(layout, dtype, tmp_path):
    x = jagged(sequences(3, lengths=(3, 0, 5), dtype=dtype), layout)
    tensors = forms(x.requires_grad_(dtype.is_floating_point)) | {"none": x[:0]}
    tj.save_safetensors(tensors | {"turned": x.transpose(0, 1)}, tmp_path / "f", {"by": "a test"})
    loaded = tj.load_safetensors(tmp_path / "f")
    torch.testing.assert_close(loaded.pop("turned").transpose(0, 1), x.detach())
    assert_same(loaded, tensors)
    with safetensors.safe_open(tmp_path / "f", "pt") as file:
        assert file.metadata()["by"] == "a test"
        assert file.get_tensor("x.offsets").tolist() == [0, 3, 3, 8]


def test_format_1_still_opens():
    x = tj.from_lengths(torch.arange(10.0).view(5, 2), [2, 0, 3])
    assert_same(
        tj.load_safetensors(Path(__file__).parents[1] / "support/data/format_1.safetensors"),
        forms(x),
    )


def test_a_plain_file_opens(tmp_path):
    safetensors.torch.save_file({"a.values": torch.ones(2)}, tmp_path / "f")
    assert_same(tj.load_safetensors(tmp_path / "f"), {"a.values": torch.ones(2)})


ENTRY = {"dim": 1, "minor_dim": 0, "batch": 0}


@pytest.mark.parametrize(
    ("header", "offsets", "message"),
    [
        ({"format": 3}, [0, 3], "but the file has format 3"),
        ({"format": 1, "jagged": {"x": {}}}, [0, 3], "metadata is damaged"),
        ({"format": 1, "jagged": {"x": ENTRY | {"dim": "1"}}}, [0, 3], "metadata is damaged"),
        ({"format": 1, "jagged": {"y": ENTRY}}, [0, 3], "needs 'y.values', which the file lacks"),
        ({"format": 1, "jagged": {"x": ENTRY | {"dim": 2}}}, [0, 3], "ragged dim must be"),
        ({"format": 1, "jagged": {"x": ENTRY}}, [0, 4], "'x' is damaged: .* must not exceed"),
        ({"format": 1, "jagged": {"x": ENTRY}}, [0.0, 3.0], "must be int64 or int32"),
    ],
)
def test_damaged_files(header, offsets, message, tmp_path):
    tensors = {"x.values": torch.ones(3), "x.offsets": torch.tensor(offsets)}
    safetensors.torch.save_file(tensors, tmp_path / "f", {"torch_jagged": json.dumps(header)})
    with pytest.raises(RuntimeError, match=message):
        tj.load_safetensors(tmp_path / "f")


def test_a_cut_file(tmp_path):
    tj.save_safetensors({"x": jagged(sequences(2))}, tmp_path / "f")
    (tmp_path / "f").write_bytes((tmp_path / "f").read_bytes()[:-1])
    with pytest.raises(RuntimeError, match="not a whole safetensors file"):
        tj.load_safetensors(tmp_path / "f")


def test_a_clash_of_names_writes_nothing(tmp_path):
    with pytest.raises(ValueError, match=r"'x\.values' is needed for a part of the jagged 'x'"):
        tj.save_safetensors({"x": jagged(sequences()), "x.values": torch.ones(1)}, tmp_path / "f")
    assert not (tmp_path / "f").exists()


def test_lazy_conjugation_and_negation_are_kept(tmp_path):
    x = tj.from_lengths(torch.tensor([1 + 2j, 3j, 4 - 1j]), [2, 1]).conj()
    tj.save_safetensors({"x": x, "imag": x.imag, "dense": x.values()}, tmp_path / "x")
    got = {name: own.tolist() for name, own in tj.load_safetensors(tmp_path / "x").items()}
    assert got == {
        "x": [[1 - 2j, -3j], [4 + 1j]],
        "imag": [[-2, -3], [1]],
        "dense": [1 - 2j, -3j, 4 + 1j],
    }
