"""How a result is put together from the dense tensors that a graph gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import _C
from .._tensor.size import RaggedSize


@dataclass
class Output:
    """How to make one result from the graph's dense outputs, followed by its dense inputs."""

    places: list[int]
    form: "_C.Form | None" = None  # for a jagged tensor
    is_copy: bool = False
    is_size: bool = False
    marks: tuple[int | None, bool, bool] = (None, False, False)  # see _C.describe_marks

    def make(self, dense: Sequence[Any]) -> Any:
        first = dense[self.places[0]]
        if self.form is None:
            if self.is_size:
                return RaggedSize.if_ragged(_C.size_with_values(first))
            first = _C.forbid_writes(first[...]) if self.is_copy else first
            dim, is_exact, is_scaled = self.marks
            if dim is not None:
                _C.mark_as_flattened(first, dense[self.places[1]], dim, is_exact)
            if is_scaled:
                _C.mark_as_scaled(first)
            return first
        x = _C.assemble(first, [dense[place] for place in self.places[1:]], self.form)
        return _C.forbid_writes(x) if self.is_copy else x
