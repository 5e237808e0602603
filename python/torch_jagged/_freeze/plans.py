"""The plans of one frozen module: which serves a call, and when another is captured."""

import logging
import os
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import nn

from .. import _C
from .._scope.modules import is_intercepted
from .._tensor.tracing import is_traced
from .arguments import Arguments, Unplannable
from .layers import StandsForForward

if TYPE_CHECKING:
    from .results import Results

PLANS = "torch_jagged_plans"  # the module's attribute
_MOST_KINDS = 16  # of calls. The oldest makes room.
_MOST_FOR_A_KIND = 6  # Each assumes something else of the sizes.
_FREE_CAPTURES = 12  # After these, each waits for twice as many calls as the one before.

_log = logging.getLogger("torch_jagged.freeze")
# torch's symbolic sizes share caches, so one thread captures at a time. The others do not wait.
_capturing = [threading.Lock()]
os.register_at_fork(after_in_child=lambda: _capturing.insert(0, threading.Lock()))


class _Captured(NamedTuple):
    watch: _C.Watch
    plan: _C.Plan | None = None  # None if the call could not be captured
    results: "Results | None" = None


def plans_of(module: nn.Module) -> "Plans | None":
    """None unless a plan could stand for the module's code at this point."""
    if is_traced() or (plans := vars(module).get(PLANS)) is None:
        return None
    return None if torch.is_grad_enabled() or is_intercepted() or _C.is_in_scope() else plans


class Plans:
    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[_Captured, ...]] = {}
        self._captures = self._misses = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return Plans, ()

    def for_twin(self, _: object) -> None:
        """A copy of a model that is made for one run needs no plans."""

    def run(
        self,
        module: nn.Module,
        function: Callable[..., Any],
        given: tuple[Any, ...],
        otherwise: Callable[[], Any],
        may_write: bool = False,
    ) -> Any:
        """`function(module, *given)` by a plan, or else `otherwise()`, which must be equal to it.

        With `may_write`, it may write to contiguous arguments, if doing so twice does no harm.
        """
        try:
            arguments = Arguments(given)
        except Unplannable:
            return otherwise()
        key = id(module), function, arguments.kind, torch.get_default_dtype()
        known = self._known.get(key, ())
        if not all(captured.watch.holds() for captured in known):
            self._known, known = {}, ()
        for captured in known:
            if (outputs := self._outputs(captured, arguments)) is not None:
                return outputs[0] if outputs else otherwise()
        if len(known) >= _MOST_FOR_A_KIND or not self._is_time_to_capture():
            return otherwise()
        new = self._capture(module, function, arguments, may_write)
        outputs = new and self._outputs(new, arguments)
        result = outputs[0] if outputs else otherwise()
        if new:  # Only now is it certain that a failure was ours, and not the caller's.
            others = list(self._known.items())[1 - _MOST_KINDS :]
            self._known = dict([*others, (key, (*known, new))])
        return result

    @staticmethod
    def _outputs(captured: _Captured, arguments: Arguments) -> tuple[Any, ...] | None:
        """The result in a tuple, which is empty if it has none. None if the sizes need another."""
        if captured.plan is None or captured.results is None:
            return ()
        try:
            dense = captured.plan.run(arguments.tensors)
        # The model's own code either needs less than the plan assumed, or has the better message.
        except (RuntimeError, ValueError, IndexError, TypeError) as error:
            _log.info("a plan leaves a call to the model's own code: %s", error)
            return ()
        return None if dense is None else (captured.results.make(dense + arguments.tensors),)

    def _is_time_to_capture(self) -> bool:
        self._misses += 1
        return self._misses >= 1 << max(self._captures - _FREE_CAPTURES, 0)

    def _capture(
        self, module: nn.Module, function: Callable[..., Any], arguments: Arguments, may_write: bool
    ) -> _Captured | None:
        from .capture import capture  # slow to import

        lock, watch = _capturing[0], _C.Watch()
        if not lock.acquire(blocking=False):
            return None
        self._captures, self._misses = self._captures + 1, 0
        try:
            # A new thread has none of the caller's context, on which a plan must not depend.
            with ThreadPoolExecutor(1) as pool:
                job = pool.submit(capture, module, function, arguments, watch, may_write)
                return _Captured(watch, *job.result())
        except Exception as error:
            name, details = type(module).__name__, _log.isEnabledFor(logging.DEBUG)
            _log.info("%s has no plan for this call: %s", name, error, exc_info=details)
            return _Captured(watch)
        finally:
            lock.release()


def _forward(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return type(module).forward(module, *args, **kwargs)


class PlannedForward(StandsForForward):
    """The `forward` of a module with frozen layers. The outermost that has a plan runs it."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if (plans := plans_of(module)) is None:
            return _forward(module, args, kwargs)
        return plans.run(module, _forward, (args, kwargs), lambda: _forward(module, args, kwargs))
