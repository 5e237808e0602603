"""Turns steps written as ordinary tensor code into source text, and works out what each dim is.

A step computes with `Value`s. Each op on one runs on three small dense probes: a short sequence, a
long one, and a batch of short ones. A dim that follows the length is ragged, and the dim that
follows the batch size is the batch. The library takes no part in this.
"""

import operator
from dataclasses import dataclass

import torch

PROBE_BATCHES = (1, 1, 11)
PROBE_LENGTHS = {"own": (3, 12, 3), "other": (4, 10, 4)}


class Unfit(Exception):
    """The step does not apply here, so another is drawn."""


def require(condition):
    if not condition:
        raise Unfit


@dataclass(frozen=True)
class Input:
    """An argument of a chain. `shape` leaves out the batch dim and the ragged dim."""

    name: str
    kind: str  # "own" or "other" lengths if jagged; else "shared", "rows" or "counts"
    shape: tuple[int, ...]


class Value:
    """An expression, with its result on each probe.

    `origin` says how much the library can know about the batch dim:
    - "batch": a jagged tensor that comes from a jagged input, so its batch dim is certain;
    - "size": made from a ragged size, and has not met such a tensor, so only sizes can tell;
    - "dense": a plain tensor or number.
    """

    def __init__(self, recorder, text, probes, origin):
        self.recorder, self.text, self.probes, self.origin = recorder, text, probes, origin
        self.operand = text  # in brackets, where precedence needs them
        # For each dim, its size on each probe. Dims that are equal here are equal in the chain.
        self.dims = list(zip(*(getattr(probe, "shape", ()) for probe in probes), strict=True))
        self.rank = len(self.dims)
        self.ragged = [d for d, (a, b, c) in enumerate(self.dims) if a == c != b]
        self.regular = [d for d, (a, b, c) in enumerate(self.dims) if a == b == c]
        self.batch = self.dims.index(PROBE_BATCHES) if PROBE_BATCHES in self.dims else None
        self.inner = [d for d in range(self.rank) if d != self.batch]

    @property
    def dtype(self):
        return self.probes[1].dtype

    @property
    def mT(self):
        return self.recorder.apply(f"{self.operand}.mT", operator.attrgetter("mT"), self)

    @property
    def data(self):
        return self.recorder.apply(f"{self.operand}.data", operator.attrgetter("data"), self)

    @property
    def shape(self):
        probes = [probe.shape for probe in self.probes]
        return Value(self.recorder, f"{self.operand}.shape", probes, self._size_origin(self.ragged))

    def size(self, dim):
        """A number for a regular dim, and otherwise an expression that serves any batch."""
        dim %= self.rank
        if dim in self.regular:
            return self.dims[dim][0]
        origin = self._size_origin(dim in self.ragged)
        return Value(self.recorder, f"{self.operand}.size({dim})", self.dims[dim], origin)

    def sizes(self):
        return [self.size(dim) for dim in range(self.rank)]

    @staticmethod
    def _size_origin(is_ragged):
        return "size" if is_ragged else "dense"

    def __getattr__(self, name):
        def run(tensor, *args, **kwargs):
            return getattr(tensor, name)(*args, **kwargs)

        def method(*args, **kwargs):
            text = f"{self.operand}.{name}({_arguments(args, kwargs)})"
            result = self.recorder.apply(text, run, self, *args, **kwargs)
            if name.startswith("new_"):  # takes only a dtype and a device from `self`
                result.origin = "size"
            return result

        return method

    def __getitem__(self, index):
        text = f"{self.operand}[{_index(index)}]"
        return self.recorder.apply(text, operator.getitem, self, index)

    def __setitem__(self, index, value):
        text = f"{self.operand}[{_index(index)}] = {_text(value)}"
        self.recorder.do(self.recorder.apply(text, operator.setitem, self, index, value))


def _define_operator(name, symbol):
    def apply(recorder, *operands):
        text = f" {symbol} ".join(a.operand if isinstance(a, Value) else repr(a) for a in operands)
        result = recorder.apply(text, getattr(operator, name), *operands)
        result.operand = f"({text})"
        return result

    setattr(Value, f"__{name}__", lambda self, other: apply(self.recorder, self, other))
    setattr(Value, f"__r{name}__", lambda self, other: apply(self.recorder, other, self))


for _name, _symbol in {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "truediv": "/",
    "floordiv": "//",
    "mod": "%",
    "pow": "**",
    "matmul": "@",
    "lt": "<",
    "gt": ">",
    "le": "<=",
    "ge": ">=",
}.items():
    _define_operator(_name, _symbol)


class Module:
    """Stands in for a module of torch, and records calls of its functions."""

    def __init__(self, name, module):
        self._name, self._module = name, module

    def __getattr__(self, name):
        member = getattr(self._module, name)

        def function(*args, **kwargs):
            text = f"{self._name}.{name}({_arguments(args, kwargs)})"
            first = next(_values(args), None)
            require(first is not None)
            return first.recorder.apply(text, member, *args, **kwargs)

        return function if callable(member) else member


def _values(argument):
    if isinstance(argument, Value):
        yield argument
    elif isinstance(argument, list | tuple):
        for item in argument:
            yield from _values(item)


def _on_probe(argument, i):
    if isinstance(argument, Value):
        return argument.probes[i]
    if isinstance(argument, list | tuple):
        return type(argument)([_on_probe(item, i) for item in argument])
    return argument


def _text(argument):
    if isinstance(argument, Value):
        return argument.text
    if isinstance(argument, list | tuple):
        return f"[{', '.join(map(_text, argument))}]"
    if isinstance(argument, slice):
        bounds = (argument.start, argument.stop, argument.step)
        return ":".join("" if b is None else str(b) for b in bounds[: 3 if argument.step else 2])
    return repr(argument)


def _index(index):
    return ", ".join(map(_text, index)) if isinstance(index, tuple) else _text(index)


def _arguments(args, kwargs):
    return ", ".join([*map(_text, args), *(f"{k}={_text(v)}" for k, v in kwargs.items())])


class Recorder:
    """A chain while it is being drawn: its inputs, its lines and its random choices."""

    def __init__(self, random, batch_size, widths, dtype, autocast):
        self.random, self.batch_size, self.widths = random, batch_size, widths
        self.dtype, self.autocast = dtype, autocast
        self.inputs, self.lines = [], []
        self.results = []  # of the steps so far, for later steps to use again
        self.steps = 0
        self.writes_input = False
        self.can_wait = False  # whether the current step works without knowing the batch dim
        self.ambiguous_batch_sizes = set()

    def pick(self, options):
        options = list(options)
        require(options)
        return self.random.choice(options)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def dim(self, x, among=None):
        """A dim of `x`, by default any but the batch, and counted from either end."""
        dim = self.pick(x.inner + x.ragged if among is None else among)
        return dim - x.rank if self.chance(0.3) else dim

    def width(self):
        return self.pick(self.widths)

    def input(self, kind, *shape):
        names = {"own": "x", "other": "z", "shared": "w", "rows": "rows", "counts": "counts"}
        name = names[kind] + str(len(self.inputs) or "")
        self.inputs.append(Input(name, kind, shape))
        if kind in PROBE_LENGTHS:
            leading = zip(PROBE_BATCHES, PROBE_LENGTHS[kind], strict=True)
        else:
            leading = [() if kind == "shared" else (batch,) for batch in PROBE_BATCHES]
        dtype = torch.int64 if kind == "counts" else self.dtype
        probes = [torch.ones((*sizes, *shape), dtype=dtype) for sizes in leading]
        return Value(self, name, probes, "batch" if kind in PROBE_LENGTHS else "dense")

    def weight(self, *shape):
        return self.input("shared", *shape)

    def apply(self, text, function, /, *args, **kwargs):
        try:
            probes = [
                function(*_on_probe(args, i), **{k: _on_probe(v, i) for k, v in kwargs.items()})
                for i in range(len(PROBE_BATCHES))
            ]
        except (RuntimeError, IndexError, ValueError) as error:
            raise Unfit from error
        require(len({len(getattr(probe, "shape", ())) for probe in probes}) == 1)
        result = Value(self, text, probes, "dense")
        require(len(result.ragged) <= 2)
        operands = list(_values([args, list(kwargs.values())]))
        origins = {operand.origin for operand in operands}
        if "batch" in origins:
            if result.ragged or isinstance(probes[0], tuple):
                result.origin = "batch"
        elif "size" in origins:
            result.origin = "size"
            if not (self.can_wait and result.ragged):
                self.settle(result, *operands)
        return result

    def settle(self, *values):
        """The library must now decide which dims of `values` are the batch, and goes by size.

        A regular dim of the batch's size may be taken for the batch. The chain must then be refused
        on batches of other sizes, as the manual says.
        """
        self.ambiguous_batch_sizes |= {
            v.size(d) for v in values if v.origin == "size" for d in v.regular
        }

    def read(self, value):
        """For the chain's result. A batch dim that is still in doubt cannot be read off."""
        self.settle(value)
        require(value.origin != "size" or self.batch_size not in map(value.size, value.regular))

    def let(self, value):
        """Names a value, so that it is computed here and only once."""
        if value.text.isidentifier():
            return value
        name = f"v{len(self.lines) + 1}"
        self.lines.append(f"{name} = {value.text}")
        return Value(self, name, value.probes, value.origin)

    def do(self, value):
        self.lines.append(value.text)

    def attempt(self, function, *args):
        """The result of `function(self, *args)`, or None and no trace of it if it is unfit."""
        lists = (self.inputs, self.lines, self.results)
        counts = list(map(len, lists))
        state = self.steps, self.writes_input, set(self.ambiguous_batch_sizes)
        try:
            return function(self, *args)
        except Unfit:
            for items, count in zip(lists, counts, strict=True):
                del items[count:]
            self.steps, self.writes_input, self.ambiguous_batch_sizes = state
            return None
