"""Knows an activation by its formula, however a model has written it out."""

import functools
import math
from collections.abc import Callable
from typing import Any

import sympy
from torch import Tensor, fx

from ..graphs import arguments_of, calls, name_of, value_of

_X = sympy.Symbol("x", real=True)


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
    most_nodes = 16
    formulas, waiting = {x: _X}, set(x.users)
    while waiting and len(formulas) <= most_nodes:
        node = min(waiting)  # the first in the graph
        waiting.remove(node)
        if (formula := _formula(node, formulas, value_of(x))) is None:
            return None
        formulas[node] = formula
        if not waiting and (name := _names().get(_canonical(formula))):
            return name, list(formulas)[1:]
        waiting.update(node.users)
    return None
