"""Which branch a packed model takes where it compares a ragged size."""

import inspect
from types import CodeType
from typing import Any

from ..._scope.modules import may_be_replayed
from ..._tensor.size import RaggedNumber

Place = tuple[CodeType, int]


def _place() -> Place:
    frame: Any = inspect.currentframe()
    while frame.f_globals is globals() or frame.f_globals.get("__package__") in (
        "torch_jagged._tensor",
        "torch_jagged._patches",
    ):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


class Unchecked(BaseException):
    """A branch is about to be taken for the first time."""


class Longest:
    """All sequences take the branch of the longest, as they do in a padded batch.

    That may be wrong, so with `known` it stops before each new branch, which it adds to them.
    """

    def __init__(self, known: set[Any] | None = None) -> None:
        self.known = known
        self.branches: set[tuple[Place, bool, bool]] = set()

    def settle(self, answers: bool | list[bool], number: RaggedNumber) -> bool:
        if isinstance(answers, list):
            if may_be_replayed():
                raise RuntimeError("it branches on the length, which a checkpoint could not repeat")
            values = number.each()
            answer = answers[values.index(max(values))]
        else:
            answer = answers
        branch = _place(), answer, isinstance(answers, list)
        self.branches.add(branch)
        if self.known is not None and branch not in self.known:
            self.known.add(branch)
            raise Unchecked
        return answer
