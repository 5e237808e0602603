"""The warning that something took a slower way."""

import inspect
import os
import traceback
import warnings
from types import FrameType
from typing import Any

from torch import nn

_given: dict[str, dict[Any, Any]] = {}  # for each file; Python empties it when the filters change


class FallbackWarning(UserWarning):
    """The result is right, but it was computed in a slower way. The message names the cause.

    `warnings.simplefilter("error", FallbackWarning)` turns each such case into an error.
    """

    __module__ = "torch_jagged"


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs code that is neither torch's nor this package's."""
    return frame.f_globals.get("__name__", "").partition(".")[0] not in ("torch", "torch_jagged")


def place_of(error: BaseException | None) -> str:
    """The last place in the user's code that the error passed, as " in f (file, line n)"."""
    place = ""
    for frame, line in traceback.walk_tb(error.__traceback__ if error else None):
        if is_users(frame):
            owner = frame.f_locals.get("self")
            name = type(owner).__name__ if isinstance(owner, nn.Module) else frame.f_code.co_name
            place = f" in {name} ({os.path.basename(frame.f_code.co_filename)}, line {line})"
    return place


def cause_of(error: Exception) -> str:
    """The error in one line, with its place."""
    message = str(error).partition("\n")[0].partition(". torch_jagged.batched")[0]
    return f"a jagged batch fails{place_of(error)}: {message}"


def warn(message: str) -> None:
    """Gives a FallbackWarning at the user's line, once for each message and line."""
    frame: Any = inspect.currentframe()
    while frame.f_back and not is_users(frame):
        frame = frame.f_back
    file, line = frame.f_code.co_filename, frame.f_lineno
    given = _given.setdefault(file, {})
    module = frame.f_globals.get("__name__", "")
    warnings.warn_explicit(message, FallbackWarning, file, line, module, given)
    given[message, FallbackWarning, line] = True
