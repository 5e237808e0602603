"""Turns a recorded graph, and what it assumes of its sizes, into a plan that C++ runs."""

import functools
import operator
from typing import Any

import sympy
from torch import SymInt, fx

from .. import _C
from .graphs import arguments_of, calls, expression_of, full_name_of, shape_of, value_of
from .recording import Unrecordable

_Do = _C.Arithmetic
# By the name of sympy's class, the step that joins any number of operands.
_JOINS = {
    "Add": _Do.ADD,
    "Mul": _Do.MULTIPLY,
    "FloorDiv": _Do.FLOOR_DIVIDE,
    "CleanDiv": _Do.FLOOR_DIVIDE,
    "Mod": _Do.REMAINDER,
    "PythonMod": _Do.REMAINDER,
    "Min": _Do.LEAST,
    "Max": _Do.MOST,
    "And": _Do.LEAST,
    "Or": _Do.MOST,
    "Equality": _Do.EQUAL,
    "StrictLessThan": _Do.LESS,
}
_READINGS = {"size": _Do.SIZE, "offset": _Do.OFFSET}


class _Assembler:
    def __init__(self, graph: fx.Graph, assumptions: list[Any]) -> None:
        inputs = list(graph.find_nodes(op="placeholder"))
        self.plan, self.waiting = _C.Plan(len(inputs)), assumptions
        self.slots: dict[Any, Any] = {node: _C.Slot(i) for i, node in enumerate(inputs)}
        self.numbers: dict[Any, Any] = {}  # the slot of each expression that has been computed
        for node in inputs:
            self._bind(node)
        for node in inputs:  # Some of them share a symbol.
            for dim, size in enumerate(node.meta["sizes"]):
                found = self.plan.compute(_Do.SIZE, self.slots[node], dim)
                self.plan.compute(
                    _Do.REQUIRE, self.plan.compute(_Do.EQUAL, found, self.operand(size)), 0
                )
        self._require_known()

    def _bind(self, node: fx.Node) -> None:
        for symbol, reading, dim in node.meta.get("binds", ()):
            slot = self.slots[node]
            is_value = reading == "value"
            self.numbers[symbol] = (
                slot if is_value else self.plan.compute(_READINGS[reading], slot, dim)
            )

    def _require_known(self) -> None:
        known = [fact for fact in self.waiting if fact.free_symbols <= self.numbers.keys()]
        self.waiting = [
            fact for fact in self.waiting if not fact.free_symbols <= self.numbers.keys()
        ]
        for fact in dict.fromkeys(known):
            self.plan.compute(_Do.REQUIRE, self.number(fact), 0)

    def number(self, expression: Any) -> Any:
        """A slot or an int."""
        if isinstance(expression, int | sympy.Integer):
            return int(expression)
        if expression in (sympy.true, sympy.false):
            return int(bool(expression))
        if expression not in self.numbers:
            self.numbers[expression] = self._computed(expression)
        return self.numbers[expression]

    def _computed(self, expression: Any) -> Any:
        kind, parts, do = type(expression).__name__, expression.args, self.plan.compute
        if kind in ("Add", "Mul") and (fraction := expression.as_numer_denom())[1] != 1:
            return do(_Do.FLOOR_DIVIDE, *map(self.number, fraction))
        if kind in _JOINS:
            return functools.reduce(functools.partial(do, _JOINS[kind]), map(self.number, parts))
        if kind in ("Pow", "PowByNatural") and parts[1].is_Integer and parts[1] > 0:
            factors = [self.number(parts[0])] * int(parts[1])
            return functools.reduce(functools.partial(do, _Do.MULTIPLY), factors)
        if kind == "StrictGreaterThan":
            return do(_Do.LESS, self.number(parts[1]), self.number(parts[0]))
        if kind in ("Not", "Unequality", "GreaterThan", "LessThan"):
            step = {"Not": _Do.MOST, "Unequality": _Do.EQUAL}.get(kind, _Do.LESS)
            a, b = (parts[-1], parts[0]) if kind == "LessThan" else (parts[0], parts[-1])
            return do(_Do.EQUAL, do(step, self.number(a), self.number(b)), 0)
        raise Unrecordable(f"a plan cannot compute the size {expression}")

    def operand(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self.operand, value))
        if isinstance(value, fx.Node):
            return value.meta["real"] if value.op == "get_attr" else self.slots[value]
        return self.number(expression_of(value)) if isinstance(value, SymInt) else value

    def _require_strides(self, x: Any) -> None:
        """Fake strides are a forecast, and only `as_strided` would go wrong without an error."""
        do, slot, value = self.plan.compute, self.operand(x), value_of(x)
        facts = [do(_Do.EQUAL, do(_Do.OFFSET, slot, 0), self.operand(value.storage_offset()))]
        for dim, size in enumerate(shape_of(x)):
            is_same = do(_Do.EQUAL, do(_Do.STRIDE, slot, dim), self.operand(value.stride(dim)))
            facts.append(do(_Do.MOST, is_same, do(_Do.LESS, self.number(size), 2)))
        for fact in facts:
            do(_Do.REQUIRE, fact, 0)

    def add(self, node: Any) -> None:
        if node.target is operator.getitem:
            self.slots[node] = self.slots[node.args[0]][node.args[1]]
        else:
            if calls(node, "as_strided"):
                self._require_strides(node.args[0])
            value, arguments = value_of(node), self.operand(list(arguments_of(node).values()))
            count = len(value) if isinstance(value, list | tuple) else int(value is not None)
            slots = self.plan.call(*full_name_of(node.target), arguments, count)
            self.slots[node] = slots if isinstance(value, list | tuple) or not slots else slots[0]
        if "binds" in node.meta:
            self._bind(node)
            self._require_known()

    def finish(self, outputs: Any) -> _C.Plan:
        slots = map(self.operand, outputs)
        self.plan.finish([self.plan.compute(_Do.ADD, x, 0) if type(x) is int else x for x in slots])
        # Shape functions make symbols of their own, which no step or branch has met.
        if any(fact.free_symbols & self.numbers.keys() for fact in self.waiting):
            raise Unrecordable(f"a plan cannot check that {self.waiting[0]}")
        return self.plan


def assemble(graph: fx.Graph, assumptions: list[Any]) -> _C.Plan:
    assembler = _Assembler(graph, assumptions)
    for node in graph.nodes:
        if node.op == "call_function":
            assembler.add(node)
    return assembler.finish(graph.output_node().args[0])
