"""Copies that stand for views, after writes that torch's version counter misses."""

import numpy as np
import pytest
import torch
from oracle import check, jagged, sequences
from torch.profiler import profile

from torch_jagged import batched, freeze

MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
VIEWS = {
    "position": lambda x: x[:, 0],
    "every other row": lambda x: x[:, ::2],
    "position of a slice": lambda x: x[:, 1:][:, -1],
    "windows that overlap": lambda x: x.unfold(1, 2, 1),
    "expanded position": lambda x: x[:, 0][:, None].expand_as(x),
}


def by_numpy(values):
    array = values.numpy()
    return lambda: np.add(array, 1, out=array)


def by_dlpack(values):
    other = torch.from_dlpack(values)
    return lambda: other.add_(1)


def by_fused_optimiser(values):
    values.grad = -torch.ones_like(values)
    return torch.optim.SGD([values], lr=1, fused=True).step


WRITERS = [by_numpy, by_dlpack, by_fused_optimiser, lambda values: lambda: values.data.add_(1)]


def assert_follows(view, make, x):
    for got, sequence in zip(view.unbind(), x.unbind(), strict=True):
        assert torch.equal(got, make(sequence[None])[0])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("name", VIEWS)
def test_a_copy_sees_each_write(name, writer, is_held, mode):
    with mode():
        x = jagged(sequences(4, lengths=(3, 6, 2))) * 1
        held = [writer(x.values()) for _ in range(3)] if is_held else None
        view = VIEWS[name](x)
        for _ in range(3):
            (held.pop() if is_held else writer(x.values()))()
            assert_follows(view * 1, VIEWS[name], x)


@pytest.mark.parametrize("rows", [8, 100])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_slice_of_a_table_sees_each_write(writer, rows):
    x, table = jagged(sequences(4, lengths=(3, 6, 2))), torch.randn(rows, 4)
    write, part = writer(table), table[: x.size(1)]
    for _ in range(3):
        write()
        assert torch.equal((torch.zeros_like(x) + part)[1].float(), table[:6])


@pytest.mark.parametrize("mode", MODES)
def test_each_row_of_a_copy_sees_the_write_before_it(mode):
    with mode():
        x = jagged(sequences(4, lengths=[2, 3] * 20))
        write = by_numpy(x.values())
        for i, row in enumerate(x[:, -1]):
            if i % 3 == 0:
                write()
            assert row.tolist() == x[i][-1].tolist()


def test_a_write_to_a_copy_keeps_an_earlier_write_to_the_original():
    x = jagged(sequences(4, lengths=[2, 3] * 20)).zero_()
    first = x[:, 0]
    for i in range(len(first)):
        by_numpy(x.values())()
        first[i] += 1
    assert x[:, 0].eq(41).all()
    assert x[:, 1].eq(40).all()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("is_shared", [False, True])
def test_a_loop_over_the_rows_of_a_copy_gathers_it_only_a_few_times(is_shared, mode):
    with mode():
        x = jagged(sequences(64, lengths=[2, 3] * 200))
        x = x if is_shared else x * 1
        first, last = x[:, 0], x[:, -1]
        with profile(profile_memory=True) as seen:
            for i in range(len(first)):
                assert first[i].dot(last[i]).isfinite()
        allocated = sum(max(event.self_cpu_memory_usage, 0) for event in seen.events())
        assert allocated < 30 * first.nbytes


def test_numpy_and_dlpack_cannot_lose_a_write():
    x = jagged(sequences(4))
    first = x[:, 0]
    x.fill_(2)
    assert (np.from_dlpack(first, copy=True) == 2).all()
    x.fill_(3)
    assert (first.numpy() == 3).all()
    with pytest.raises(ValueError, match="read-only"):
        first.numpy()[0] = 0
    for export in (np.from_dlpack, torch.from_dlpack, torch.utils.dlpack.to_dlpack):
        with pytest.raises(BufferError, match="Clone it first"):
            export(first)
        export(first.clone())
    assert first.clone().numpy().flags.writeable
    assert x.view(-1, 4).numpy().flags.writeable


class First(torch.nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        return hidden, hidden[:, 0], x[:, ::2], super().forward(x * 2)[:, 0]


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("wrap", [freeze, lambda model: torch.compile(model, backend="aot_eager")])
def test_a_copy_from_a_compiled_graph_is_never_read_stale(wrap, mode):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), First(4, 4)))
    with mode():
        for _ in range(3):
            hidden, first, _, own = model(jagged(sequences(4, dtype=torch.float32)))
        assert torch.equal(first, hidden[:, 0])
        by_numpy(hidden.values())()
        with pytest.raises(RuntimeError, match="the original has changed"):
            first.sum()
        assert own.zero_().numpy().flags.writeable


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "first_of", [batched(lambda x: x[:, 0]), torch.vmap(lambda x: x[0])], ids=["batched", "vmap"]
)
def test_a_position_that_leaves_a_scope_stays_a_view(first_of, mode):
    with mode():
        x = jagged(sequences(4))
        first = first_of(x)
        x += 1
        assert torch.equal(first, x[:, 0])
        first.zero_()
        assert x[:, 0].eq(0).all()
        assert x[:, 1].ne(0).all()


def test_a_position_of_a_tensor_that_a_scope_made_is_a_view_only_if_that_leaves_too():
    x = jagged(sequences(4))
    assert batched(lambda x: (x * 2)[:, 0])(x).numpy().flags.writeable
    check(with_first_doubled, sequences(4))


def with_first_doubled(x):
    hidden, first = (
        batched(lambda x: (y := x.sin(), y[:, 0]))(x) if x.is_nested else (y := x.sin(), y[:, 0])
    )
    first *= 2
    return hidden, first


def test_a_write_with_gradients_to_a_total_that_a_hook_kept_raises():
    layer, kept = torch.nn.Linear(4, 4, dtype=torch.float64), []
    layer.register_forward_hook(lambda _, __, y: kept.append(y.sum(1)))
    y = batched(layer)(jagged(sequences(4)))
    for total in (kept[0], kept[0][1]):
        with pytest.raises(RuntimeError, match="modified inplace"):
            total *= 2
    with torch.no_grad():
        kept[0] *= 2
    torch.testing.assert_close(kept[0], y.sum(1) * 2)


@pytest.mark.parametrize(
    "detached", [batched(lambda h: h[:, 0].detach()), lambda h: h[:, ::2].detach()[:, 0]]
)
def test_a_detached_copy_takes_a_change_but_not_its_gradient(detached):
    x = jagged(sequences(4)).requires_grad_()
    hidden = x * 1
    first = detached(hidden)
    hidden.mul_(2)
    assert torch.equal(first, hidden[:, 0])
    assert not (first * 1).requires_grad


def test_python_functions_on_elements_reach_the_original():
    x = jagged(sequences(4)).zero_()
    first, second = x[:, 0], x[:, 1]
    x += 1
    first.apply_(lambda a: a + 1).map_(second, lambda a, b: a + b)
    first.map2_(second, second, lambda a, b, c: a + b + c)
    assert x[:, 0].eq(5).all()
    assert x[:, 1].eq(1).all()


def test_compiled_copies_of_one_hidden_tensor_lose_no_write():
    x = jagged(sequences(4))
    first, _ = torch.compile(lambda x: ((y := x * 2)[:, 0], y[:, 0, :2]), backend="aot_eager")(x)
    with pytest.raises(RuntimeError, match="result of a compiled function"):
        first.zero_()


def test_a_nan_in_a_strided_original_is_no_change():
    x = jagged(sequences(4))
    x[1][1, 1] = torch.nan
    first = torch.compile(lambda x: x[:, 0], backend="aot_eager")(x[..., :2])
    assert torch.equal(first, x[:, 0, :2])


@pytest.mark.parametrize("mode", MODES[1:])
@pytest.mark.parametrize("wrap", [lambda model: model, freeze])
def test_a_copy_of_an_untouched_tensor_is_compared_at_most_once(wrap, mode):
    model = wrap(torch.nn.Sequential(torch.nn.Linear(4, 4), First(4, 4)))
    with mode():
        for _ in range(2):
            hidden, first, *_ = model(jagged(sequences(4, dtype=torch.float32)))
        first.sum()
        with profile() as seen:
            first.sum()
    assert not {"aten::index_select", "aten::equal"} & {event.name for event in seen.events()}
    assert torch.equal(first, hidden[:, 0])
