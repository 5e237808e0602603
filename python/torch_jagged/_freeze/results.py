"""How a plan's outputs become the objects that the model's own code returned."""

import enum
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor

from .. import _C
from .._compile.outputs import Output, find_originals, fix_copies
from .._compile.recording import Unrecordable
from .._tensor.internals import is_ragged, user_attributes
from .._tensor.records import is_plain
from .._tensor.tensor import JaggedTensor
from .arguments import ATOMS

_size_values = torch.ops.jagged._size_values.default
# It gets the plan's outputs and inputs, and the objects that earlier steps have made.
Step = Callable[[list[Any], list[Any]], Any]


def _record(kind: Any, items: dict[Any, int] | None, attributes: dict[str, int]) -> Step:
    """No constructor runs, since it has run on the values that these stand for."""
    base: Any = next((cls for cls in (OrderedDict, dict) if issubclass(kind, cls)), object)

    def make(_: list[Any], made: list[Any]) -> Any:
        record = base.__new__(kind)
        for key, place in (items or {}).items():
            base.__setitem__(record, key, made[place])
        for name, place in attributes.items():
            vars(record)[name] = made[place]
        return record

    return make


class Results:
    def __init__(self, result: Any, inputs: list[Tensor], originals: dict[int, Any]) -> None:
        """The arguments were made of `inputs`. `originals` are by the ids of their twins."""
        self.dense: list[Any] = []  # the graph's outputs
        self._steps: list[Step] = []
        self._places: dict[int, int] = {}
        self._originals = originals
        self._inputs = {id(x): i - len(inputs) for i, x in enumerate(inputs)}
        self._tensors: list[tuple[Tensor, Output]] = []
        self._add(result)
        find_originals(self._tensors, inputs)
        has_copies = any(output.is_copy for _, output in self._tensors)
        self._outputs = [output for _, output in self._tensors if has_copies]
        self._tensor_steps = [self._places[id(x)] for x, _ in self._tensors]
        del self._places, self._originals, self._tensors

    def make(self, dense: list[Any]) -> Any:
        made: list[Any] = []
        for step in self._steps:
            made.append(step(dense, made))
        if self._outputs:
            fix_copies(self._outputs, [made[step] for step in self._tensor_steps], dense)
        return made[-1]

    def _add(self, value: Any) -> int:
        if id(value) not in self._places:
            step = self._step(value)
            self._places[id(value)] = len(self._steps)
            self._steps.append(step)
        return self._places[id(value)]

    def _output(self, value: Any) -> int:
        if id(value) in self._inputs:
            return self._inputs[id(value)]
        self.dense.append(value)
        return len(self.dense) - 1

    def _step(self, value: Any) -> Step:
        kind = type(value)
        if id(value) in self._originals:
            original = self._originals[id(value)]
            return lambda *_: original
        if isinstance(value, Tensor):
            output = self._tensor(value)
            self._tensors.append((value, output))
            return lambda dense, _: output.make(dense)
        if isinstance(value, SymInt):
            is_size = is_ragged(value)
            number = Output(
                [self._output(_size_values(value) if is_size else value)], is_size=is_size
            )
            return lambda dense, _: number.make(dense) if is_size else dense[number.places[0]]
        if issubclass(kind, list | tuple) and not getattr(value, "__dict__", None):
            places, make = list(map(self._add, value)), getattr(kind, "_make", kind)
            return lambda _, made: make([made[place] for place in places])
        if kind in ATOMS or isinstance(value, type | enum.Enum):
            return lambda *_: value
        is_mapping = issubclass(kind, dict) and not hasattr(kind, "__missing__")
        if not (is_mapping or (is_plain(kind) and hasattr(value, "__dict__"))) or callable(value):
            raise Unrecordable(f"it returns a {kind.__name__}")
        if any(vars(cls).get("__slots__") for cls in kind.__mro__) or not all(
            type(key) in ATOMS for key in (value if is_mapping else ())
        ):
            raise Unrecordable(f"it returns a {kind.__name__}")
        items = {key: self._add(x) for key, x in dict.items(value)} if is_mapping else None
        attributes = {name: self._add(x) for name, x in getattr(value, "__dict__", {}).items()}
        return _record(kind, items, attributes)

    def _tensor(self, x: Tensor) -> Output:
        if not isinstance(x, JaggedTensor):
            if _C.needs_marks(x):
                raise Unrecordable("it returns a flattened batch")
            return Output([self._output(x)])
        if _C.is_of_a_scope(x) or _C.is_undecided(x) or user_attributes(x):
            raise Unrecordable("it returns a tensor that is not yet a plain batch")
        parts = _C.values_view(x), *_C.structure_tensors(x)
        return Output(list(map(self._output, parts)), _C.form_of(x))
