"""What a function's instructions show: the names that it uses, and whether it only computes.

A function that does more must not run on fake tensors. It could leave them behind, or tell them
from real ones and take another branch.
"""

import dis
import functools
from collections.abc import Iterator
from types import CodeType
from typing import NamedTuple

_BUILT_INS = frozenset(
    [
        "__import__",
        "breakpoint",
        "delattr",
        "eval",
        "exec",
        "format",
        "globals",
        "hash",
        "id",
        "input",
        "open",
        "print",
        "repr",
        "setattr",
        "str",
        "type",
    ]
)
_ATTRIBUTES = frozenset(
    [
        "__class__",
        "format",
        "is_inference",
        "is_inference_mode_enabled",
        "load",
        "manual_seed",
        "save",
    ]
)
_STEPS = ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME", "FORMAT_", "SETUP_FINALLY")
_ENDS_OF_STATEMENTS = ("STORE_", "POP_", "RETURN_", "JUMP_", "YIELD_")


class Summary(NamedTuple):
    globals: frozenset[str]
    names: frozenset[str]  # that it may look up on any object
    does_more: bool


def _outside_raises(code: CodeType) -> Iterator[dis.Instruction]:
    """A call that raises gets no plan, so how it words its message does not matter."""
    is_raising = False
    for step in reversed(list(dis.get_instructions(code))):
        is_end = step.opname.startswith(_ENDS_OF_STATEMENTS)
        is_raising = step.opname == "RAISE_VARARGS" or (is_raising and not is_end)
        if not is_raising:
            yield step


def _writes_outside(code: CodeType, step: dis.Instruction, before: dis.Instruction) -> bool:
    """A write to `self` reaches only the twin, on which it is seen."""
    if step.opname in ("STORE_ATTR", "DELETE_ATTR"):
        target = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
        return target != "self" or not before.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return step.opname == "STORE_DEREF" and step.argval in code.co_freevars


@functools.lru_cache(4096)
def summary_of(code: CodeType) -> Summary:
    steps = list(_outside_raises(code))[::-1]
    kinds = [step.opname for step in dis.get_instructions(code)]
    loaded = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {step.argval for step in steps if isinstance(step.argval, str)}
    does_more = (
        not loaded.isdisjoint(_BUILT_INS)
        or not _ATTRIBUTES.isdisjoint(used.intersection(code.co_names))
        or {"isinstance", "int"} <= loaded  # A symbolic size is no int.
        or any("%s" in text or "%r" in text for text in used)
        or any(step.opname.startswith(_STEPS) for step in steps)
        or any(map(functools.partial(_writes_outside, code), steps[1:], steps))
        # A handler would take the errors that only fake tensors raise for the usual ones.
        or kinds.count("PUSH_EXC_INFO") > kinds.count("WITH_EXCEPT_START")
    )
    inner = [summary_of(x) for x in code.co_consts if isinstance(x, CodeType)]
    return Summary(
        frozenset(loaded.union(*(own.globals for own in inner))),
        frozenset(used.union(*(own.names for own in inner))),
        does_more or any(own.does_more for own in inner),
    )
