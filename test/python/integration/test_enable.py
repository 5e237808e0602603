"""enable() and disable(), and that other code sees neither."""

import functools
import inspect
import pickle
import subprocess
import sys
import traceback

import pytest
import torch
import torch.nn.functional as F
from oracle import check, jagged, sequences, tokens
from torch import nn
from torch.nested import nested_tensor

import torch_jagged
from torch_jagged import JaggedTensor
from torch_jagged import _patches as patches
from torch_jagged._patches import table

X, IDS = torch.linspace(0.1, 0.9, 24).view(2, 3, 4), torch.tensor([[1, 2], [0, 0]])
OWNERS = list({patch.owner(): None for patch in table.PATCHES})
[BAG] = (patch for patch in table.PATCHES if patch.name == "embedding_bag")
each_patch = pytest.mark.parametrize("patch", table.PATCHES, ids=lambda patch: patch.name)


@pytest.fixture(autouse=True)
def disabled(backend):
    torch_jagged.disable()


def before_and_after(observe):
    before = observe()
    torch_jagged.enable()
    return before, observe()


def function_of(patch):
    found = getattr(patch.owner(), patch.name)
    return getattr(found, "__func__", found)


def state():
    functions = map(function_of, table.PATCHES)
    parts = [
        (f, id(f.__code__), f.__defaults__, f.__kwdefaults__, dict(vars(f))) for f in functions
    ]
    return parts, [{name: id(value) for name, value in vars(o).items()} for o in OWNERS]


def is_enabled():
    return type(nested_tensor(sequences(2), layout=torch.jagged)) is JaggedTensor


def test_disable_is_the_inverse_of_enable():
    before = state()
    torch_jagged.enable()
    torch_jagged.enable()
    assert state()[1] == before[1]
    native = jagged(sequences(2))
    torch_jagged.disable()
    assert state() == before
    torch_jagged.disable()
    assert state() == before
    assert not is_enabled()
    assert type(native.softmax(1)) is JaggedTensor


@each_patch
def test_a_function_looks_the_same(patch):
    def looks():
        f = function_of(patch)
        source = patch.condition and inspect.getsource(f)
        pickled = pickle.dumps(getattr(patch.owner(), patch.name))
        return f, inspect.signature(f), f.__doc__, dict(vars(f)), source, pickled

    before, after = before_and_after(looks)
    assert before == after
    assert pickle.loads(after[-1]) == getattr(patch.owner(), patch.name)


@pytest.mark.parametrize("name", ["empty", "ones", "rand", "randn", "zeros"])
def test_a_factory_is_still_found_in_sets(name):
    """torch keeps such sets too: `with torch.device(...)` acts on the functions in one."""
    held = {getattr(torch, name)}
    torch_jagged.enable()
    assert getattr(torch, name) in held


def test_references_from_before_take_jagged_input():
    bag, mean, narrow = F.embedding_bag, torch.masked.mean, torch.nested.narrow
    attend = nn.MultiheadAttention(4, 2, batch_first=True).double().forward
    torch_jagged.enable()
    table = torch.randn(6, 3, dtype=torch.float64)
    check(lambda i: bag(i, table), tokens(6), layout="holes", order=0)
    check(lambda x: mean(x, 1, mask=x >= x.mean(1, True)), sequences(2), layout="holes")
    check(lambda x: attend(x, x, x)[0], sequences(4), layout="holes")
    assert type(narrow(X, 1, 0, torch.tensor([1, 2]), torch.jagged)) is JaggedTensor


@each_patch
def test_a_function_that_cannot_be_patched_leaves_all_alone(patch, monkeypatch):
    before = state()
    with monkeypatch.context() as context:
        context.setitem(patches._FUNCTIONS, patch, None)
        with pytest.raises(RuntimeError, match=rf"cannot patch .*\.{patch.name}, so torch is"):
            torch_jagged.enable()
    assert state() == before
    torch_jagged.enable()
    assert is_enabled()


def renamed(ids, table):
    return table[ids]


@pytest.mark.parametrize("other", [renamed, lambda *args: None, eval("lambda input: None")])
def test_another_function_in_the_place_of_torchs_is_refused(other, monkeypatch):
    monkeypatch.setitem(patches._FUNCTIONS, BAG, other)
    with pytest.raises(RuntimeError, match=r"cannot patch torch\.nn\.functional\.embedding_bag"):
        torch_jagged.enable()
    assert not is_enabled()


def test_a_failure_in_the_last_step_is_rolled_back(monkeypatch):
    torch_jagged.enable()
    j = jagged(sequences()).size(1)
    torch_jagged.disable()
    before = state()
    monkeypatch.setattr(table, "TAKE_SEVERAL_SIZES", [torch.ones, "no function"])
    with pytest.raises(RuntimeError, match="expected a built-in function"):
        torch_jagged.enable()
    assert state() == before
    with pytest.raises(TypeError):
        torch.ones(j, j)


@pytest.mark.parametrize("before_import", [True, False])
def test_the_wrappers_of_other_libraries_stay(before_import, monkeypatch):
    inner = F.embedding_bag

    def wrapper(*args):
        return inner(*args) * 2

    monkeypatch.setattr(F, "embedding_bag", wrapper)
    if before_import:
        monkeypatch.setitem(patches._FUNCTIONS, BAG, functools.wraps(inner)(wrapper))
    torch_jagged.enable()
    check(lambda i: F.embedding_bag(i, X.view(6, 4)), tokens(6), layout="holes", order=0, tol=1e-6)
    torch_jagged.disable()
    assert F.embedding_bag is wrapper


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2)
        self.bag = nn.EmbeddingBag(5, 3)

    def forward(self, x, ids):
        return (
            self.attention(x, x, x)[0],
            self.bag(ids),
            F.embedding_bag(ids, x[0]),
            F.binary_cross_entropy(x, x, x[0]),
        )


class Masked(Dense):
    def forward(self, x, ids):
        reduced = torch.masked.mean(x, 1, mask=x > 0.3), torch.masked.softmax(x, 1)
        return *super().forward(x, ids), *reduced


def test_dense_results_and_calls_are_the_same():
    """The branch costs a test of a type, and no call."""
    model = Masked()
    model(X, IDS)

    def run():
        calls = []
        sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_name)))
        try:
            results = model(X, IDS)
        finally:
            sys.setprofile(None)
        return [result.tolist() for result in results], calls

    before, after = before_and_after(run)
    assert before == after


@pytest.mark.parametrize(
    "call",
    [
        lambda: F.embedding_bag(IDS),
        lambda: F.embedding_bag(IDS, X[0], mode="median"),
        lambda: F.binary_cross_entropy(X, X[0], X),
        lambda: torch.masked.sum(X, 1, True),
        lambda: torch.masked.amax(None, 1),
        lambda: nn.MultiheadAttention(4, 2)(X, X, X, unknown=1),
        lambda: torch.nested.narrow(X, 1, 0.5, 1),
        lambda: torch.testing.assert_close(X, -X),
    ],
)
def test_dense_errors_are_the_same(call):
    def error():
        with pytest.raises(Exception, match=r".") as caught:
            call()
        return caught.type, str(caught.value), [tuple(f) for f in traceback.extract_tb(caught.tb)]

    before, after = before_and_after(error)
    assert before == after


def test_a_dense_warning_blames_the_caller():
    torch_jagged.enable()
    with pytest.warns(UserWarning, match="Argument order") as caught:
        F.embedding_bag(X[0], IDS)
    assert [warning.filename for warning in caught] == [__file__]


def test_torch_function_is_given_the_same_functions():
    class Spy(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func

    def seen():
        with Spy():
            return F.embedding_bag(IDS, X), F.binary_cross_entropy(X, X)

    before, after = before_and_after(seen)
    assert before == after


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_dense_code_scripts():
    """There is no run before enable(), whose functions TorchScript would keep and use again."""
    model = Dense()
    want = model(X, IDS)
    torch_jagged.enable()
    torch.testing.assert_close(torch.jit.script(model)(X, IDS), want)


def test_fx_traces_the_same_graph():
    before, after = before_and_after(lambda: torch.fx.symbolic_trace(Dense()).code)
    assert before == after


def test_dynamo_traces_the_same_graph():
    model = Masked()

    def trace():
        graphs = []
        torch.compiler.reset()
        compiled = torch.compile(model, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
        torch.testing.assert_close(compiled(X, IDS), model(X, IDS))
        return [graph.code for graph in graphs]

    before, after = before_and_after(trace)
    assert before == after


@pytest.mark.parametrize("layout", ["packed", "holes"])
def test_stock_tensors_give_stock_results(layout):
    x = jagged(sequences(2), layout)

    def results():
        made = x.sin(), x + x, x.contiguous(), x.clone(memory_format=torch.contiguous_format)
        return [(type(y), [part.tolist() for part in y.unbind()]) for y in made]

    before, after = before_and_after(results)
    assert before == after


@pytest.mark.parametrize("layout", ["packed", "holes"])
def test_sizes_compare_with_those_of_a_stock_tensor(layout):
    parts = sequences(2, lengths=(3, 1, 4))
    stock, longer = jagged(parts, layout), jagged(sequences(2, lengths=(4, 2, 5)), layout)
    torch_jagged.enable()
    x = jagged(parts)
    assert x.shape == stock.shape == x.shape != longer.shape
    assert x.size(1) < longer.size(1)
    assert longer.size(1) - x.size(1) == 1
    torch.testing.assert_close(x, stock)
    torch.testing.assert_close(stock, x)


@pytest.mark.parametrize(
    ("ours", "theirs", "layout"), [((0, 3, 4), (3, 1), "packed"), ((3, 1), (1, 4, 5), "holes")]
)
def test_stock_offsets_are_not_taken_for_lengths(ours, theirs, layout):
    stock = jagged(sequences(2, lengths=theirs), layout)
    torch_jagged.enable()
    assert jagged(sequences(2, lengths=ours)).size(1) != stock.size(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda t: t.softmax(-1).log_softmax(-1),
        lambda t: F.rms_norm(F.layer_norm(t, (4,)), (4,)).to(torch.float32),
        lambda t: t.unflatten(-1, (2, 2)),
    ],
)
def test_stock_nested_tensors_still_compile(function):
    x = nested_tensor(sequences(4), layout=torch.jagged)
    got = torch.compile(function, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(got.values(), function(x).values())


def test_a_bare_import_changes_nothing_of_torch():
    """But for the kernels on the keys that only our tensors carry."""
    script = """
import sys, torch
def state():
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    lines = (line for name in names for line in (name, *torch._C._dispatch_dump(name).splitlines()))
    owners = [module for name, module in sys.modules.items() if name in loaded]
    owners += [torch.Tensor, torch._C.TensorBase, torch.nn.Module, torch.SymInt]
    members = [(key, value, getattr(value, "__code__", None))
               for owner in owners for key, value in vars(owner).items()
               if type(value) in (type(state), type(len), type, type(list.pop))]
    return sorted(line for line in lines if "PrivateUse3" not in line), members
loaded = {name for name in sys.modules if name.partition(".")[0] == "torch"}
kernels, members = state()
import torch_jagged
now = state()
assert now[0] == kernels, set(now[0]) ^ set(kernels)
assert set(members) <= set(now[1]), set(members) - set(now[1])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_table_of_patches_gives_each_a_reason():
    assert all(patch.reason for patch in table.PATCHES)
    assert len({(patch.path, patch.name) for patch in table.PATCHES}) == len(table.PATCHES)


def test_idioms_of_torch_nested():
    torch_jagged.enable()
    parts = [torch.randn(n, 6) for n in (3, 1, 2)]
    x = torch.nested.nested_tensor(parts, layout=torch.jagged)
    x._ragged_idx = 1
    with pytest.raises(RuntimeError, match="expected 1, the dim that is ragged, but got 2"):
        x._ragged_idx = 2
    for sizes in ((-1, -1, 2, 3), (3, -1, 2, -1), (-1, -1, -1, 3), (-1, x.size(1), 2, -1)):
        torch.testing.assert_close(x.view(sizes).unbind(), [part.view(-1, 2, 3) for part in parts])
    torch.testing.assert_close(torch.Tensor(x).unbind(), parts)
