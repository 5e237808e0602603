"""Checks contenders against one another, then times them in turns."""

import ctypes
import itertools
import logging
import math
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

import torch_jagged

OURS = "torch_jagged"
OURS_EAGER = "ours, eager"  # the peer of a compiled row
Thunk = Callable[[], Tensor]
NOT_FROZEN = "not frozen"


def sized(name: str, size: int) -> str:
    """The name of a contender at one batch size. Only its fastest size is reported."""
    return f"{name} @ {size}"


def _unsized(name: str) -> str:
    return name.partition(" @ ")[0]


@dataclass
class Contender:
    # Builds the inputs, untimed, and returns what is timed.
    prepare: Callable[[], Thunk]
    # Brings a result to the form that all share, untimed.
    real_elements: Callable[[Tensor], Tensor] = lambda result: result


def plain(thunk: Thunk) -> Contender:
    return Contender(lambda: thunk)


@dataclass
class Row:
    name: str
    # The first is the reference for results.
    contenders: dict[str, Contender]
    tolerance: float = 1e-3
    weighed: str = "padded"  # the peer whose memory is measured


@dataclass
class Result:
    name: str
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    failed: dict[str, str] = field(default_factory=dict)
    cosines: dict[str, float] = field(default_factory=dict)  # with the reference's result
    best_sizes: dict[str, int] = field(default_factory=dict)

    def keep_best_sizes(self) -> None:
        for name in sorted(self.seconds, key=self.seconds.__getitem__, reverse=True):
            if (plain_name := _unsized(name)) != name:
                self.best_sizes[plain_name] = int(name.rpartition(" ")[2])
                for table in (self.seconds, self.peak_bytes, self.cosines):
                    if name in table:
                        table[plain_name] = table.pop(name)  # type: ignore[assignment]
        self.failed = {_unsized(name): error for name, error in self.failed.items()}

    def lead(self) -> float:
        """The best peer's time over ours."""
        return min(t for name, t in self.seconds.items() if name != OURS) / self.seconds[OURS]


def set_up(seed: int) -> None:
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    if sys.platform == "linux":  # glibc keeps freed memory, so that page faults do not hide the ops
        for option, value in ((-1, 2**31 - 1), (-4, 0)):  # M_TRIM_THRESHOLD, M_MMAP_MAX
            ctypes.CDLL(None).mallopt(option, value)
    torch.manual_seed(seed)
    torch.backends.cudnn.allow_tf32 = False  # all contenders work in the same precision


@contextmanager
def backend_for(contender: str) -> Iterator[None]:
    is_ours = _unsized(contender) in (OURS, OURS_EAGER, NOT_FROZEN)
    (torch_jagged.enable if is_ours else torch_jagged.disable)()
    yield
    torch_jagged.disable()


def peak_bytes(thunk: Thunk, device: torch.device) -> int:
    """The most tensor memory that the call holds at once, beyond its inputs."""
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        thunk()
        return torch.accelerator.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        thunk()
    assert trace.profiler is not None
    assert trace.profiler.kineto_results is not None
    changes = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate((event.nbytes() for event in changes), initial=0))


def seconds(thunk: Thunk, device: torch.device) -> float:
    """On a GPU, the mean of several calls queued in a row, as a model queues them."""
    calls, wait = (1, lambda: None) if device.type == "cpu" else (5, torch.accelerator.synchronize)
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        thunk()
    wait()
    return (time.perf_counter() - start) / calls


def best_seconds(
    thunks: dict[str, Thunk], device: torch.device, turns: int = 20
) -> dict[str, float]:
    times = [
        {name: min(seconds(thunk, device) for _ in range(2)) for name, thunk in thunks.items()}
        for _ in range(turns)
    ]
    return {name: min(turn[name] for turn in times) for name in thunks}


def measure(row: Row, device: torch.device, budget: float) -> Result:
    """A peer that raises or gives another result is reported, and not timed."""
    result, thunks, want = Result(row.name), {}, None
    for name, contender in row.contenders.items():
        with backend_for(name):
            try:
                thunk = contender.prepare()
                got = contender.real_elements(thunk()).detach().flatten().float()
                want = got if want is None else want
                margin = row.tolerance * max(1.0, want.abs().max().item())
                torch.testing.assert_close(got, want, rtol=0, atol=margin)
            except Exception as error:
                if _unsized(name) == OURS or want is None:
                    raise
                result.failed[name] = f"{type(error).__name__}: {str(error)[:80]}"
                continue
            thunks[name], result.seconds[name] = thunk, math.inf
            result.cosines[name] = torch.cosine_similarity(got, want, 0).item()
            if _unsized(name) in (OURS, row.weighed):
                result.peak_bytes[name] = peak_bytes(thunk, device)

    end = time.perf_counter() + budget
    for turn in itertools.takewhile(
        lambda n: n < 3 or time.perf_counter() < end, itertools.count()
    ):
        leader = min(t for name, t in result.seconds.items() if _unsized(name) != OURS)
        for name, thunk in thunks.items():
            best = result.seconds[name]
            if turn == 0 or _unsized(name) == OURS or best <= max(0.02, 2 * leader):
                with backend_for(name):
                    runs = [seconds(thunk, device) for _ in range(3 if best < 0.005 else 1)]
                result.seconds[name] = min(best, *runs)
    result.keep_best_sizes()
    return result
