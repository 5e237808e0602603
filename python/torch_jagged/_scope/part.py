"""One run of the function, on all the sequences or on some: what it gets, and what it leaves."""

from collections import Counter
from collections.abc import Iterator
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .._tensor.records import Fields, contents_of, rebuild
from .._tensor.size import RaggedFloat, RaggedNumber, RaggedSize
from .arguments import ATOMS, Arguments, Column, Holder


class Form(Enum):
    JAGGED = auto()
    REGULAR = auto()  # The sequences have equal lengths, which the code gets as plain numbers.
    DENSE = auto()  # one sequence, outside the scope


class Part:
    def __init__(self, run: _C.Run, rows: list[int] | None, form: Form = Form.JAGGED) -> None:
        """`rows` is None for the whole batch, which then gets views of the caller's tensors."""
        self.run, self.rows, self.form = run, rows, form
        self.result: Any = None
        # What the code got in place of each column or holder, by its id, with its first items.
        self.stand_ins: dict[int, tuple[Any, Column | Holder, Fields]] = {}
        # The items that it left in each dict, list or set that it changed, by the id of that.
        self.tables: dict[int, Any] = {}
        self.resolved: dict[int, Tensor] = {}  # by the id of each tensor that it left
        self.new_weights: list[Any] = []
        self._made: dict[int, Any] = {}
        self._holders: Counter[int] | None = None

    def arguments_for(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        for _, tensor in arguments.shared:
            self.run.share(tensor)
        args, kwargs = list(arguments.args), dict(arguments.kwargs)
        for key, node in arguments.nodes.items():
            target: Any = kwargs if isinstance(key, str) else args
            target[key] = self.stand_in_for(node)
        return args, kwargs

    def stand_in_for(self, node: Column | Holder) -> Any:
        if id(node) not in self._made:
            if isinstance(node, Column):
                made = self._take(node)
                fields: Fields = dict(enumerate(made)) if isinstance(made, list) else {}
            else:
                fields = node.fields | {k: self.stand_in_for(n) for k, n in node.inner.items()}
                made = rebuild(node.given, fields)
            self._made[id(node)] = made
            if type(made) not in ATOMS:
                self.stand_ins[id(made)] = made, node, fields
        return self._made[id(node)]

    def _take(self, column: Column) -> Any:
        value, rows = column.value, self.rows
        if isinstance(value, Tensor):
            return self.run.take(value, column.place, None) if rows is None else self._copy(column)
        if rows is None:
            return value
        if isinstance(value, RaggedNumber):
            numbers = value.each()
            own = [numbers[row] for row in rows]
            kind: Any = RaggedSize if isinstance(value, RaggedSize) else RaggedFloat
            return kind.of(own) if self.form is Form.JAGGED else own[0]
        return value[rows[0] : rows[0] + 1]  # a list or an array, which only the loop gets

    def _copy(self, column: Column) -> Tensor:
        x, place, rows = column.value, column.place, self.rows or []
        batch = _C.with_batch_first(x) if x.is_nested else x
        if self.form is Form.DENSE:
            alone = batch[rows[0]] if place is None else batch[rows[0]].unsqueeze(place)
            return self.run.take(alone.clone(memory_format=torch.contiguous_format), place, x)
        taken = batch.index_select(0, torch.tensor(rows, device=x.device))
        if self.form is Form.REGULAR:
            taken = torch.stack(taken.unbind())
        own = self.run.take(taken, 0, x)
        with self.run:
            return own.squeeze(0) if place is None else own.movedim(0, place)

    def leaves(self, value: Any, snapshot: _C.Snapshot, seen: set[int]) -> Iterator[Any]:
        """The tensors and ragged numbers in a value. Objects from before the call stay closed."""
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if isinstance(value, Tensor | RaggedNumber):
                yield value
            elif type(value) not in ATOMS and id(value) not in seen and not snapshot.holds(value):
                seen.add(id(value))
                waiting += (contents_of(value) or {}).values()

    def resolve(self, x: Tensor) -> None:
        """Call it while the run lasts, since it may stop that."""
        if id(x) not in self.resolved:
            self.resolved[id(x)] = self.run.resolve(x)
            self._made[id(x)] = x  # so that its id stays its own

    def is_only_holder(self, x: Tensor) -> bool:
        """Whether no other tensor that the code left has the same memory, or is a copy of it."""
        if self._holders is None:
            self._holders = Counter(map(_C.storage_behind, self.resolved.values()))
        return self._holders[_C.storage_behind(x)] == 1

    def original_of(self, value: Any) -> Any:
        found = self.stand_ins.get(id(value))
        return value if found is None else found[1].given
