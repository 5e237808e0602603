"""Adds a first branch to a Python function, without making it another function.

A wrapper would be a new object, which pickle, Dynamo and earlier references don't know. A wrapper's
code inside the old object would still add a call to dense code, and a frame between a warning and
the line that it blames. So the function is compiled again from its own source, beginning with

    if <condition>:
        return <replacement>(<its arguments>)

Other calls run the same statements in the same frame. The file and line numbers stay too, so
`inspect` and TorchScript read the source as it was. Only `__code__` has to be assigned.
"""

import __future__

import ast
import functools
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

# The branches run in torch's globals, to which nothing is added. They find these by an import.
replacements: list[Callable[..., Any]] = []
_originals: dict[CodeType, CodeType] = {}
_GLOBALS = {"__import__", "hasattr", "int", "len", "list", "map", "torch", "tuple", "type"}


def original_of(function: FunctionType, scope: dict[str, Any] | None = None) -> FunctionType:
    """A copy of `function` without any added branch, and with `scope` for globals if given."""
    copy = FunctionType(
        _originals.get(function.__code__, function.__code__),
        function.__globals__ if scope is None else scope,
        function.__name__,
        function.__defaults__,
        function.__closure__,
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def with_branch(
    function: FunctionType, condition: str, replacement: Callable[..., Any]
) -> CodeType:
    """Code for `function` that gives `replacement(original, ...)` where `condition` holds.

    `condition` is an expression in the function's parameters and `_GLOBALS`.
    """
    code = function.__code__
    module, definition = _parse(code, function.__qualname__)
    parameters = definition.args
    if code.co_freevars:
        raise TypeError("expected a function with no closure")
    arguments = [p.arg for p in (*parameters.posonlyargs, *parameters.args)]
    arguments += [f"*{parameters.vararg.arg}"] if parameters.vararg else []
    arguments += [f"{p.arg}={p.arg}" for p in parameters.kwonlyargs]
    arguments += [f"**{parameters.kwarg.arg}"] if parameters.kwarg else []
    _check_names(condition, function)

    [branch] = ast.parse(
        f"if {condition}:\n"
        f"    import torch_jagged\n"
        f"    return {__name__}.replacements[{len(replacements)}]({', '.join(arguments)})"
    ).body
    for node in ast.walk(branch):  # a traceback through the branch shows the `def` line
        vars(node).update(lineno=definition.lineno, end_lineno=definition.lineno)
        vars(node).update(col_offset=0, end_col_offset=0)
    definition.body.insert(0 if ast.get_docstring(definition) is None else 1, branch)

    flags = code.co_flags & __future__.annotations.compiler_flag
    branched: CodeType = compile(module, code.co_filename, "exec", flags, dont_inherit=True)
    for name in function.__qualname__.split(".")[-2:]:
        branched = next(c for c in branched.co_consts if getattr(c, "co_name", None) == name)
    replacements.append(functools.partial(replacement, original_of(function)))
    _originals[branched] = code
    return branched


def _parse(code: CodeType, qualified_name: str) -> tuple[ast.Module, ast.FunctionDef]:
    """A module that holds only this function or method, on the lines that it has in its file."""
    lines, first = inspect.getsourcelines(code)
    header = [f"class {name}:\n" for name in qualified_name.split(".")[-2:-1]]
    module = ast.parse("\n" * (first - 1 - len(header)) + "".join(header + lines))
    definition = next((node for node in ast.walk(module) if type(node) is ast.FunctionDef), None)
    if definition is None or definition.name != code.co_name:
        raise TypeError(f"expected a definition at {code.co_filename}:{first}")
    return module, definition


def _check_names(condition: str, function: FunctionType) -> None:
    """A name that the function lacks would otherwise fail in every call, dense ones included."""
    names = {node.id for node in ast.walk(ast.parse(condition)) if isinstance(node, ast.Name)}
    if missing := sorted(names - _GLOBALS - set(inspect.signature(function).parameters)):
        raise TypeError(f"expected the parameters {missing}")
