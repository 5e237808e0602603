"""Finds what has something for each sequence among the arguments of a call."""

import inspect
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .. import _C
from .._tensor.records import Fields, contents_of
from .._tensor.size import RaggedNumber, RaggedSize
from .._tensor.stock import as_native
from .._tensor.tensor import JaggedTensor

MOST_DEPTH = 32
MOST_ITEMS = 100_000
ATOMS = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})

Path = tuple[Any, ...]


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


class Naming:
    """Which arguments `per_sequence` names, whether they come by position or by keyword."""

    def __init__(self, fn: Callable[..., Any], names: Collection[str | int]) -> None:
        try:
            parameters = list(
                inspect.signature(
                    fn.forward if isinstance(fn, nn.Module) else fn
                ).parameters.values()
            )
        except ValueError:  # a built-in
            parameters = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
        self.positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        known = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        kinds = {p.kind for p in parameters}
        self.paths: set[str] = set()
        self.routes: set[str] = set()  # the paths of what holds them
        for name in names:
            head, *rest = str(name).split(".")
            head = self.name_at(int(head)) if head.isdigit() else head
            spare = (
                inspect.Parameter.VAR_POSITIONAL
                if head.isdigit()
                else inspect.Parameter.VAR_KEYWORD
            )
            if head not in known and spare not in kinds:
                raise ValueError(
                    f"batched: per_sequence must name arguments among {known}, got {name!r}"
                )
            self.paths.add(dotted((head, *rest)))
            self.routes.update(dotted((head, *rest[:n])) for n in range(len(rest)))

    def name_at(self, position: int) -> str:
        return self.positional[position] if position < len(self.positional) else str(position)


class Column:
    """An argument with something for each sequence: a tensor, a ragged number or a list."""

    __slots__ = ("batch", "given", "place", "value")

    def __init__(self, given: Any) -> None:
        self.given = self.value = given
        self.place: int | None = 0  # the dim of the batch, or None if that is hidden
        if isinstance(given, Tensor) and given.layout is torch.jagged:
            self.value, self.batch, self.place = _C.describe_batch(as_native(given))
            if self.value.is_nested and _C.form_of(self.value)[1]:
                raise ValueError(
                    "batched: each sequence must be a dense tensor, but got a list of lists of "
                    f"shape {tuple(given.shape)}. To work on each inner list, pass x.flatten(0, 1)"
                )
        else:
            self.batch = len(given.each() if isinstance(given, RaggedNumber) else given)

    def lengths(self) -> list[Sequence[Any]]:
        """For each ragged size that it has, that of every sequence."""
        sizes = self.value.shape if isinstance(self.value, Tensor) else [self.value]
        return [size.each() for size in sizes if isinstance(size, RaggedSize)]


class Holder(NamedTuple):
    """A list, dict or other object that leads to columns."""

    given: Any
    fields: Fields
    inner: dict[Any, "Column | Holder"]


class Arguments:
    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], naming: Naming, count: int = 0
    ) -> None:
        """The caller may know the `count` of sequences. Otherwise a jagged argument gives it."""
        self.args, self.kwargs, self.count = args, kwargs, count
        self.columns: list[Column] = []
        self.shared: list[tuple[Path, Tensor]] = []
        self.objects: list[Any] = []  # those that lead to no column, and that the code may change
        self.nodes: dict[int | str, Column | Holder] = {}  # by position or keyword
        self._naming = naming
        self._found: dict[tuple[int, bool, str | None], Column | Holder | None] = {}
        self._items = 0
        self._scan_all(names_count=count > 0)
        if naming.paths and self.count and not count:  # Only now is the size of the batch known.
            self.columns, self.shared, self.objects, self._found, self._items = [], [], [], {}, 0
            self._scan_all(names_count=True)

    def _scan_all(self, names_count: bool) -> None:
        names = self._naming.paths if names_count else ()
        given: tuple[tuple[int | str, Any], ...] = (*enumerate(self.args), *self.kwargs.items())
        for key, value in given:
            if type(value) not in ATOMS:
                name = key if isinstance(key, str) else self._naming.name_at(key)
                if node := self._scan(value, (name,), names, False):
                    self.nodes[key] = node

    def _scan(
        self, value: Any, path: Path, names: Collection[str], is_inside_named: bool
    ) -> Column | Holder | None:
        is_named = bool(names) and dotted(path) in names
        # An object is read once, unless a name leads through it by this path.
        route = dotted(path) if names and dotted(path) in self._naming.routes else None
        key = id(value), is_named or is_inside_named, route
        if key not in self._found:
            self._found[key] = None  # a cycle ends here
            self._found[key] = self._read(value, path, names, is_named, is_inside_named)
        return self._found[key]

    def _read(
        self, value: Any, path: Path, names: Collection[str], is_named: bool, is_inside_named: bool
    ) -> Column | Holder | None:
        if isinstance(value, Tensor):
            if _C.is_copy(value) or (type(value) is JaggedTensor and _C.is_left_over(value)):
                value = _C.current(value)
            has_rows = value.layout is torch.jagged or (
                value.dim() > 0 and (is_named or (is_inside_named and len(value) == self.count))
            )
            if has_rows:
                return self._column(value, path)
            if not is_named:
                self.shared.append((path, value))
                return None
        elif isinstance(value, RaggedNumber) or (
            is_named and (isinstance(value, list) or getattr(value, "ndim", 0) > 0)
        ):
            return self._column(value, path)
        fields = None if isinstance(value, Tensor) else contents_of(value)
        if fields is None and is_named:
            raise TypeError(
                f"batched: per_sequence names {dotted(path)!r}, which must be a tensor, an "
                f"array or a list with an item for each sequence, but got {value!r}"
            )
        self._items += len(fields or ())
        if len(path) > MOST_DEPTH or self._items > MOST_ITEMS:
            raise ValueError(
                f"batched: the arguments may hold {MOST_ITEMS:,} items and nest {MOST_DEPTH} "
                f"deep at most, but {path[0]!r} goes past that, with {self._items:,} items at "
                f"depth {len(path)}. Let the function reach large objects through its closure"
            )
        inner = {
            key: node
            for key, item in (fields or {}).items()
            if type(item) not in ATOMS
            and (node := self._scan(item, (*path, key), names, is_named or is_inside_named))
        }
        if fields and inner:
            return Holder(value, fields, inner)
        self.objects.append(value)
        return None

    def _column(self, value: Any, path: Path) -> Column:
        column = Column(value)
        if (self.columns or self.count) and column.batch != self.count:
            raise ValueError(
                f"batched: expected {self.count} sequences in each argument, "
                f"but {dotted(path)!r} has {column.batch}"
            )
        self.count = column.batch
        self.columns.append(column)
        return column

    def lengths(self) -> list[Sequence[Any]]:
        return [own for column in self.columns for own in column.lengths()]

    def advice(self) -> str:
        names = [dotted(path) for path, x in self.shared if x.shape[:1] == (self.count,)]
        if not names or self.count == 1:
            return ""
        return (
            f". Every sequence gets the whole of {names}. "
            "To give each its own row, name it in per_sequence"
        )
