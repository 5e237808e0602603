"""The ragged size while a tracer runs the user's code.

torch's symbol for a ragged size takes no arithmetic, and answers comparisons by assumptions that
may not hold, such as `j >= 2`. So user code gets a subclass that computes with the lengths.

Private parts of torch, and why no supported way exists:
- Dynamo's current translator and its guard builder: nothing public adds a guard on an input.
- Dynamo's `unimplemented`: outside an op, no other error makes it break the graph.
- `SymInt.node` and its `ShapeEnv`: only they know which input a symbol came from. Dynamo turns a
  size into a number by the node's `guard_int`, and never asks the size itself.
- `sys._getframe`: a tensor cannot otherwise tell the user's code from the tracer's own.
"""

import operator
import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import SymInt, Tensor

from .. import _C
from .size import ARITHMETIC, COMPARISONS, RaggedFloat, RaggedSize
from .tracing import current_translator, recording, traced_count

_ops = torch.ops.jagged
Comparison = Callable[[Any, Any], Any]
# These read shapes to build a graph, and expect torch's own symbols.
_TRACERS = ("torch._", "torch.export", "torch.fx.experimental", "torch.fx.passes", "torch.utils.")
DROPS_ASSERTS = torch.__version__ < "2.14"  # those on a truth value that the graph computes
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "floordiv": 1}
_RUNS_USER_CODE = "run_node"
_COMPARISONS = [getattr(operator, name) for name in COMPARISONS]


def _break_graph(reason: str) -> NoReturn:
    if current_translator() is not None:
        from torch._dynamo.exc import unimplemented
        from torch._dynamo.utils import get_current_node

        if get_current_node() is None:
            unimplemented(gb_type="ragged size", context="", explanation=reason, hints=[])
    raise NotImplementedError(reason)


def _refuse_number(*_: object) -> NoReturn:
    _break_graph("a ragged size has no values while a graph is traced")


class TracedSize(RaggedSize):
    """A ragged size whose lengths are known only when the graph runs."""

    def __init__(self, size: SymInt) -> None:
        super().__init__(size.node)
        self._holder = _C.hold(size)
        if size.node.is_symbolic():
            vars(size.node)["guard_int"] = _refuse_number

    def each(self) -> list[int]:
        _refuse_number()

    @staticmethod
    def _combine(a: Any, code: int, b: Any) -> Any:
        if not (_is_size(a) and _is_size(b)):
            return NotImplemented
        if code > ARITHMETIC.index("sym_max"):  # the result could be a float
            _refuse_number()
        # The graph would have to assume the answer to a comparison of these results.
        name = ARITHMETIC[code]
        if type(b) is int and b == _NEUTRAL.get(name):
            return a
        if type(a) is int and a == _NEUTRAL.get(name) and name in ("add", "mul"):
            return b
        if name == "sub" and _is_ragged(a) and _is_ragged(b) and _is_same(a, b):
            return 0
        return TracedSize(_ops._size_arithmetic.default(a, code, b))

    def _compare(self, code: int, other: Any) -> Any:
        return _compare(self, _COMPARISONS[code], other) if _is_size(other) else NotImplemented

    def __reduce__(self) -> tuple[Any, ...]:
        return SymInt, (self.node,)

    __hash__ = SymInt.__hash__


def for_caller(size: SymInt) -> SymInt:
    """A fake tensor's ragged size, for the code outside this package that asks for it."""
    frame = sys._getframe(1)
    while frame.f_globals.get("__package__") == __package__ and frame.f_back:
        frame = frame.f_back
    is_tracer = frame.f_globals.get("__name__", "").startswith(_TRACERS)
    if is_tracer and frame.f_code.co_name != _RUNS_USER_CODE:
        return size
    if is_tracer and (translator := current_translator()) and not translator.output.export:
        # Dynamo drops an input of which only a size is used, but that size needs its offsets.
        node = frame.f_locals["node"]
        node.graph.call_function(keep, (node.args[0],))
    return TracedSize(size)


def keep(x: Tensor) -> None:
    """A use of `x` in Dynamo's graph."""


def _is_size(value: object) -> bool:
    if isinstance(value, float | torch.SymFloat | RaggedFloat):
        _refuse_number()
    return isinstance(value, int | SymInt)


def _is_ragged(value: object) -> bool:
    return isinstance(value, SymInt) and value.node.is_nested_int()


def _is_same(a: SymInt, b: SymInt) -> bool:
    if a.node.is_symbolic():
        return bool(a.node.expr == b.node.expr)
    return _C.compare(a, COMPARISONS.index("eq"), b) is True


def _compare(size: TracedSize, op: Comparison, other: Any) -> Any:
    if _is_ragged(other) and _is_same(size, other):
        return op(0, 0)
    translator = current_translator()
    if translator is None or translator.output.export:
        return _checked_in_graph(size, op, other)
    if (answer := _guarded(translator, size, op, other)) is not None:
        return answer
    if translator.one_graph:
        return _checked_in_graph(size, op, other)
    _break_graph("comparing a ragged size needs the lengths")


def _input_source(size: SymInt) -> Any:
    """How Dynamo reads this size from a tensor that the compiled function is given, if it can."""
    node: Any = size.node
    sources = node.shape_env.var_to_sources.get(node.expr, [])
    return next((source for source in sources if hasattr(source, "prop")), None)


def _name_of(source: Any) -> str:
    name = source.base.name
    return name if isinstance(name, str) else str(name())


def _given(translator: Any, source: Any) -> Any:
    scope = {"L": translator.output.local_scope, "G": translator.output.global_scope}
    return eval(_name_of(source), scope)


def _guarded_equality(translator: Any, *sources: Any) -> bool:
    """Whether two inputs have equal lengths. The graph then serves only pairs with that answer."""
    from torch._dynamo.guards import install_guard

    ours, theirs = (Tensor.size(_given(translator, source), source.idx) for source in sources)
    answer = bool(ours == theirs)
    sizes = [f"torch.Tensor.size({_name_of(source)}, {source.idx})" for source in sources]
    code = [f"bool({' == '.join(sizes)}) is {answer}"]
    install_guard(
        sources[0].base.make_guard(
            lambda builder, _: builder.add_python_lambda_leaf_guard_to_root(code, code)
        )
    )
    return answer


def _guarded(translator: Any, size: SymInt, op: Comparison, other: Any) -> bool | None:
    """The eager answer for an input's size. The graph then serves only inputs that share it."""
    from torch._dynamo.guards import install_guard

    source = _input_source(size)
    if source is None:
        return None
    if _is_ragged(other):
        if op not in (operator.eq, operator.ne) or _input_source(other) is None:
            return None
        return bool(op(_guarded_equality(translator, source, _input_source(other)), True))
    number = int(other)

    def ask(x: Tensor) -> bool | None:
        try:
            return bool(op(Tensor.size(x, source.idx), number))
        except RuntimeError:  # the sequences disagree
            return None

    answer = ask(_given(translator, source))
    if answer is None:
        return None

    def add_guard(builder: Any, guard: Any) -> None:
        description = [f"{op.__name__}({guard.name}.size({source.idx}), {number}) is {answer}"]
        manager = builder.get_guard_manager(guard)
        manager.add_lambda_guard(
            lambda x: x.is_nested and ask(x) is answer, description, guard.user_stack
        )

    install_guard(source.base.make_guard(add_guard))
    return answer


def _usual_answer(op: Comparison, other: Any) -> bool | None:
    """What a branch assumes where the graph cannot break. The graph checks it when it runs."""
    if op in (operator.eq, operator.ne):
        return bool(op(0, 0 if _is_ragged(other) else 1))
    if isinstance(other, int) and other <= 2:  # a test for an empty or a single step
        return bool(op(3, other))
    # An export or a plan needs an answer at once, also for `assert j <= limit`.
    return bool(op(0, 1)) if torch.compiler.is_exporting() or recording.get() else None


def _checked_in_graph(size: TracedSize, op: Comparison, other: Any) -> Any:
    def check(holds: Tensor, message: str) -> None:
        # The check raises its own error. The assertion keeps a compiler from dropping it.
        passed = _ops._check.default(holds, [lengths], message, False)
        torch._assert_async(passed, "a check of a ragged size failed")

    lengths = _ops._size_values.default(size)
    bound = _ops._size_values.default(other) if _is_ragged(other) else other
    each = op(lengths, bound)
    whole = each.any() if op is operator.ne else each.all()
    check(each == whole, "comparing a ragged size has no one answer: sequence {} has {0}")
    usual = _usual_answer(op, other)
    if usual is None:
        if DROPS_ASSERTS:
            _break_graph("before torch 2.14, a graph cannot check a bound on a ragged size")
        return traced_count(whole)
    message = f"the graph assumes that {op.__name__}(ragged size, {other}) is {usual}"
    check((whole == usual).expand_as(lengths), message + ", but sequence {} has {0}")
    if current_translator() is not None:  # whose graph holds the comparison, and not these ops
        from torch._dynamo.utils import get_current_node

        node = get_current_node()
        if node is None:
            _break_graph("the truth of a ragged size needs the lengths")
        # With the number on the left, the node holds the mirrored comparison.
        if node.target in (*_COMPARISONS, operator.truth, operator.not_):
            node.graph.call_function(
                assume, (node, usual != (node.target is operator.not_), message)
            )
    return usual


def assume(answer: bool, usual: bool, message: str) -> None:
    if answer != usual:
        raise RuntimeError(f"{message}. Compile without fullgraph=True to allow both")
