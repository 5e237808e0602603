"""Finds out whether Lightning is running, which starts its process group only inside `fit`."""

import traceback


def is_caller() -> bool:
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(name.partition(".")[0] in ("lightning", "pytorch_lightning") for name in names)
