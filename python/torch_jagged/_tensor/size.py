"""The ragged size as Python code gets it from `x.shape` and `x.size()`.

Its operators only pass their operands to C++, which has the arithmetic.

Private parts of torch, and why no supported way exists:
- `SymInt.node`: SymInt has no public test for a nested int, and is built from a node.
- `_tensor_symint_registry` and the fields of torch.nested's class: only they lead from a size of
  that class to the lengths.
- `sys._getframe`: a size cannot otherwise tell torch's checks of shapes from the user's branches.
"""

import dis
import functools
import gc
import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any, NoReturn

import torch
from torch import SymInt, Tensor
from torch.nested._internal.nested_int import NestedIntNode
from torch.nested._internal.nested_tensor import NestedTensor, _tensor_symint_registry

from .. import _C

Operation = Callable[..., Any]

ADVICE = "torch_jagged.batched runs code that needs one number"
# In the order of Arithmetic and Comparison in csrc/core/layout/arithmetic.h.
ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "sym_min", "sym_max", "truediv", "pow")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
_CONTAINS = dis.opmap["CONTAINS_OP"]


class UnhashableSize(TypeError):
    """Code that caches by size, as einops does, recovers from a TypeError."""


def _asking_frame() -> FrameType:
    """That of the code which has called into this file."""
    frame = sys._getframe(1)
    while frame.f_globals is globals() and frame.f_back:
        frame = frame.f_back
    return frame


def _is_torchs(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "torch_jagged")


class RaggedNumber:
    """A number for each sequence."""

    # size_calls.py sets __torch_function__.

    def each(self) -> list[Any]:
        raise NotImplementedError

    def _only_value(self) -> Any:
        values = self.each()
        if len(set(values)) == 1:
            return values[0]
        split_by([self], "it needs the ragged size as one number")
        raise RuntimeError(
            f"the ragged size {self} is a different number for each sequence, so it cannot be "
            f"used as one. {ADVICE}. For the lengths as a tensor, write x.offsets().diff() on "
            "a contiguous x"
        )

    def __int__(self) -> int:
        return int(self._only_value())

    def __float__(self) -> float:
        return float(self._only_value())

    def __bool__(self) -> bool:
        return bool(self._compare(COMPARISONS.index("ne"), 0))

    def __neg__(self) -> Any:
        return self._combine(0, ARITHMETIC.index("sub"), self)

    def __abs__(self) -> Any:
        return self._combine(self, ARITHMETIC.index("sym_max"), -self)

    def __hash__(self) -> int:
        frame = _asking_frame()
        if isinstance(self, SymInt) and _is_torchs(frame) and not _C.is_in_scope():
            return SymInt.__hash__(self)  # as a tracer's caches need
        # A test for membership stores nothing. A cache would serve this batch's results to others.
        if frame.f_code.co_code[frame.f_lasti] == _CONTAINS and len(set(self.each())) == 1:
            return hash(self.each()[0])
        raise UnhashableSize(
            f"the ragged size {self} is a number for each sequence, so it has no hash. {ADVICE}"
        )

    @staticmethod
    def _combine(a: Any, code: int, b: Any) -> Any:
        if not _are_numbers(a, b):
            return NotImplemented
        result = _C.arithmetic(_operand(a), code, _operand(b))
        return RaggedFloat(result) if isinstance(result, Tensor) else RaggedSize.if_ragged(result)

    def _compare(self, code: int, other: Any) -> Any:
        if not _are_numbers(other):
            return NotImplemented
        answers = _C.compare(_operand(self), code, _operand(other))
        if isinstance(answers, bool):
            return answers
        # torch's own Python compares sizes to check shapes, and means the whole batch.
        if COMPARISONS[code] in ("eq", "ne") and _is_torchs(_asking_frame()):
            return COMPARISONS[code] == "ne"
        raise RuntimeError(
            f"comparing the ragged size {self} with {other} has no one answer: sequence "
            f"{answers.index(True)} says yes and sequence {answers.index(False)} no. "
            "torch_jagged.batched splits the batch by the answer"
        )


class RaggedSize(RaggedNumber, SymInt):
    """Each sequence's length, or the result of integer arithmetic on it."""

    @classmethod
    def if_ragged(cls, size: Any) -> Any:
        return cls(size.node) if type(size) is SymInt and size.node.is_nested_int() else size

    @staticmethod
    def of(values: Sequence[int] | Tensor) -> "RaggedSize":
        if not isinstance(values, Tensor):
            values = torch.tensor(values, dtype=torch.int64, device="cpu")
        return RaggedSize(_C.size_with_values(values).node)

    def each(self) -> list[int]:
        return _C.values_of_size(self)

    def __index__(self) -> int:
        return int(self)

    def __floor__(self) -> "RaggedSize":
        return self

    __ceil__ = __trunc__ = __floor__


class RaggedFloat(RaggedNumber):
    """The result of floating arithmetic on a ragged size, such as `j ** -0.5`."""

    def __init__(self, values: Tensor) -> None:
        self.values = values  # float64, on the host

    @staticmethod
    def of(values: Sequence[float]) -> "RaggedFloat":
        return RaggedFloat(torch.tensor(values, dtype=torch.float64, device="cpu"))

    def each(self) -> list[float]:
        numbers: list[float] = self.values.tolist()
        return numbers

    def is_integer(self) -> bool:
        return not RaggedFloat(self.values.frac())

    def __ceil__(self) -> RaggedSize:
        return RaggedSize.of(self.values.ceil())

    def __floor__(self) -> RaggedSize:
        return RaggedSize.of(self.values.floor())

    def __trunc__(self) -> RaggedSize:
        return RaggedSize.of(self.values.trunc())

    def __round__(self, digits: int | None = None) -> RaggedNumber:
        if digits is None:
            return RaggedSize.of(self.values.round())
        return RaggedFloat.of([round(value, digits) for value in self.each()])

    def __repr__(self) -> str:
        shown = [f"{value:g}" for value in self.each()[:4]] + ["..."] * (len(self.values) > 4)
        return f"RaggedFloat({', '.join(shown)})"


def _are_numbers(*operands: Any) -> bool:
    return all(isinstance(operand, int | float | SymInt | RaggedFloat) for operand in operands)


@functools.lru_cache(64)
def _from_stock(number: int, factor: int) -> RaggedSize:
    """torch.nested's size stands for a vector. Only a tensor that holds it knows whether those are
    offsets or lengths."""
    vectors = [v for v, size in _tensor_symint_registry.items() if size.node.t_id == number]
    for holder in gc.get_referrers(*vectors):
        fields = vars(holder) if type(holder) is NestedTensor else holder
        if type(fields) is dict and {"_values", "_offsets", "_lengths"} <= fields.keys():
            offsets, lengths = fields["_offsets"], fields["_lengths"]
            if any(v is (offsets if lengths is None else lengths) for v in vectors):
                lengths = offsets.diff() if lengths is None else lengths
                return RaggedSize.of(lengths.to("cpu", torch.int64) * factor)
    raise RuntimeError(f"the size j{number} of torch.nested has no lengths: its tensor is gone")


def _operand(number: Any) -> Any:
    if type(number) is SymInt and isinstance(number.node, NestedIntNode):
        return _from_stock(number.node.t_id, number.node.coeff)
    return number.values if type(number) is RaggedFloat else number


def _define_arithmetic(code: int, name: str) -> None:
    setattr(RaggedNumber, f"__{name}__", lambda self, other: self._combine(self, code, other))
    setattr(RaggedNumber, f"__r{name}__", lambda self, other: self._combine(other, code, self))


def _define_comparison(code: int, name: str) -> None:
    setattr(RaggedNumber, f"__{name}__", lambda self, other: self._compare(code, other))


for _code, _name in enumerate(ARITHMETIC):
    _define_arithmetic(_code, _name)
for _code, _name in enumerate(COMPARISONS):
    _define_comparison(_code, _name)


def for_each_sequence(values: Sequence[Any]) -> Iterable[tuple[Any, ...]]:
    """The values as each sequence sees them. At least one is a ragged number."""
    columns = {i: value.each() for i, value in enumerate(values) if isinstance(value, RaggedNumber)}
    if len(counts := sorted(set(map(len, columns.values())))) > 1:
        raise RuntimeError(f"ragged sizes must come from batches of one size, but got {counts}")
    return zip(
        *(columns.get(i, itertools.repeat(value)) for i, value in enumerate(values)), strict=False
    )


def split_by(numbers: Sequence[RaggedNumber], cause: str) -> None:
    """In a scope, it returns only if all sequences agree in these numbers."""
    if _C.is_in_scope():
        kinds: dict[tuple[Any, ...], int] = {}
        _C.split_by(
            cause, [kinds.setdefault(row, len(kinds)) for row in for_each_sequence(numbers)]
        )


def refuse(name: str) -> NoReturn:
    raise TypeError(
        f"{name}: a ragged size is a different number for each sequence, and cannot be used here. "
        f"{ADVICE}. For the lengths as a tensor, write x.offsets().diff() on a contiguous x"
    )
