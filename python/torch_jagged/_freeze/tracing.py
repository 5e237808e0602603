"""The graph of a module's `forward`, if a graph can stand in for it exactly.

torch.fx follows one path and drops side effects, without a word. So this watches the Python code
that the trace runs. It gives up at a branch, at a write, or at a built-in that is not torch's.
"""

import concurrent.futures
import copy
import dis
import gc
import inspect
import sys
from types import FrameType
from typing import Any

from torch import fx, nn

from .._tensor.warnings import is_users

_UNSEEN = (
    "_IF_",
    "INPLACE_",
    "STORE_ATTR",
    "STORE_GLOBAL",
    "STORE_SUBSCR",
    "STORE_SLICE",
    "DELETE_",
)


class _Tracer(fx.Tracer):
    proxy_buffer_attributes = True

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return True


def _is_straight(frame: FrameType) -> bool:
    return not any(
        any(part in step.opname for part in _UNSEEN)
        or (step.opname == "BINARY_OP" and step.argrepr.endswith("="))
        for step in dis.get_instructions(frame.f_code)
    )


def _is_pythons(frame: FrameType) -> bool:
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package in sys.stdlib_module_names or package.startswith(("namedtuple_", "typing_"))


def _is_models(frame: FrameType | None) -> bool:
    return frame is not None and is_users(frame) and not _is_pythons(frame)


def _watch(frame: FrameType, event: str, function: Any) -> None:
    if _is_pythons(frame) and _is_models(frame.f_back):  # as random.uniform is
        raise NotImplementedError
    if not _is_models(frame):
        return
    if event == "call" and not _is_straight(frame):
        raise NotImplementedError
    if event == "c_call" and not (function.__module__ or "").startswith(("torch", "math")):
        raise NotImplementedError


def _trace(module: nn.Module) -> fx.Graph | None:
    twin = copy.copy(module)  # The tracer keeps constant tensors as attributes.
    collects = gc.isenabled()
    gc.disable()  # A finaliser would look like the model's code.
    sys.setprofile(_watch)
    try:
        graph = _Tracer().trace(twin)
        if sys.getprofile() is not _watch:  # It raised, and something caught that.
            return None
    except Exception:
        return None
    finally:
        sys.setprofile(None)
        if collects:
            gc.enable()
    # A graph would keep a tensor, or a child's child, that has since been replaced.
    keeps = (n.op == "get_attr" or (n.op == "call_module" and "." in n.target) for n in graph.nodes)
    return None if any(keeps) else graph


def graph_of(module: nn.Module) -> fx.Graph | None:
    """Its children are leaves, and its arguments are all tensors."""
    if hasattr(type(module).forward, "__wrapped__"):  # as torch.no_grad() wraps it
        return None
    parameters = inspect.signature(type(module).forward).parameters.values()
    if any(p.kind != p.POSITIONAL_OR_KEYWORD or p.default is not p.empty for p in parameters):
        return None
    # A thread of its own has none of the caller's profilers, or modes of torch.
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(_trace, module).result()
