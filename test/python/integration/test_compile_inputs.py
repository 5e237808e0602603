"""However a jagged tensor was made, a few graphs serve twenty batches of it."""

import io
import random

import numpy as np
import pyarrow as pa
import pytest
import torch
from oracle import offsets_of
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nested import as_nested_tensor, nested_tensor, nested_tensor_from_jagged
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import DataLoader

import torch_jagged as tj

pytestmark = pytest.mark.filterwarnings("error::torch_jagged.FallbackWarning")


def lengths_of(parts):
    return torch.tensor([len(part) for part in parts])


def padded(parts):
    rows = pad_sequence(parts, batch_first=True, padding_value=float("nan"))
    return torch.cat([rows, rows[:, :1]], 1)


def from_padded(parts):
    rows = padded(parts)
    return tj.from_padded(rows, torch.arange(rows.size(1)) < lengths_of(parts)[:, None])


def loaded(parts):
    file = io.BytesIO()
    torch.save(tj.collate(parts), file)
    return torch.load(io.BytesIO(file.getvalue()))


def from_a_worker(parts):
    return next(iter(DataLoader(parts, len(parts), collate_fn=tj.collate, num_workers=1)))


WAYS = {
    "nested_tensor": lambda parts: nested_tensor(parts, layout=torch.jagged),
    "as_nested_tensor": lambda parts: as_nested_tensor(parts, layout=torch.jagged),
    "nested_tensor_from_jagged": lambda parts: nested_tensor_from_jagged(
        torch.cat(parts), offsets_of(map(len, parts))
    ),
    "narrow": lambda parts: torch.nested.narrow(
        padded(parts), 1, 0, lengths_of(parts), layout=torch.jagged
    ),
    "collate": tj.collate,
    "from_lengths": lambda parts: tj.from_lengths(torch.cat(parts), lengths_of(parts)),
    "from_cu_seqlens": lambda parts: tj.from_cu_seqlens(
        torch.cat(parts), offsets_of(map(len, parts)).int()
    ),
    "from_batch_index": lambda parts: tj.from_batch_index(
        torch.cat(parts), torch.repeat_interleave(lengths_of(parts))
    ),
    "from_padded": from_padded,
    "from_packed_sequence": lambda parts: tj.from_packed_sequence(pack_sequence(parts, False)),
    "from_numpy": lambda parts: tj.from_numpy(*map(np.copy, tj.to_numpy(tj.collate(parts)))),
    "from_arrow": lambda parts: tj.from_arrow(pa.chunked_array([tj.to_arrow(tj.collate(parts))])),
    "loaded": loaded,
    "batch slice": lambda parts: tj.collate([parts[-1], *parts])[1:],
    "ragged slice": lambda parts: tj.collate([torch.cat([p[:1], p]) for p in parts])[:, 1:],
    "worker": from_a_worker,
}


@pytest.mark.parametrize("way", WAYS)
def test_twenty_batches_need_three_graphs(way):
    def statistics(x):
        return x.softmax(1).amax(1) + x.mean(1) / x.size(1), x.sum() / x.numel()

    torch.compiler.reset()
    choices, counter = random.Random(0), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(statistics, backend=counter, fullgraph=True)
    for _ in range(20):
        parts = [torch.randn(choices.randint(2, 9), 3) for _ in range(choices.randint(1, 6))]
        want = statistics(nested_tensor(parts, layout=torch.jagged))
        torch.testing.assert_close(compiled(WAYS[way](parts)), want)
    assert counter.frame_count <= 3


DENSE_VIEWS = {
    "values": lambda x: x.values(),
    "rows": lambda x: x.view(-1, 4),
    "a position": lambda x: x[:, 0],
}


def small_batch(*lengths):
    return nested_tensor([torch.randn(n, 4) for n in lengths], layout=torch.jagged)


@pytest.mark.parametrize("name", DENSE_VIEWS)
def test_a_dense_graph_takes_a_view_of_a_jagged_tensor(name):
    torch.compiler.reset()
    compiled = torch.compile(lambda rows: rows.sin().sum(), backend="aot_eager", fullgraph=True)
    for lengths in [(3, 5), (4, 2, 6), (7, 3)]:
        x = small_batch(*lengths).requires_grad_()
        got, want = compiled(DENSE_VIEWS[name](x * 2)), DENSE_VIEWS[name](x * 2).sin().sum()
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y, x)[0].values() for y in (got, want)))


def test_a_dense_graph_loses_no_write_to_a_position():
    torch.compiler.reset()
    compiled, x = torch.compile(lambda rows: rows.zero_()), small_batch(3, 5)
    compiled(torch.ones(2, 4))
    with pytest.warns(tj.FallbackWarning, match="writes to a copy"):
        compiled(x[:, 0])
    assert x.values().any(1).tolist() == [False, True, True, False, True, True, True, True]


def test_a_dense_graph_does_not_take_the_lengths_for_equal():
    torch.compiler.reset()
    x = small_batch(3, 5)
    sums = torch.compile(lambda rows: rows.view(2, -1).sum(1), backend="aot_eager")
    with pytest.warns(tj.FallbackWarning, match="flattened batch"):
        torch.testing.assert_close(sums(x.view(-1, 4) * 1), x.sum((1, 2)))
    take = torch.compile(lambda table, index: table[index], backend="aot_eager")
    with pytest.raises(RuntimeError, match="multiplying a batch of integers by a ragged size"):
        take(torch.ones(20), torch.arange(2) * x.size(1))
