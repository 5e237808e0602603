"""Joins what the parts of a batch gave and left into the whole batch's result and state."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _C
from .._tensor.records import contents_of, rebuild, refill
from .._tensor.size import RaggedFloat, RaggedNumber, RaggedSize
from .arguments import ATOMS, Arguments, Column, Holder, Path, dotted
from .part import Part
from .state import Change, fill

_MISSING: Any = object()


def _is_array(value: Any) -> bool:
    return type(value).__module__ == "numpy" and hasattr(value, "ndim")


def _is_one(x: Tensor, dim: int) -> bool:
    return dim < x.dim() and x.size(dim) == 1


class Joiner:
    """Its methods take a list with one value from each part."""

    def __init__(self, parts: list[Part], arguments: Arguments, snapshot: _C.Snapshot) -> None:
        self.parts, self.arguments, self.snapshot = parts, arguments, snapshot
        self.is_whole = parts[0].rows is None
        self._done: dict[tuple[int, ...], Any] = {}

    def result(self) -> Any:
        return self.join([part.result for part in self.parts], ("the result",), False)

    def join(self, values: list[Any], path: Path, is_state: bool) -> Any:
        """In a result, each tensor is one for each sequence. In state, it may be shared."""
        first = self.parts[0].original_of(values[0])
        if all(p.original_of(v) is first for p, v in zip(self.parts, values, strict=True)) and (
            first is not values[0] or type(first) in ATOMS or self._is_from_before(first)
        ):
            return first
        key = (*map(id, values), is_state)
        if key not in self._done:
            self._done[key] = values[0], values  # a cycle ends here, and the ids stay taken
            self._done[key] = self._join_new(values, path, is_state), values
        return self._done[key][0]

    def _is_from_before(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            shared = self.arguments.shared
            return isinstance(value, nn.Parameter) or any(value is x for _, x in shared)
        return self.snapshot.holds(value)

    def _join_new(self, values: list[Any], path: Path, is_state: bool) -> Any:
        first = values[0]
        if all(isinstance(value, Tensor) for value in values):
            if is_state and not self._holds_data(values) and self._are_shared(values):
                return first
            return self._tensors(values, path)
        if all(map(_is_array, values)) and (first.ndim > 0 or not self.is_whole):
            if is_state and self._are_shared(values):
                return first
            joined = self._stacked(self._in_order(map(torch.tensor, values)), None, path)
            return joined if joined.is_nested else joined.numpy()
        if all(isinstance(value, int | float | RaggedNumber) for value in values):
            return self._numbers(values)
        if not is_state and all(map(self._is_batch_of_one, values)):
            return [value[0] for value in self._in_order(values)]
        fields = list(map(contents_of, values))
        if fields[0] is None and self._are_shared(values):
            return first
        if any(
            own is None or fields[0] is None or own.keys() != fields[0].keys() for own in fields
        ):
            kinds = dict.fromkeys(f"{value!r:.60}" for value in values if value is not _MISSING)
            raise ValueError(
                f"batched: {dotted(path)} must be alike for all sequences, so that they can be "
                f"joined, but it is {' and '.join([*kinds, 'not set'][:2])}"
            )
        columns = {name: [(own or {})[name] for own in fields] for name in fields[0] or {}}
        inner = {name: self.join(own, (*path, name), is_state) for name, own in columns.items()}
        if all(inner[name] is own[0] for name, own in columns.items()):
            return first
        return rebuild(first, inner)

    def _is_batch_of_one(self, value: Any) -> bool:
        """A list such as `x.tolist()` gives, which holds one item and no tensor."""
        return (
            type(value) is list
            and len(value) == 1
            and next(self.parts[0].leaves(value, self.snapshot, set()), None) is None
        )

    def _in_order(self, values: Any) -> list[Any]:
        """One for each sequence, from one for each part."""
        return self._sorted([[v] * self._count(p) for p, v in zip(self.parts, values, strict=True)])

    def _count(self, part: Part) -> int:
        return self.arguments.count if part.rows is None else len(part.rows)

    def _sorted(self, items: Sequence[Sequence[Any]]) -> list[Any]:
        ordered: list[Any] = [None] * self.arguments.count
        for part, own in zip(self.parts, items, strict=True):
            for row, item in zip(part.rows or range(len(ordered)), own, strict=True):
                ordered[row] = item
        return ordered

    def _numbers(self, values: list[Any]) -> Any:
        if self.is_whole or self._are_shared(values):
            return values[0]
        each = self._sorted(
            [
                value.each() if isinstance(value, RaggedNumber) else [value] * self._count(part)
                for part, value in zip(self.parts, values, strict=True)
            ]
        )
        are_whole = all(isinstance(number, int) for number in each)
        return RaggedSize.of(each) if are_whole else RaggedFloat.of(each)

    def _tensors(self, values: list[Tensor], path: Path) -> Tensor:
        pairs = [(p.run, p.resolved.get(id(x), x)) for p, x in zip(self.parts, values, strict=True)]
        if self.is_whole:
            return pairs[0][0].result(pairs[0][1], self.parts[0].is_only_holder(pairs[0][1]))
        places = [run.place_of_batch(x) for run, x in pairs]
        joined = self._stacked(self._sorted([run.pieces(x) for run, x in pairs]), places, path)
        are_views = all(run.is_argument(x) for run, x in pairs)
        return _C.as_joined_views(joined) if are_views else joined

    def _stacked(self, pieces: list[Tensor], places: list[int | None] | None, path: Path) -> Tensor:
        """Each piece has a batch of one, unless the code has dropped that."""
        model = max(pieces, key=Tensor.dim)
        whole = [piece for piece in pieces if piece.dim() == model.dim()]
        place = next(
            (
                dim
                for dim in (*(places or ()), *range(model.dim()))
                if dim is not None and all(_is_one(piece, dim) for piece in whole)
            ),
            None,
        )
        if len(whole) < len(pieces):  # squeeze() has dropped a length of 1 too
            pieces = [self._unsqueezed(piece, model, path) for piece in pieces]
        if place is not None:
            pieces = [piece.squeeze(place) for piece in pieces]
        if len({piece.dtype for piece in pieces}) > 1:
            kinds = sorted({str(piece.dtype) for piece in pieces})
            raise ValueError(f"batched: {dotted(path)} must have one dtype, but has {kinds}")
        joined = _C.join(f"batched: {dotted(path)}", pieces, self._ragged_dims(pieces))
        return joined.movedim(0, place) if place else joined

    @staticmethod
    def _unsqueezed(piece: Tensor, model: Tensor, path: Path) -> Tensor:
        if piece.dim() == model.dim():
            return piece
        sizes, shape = list(piece.shape), []
        for dim, size in enumerate(model.shape):
            is_kept = bool(sizes) and (sizes[0] == size or len(sizes) == model.dim() - dim)
            shape.append(sizes.pop(0) if is_kept else 1)
        return piece.reshape(shape)

    def _ragged_dims(self, pieces: list[Tensor]) -> list[int]:
        """Those in which the pieces differ. Where the lengths agree, those that follow them."""
        columns = [list(sizes) for sizes in zip(*(piece.shape for piece in pieces), strict=True)]
        ragged = [dim for dim, sizes in enumerate(columns) if len(set(sizes)) > 1]
        for column in self.arguments.columns:
            lengths = column.lengths()
            for dim, sizes in enumerate(columns):
                if len(ragged) < len(lengths) and dim not in ragged and sizes in lengths:
                    ragged.append(dim)
        return sorted(ragged)

    def _holds_data(self, values: list[Any]) -> bool:
        """Whether they came from the sequences' elements, and not from their sizes alone."""
        return any(
            part.run.holds_data(part.resolved[id(leaf)])
            for part, value in zip(self.parts, values, strict=True)
            for leaf in part.leaves(value, self.snapshot, set())
            if id(leaf) in part.resolved
        )

    def _are_shared(self, values: list[Any]) -> bool:
        """Whether they are one value, and none is for each sequence."""
        first = values[0]
        for part, value in zip(self.parts, values, strict=True):
            if isinstance(value, RaggedNumber) or type(value) is not type(first):
                return False
            if id(value) in part.resolved and part.resolved[id(value)].is_nested:
                return False
        if isinstance(first, Tensor):
            return all(x is first or (x.shape == first.shape and x.equal(first)) for x in values)
        if _is_array(first):
            return all(x.shape == first.shape and (x == first).all() for x in values)
        fields = list(map(contents_of, values))
        if fields[0] is None or self.snapshot.holds(first):
            return all(value is first or (value == first) is True for value in values)
        key = (*map(id, values), -1)
        if key not in self._done:
            self._done[key] = True, values
            is_shared = all((own or {}).keys() == fields[0].keys() for own in fields) and all(
                self._are_shared([(own or {})[name] for own in fields]) for name in fields[0]
            )
            self._done[key] = is_shared, values
        return bool(self._done[key][0])

    def update_arguments(self, written: set[int]) -> None:
        """Makes the changes to the arguments that the code made to its stand-ins for them.

        `written` has the ids of the caller's tensors whose copies have changed.
        """
        for _, node, _ in self.parts[0].stand_ins.values():
            made = [part.stand_in_for(node) for part in self.parts]
            if isinstance(node, Holder):
                self._update_holder(node, made)
            elif id(node.value) in written:
                self._update_column(node, made)
            elif isinstance(node.value, list):
                self._update_list(node.value, made)

    def _update_list(self, items: list[Any], made: list[list[Any]]) -> None:
        """Each sequence got a list of its own item. The code may have changed its length."""
        given = [part.stand_ins[id(own)][2] for part, own in zip(self.parts, made, strict=True)]
        pairs = self._in_order(zip(made, given, strict=True))
        for row, (own, first) in reversed(list(enumerate(pairs))):
            if list(map(id, own)) != list(map(id, first.values())):
                items[row : row + 1] = own

    def _update_holder(self, holder: Holder, made: list[Any]) -> None:
        now = [contents_of(own) or {} for own in made]
        given = [part.stand_ins[id(own)][2] for part, own in zip(self.parts, made, strict=True)]
        if any(
            a.keys() != b.keys() or any(a[name] is not b[name] for name in a)
            for a, b in zip(now, given, strict=True)
        ):
            names = dict.fromkeys(name for own in now for name in own)
            columns = {name: [own.get(name, _MISSING) for own in now] for name in names}
            path = (f"the {type(holder.given).__name__} among the arguments",)
            refill(holder.given, {k: self.join(v, (*path, k), True) for k, v in columns.items()})

    def _update_column(self, column: Column, made: list[Tensor]) -> None:
        pieces = self._sorted([p.run.pieces(x) for p, x in zip(self.parts, made, strict=True)])
        if column.place is not None:
            pieces = [piece.squeeze(column.place) for piece in pieces]
        x = column.value
        batch = _C.with_batch_first(x) if x.is_nested else x
        ragged = [d for d, n in enumerate(batch.shape[1:]) if isinstance(n, RaggedSize)]
        batch.copy_(_C.join("batched", pieces, ragged))

    def update_state(self, changes: list[Change]) -> list[nn.Module]:
        """Returns the modules on which the code left something for each sequence.

        A module that keeps a table made from the lengths would serve it to the next batch. So that
        attribute is put back as it was, unless the lengths are equal.
        """
        touched = {}
        items = {id(change.table): change.before.copy() for change in changes}
        for change, key, values in [(c, *slot) for c in changes for slot in self._slots(c)]:
            if change.module is not None and not self._is_shared_state(values):
                touched[id(change.module)] = change.module
                if not self._is_own_state(values):
                    values = [self._agreed(*pair) for pair in zip(self.parts, values, strict=True)]
                    if any(value is _MISSING for value in values) or not self._are_shared(values):
                        continue
            holder = type(change.table if change.module is None else change.module).__name__
            value = self.join(values, (holder,) if key is _MISSING else (holder, key), True)
            if change.module is not None and self._holds_data(values):
                self._leave_behind(value, values)
            if key is _MISSING:
                items[id(change.table)] = value
            elif value is _MISSING:
                del items[id(change.table)][key]
            else:
                items[id(change.table)][key] = value
        for change in changes:
            fill(change.table, items[id(change.table)])
        return list(touched.values())

    def _agreed(self, part: Part, value: Any) -> Any:
        """The value as dense code would have it, if all the part's sequences agree in it."""
        if isinstance(value, RaggedNumber):
            return value.each()[0] if len(set(value.each())) == 1 else _MISSING
        if isinstance(value, Tensor) and id(value) in part.resolved:
            first, *others = part.run.pieces(part.resolved[id(value)])
            return first.clone() if all(map(first.equal, others)) else _MISSING
        if next(part.leaves(value, self.snapshot, set()), None) is None:
            return value
        if not isinstance(value, list | tuple | dict):
            return _MISSING
        fields = {k: self._agreed(part, item) for k, item in (contents_of(value) or {}).items()}
        return _MISSING if any(v is _MISSING for v in fields.values()) else rebuild(value, fields)

    def _slots(self, change: Change) -> list[tuple[Any, list[Any]]]:
        """Each key of a dict whose value some part changed, or else the whole list."""
        left = [part.tables.get(id(change.table), change.before) for part in self.parts]
        if not isinstance(change.table, dict):
            return [(_MISSING, left)]
        keys = dict.fromkeys(key for own in (change.before, *left) for key in own)
        columns = [(key, [own.get(key, _MISSING) for own in left]) for key in keys]
        return [
            (key, values)
            for key, values in columns
            if any(value is not change.before.get(key, _MISSING) for value in values)
        ]

    def _is_shared_state(self, values: list[Any]) -> bool:
        return not self._holds_data(values) and self._are_shared(values)

    def _is_own_state(self, values: list[Any]) -> bool:
        """Floats that differ are taken for data too, as from `item()`."""
        are_floats = all(type(value) is float for value in values)
        return self._holds_data(values) or (are_floats and not self._are_shared(values))

    def _leave_behind(self, value: Any, values: list[Any]) -> None:
        kept = {id(x) for x in self.parts[0].leaves(values[0], self.snapshot, set())}
        for leaf in self.parts[0].leaves(value, self.snapshot, set()):
            if isinstance(leaf, Tensor) and id(leaf) not in kept:
                _C.mark_left_behind(leaf)
