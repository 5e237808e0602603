"""Keeps compiled functions from compiling inside a scope, whose meaning a graph would not keep.

Private parts of torch, and why no supported way exists:
- Dynamo's `_use_eager_on_nested_compile`: the public `set_stance` acts on every thread. A torch
  that lacks it starts to compile, which the scope refuses.
"""

import contextlib
import sys

_NOTHING = contextlib.nullcontext()


def eager_on_this_thread() -> contextlib.AbstractContextManager[None]:
    frames = sys.modules.get("torch._dynamo.eval_frame")
    eager = getattr(frames, "_use_eager_on_nested_compile", None)
    return _NOTHING if eager is None else eager()
