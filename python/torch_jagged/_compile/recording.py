"""Records the dense ops that code runs on fake tensors with symbolic sizes, on this thread alone.

It records below autograd, so `linear`, `layer_norm` and `reshape` stay whole. A jagged tensor's
rules run before it, and it sees only what they call.

Private parts of torch, and why no supported way exists:
- `FakeTensorMode`, `ShapeEnv` and its tables: `torch.export` and `make_fx`, which use them, change
  classes and flags that other threads see.
- `_push_mode`: entering a mode in the usual way sets flags of that kind too.
- `_AutoDispatchBelowAutograd`, `enable_python_dispatcher`: only with them do whole ops reach a
  mode, and take symbolic sizes.
"""

import contextlib
import contextvars
import logging
import operator
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import sympy
import torch
from torch import SymInt, Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import Source
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental import _config
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode, _pop_mode, _push_mode

from .. import _C
from .._tensor.internals import tree_flatten, tree_map_only
from .._tensor.tracing import lowered, recording
from .graphs import calls, is_op, is_view, key_of, name_of, named, storage_of, value_of, written_by

_aten = torch.ops.aten
# A branch in one of these decides the shape of its result, so it must be guarded.
_BRANCHING = ("narrow", "select", "slice", "squeeze")
# In an older torch, changing a setting would change it for every thread.
_HAS_LOCAL_SETTINGS = isinstance(
    getattr(_config._config["backed_size_oblivious"], "user_override", None),  # type: ignore[attr-defined]
    contextvars.ContextVar,
)
_RATES = ("train", "training", "p", "dropout_p", "dropout")

# torch logs the errors of fake tensors. Those of a recording are no fault of the user's.
for _name in (FakeTensor.__module__, ShapeEnv.__module__):
    logging.getLogger(_name).addFilter(lambda _: recording.get() is None)


class Unrecordable(Exception):
    """No graph can stand for the code, for the reason given."""


class _Size(Source):
    """A symbol needs a source. No guard is ever printed, so the name only has to be its own."""

    def __init__(self, number: int) -> None:
        vars(self)["number"] = number

    @property
    def _name_template(self) -> str:
        return f"size{vars(self)['number']}"

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other


def _draws(op: Any, given: dict[str, Any]) -> bool:
    is_off = any(
        given.get(name, True) in (False, 0) for name in _RATES if name != "p" or "train" in given
    )
    return torch.Tag.nondeterministic_seeded in op.tags and not is_off


@contextlib.contextmanager
def for_all_sizes(is_on: bool = True) -> Iterator[None]:
    """A real op will make its own choices, so those of its shape function need no guards."""
    config: Any = _config
    with enable_python_dispatcher(), contextlib.ExitStack() as stack:
        if is_on and _HAS_LOCAL_SETTINGS:
            stack.enter_context(config.patch(backed_size_oblivious=True))
        yield


class Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.sizes = ShapeEnv(duck_shape=False)
        self.fakes = FakeTensorMode(shape_env=self.sizes, allow_fallback_kernels=False)
        self.fakes.cache_enabled = False  # Making a tensor from its entry takes longer than the op.
        self.graph = fx.Graph()
        self._results: dict[Hashable, Tensor] = {}
        self._shapes: dict[torch.Size, list[Any]] = {}
        self._nodes: dict[int, tuple[Tensor, fx.Node]] = {}
        self._bound: set[sympy.Symbol] = set()
        self._failure: Exception | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it

    def _add(self, value: Any, kind: str, target: Any, *args: Any) -> fx.Node:
        node = self.graph.create_node(kind, target)
        node.args, node.meta["val"] = args, value
        if isinstance(value, Tensor):
            self._nodes[id(value)] = value, node
        return node

    def _fake(self, shape: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Tensor:
        meta = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        return FakeTensor(self.fakes, meta, torch.device("cpu"))

    def _bind(self, node: fx.Node, reading: str, dim: int, number: Any) -> None:
        """Notes where a symbol that is new can be read when the graph runs."""
        is_truth = isinstance(number, torch.SymBool)
        symbol: Any = number.node._expr if is_truth or isinstance(number, SymInt) else sympy.true
        fresh = symbol.free_symbols - self._bound
        if len(fresh) == 1 and (symbol.is_Symbol or is_truth):
            self._bound |= fresh
            node.meta.setdefault("binds", []).append((fresh.pop(), reading, dim))

    def new_input(self, example: Tensor) -> Tensor:
        """A contiguous tensor, each size of which is a symbol for any number from 1."""
        # Inputs of one shape, such as the layers of a cache, share their symbols.
        shape = self._shapes.setdefault(example.shape, []) if example.dim() > 1 else []
        for size in example.shape[len(shape) :]:
            source = _Size(len(self._bound) + len(shape))
            symbol = self.sizes.create_symbol(
                size, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
            )
            shape.append(self.sizes.create_symintnode(symbol, hint=size, source=source))
            self.sizes.constrain_symbol_range(symbol, 1, 2**40)
        strides: list[Any] = [1] * len(shape)
        for dim in reversed(range(len(shape) - 1)):
            strides[dim] = strides[dim + 1] * shape[dim + 1]
        fake = self._fake(shape, strides, example.dtype)
        node = self._add(fake, "placeholder", "input")
        for dim, size in enumerate(shape):
            self._bind(node, "size", dim, size)
        node.meta["sizes"] = shape
        return fake

    def constant(self, real: Tensor) -> Tensor:
        """The graph reads this very tensor whenever it runs."""
        if id(real) not in self._nodes:
            if type(real) not in (Tensor, torch.nn.Parameter) or not is_plain(real):
                raise Unrecordable("it holds a tensor that is not a dense one on the CPU")
            fake = self._fake(real.shape, real.stride(), real.dtype)
            node = self._add(fake, "get_attr", "constant")
            node.meta["real"] = real
            if isinstance(real, torch.nn.Parameter):
                vars(fake)["_is_param"] = True  # by which `isinstance` knows a subclass for one
            self._nodes[id(real)] = real, node
        value: Tensor = self._nodes[id(real)][1].meta["val"]
        return value

    def node_of(self, x: Tensor) -> fx.Node:
        return self._nodes[id(x if isinstance(x, FakeTensor) else self.constant(x))][1]

    @contextlib.contextmanager
    def faking(self) -> Iterator[None]:
        """Ops give fake results, and are not recorded."""
        with torch.no_grad(), torch._C._AutoDispatchBelowAutograd(), self.fakes:
            yield

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        tokens = lowered.set(True), recording.set(self)
        with self.faking():
            _push_mode(self)
            try:
                yield
            finally:
                _pop_mode()
                _C.end_traced_run()
                lowered.reset(tokens[0])
                recording.reset(tokens[1])
        if self._failure is not None:  # which the code has caught, and so gone another way
            raise self._failure

    def __torch_dispatch__(
        self, op: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if op.namespace in ("prim", "profiler"):
            return op(*args, **kwargs or {})
        try:
            # A shallow copy comes here without passing that key.
            with torch._C._AutoDispatchBelowADInplaceOrView():
                return self._record(op, args, kwargs or {})
        except Exception as error:
            self._failure = error
            raise

    def _record(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = name_of(op), named(op, args, kwargs)
        if _draws(op, given):
            raise Unrecordable(f"it draws random numbers with {name}")
        if name == "detach_" or (
            name.rstrip("_").endswith("dropout") and len(op._schema.returns) == 1
        ):
            return args[0]
        if torch.Tag.inplace_view in op.tags:
            raise Unrecordable(f"it changes a tensor's shape in place, with {name}")
        with torch.overrides.enable_reentrant_dispatch():
            if torch.is_autocast_enabled("cpu"):
                raise Unrecordable("it turns autocast on")
        if op is _aten._assert_scalar.default:  # The table of sizes has it too.
            return None
        if op in (_aten.lift_fresh.default, _aten.lift_fresh_copy.default):
            op = _aten.clone.default
        args, kwargs = tree_map_only(
            (Tensor, torch.SymFloat, torch.SymBool), self._plain_operand, (args, kwargs)
        )
        shapes = [x.shape for x in tree_flatten(kwargs)[0] if isinstance(x, Tensor)]
        result = self._evaluate(op, args, kwargs)
        if shapes != [x.shape for x in tree_flatten(kwargs)[0] if isinstance(x, Tensor)]:
            raise Unrecordable(f"{name} resizes its `out`")
        self.sizes.pending_fresh_unbacked_symbols.clear()
        self._add_call(op, args, kwargs, result)
        return result

    def _evaluate(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Layers repeat their ops, and a shape function takes a millisecond or more."""
        operands = tree_flatten((args, kwargs))[0]
        key = op, key_of((args, *kwargs.items()))
        if (known := self._results.get(key)) is not None:
            return self._fake(known.shape, known.stride(), known.dtype)
        count = len(self.sizes.var_to_range)
        with for_all_sizes(name_of(op) not in _BRANCHING):
            result = op(*args, **kwargs)
        if (
            isinstance(result, Tensor)
            and is_plain(result)
            and len(self.sizes.var_to_range) == count
        ):
            is_new = all(
                storage_of(x) != storage_of(result) for x in operands if isinstance(x, Tensor)
            )
            if is_new and not any(getattr(x, "constant", None) is not None for x in operands):
                self._results[key] = result
        return result

    def _plain_operand(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            return x if isinstance(x, FakeTensor) else self.constant(x)
        return bool(x) if isinstance(x, torch.SymBool) else float(x)

    def _add_call(self, op: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        args, kwargs = tree_map_only(Tensor, self.node_of, (args, kwargs))
        is_single = not isinstance(result, tuple | list)
        items = tree_flatten(result)[0]
        node = self._add(result if is_single else items, "call_function", op, *args)
        node.kwargs = kwargs
        for i, item in enumerate(items):
            holder = (
                node if is_single else self._add(item, "call_function", operator.getitem, node, i)
            )
            if not isinstance(item, Tensor):
                self._bind(holder, "value", 0, item)
                continue
            if not is_plain(item):
                raise Unrecordable(f"{name_of(op)} gives a tensor that is not dense on the CPU")
            for dim, size in enumerate(item.shape):
                self._bind(holder, "size", dim, size)
            self._bind(holder, "offset", 0, item.storage_offset())

    def assumptions(self) -> list[Any]:
        """What must hold of the symbols for the code to do what it did."""
        sizes = self.sizes
        facts = [guard.expr for guard in sizes.guards]
        facts += [fact.expr for own in sizes.deferred_runtime_asserts.values() for fact in own]
        facts += [sympy.Eq(*pair, evaluate=False) for pair in sizes.replacements.items()]
        for symbol, bounds in sizes.var_to_range.items():
            for relation, end in ((sympy.Ge, bounds.lower), (sympy.Le, bounds.upper)):
                if symbol in self._bound and abs(end) < 2**62:
                    facts.append(relation(symbol, end, evaluate=False))
        return facts

    def holds_only_ones(self, x: Tensor) -> bool:
        """Whether the dense tensor was made so, and nothing has been written to it since."""
        node: Any = self.node_of(x)
        written = {storage_of(value_of(y)) for each in self.graph.nodes for y in written_by(each)}
        while is_op(node) and storage_of(value_of(node)) not in written:
            if calls(node, "new_ones", "ones", "ones_like"):
                return True
            if not is_view(node) and not calls(node, "_to_copy", "clone", "to"):
                break
            node = node.args[0]
        return False


def is_plain(x: Tensor) -> bool:
    return (
        x.device.type == "cpu"
        and x.layout is torch.strided
        and not x.is_nested
        and not x.is_quantized
    )
