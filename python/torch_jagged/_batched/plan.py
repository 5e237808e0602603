"""Runs one call of a batched function: on the whole batch if that works, otherwise in parts."""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch

from .. import _C
from .._branches import DeadEnd, Split, Trail
from .._compat.modules import StopRecomputation, may_be_replayed
from .._warnings import cause_of, warn
from .arguments import Arguments, Form, Path, Rows
from .check import Check
from .memory import History
from .results import Misuse, Share
from .runs import Part, Runs
from .state import Snapshot

# Dense code would meet these too.
_FINAL = (Warning, MemoryError, torch.OutOfMemoryError, StopRecomputation, Misuse)


class _CoincidenceError(Exception):
    """The function is right, but not with so many sequences: one of its dims has that size too."""

    def __str__(self) -> str:
        return f"on a jagged batch of {self.args[0]} its result differs from the loop's"


def _grouped(rows: Rows, keys: Iterable[Hashable]) -> list[Rows]:
    groups: dict[Hashable, Rows] = {}
    for row, key in zip(rows, keys, strict=True):
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def _unlike(rows: Rows) -> list[Rows]:
    """The same sequences, in batches of other sizes."""
    return [rows[:-1], rows[-1:]]


class Plan:
    def __init__(self, runs: Runs) -> None:
        self.runs, self.arguments, self.memory = runs, runs.arguments, runs.memory
        # A checkpoint's second run must repeat the first, whatever was learnt in between.
        self.takes_shortcuts = not may_be_replayed()
        self.causes: list[str] = []  # why parts ran dense

    def parts(self, rows: Rows) -> list[Part]:
        waiting, parts = [rows], []
        while waiting:
            rows = waiting.pop()
            if len(rows) < self.arguments.count and len(set(self._sizes(rows))) == 1:
                parts += self._dense(rows)
            elif self.takes_shortcuts and len(rows) in self.memory.misleading_sizes:
                waiting += _unlike(rows)
            elif (
                answers := self.takes_shortcuts
                and self.memory.answers
                and self.memory.foreseen_split(self._sizes(rows))
            ):
                waiting += _grouped(rows, answers)
            else:
                done, left = self._attempt(rows)
                parts += done
                waiting += left
        return parts

    def _sizes(self, rows: Rows) -> list[tuple[Any, ...]]:
        return [self.arguments.sizes[row] for row in rows]

    def _attempt(self, rows: Rows) -> tuple[list[Part], list[Rows]]:
        """Returns the parts that are done, and those that the rows were split into."""
        trail = None
        try:
            trail = Trail(self.memory.dead_ends if self.takes_shortcuts else {})
            return [self._packed(rows, trail)], []
        except Split as split:
            # Heads that were folded into the batch give several answers for each sequence.
            step, rest = divmod(len(split.answers), len(rows))
            answers = split.answers[::step] if step and not rest else []
            if len(set(answers)) == 2:
                self.memory.note_split(split.place, self._sizes(rows), answers)
                return [], _grouped(rows, answers)
            cause = "it compares the sizes of another batch than that of its arguments"
        except _CoincidenceError as error:
            self.memory.misleading_sizes.add(len(rows))
            if self.takes_shortcuts:
                return [], _unlike(rows)
            cause, trail = str(error), None
        except DeadEnd as end:
            cause = end.cause
        except _FINAL:
            raise
        except Exception as error:
            # What an empty sequence fails at says nothing of the others, or of later batches.
            is_empty = [0 in sizes for sizes in self._sizes(rows)]
            if any(is_empty) and not all(is_empty):
                return [], _grouped(rows, is_empty)
            cause, trail = cause_of(error), None if any(is_empty) else trail
        parts = [part for group in _grouped(rows, self._sizes(rows)) for part in self._dense(group)]
        if trail and cause not in self.memory.dead_ends.values():
            self.memory.dead_ends[frozenset(trail.taken)] = cause
        self.causes.append(cause)
        return parts, []

    def _packed(self, rows: Rows, trail: Trail) -> Part:
        with self.runs.undone_on_error() as before:
            earlier_guesses = _C.forced_guesses()
            part = self.runs.run(rows, Form.PACKED, trail, on_copy=len(rows) < self.arguments.count)
            has_guessed = _C.forced_guesses() > earlier_guesses
            before.drop_ragged_caches()
            trail.avoid(self.memory.dead_ends)
            self._check(part, trail, before, has_guessed)
            return part

    def _check(self, part: Part, trail: Trail, before: Snapshot, has_guessed: bool) -> None:
        """Holds a packed run against the loop, unless one like it has been.

        `has_guessed` says that a dim was taken for the batch by its size alone.
        """
        memory, sizes, count = self.memory, self._sizes(part.rows), len(part.rows)
        if has_guessed and count in memory.misleading_sizes:
            raise _CoincidenceError(count)
        branches = [None, *trail.taken]
        keys = [*branches, *((branch, count) for branch in branches if has_guessed)]
        # One sequence shows less than several, and equal lengths less than different ones.
        strength = min(count, 2) + (len(set(sizes)) > 1)
        # Code often treats the lengths 0 and 1 apart, by means that show no branch.
        edges = {n for own in sizes for n in own if n in (0, 1)}
        least = min(memory.checked.get(key, 0) for key in keys)
        if least >= strength and edges <= memory.checked_edges:
            return
        if where := Check(self.runs, Form.PACKED, before).difference(part):
            # A fault that remains with one sequence less has another cause.
            is_explained = not self.takes_shortcuts or count + 1 not in memory.misleading_sizes
            if has_guessed and count > 1 and is_explained:
                raise _CoincidenceError(count)
            raise DeadEnd(
                f"on a jagged batch {where} differs from that of each sequence alone"
                + self.arguments.advice()
            )
        memory.checked_edges |= edges
        memory.checked |= {key: max(strength, memory.checked.get(key, 0)) for key in keys}

    def _dense(self, rows: Rows) -> list[Part]:
        if len(rows) > 1 and self.takes_shortcuts and self.memory.groups_are_right is not False:
            try:
                return [self._group(rows)]
            except _FINAL:
                raise
            except (Exception, DeadEnd):
                pass
        parts = [self.alone(row) for row in rows]
        if len(rows) > 1 and self.takes_shortcuts:
            self.memory.groups_are_right = False
        return parts

    def _group(self, rows: Rows) -> Part:
        with self.runs.undone_on_error() as before:
            part = self.runs.run(rows, Form.DENSE)
            if self.memory.groups_are_right is None:
                if where := Check(self.runs, Form.DENSE, before).difference(part):
                    raise DeadEnd(where)
                self.memory.groups_are_right = True
            return part

    def alone(self, row: int) -> Part:
        try:
            return self.runs.run([row], Form.DENSE)
        except Exception as error:
            note = f"batched: this is the dense call on sequence {row}{self.arguments.advice()}"
            error.__notes__ = [*getattr(error, "__notes__", ()), note]
            raise

    def join(self, parts: list[Part]) -> Any:
        selections = [part.selection for part in parts if part.selection]
        if not selections:
            return parts[0].result
        rows = [row for part in parts for row in part.rows]
        order = sorted(range(len(rows)), key=rows.__getitem__)
        longest = max(rows, key=self.arguments.sizes.__getitem__)
        joiner = self.runs.joiner

        def join_argument(values: list[Any], path: Path) -> Any:
            shares = [
                Share(value, len(part.rows)) for value, part in zip(values, parts, strict=True)
            ]
            return joiner.join(
                shares,
                order,
                ("the argument", *path),
                self.runs.probe(longest, lambda part: part.selection and part.selection.at(path)),
            )

        result = joiner.join(
            [part.share for part in parts], order, ("result",), self.runs.probe(longest)
        )
        self.arguments.write_back(selections, join_argument)
        return result


def run(fn: Callable[..., Any], arguments: Arguments, history: History) -> Any:
    runs = Runs(fn, arguments, history)
    plan, memory = Plan(runs), runs.memory
    with runs.finding_modules(), runs.undone_on_error() as before:
        result = plan.join(plan.parts(list(range(arguments.count))))
        for cause in plan.causes:
            warn(f"batched: {runs.name} runs dense, on groups of equal length, because {cause}")
    if memory.is_new:
        memory.is_new, memory.changes_large_tensors = False, before.large_changed()
        history.keep(arguments.kinds(), memory)
    return result


def run_dense(fn: Callable[..., Any], arguments: Arguments) -> Any:
    plan = Plan(Runs(fn, arguments, History()))
    return plan.join([plan.alone(row) for row in range(arguments.count)])
