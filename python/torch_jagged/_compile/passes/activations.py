"""Knows an activation by its formula, however a model has written it out."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import sympy
from torch import Tensor, fx

from ..graphs import arguments_of, calls, form_of, name_of, value_of

_X = sympy.Symbol("x", real=True)
_GRADIENT = sympy.Symbol("g", real=True)
_MOST_NODES = 16


def _sigmoid(x: Any) -> Any:
    return 1 / (1 + sympy.exp(-x))


def _gelu(x: Any, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return x / 2 * (1 + sympy.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x / 2 * (1 + sympy.erf(x * math.sqrt(0.5)))


# Each takes an op's arguments in the order of its schema.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + alpha * b,
    "sub": lambda a, b, alpha=1: a - alpha * b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b, rounding=None: None if rounding else a / b,
    "pow": lambda a, b: a ** sympy.nsimplify(b),
    "neg": lambda a: -a,
    "exp": sympy.exp,
    "erf": sympy.erf,
    "tanh": sympy.tanh,
    "sigmoid": _sigmoid,
    "relu": lambda a: sympy.Function("relu")(a),
    "gelu": _gelu,
    "silu": lambda a: a * _sigmoid(a),
}


@functools.lru_cache(256)
def _canonical(formula: Any) -> Any:
    """Multiplied out, with numbers as exact as float32."""
    whole = sympy.expand(formula)
    numbers = {x: sympy.Rational(f"{float(x):.6g}") for x in whole.atoms(sympy.Number)}
    return whole.xreplace(numbers)


@functools.cache
def _names() -> dict[Any, str]:
    known = {name: _FORMULAS[name](_X) for name in ("relu", "gelu", "silu")}
    return {_canonical(f): name for name, f in (known | {"gelu_tanh": _gelu(_X, "tanh")}).items()}


def _formula(node: fx.Node, formulas: dict[fx.Node, Any], like: Tensor) -> Any:
    if not calls(node, *_FORMULAS) or value_of(node).dtype != like.dtype:
        return None
    operands = [
        formulas.get(x, x) if isinstance(x, fx.Node) else x for x in arguments_of(node).values()
    ]
    is_known = all(isinstance(x, sympy.Expr | int | float | str | None) for x in operands)
    return _FORMULAS[name_of(node.target)](*operands) if is_known else None


def activation_of(x: fx.Node) -> tuple[str, list[fx.Node]] | None:
    """The name of the activation that is all that reads `x`, and its nodes, the result last."""
    formulas, waiting = {x: _X}, set(x.users)
    while waiting and len(formulas) <= _MOST_NODES:
        node = min(waiting)  # the first in the graph
        waiting.remove(node)
        if (formula := _formula(node, formulas, value_of(x))) is None:
            return None
        formulas[node] = formula
        if not waiting and (name := _names().get(_canonical(formula))):
            return name, list(formulas)[1:]
        waiting.update(node.users)
    return None


class Trained(NamedTuple):
    name: str
    result: fx.Node
    given_gradient: fx.Node  # of the result
    gradient: fx.Node  # of the activation's input
    nodes: list[fx.Node]


def _slope(name: str) -> Any:
    share = _sigmoid(_X)
    if name == "silu":  # sympy would write it in another form than torch does
        return share * (1 + _X * (1 - share))
    gelu = _gelu(_X, "tanh" if name == "gelu_tanh" else "none")
    return sympy.diff(gelu, _X).subs(sympy.pi, math.pi)


def trained_activation_of(x: fx.Node) -> Trained | None:
    """If all that reads `x` is a smooth activation, and later the gradient through it."""
    formulas, waiting = {x: _X}, set(x.users)
    name, result, given = "", x, x
    while waiting and len(formulas) <= 3 * _MOST_NODES:
        node = min(waiting)
        waiting.remove(node)
        others = [other for other in node.all_input_nodes if other not in formulas]
        if name and given is x and len(others) == 1 and form_of(others[0]) == form_of(x):
            given, formulas[others[0]] = others[0], _GRADIENT
        if (formula := _formula(node, formulas, value_of(x))) is None:
            return None
        formulas[node] = formula
        if not name and (name := _names().get(_canonical(formula), "")):
            result = node
        elif name and not waiting and _canonical(formula) == _canonical(_GRADIENT * _slope(name)):
            return Trained(name, result, given, node, list(formulas))
        else:
            waiting.update(node.users)
    return None
