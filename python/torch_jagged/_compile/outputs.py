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
    original: int | None = None  # the place of what it is a copy of, if the caller has that
    is_size: bool = False
    marks: tuple[int | None, bool, bool] = (None, False, False)  # see _C.describe_marks

    def make(self, dense: Sequence[Any]) -> Any:
        first = dense[self.places[0]]
        if self.form is None:
            if self.is_size:
                return RaggedSize.if_ragged(_C.size_with_values(first))
            first = self._as_copy(first[...], dense) if self.is_copy else first
            dim, is_exact, is_scaled = self.marks
            if dim is not None:
                _C.mark_as_flattened(first, dense[self.places[1]], dim, is_exact)
            if is_scaled:
                _C.mark_as_scaled(first)
            return first
        x = _C.assemble(first, [dense[place] for place in self.places[1:]], self.form)
        return self._as_copy(x, dense) if self.is_copy else x

    def _as_copy(self, x: Tensor, dense: Sequence[Any]) -> Tensor:
        return _C.as_fixed_copy(x, None if self.original is None else dense[self.original])


def find_originals(outputs: Sequence[tuple[Any, Output]], inputs: Sequence[Any]) -> None:
    """Tells each copy for a view where its original is. The values are those that were traced."""
    holders = [(x, i - len(inputs)) for i, x in enumerate(inputs)]
    holders += [(x, output.places[0]) for x, output in outputs]
    for copy, output in outputs:
        for x, place in holders:
            if isinstance(copy, Tensor) and isinstance(x, Tensor) and _C.is_copy_of(copy, x):
                output.is_copy, output.original = True, place
                break
