"""One call of a batched function: on the whole batch, in parts, or on each sequence alone."""

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _C
from .._compile.eager import eager_on_this_thread
from .._tensor.size import RaggedNumber, UnhashableSize
from .._tensor.tensor import JaggedTensor
from .._tensor.warnings import cause_of, place_of, warn
from .arguments import MOST_DEPTH, Arguments
from .backward import Interrupted, saving_hooks, unpacking_outside
from .joining import Joiner
from .modules import StopRecomputation, may_run_again
from .part import Form, Part
from .state import Change, changes_since, copy_of, fill, new_weights, restore

# Why the whole batch had to run as the loop, by the training flags of the modules.
Refusals = dict[bytes, str]

# The loop, or any other way to run the code, would meet these too.
FINAL = (Warning, MemoryError, torch.OutOfMemoryError, StopRecomputation)
# How often the average sequence may start again, before the loop is cheaper.
_MOST_RESTARTS = 4


class NeedsLoop(Exception):
    """Each sequence would have to run alone, which the caller has ruled out."""


class Stop(NamedTuple):
    """Why a run ended early. With no groups, it cannot run in the scope."""

    cause: str
    groups: list[list[int]]
    form: Form = Form.JAGGED


def _grouped(rows: list[int], keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for row, key in zip(rows, keys, strict=True):
        groups.setdefault(key, []).append(row)
    return list(groups.values())


class Call:
    def __init__(self, fn: Callable[..., Any], arguments: Arguments, may_loop: bool = True) -> None:
        self.fn, self.arguments, self.may_loop = fn, arguments, may_loop
        self.snapshot = _C.Snapshot(fn, arguments.objects, MOST_DEPTH)
        self.changes: dict[int, Change] = {}
        self.runs = [_C.Run(arguments.count)]
        # The modules on which the code leaves something for each sequence.
        self.modules: list[weakref.ref[nn.Module]] = []
        self.runs[0].modules = self.modules

    @property
    def name(self) -> str:
        return getattr(self.fn, "__qualname__", type(self.fn).__name__)

    def run(self, refusals: Refusals) -> Any:
        hooks = saving_hooks()
        try:
            if hooks is None:
                return self._join(self._parts(refusals))
            with unpacking_outside(hooks):
                return self._join(self._parts(refusals))
        finally:
            for run in self.runs:
                # A tensor that the code filled, and that someone still holds, becomes its values.
                for dense, own in run.finish():
                    with contextlib.suppress(RuntimeError):
                        torch.utils.swap_tensors(dense, own)

    def _mode(self) -> bytes:
        return bytes(bool(module.training) for module in self.snapshot.modules())

    def _parts(self, refusals: Refusals) -> list[Part]:
        # A checkpoint's second run must repeat the first, whatever was learnt in between.
        cause = refusals.get(self._mode()) if refusals and not may_run_again() else None
        if cause is None and not all(
            isinstance(column.value, Tensor | RaggedNumber) for column in self.arguments.columns
        ):
            cause = "per_sequence names a list or an array"
        rows = range(self.arguments.count)
        if cause is not None:
            return self._loop(list(rows), cause)
        whole = Part(self.runs[0], None)
        stop = self._attempt(whole)
        parts, left, cause = ([whole], [], "") if stop is None else self._split(stop)
        if any(map(self._makes_own_weights, parts)):
            whole.run.undo()
            restore(self.snapshot)
            return self._loop(list(rows), "it makes its weights in this call")
        if left:
            parts += self._loop(sorted(left), cause)
            # What an empty sequence fails at says nothing of later batches.
            if len(left) == len(rows) and all(map(all, self.arguments.lengths())):
                refusals[self._mode()] = cause
        return parts

    def _split(self, first: Stop) -> tuple[list[Part], list[int], str]:
        """Returns the parts that ran in the scope, and the rows left for the loop, with a cause."""
        every = list(range(self.arguments.count))
        waiting = [(self.runs[0], every, first)]
        parts, writes, cause = [], [], first.cause
        left: list[int] = []
        restarts = 0
        while waiting:
            parent, rows, stop = waiting.pop()
            restarts += len(rows)
            if restarts > _MOST_RESTARTS * len(every):
                return [], every, f"the batch splits too often: {stop.cause}"
            if not stop.groups or len(stop.groups) > max(len(rows) // 2, 2):
                left, cause = left + rows, stop.cause
                continue
            for group in stop.groups:
                part = self._new_part(parent, group, stop.form)
                if again := self._attempt(part):
                    waiting.append((part.run, group, again))
                    continue
                parts.append(part)
                writes.append([(region, region.clone()) for region in part.run.written()])
                part.run.undo()
        if any(writes):
            if left or not all(_are_same(own, writes[0]) for own in writes):
                return [], every, "its parts write different values to a tensor that they share"
            for region, value in writes[0]:
                with torch.inference_mode(region.is_inference()), torch.no_grad():
                    region.copy_(value)
        return parts, left, cause

    def _makes_own_weights(self, part: Part) -> bool:
        """Whether it left a new module or parameter that the other sequences did not use."""
        return any(part.rows is not None or type(new) is JaggedTensor for new in part.new_weights)

    def _new_part(self, parent: _C.Run, rows: list[int], form: Form) -> Part:
        run = parent.part(rows, form is not Form.DENSE)
        run.modules = self.modules
        self.runs.append(run)
        return Part(run, rows, form)

    def _loop(self, rows: list[int], cause: str) -> list[Part]:
        if not self.may_loop:
            raise NeedsLoop(cause)
        parts = [self._new_part(self.runs[0], [row], Form.DENSE) for row in rows]
        for row, part in zip(rows, parts, strict=True):
            try:
                self._call(part)
            except Exception as error:
                restore(self.snapshot)
                note = (
                    f"batched: this is the call on sequence {row} alone, which runs because "
                    f"{cause}{self.arguments.advice()}"
                )
                error.__notes__ = [*getattr(error, "__notes__", ()), note]
                raise
        warn(f"batched: {self.name} runs on each sequence alone, because {cause}")
        return parts

    def _call(self, part: Part) -> None:
        args, kwargs = part.arguments_for(self.arguments)
        with part.run:
            if part.form is Form.DENSE:
                part.result = self.fn(*args, **kwargs)
                part.run.end_part()
            else:
                with eager_on_this_thread():
                    part.result = self.fn(*args, **kwargs)
            changes = changes_since(self.snapshot)
            if changes or type(part.result) is not JaggedTensor or len(part.stand_ins) > 1:
                self._read_outcome(part, changes)
            else:
                part.resolve(part.result)
        part.new_weights = [value for change in changes for value in new_weights(change)]
        if part.new_weights and part.form is Form.DENSE:  # which the next sequence must find
            self.snapshot = _C.Snapshot(self.fn, self.arguments.objects, MOST_DEPTH)
            self.changes, part.tables, changes = {}, {}, []
        for change in changes:
            self.changes[id(change.table)] = change
            if part.rows is not None:
                fill(change.table, change.before)

    def _read_outcome(self, part: Part, changes: list[Change]) -> None:
        seen: set[int] = set()
        given = [part.result, *(made for made, _, _ in part.stand_ins.values())]
        for leaf in part.leaves(given, self.snapshot, seen):
            if isinstance(leaf, Tensor):
                part.resolve(leaf)
        part.tables = {id(change.table): copy_of(change.table) for change in changes}
        # Another thread may have left tensors on the same modules.
        for leaf in part.leaves(list(part.tables.values()), self.snapshot, seen):
            if isinstance(leaf, Tensor) and part.run.owns(leaf):
                part.resolve(leaf)

    def _attempt(self, part: Part) -> Stop | None:
        """Runs the part in the scope. If that stops, nothing has changed."""
        run, error = part.run, None
        try:
            self._call(part)
        except BaseException as raised:
            error = raised
        interruption = run.interruption()
        if error is None and interruption is None:
            return None
        try:
            return self._stop(part, error, interruption)
        finally:
            del error  # whose traceback leads back to this frame

    def _stop(
        self, part: Part, error: BaseException | None, interruption: tuple[str, list[int]] | None
    ) -> Stop:
        if not part.run.has_communicated():
            part.run.undo()
            restore(self.snapshot)
        if error is not None and (
            isinstance(error, FINAL) or not isinstance(error, Exception | Interrupted)
        ):
            raise error
        rows = part.rows or list(range(self.arguments.count))
        if interruption is not None:
            cause, answers = interruption
            stop = Stop(cause + place_of(error), _grouped(rows, answers) if answers else [])
        elif isinstance(error, UnhashableSize) and part.form is Form.JAGGED:
            lengths = self.arguments.lengths()
            groups = _grouped(rows, (tuple(own[row] for own in lengths) for row in rows))
            stop = Stop(f"it hashes a ragged size{place_of(error)}", groups, Form.REGULAR)
        elif isinstance(error, Exception) and not part.run.has_communicated():
            stop = Stop(cause_of(error), [])
        else:
            raise error or AssertionError()
        if part.run.has_communicated():
            raise RuntimeError(
                f"batched: {self.name} has called a collective and must now start again, because "
                f"{stop.cause}. The other ranks would hang. Put DistributedDataParallel or FSDP "
                "around the batched module, not inside it"
            )
        return Stop(stop.cause, stop.groups, Form.REGULAR) if part.form is Form.REGULAR else stop

    def _join(self, parts: list[Part]) -> Any:
        first = parts[0]
        if first.rows is None and not self.changes and len(first.stand_ins) == 1:
            result = first.result
            if type(result) is JaggedTensor and id(result) not in first.stand_ins:
                return first.run.result(first.resolved[id(result)], True)
        joiner = Joiner(parts, self.arguments, self.snapshot)
        try:
            written = first.run.written_arguments()
            result = joiner.result()
            self.modules += map(weakref.ref, joiner.update_state(list(self.changes.values())))
        except BaseException:
            restore(self.snapshot)
            raise
        joiner.update_arguments(set(map(id, written)))
        return result


def _are_same(a: list[tuple[Tensor, Tensor]], b: list[tuple[Tensor, Tensor]]) -> bool:
    return len(a) == len(b) and all(
        x.is_set_to(y) and torch.equal(ours, theirs)
        for (x, ours), (y, theirs) in zip(a, b, strict=True)
    )
