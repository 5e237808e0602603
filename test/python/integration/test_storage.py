import copy
import io
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import LAYOUTS, jagged, sequences

import torch_jagged

FIXTURE = Path(__file__).parents[1] / "support/data/format_1.pt"


def every_layout():
    parts = [torch.arange(n * 2.0).view(n, 2) for n in (2, 0, 3)]
    x = jagged(parts)
    tensors = {layout: jagged(parts, layout) for layout in LAYOUTS}
    return tensors | {
        "pairs": x @ (x + 1).mT,
        "time first": x.transpose(0, 1),
        "positions": torch.arange(x.size(1)),
        "leaf": x.detach().requires_grad_(),
    }


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, x in got.items():
        assert type(x) is torch_jagged.JaggedTensor
        assert torch.equal(x, want[name])
        assert x.requires_grad == want[name].requires_grad


def save_and_load(value):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "copier", [copy.deepcopy, save_and_load, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_round_trip(copier):
    tensors = every_layout()
    tensors["packed"].note = "kept"
    copies = copier(tensors)
    assert_same(copies, tensors)
    assert copies["packed"].note == "kept"
    assert copies["packed"].zero_().sum() != tensors["packed"].sum()


def test_a_fresh_process_needs_only_the_import(tmp_path):
    torch.save(every_layout(), tmp_path / "in.pt")
    script = "import torch, torch_jagged; torch.save(torch.load('in.pt'), 'out.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert_same(torch.load(tmp_path / "out.pt"), every_layout())


def test_format_1_loads():
    assert_same(torch.load(FIXTURE), every_layout())


def test_a_module_with_a_jagged_parameter():
    module = torch.nn.ParameterList([jagged(sequences(2))])
    for twin in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        twin.load_state_dict(save_and_load(module.state_dict()))
        assert isinstance(twin[0], torch.nn.Parameter)
        assert torch.equal(twin.float()[0], module[0].float())


@pytest.mark.parametrize("layout", ["packed", "holes", "transposed"])
def test_files_of_torch_nested_load_as_native(layout):
    parts = sequences(2)
    torch_jagged.disable()
    stock = jagged(parts, layout)
    # Newer versions of torch no longer allow these by themselves.
    torch.serialization.add_safe_globals(
        [type(stock), torch.nested._internal.nested_tensor._rebuild_njt]
    )
    torch_jagged.enable()
    for loaded in (save_and_load(stock), pickle.loads(pickle.dumps(stock))):
        assert_same({"x": loaded}, {"x": jagged(parts)})
    stock._offsets[1] = 99
    with pytest.raises(RuntimeError, match="offsets must not decrease"):
        save_and_load(stock)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("packed", {"vectors": [torch.tensor([0, 2, 9])]}, "must not exceed"),
        ("packed", {"vectors": []}, "got 0 tensors"),
        ("packed", {"dim": 3}, "ragged dim must be"),
        ("packed", {"batch": 7}, "got 7"),
        ("packed", {"extra": 1}, "expected the fields"),
        ("holes", {"values": torch.ones(3, 2)}, "must not exceed"),
        ("pairs", {"values": torch.ones(12, 1)}, "13 cells"),
        ("pairs", {"minor_dim": 1}, "further ragged dim"),
        ("pairs", {"vectors": [torch.tensor([0, 2**40])] * 2}, "overflows"),
    ],
)
def test_an_inconsistent_file_is_refused(name, change, message):
    rebuild, (version, fields) = every_layout()[name].__reduce_ex__(2)
    with pytest.raises(RuntimeError, match=message):
        rebuild(version, fields | change)
    with pytest.raises(RuntimeError, match="format 99"):
        rebuild(99, fields)


def test_a_truncated_file_is_refused():
    with pytest.raises((RuntimeError, OSError, ValueError)):
        torch.load(io.BytesIO(FIXTURE.read_bytes()[:-200]))


@pytest.mark.parametrize("view", ["holes", "slice", "sequences", "features"])
def test_a_file_holds_only_what_the_tensor_shows(view):
    rows = torch.tensor([list(b"absecret"), list(b"abcdefgh")], dtype=torch.uint8)
    whole = torch_jagged.from_lengths(rows.flatten(), [8, 8])
    x = {
        "holes": torch_jagged.from_padded(rows, torch.arange(8) < torch.tensor([[2], [8]])),
        "slice": whole[:, :2],
        "sequences": whole[1:],
        "features": torch_jagged.from_lengths(rows, [1, 1])[..., :2],
    }[view]
    file = io.BytesIO()
    torch.save(x, file)
    assert b"secret" not in file.getvalue() + pickle.dumps(x)
    assert torch.equal(torch.load(io.BytesIO(file.getvalue())), x)
