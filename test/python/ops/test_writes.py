"""Views along the ragged dim, and the copies that stand for views."""

import contextlib
import copy
import gc
import pickle
from operator import setitem

import pytest
import torch
from oracle import LAYOUTS, check, jagged, sequences
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from torch_jagged import batched, freeze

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
    "every other row": lambda x: (x[:, ::2][:, 1:].mul_(2), x)[1],
    "a position": lambda x: (x[:, 0].mul_(2), x)[1],
    "a part of a position": lambda x: (x[:, -1][:, :2].T.sin_(), x)[1],
    "a position of a slice": lambda x: (x[:, 1:].mT[..., 0].mul_(2), x)[1],
    "a position of a copy": lambda x: (x[:, ::2][:, -1].mul_(2), x)[1],
    "assignment to a position's part": lambda x: (x[:, -1].__setitem__((..., 0), 7), x)[1],
    "out": lambda x: (torch.neg(x.detach()[:, 1], out=x.detach().select(1, 0)), x.detach())[1],
    "data": lambda x: (x[:, 0].data.zero_(), x)[1],
    "an activation": lambda x: (torch.nn.functional.relu(x[:, 0], inplace=True), x)[1],
    "a flat view": lambda x: (x[:, 1:].reshape(-1, 4).mul_(2), x)[1],
    "a flat view made jagged": lambda x: (x[:, 1:].reshape(-1, 4).view_as(x[:, 1:]).mul_(2), x)[1],
    "a diagonal": lambda x: (lambda p: (p.diagonal(0, 1, 2).fill_(9), p)[1])(x @ x.mT),
    "no view in dense code": lambda x: (x.mT.reshape(len(x), -1).mul_(2), x)[1],
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", WRITES)
def test_a_write_reaches_every_source(name, layout, mode):
    with mode():
        order = int(torch.is_grad_enabled())
        check(lambda x: WRITES[name](x.contiguous() * 1), sequences(4), layout=layout, order=order)


VIEWS = {
    "slice": lambda x: x[:, 1:],
    "narrow": lambda x: x.narrow(1, 1, x.size(1) - 1),
    "every other row": lambda x: x[:, ::2],
    "position": lambda x: x[:, -1],
    "part of a position": lambda x: x[:, 1:][:, 0][:, :2],
    "windows that overlap": lambda x: x.unfold(1, 2, 1),
    "the first window": lambda x: x.unfold(1, 2, 1)[:, 0],
    "every other window": lambda x: x.unfold(1, 2, 1)[:, ::2],
    "expanded to pairs": lambda x: x[:, :, None].expand(-1, -1, x.size(1), -1),
    "an expanded position": lambda x: x[:, 0][:, None].expand_as(x),
    "a position expanded to sizes": lambda x: x[:, 0][:, None].expand(x.shape),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", [lambda x: x.mul_(2), lambda x: x.data.add_(1)])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_sees_a_later_write(name, change, mode):
    def function(x):
        x = x * 1
        view = VIEWS[name](x)
        change(x)
        seen = view.sin()
        return seen, view * 1, x

    with mode():
        check(function, sequences(4), order=int(torch.is_grad_enabled()))


def by_a_frozen_model(x):
    with torch.no_grad():
        return freeze(torch.nn.Sequential(torch.nn.ReLU()))(x)


READERS = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda x: pickle.loads(pickle.dumps(x)),
    "batched": batched(torch.relu),
    "frozen": by_a_frozen_model,
    "vmap": lambda x: torch.vmap(torch.relu)(x),
    "compiled": torch.compile(lambda x: x.relu()),
}


@pytest.mark.parametrize("name", ["every other row", "position", "an expanded position"])
@pytest.mark.parametrize("reader", READERS)
def test_what_reads_a_copy_without_an_op_sees_a_later_write(reader, name):
    x = jagged(sequences(4))
    view = VIEWS[name](x)
    for number in (1, 2, 3):
        x.fill_(number)
        assert READERS[reader](view).eq(number).all()


VIEWS_OF_DENSE = {
    "expand": lambda x, t: t[:, :1].expand(-1, x.size(1), -1),
    "expand_as": lambda x, t: t[:, :1].expand_as(x),
    "broadcast_tensors": lambda x, t: torch.broadcast_tensors(x, t[:, :1])[1],
    "slice": lambda x, t: t[:, : x.size(1)],
    "part of a slice": lambda x, t: t[:, : x.size(1)][:, 1::2],
    "narrow": lambda x, t: t.narrow(1, 1, x.size(1)),
    "last rows": lambda x, t: t[:, -x.size(1) :],
    "a view of a slice": lambda x, t: t[:, : x.size(1)].mT.mT[..., :2],
}


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("in_scope", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", VIEWS_OF_DENSE)
def test_a_jagged_view_of_a_dense_tensor_sees_each_later_write(name, mode, in_scope):
    def function(x, table):
        table = table * 1
        view = VIEWS_OF_DENSE[name](x, table)
        table.mul_(2)
        doubled = view * 1
        table.div_(2)
        return doubled, view * 1

    with mode():
        parts = sequences(4, lengths=(3, 6, 2))
        table = torch.randn(3, 8, 4, dtype=parts[0].dtype)
        function = batched(function, per_sequence=["table"]) if in_scope else function
        check(function, parts, table, order=int(torch.is_grad_enabled()))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("change", [lambda t: t.mul_(2), lambda t: t.t_().mul_(2)])
def test_a_view_of_a_shared_table_sees_a_later_write(change, mode):
    table = torch.randn(20, 4, dtype=torch.float64, requires_grad=True)

    def function(x):
        own = table * 1
        rows = own[None, : x.size(1)]
        change(own)
        return x + rows

    with mode():
        check(function, sequences(4), parameters=[table], order=int(torch.is_grad_enabled()))


@pytest.mark.parametrize(
    "name", ["every other row", "windows that overlap", "an expanded position"]
)
def test_contiguous_parts_a_copy_from_its_original(name):
    x = jagged(sequences(4)).zero_()
    own = VIEWS[name](x).contiguous()
    x += 1
    own += 2
    assert own.eq(2).all()
    assert x.eq(1).all()


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_copy_sees_a_later_write_when_a_checkpoint_runs_again(reentrant):
    def function(x):
        x = x * 1
        view = x[:, ::2]
        x.mul_(2)
        return view * view

    x = jagged(sequences(4)).requires_grad_()
    (want,) = torch.autograd.grad(function(x).sum(), x)
    checkpoint(function, x, use_reentrant=reentrant).sum().backward()
    torch.testing.assert_close(x.grad.values(), want.values())


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
@pytest.mark.parametrize("name", ["every other row", "position"])
def test_an_argument_misses_no_write_to_the_argument_that_it_is_a_view_of(name):
    def function(x, view):
        before = view * 1
        x.mul_(2)
        return view + before

    x = jagged(sequences(4))
    view = VIEWS[name](x)
    x.fill_(1)
    assert batched(lambda x, view: view * 1, per_sequence=["view"])(x, view).eq(1).all()
    assert torch.compile(function, backend="aot_eager")(x, view).eq(3).all()
    with pytest.raises(RuntimeError, match="an argument that shares memory with another"):
        batched(function, per_sequence=["view"])(x, view)
    assert x.eq(2).all()


def test_a_broadcast_parameter_follows_the_optimiser():
    x = jagged(sequences(4))
    scale = torch.ones(len(x), 1, 1, dtype=x.dtype, requires_grad=True)
    spread = torch.broadcast_tensors(x, scale)[1]
    with torch.no_grad():
        scale += 1
    assert spread.eq(2).all()
    assert spread.sum().requires_grad


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("lengths", [(3, 5, 4, 2), (4, 4, 4, 4), (3, 5)], ids=str)
def test_a_view_of_a_tensor_whose_batch_dim_is_open_sees_a_later_write(lengths, mode):
    def function(x):
        table = x.new_ones(x.size(1), 4)
        pairs = table.unfold(1, 2, 2)
        table += 1
        return x.unflatten(2, (2, 2)) * pairs

    with mode():
        check(function, sequences(4, lengths=lengths), order=0)


REPEATING = {
    "a number for each sequence": lambda x: x[:, 0, :1, None].expand_as(x),
    "a position of that": lambda x: x[:, 0, :1, None].expand_as(x)[:, -1],
    "the same memory": lambda x: torch.broadcast_tensors(x[:, ::2, :1], x[:, ::2])[0],
}


@pytest.mark.parametrize("name", REPEATING)
def test_a_repeating_copy_takes_new_values_but_no_new_history(name):
    def function(x):
        x = x * 1
        view = REPEATING[name](x)
        x.mul_(3)
        return view * 1

    with torch.no_grad():
        check(function, sequences(4), order=0)
    x = jagged(sequences(4)).requires_grad_() * 1
    view = REPEATING[name](x)
    x.mul_(3)
    with torch.no_grad():
        assert view.sum().isclose(REPEATING[name](x).sum())
    for _ in range(2):
        with pytest.raises(RuntimeError, match="it is a copy, and the original has changed"):
            view.sum()


@pytest.mark.parametrize("mode", MODES)
def test_a_copy_sees_a_write_through_a_dense_view(mode):
    with mode():
        x = jagged(sequences(4))
        first = x[:, 0]
        x[1].zero_()
        first += 1
        assert x[1][0].tolist() == [1] * 4


def test_no_write_to_a_copy_is_lost_wherever_its_memory_lies():
    """Writes are counted by a hash of the address, which one in a thousand pairs have in common."""
    x = jagged(sequences(2, lengths=(2, 3))).requires_grad_()
    kept = []
    for _ in range(5000):
        y = x * 2
        pairs = y.unfold(1, 2, 2)
        pairs[:, 0] = 7
        kept += [y.detach(), *torch.ones(len(kept) % 3).unbind()]
        assert y.eq(7).sum() == 8


def test_a_write_to_two_copies_at_once_raises_and_changes_nothing():
    x = jagged(sequences(4))
    before = x.clone()
    with pytest.raises(RuntimeError, match="two copies of one jagged tensor at once"):
        torch._foreach_add_([x[:, 0, :2], x[:, 0, 2:]], 1)
    assert torch.equal(x, before)


@pytest.mark.parametrize("make", [lambda x: x[:, 0], lambda x: x.view(-1, 4) * 1])
def test_a_marked_tensor_works_with_the_rest_of_torch(make):
    marked = make(jagged(sequences(4, dtype=torch.float32)))
    plain, layer = torch.tensor(marked.tolist()), torch.nn.Linear(4, 2)
    for use in (
        lambda t: torch.func.grad(lambda w: (t @ w).sum())(torch.ones(4)),
        lambda t: torch.vmap(lambda w: t @ w)(torch.ones(2, 4)),
        lambda t: t.to_sparse().to_dense(),
        lambda t: torch.jit.trace(layer, t)(t),
    ):
        torch.testing.assert_close(use(marked), use(plain))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_slice_is_a_view_whose_parts_are_packed(layout):
    parts = sequences(4)
    x = jagged(parts, layout)
    rest = x[:, 1:]
    assert rest.untyped_storage().data_ptr() == x.untyped_storage().data_ptr()
    for y in (rest, rest[:], rest.detach(), rest.mT.mT, rest[:4]):
        assert y.lengths() is None
        assert y.offsets().tolist() == [0, 2, 8, 9, 13]
        assert torch.equal(y.values(), torch.cat([part[1:] for part in parts]))
    rest.values()[:2].zero_()
    rest[1].fill_(1)
    assert (x[0][1:].eq(0).all(), x[1][1:].eq(1).all(), x[0][0].equal(parts[0][0])) == (1, 1, 1)


def test_a_dense_copy_is_a_plain_tensor():
    x = jagged(sequences(4, dtype=torch.float32))
    first = x[:, 0]
    assert type(first) is torch.Tensor
    assert isinstance(first, torch.FloatTensor)
    assert first.new_tensor([1]).dtype == first.new(2).dtype == torch.float32
    assert first.contiguous() is first
    for copied in (pickle.loads(pickle.dumps(first)), copy.deepcopy(first), first.clone()):
        assert torch.equal(copied.zero_() + first, torch.tensor(first.numpy()))


def test_a_graph_that_wrote_through_a_copy_is_freed_without_backward():
    x = jagged(sequences(4)).requires_grad_() * 1
    first = x[:, 0].relu_()
    x[:, 1] = first * first
    storage = StorageWeakRef(x.untyped_storage())
    del x, first
    assert storage.expired()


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
    "view",
    [
        lambda x: x.unfold(1, 2, 1),
        lambda x: x.unfold(1, 2, 1)[:, 0],
        lambda x: torch.ones(20).narrow(0, 0, x.size(1)),
    ],
)
def test_a_write_that_cannot_reach_its_source_raises(view):
    with pytest.raises(RuntimeError, match="would not reach"):
        view(jagged(sequences(4))).zero_()


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
def test_slicing_in_a_loop_frees_the_earlier_slices(mode):
    with mode():
        root = x = jagged(sequences(2, lengths=(30, 40)))
        root = x = x[:, :, None] * x[:, None]
        storages = []
        for _ in range(20):
            x = x[:, 1:]
            storages.append(StorageWeakRef(x.untyped_storage()))
        gc.collect()
        assert [storage.expired() for storage in storages] == [True] * 19 + [False]
        x.zero_()
        assert (root == 0).sum((1, 2, 3)).tolist() == [10 * 30 * 2, 20 * 40 * 2]


@pytest.mark.parametrize(
    ("write", "error", "message"),
    [
        (lambda x, table, j: table[j].zero_(), RuntimeError, "it is a copy"),
        (lambda x, table, j: setitem(table, (j, 0), 0), (TypeError, RuntimeError), "batched"),
        (lambda x, table, j: table[j + 5], IndexError, "index 10 of sequence 1 is out of bounds"),
        (
            lambda x, table, j: table[:3, j].zero_(),
            IndexError,
            "unclear whether a dim of size 3 is the batch",
        ),
        (
            lambda x, table, j: table[:3].select(1, j).zero_(),
            IndexError,
            "unclear whether a dim of size 3",
        ),
        (
            lambda x, table, j: x.select(0, j % 3).zero_(),
            IndexError,
            "batch dim must be one number",
        ),
        (lambda x, table, j: setitem(x, (slice(None), j), 0), IndexError, "out of bounds"),
        (lambda x, table, j: setitem(x, (slice(None), j / 2), 0), TypeError, "must be an integer"),
        (lambda x, table, j: setitem(x, j % 3, 0), IndexError, "batch dim must be one number"),
    ],
)
def test_a_bad_ragged_position_changes_nothing(write, error, message):
    x, table = jagged([torch.ones(n, 6) for n in (3, 5, 2)]), torch.ones(9, 6)
    with pytest.raises(error, match=message):
        write(x, table, x.size(1))
    assert x.eq(1).all()
    assert table.eq(1).all()
