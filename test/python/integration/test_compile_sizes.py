"""Under torch.compile, code that uses the ragged size gives the eager answer on later batches."""

import asserting
import pytest
import torch
import torch.nn.functional as F
from oracle import jagged, sequences

from torch_jagged import FallbackWarning, recurrence
from torch_jagged._tensor import traced_size


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def batch(*lengths):
    return jagged(sequences(2, lengths=lengths))


def compiled(function, fullgraph=False):
    return torch.compile(function, backend="aot_eager", fullgraph=fullgraph)


CASES = {
    "derived end": (lambda x: x[:, : x.size(1) - 1].sum(1) + x[:, : x.size(1) // 2].sum(1), True),
    "recurrence": (lambda x: recurrence(0.5, x), True),
    "float": (lambda x: x * (x.size(1) * 0.5) if x.size(1) < 1e4 else x, False),
    "position": (lambda x: x[:, x.size(1) // 2], True),
    "position in a table": (lambda x: x + torch.arange(9.0)[x.size(1) - 1], False),
    "truth": (lambda x: x + 1 if x.size(1) % 2 else x, False),
    "range": (lambda x: sum(x[:, i] for i in range(x.size(1))), False),
}


@pytest.mark.parametrize("name", CASES)
def test_the_eager_answer(name):
    function, fullgraph = CASES[name]
    fast = compiled(function, fullgraph)
    for x in (batch(4, 4), batch(3, 3, 3), batch(6, 6)):
        torch.testing.assert_close(fast(x), function(x))


def clear_the_second_half(t, j):
    t[:, j // 2 :] = 0


def store_the_size(t, j):
    t[:, :1] = j


def clear_the_last_row(t, j):
    t[:, j - 1] = 0


def add_in_the_middle(t, j):
    t[:, j // 2, 0] += 1


def scale_by_the_size(t, j):
    t *= j


@pytest.mark.parametrize("compiler", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "write",
    [
        clear_the_second_half,
        store_the_size,
        clear_the_last_row,
        add_in_the_middle,
        scale_by_the_size,
    ],
)
def test_a_write_that_uses_the_size(write, compiler):
    def function(x):
        t = x * 2
        write(t, x.size(1))
        return t

    fast = torch.compile(function, backend=compiler)
    for x in (batch(3, 4), batch(6, 2, 5)):
        torch.testing.assert_close(fast(x), function(x))


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_branch_on_two_inputs_lengths(fullgraph):
    def function(x, y):
        return x + 1 if x.size(1) == y.size(1) else x - 1

    fast = compiled(function, fullgraph)
    for ours, theirs in [((3, 5), (3, 5)), ((2, 6), (5, 3)), ((4, 4), (4, 4)), ((2, 7), (3, 3))]:
        x, y = batch(*ours), batch(*theirs)
        torch.testing.assert_close(fast(x, y), function(x, y))


def test_an_assumption_with_the_number_on_the_left_is_checked():
    fast = compiled(lambda x: x + 1 if 2 < x.size(1) - 1 else x, True)  # noqa: SIM300
    fast(batch(5, 4))
    with pytest.raises(RuntimeError, match="the graph assumes"):
        fast(batch(2, 2))


def test_an_eager_rerun_draws_the_same_numbers():
    def function(x):
        return F.dropout(x) * x[:, :1]

    x = batch(5, 9)
    torch.manual_seed(0)
    with pytest.warns(FallbackWarning):
        got = compiled(function)(x)
    torch.manual_seed(0)
    torch.testing.assert_close(got, function(x))


def test_the_number_of_rows_is_an_input_of_the_graph():
    """Without it, Inductor fails to read a backward graph from its cache in the next process."""
    inputs = []

    def backend(graph, examples):
        inputs.extend(examples)
        return graph

    torch.compile(lambda x: x.sum(1), backend=backend)(batch(5, 9))
    assert [n.node.hint for n in inputs if isinstance(n, torch.SymInt)] == [14]


@pytest.mark.filterwarnings("ignore::torch_jagged.FallbackWarning")
def test_a_write_through_unfold():
    def function(x):
        y = x.repeat(1, 1, 2)
        y.unfold(2, 1, 2).mul_(3)
        return y

    x = batch(3, 2)
    torch.testing.assert_close(compiled(function)(x), function(x))


def test_results_that_share_memory():
    def function(x):
        y = x.sin()
        return y, y[..., :1].mT

    x = batch(3, 2).requires_grad_()
    with pytest.warns(FallbackWarning, match="share their memory"):
        torch.testing.assert_close(compiled(function)(x), function(x))


def test_inputs_that_share_their_offsets():
    def function(x, y):
        return y.view(y.size(0), y.size(1), 2, 1).sum(3) + x

    fast = compiled(function, True)
    for x in (batch(3, 2), batch(4, 1, 5), batch(2, 2, 6, 3)):
        torch.testing.assert_close(fast(x, x.sin()), function(x, x.sin()))


def test_a_bound_that_an_older_torch_would_drop_is_refused(monkeypatch):
    monkeypatch.setattr(traced_size, "DROPS_ASSERTS", True)
    compiled = torch.compile(asserting.bounded, backend="aot_eager", fullgraph=True)
    with pytest.raises(Exception, match="cannot check a bound on a ragged size"):
        compiled(jagged(sequences(lengths=(3, 4))))
