"""Finds the fastest right way for each kind of call, and remembers it."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Protocol

import torch
from torch import nn

from ..._freeze import thaw
from ..._scope.modules import StopRecomputation, may_be_replayed
from ..._tensor.size import referee
from ..._tensor.warnings import cause_of, warn
from .branches import Longest, Unchecked
from .context import current
from .snapshot import Snapshot

# No other way would avoid these.
_FINAL = (Warning, MemoryError, torch.OutOfMemoryError, StopRecomputation)
_SLACK = 1.5  # how far a batch may exceed the extremes of those that were checked
_checking = threading.RLock()


class Differs(Exception):
    """A way gave another result than the model's own code."""


class Way:
    shortfall: str | None = None  # what a warning says of it, if it is not the full speed
    is_checked = True

    def learn(self, call: Any) -> None:
        """Runs before the check, on its sample."""

    def run(self, call: Any) -> Any:
        raise NotImplementedError


class Task(Protocol):
    """One call, as the ladder sees it."""

    name: str
    model: Any
    call: Any
    retries: type[Exception]  # the errors after which the call may run again in another way

    @property
    def cause(self) -> str:
        """Why the fastest ways are not among its own, if they are not."""

    def key(self) -> Hashable: ...

    def extremes(self) -> list[float]:
        """Measures, such as the width, that may grow until a fault which was too small shows."""

    def ways(self) -> list[Way]:
        """Fastest first. The last needs no check."""

    def checker(self) -> Callable[[Way], bool]:
        """Runs the model's own code on a sample.

        Its result raises if a way differs from that, and says whether a fault could have shown.
        """


@dataclasses.dataclass
class Choice:
    ways: list[Way]  # the first is in use
    cause: str = ""  # why none before it is
    # What the checks of that way have covered.
    branches: set[Any] = dataclasses.field(default_factory=set)
    extremes: list[float] = dataclasses.field(default_factory=list)
    is_settled: bool = False
    calls: int = 0

    def is_due(self, extremes: list[float]) -> bool:
        """Until it is settled, a way is checked in its calls 1, 2, 4, 8 and so on."""
        return (not self.is_settled and (self.calls + 1).bit_count() == 1) or any(
            now > _SLACK * checked for now, checked in zip(extremes, self.extremes, strict=False)
        )

    def check(self, attempt: "_Attempt", extremes: list[float]) -> None:
        branches, is_telling = attempt.check(self.ways[0])
        self.branches |= branches
        self.extremes = list(map(max, extremes, self.extremes or extremes))
        # Training moves the weights, and with them the size of a fault.
        self.is_settled = is_telling and not attempt.task.model.training


@contextlib.contextmanager
def following(trail: Longest | None) -> Iterator[None]:
    token = referee.set(trail)
    try:
        yield
    finally:
        referee.reset(token)


@contextlib.contextmanager
def _aside(model: nn.Module, keeps_autocast: bool) -> Iterator[Snapshot]:
    """What runs in here is not random, rounds as little as it can, and leaves no trace."""
    with contextlib.ExitStack() as stack:
        for context in (_checking, torch.no_grad(), warnings.catch_warnings()):
            stack.enter_context(context)
        warnings.simplefilter("ignore")
        stack.callback(setattr, current, "is_checking", current.is_checking)
        current.is_checking = True
        for device in (
            () if keeps_autocast else {p.device.type for p in model.parameters()} - {"meta"}
        ):
            stack.enter_context(torch.autocast(device, enabled=False))
        before = Snapshot(model)
        stack.callback(before.restore)
        for module in model.modules():
            module.training = False
            thaw(module)
        yield before


class Ladder:
    def __init__(self) -> None:
        self.choices: dict[Hashable, Choice] = {}
        self.warned: set[str] = set()

    def warn(self, name: str, shortfall: str, cause: str) -> None:
        message = f"adapt: {name} {shortfall}, because {cause}"
        if message not in self.warned and not current.is_checking:
            warn(message)
            self.warned.add(message)

    def run(self, task: Task) -> Any:
        return self._climb(task, lambda way: way.run(task.call))

    def choose(self, task: Task) -> tuple[Way, bool]:
        """The way, and whether it has met a branch on which the sequences disagreed."""
        way = self._climb(task, lambda way: way)
        branches = self.choices[task.key()].branches
        return way, any(is_disputed for _, _, is_disputed in branches)

    def _climb(self, task: Task, action: Callable[[Way], Any]) -> Any:
        key = task.key()
        choice = self.choices.get(key) or Choice(task.ways(), task.cause)
        attempt = _Attempt(task)
        extremes = task.extremes()
        is_stale = choice.is_due(extremes)
        while True:
            way, retries = choice.ways[0], task.retries
            try:
                if is_stale and way.is_checked:
                    retries = Exception
                    choice.check(attempt, extremes)
                    retries = task.retries
                with following(attempt.trail(choice.branches) if way.is_checked else None):
                    result = action(way)
                break
            except Unchecked:
                is_stale = True
            except _FINAL:
                raise
            except retries as error:
                if len(choice.ways) == 1:
                    raise
                cause = str(error) if isinstance(error, Differs) else cause_of(error)
                # A warning tells why the full speed is out of reach.
                choice = Choice(choice.ways[1:], choice.cause if way.shortfall else cause)
                is_stale = True
        # Only now is it certain that the failures were ours, and not the caller's.
        self.choices[key] = choice
        choice.calls += 1
        if way.shortfall:
            self.warn(task.name, way.shortfall, choice.cause)
        return result


class _Attempt:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.checker: Callable[[Way], bool] | None = None
        self.keeps_autocast = False
        # A checkpoint's second run has no trail, and must take the branches of the first.
        self.is_replayed = may_be_replayed() or (
            torch.is_grad_enabled()
            and task.model.training
            and bool(getattr(task.model, "is_gradient_checkpointing", False))
        )

    def trail(self, known: set[Any] | None) -> Longest | None:
        restarts = self.task.retries is Exception
        return None if self.is_replayed else Longest(known if restarts else None)

    def _reference(self) -> Callable[[Way], bool]:
        with _aside(self.task.model, self.keeps_autocast), following(None):
            return self.task.checker()

    def check(self, way: Way) -> tuple[set[Any], bool]:
        """The branches that the check took, and whether it could have shown a difference."""
        if self.checker is None:
            try:
                self.checker = self._reference()
            except RuntimeError:  # The weights or the inputs may be of mixed types.
                self.keeps_autocast = True
                self.checker = self._reference()
        trail = self.trail(None)
        with _aside(self.task.model, self.keeps_autocast) as before, following(trail):
            is_telling = self.checker(way)
            if before.has_ragged_cache():
                raise Differs("a module keeps a table that it made from the lengths")
        return trail.branches if trail else set(), is_telling
