"""How a result is put together from the dense tensors that a graph gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .. import _C
from .._tensor.size import RaggedSize


@dataclass
class Output:
    """How to make one result from the graph's dense outputs, followed by its dense inputs."""

    places: list[int]
    form: "_C.Form | None" = None  # for a jagged tensor
    is_copy: bool = False
    original: int | None = None  # among the results, or from the end among the dense inputs
    is_size: bool = False
    marks: tuple[int | None, bool, bool] = (None, False, False)  # see _C.describe_marks

    def make(self, dense: Sequence[Any]) -> Any:
        first = dense[self.places[0]]
        if self.form is None:
            if self.is_size:
                return RaggedSize.if_ragged(_C.size_with_values(first))
            first = first[...] if self.is_copy else first
            dim, is_exact, is_scaled = self.marks
            if dim is not None:
                _C.mark_as_flattened(first, dense[self.places[1]], dim, is_exact)
            if is_scaled:
                _C.mark_as_scaled(first)
            return first
        return _C.assemble(first, [dense[place] for place in self.places[1:]], self.form)


def find_originals(outputs: Sequence[tuple[Any, Output]], inputs: Sequence[Any]) -> None:
    """Tells each copy for a view what else shows its elements. The values are the traced ones."""
    places = [*range(-len(inputs), 0), *range(len(outputs))]
    values = [*inputs, *(x for x, _ in outputs)]
    tensors = [(i, x) for i, x in zip(places, values, strict=True) if isinstance(x, Tensor)]
    for copy, output in outputs:
        if isinstance(copy, Tensor) and _C.is_copy(copy):
            output.original = next((i for i, x in tensors if _C.is_copy_of(copy, x)), None)
            output.is_copy = copy.is_nested or any(
                _C.storage_behind(x) == _C.storage_behind(copy)
                and _C.storage_of(x) != _C.storage_of(copy)
                for _, x in tensors
            )


def fix_copies(outputs: Sequence[Output], made: Sequence[Any], dense: Sequence[Any]) -> None:
    """A graph's copy can pass on no write and take no change, so it must raise on either."""
    for output, x in zip(outputs, made, strict=True):
        if output.is_copy:
            place = output.original
            _C.fix_copy(x, None if place is None else (dense if place < 0 else made)[place])
