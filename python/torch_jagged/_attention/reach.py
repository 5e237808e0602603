"""Bounds the keys that each block of queries can see, without trying a mask on every pair.

The mask's function is called on ranges of positions. Each step gives a range that holds every value
that it could give on numbers. A step that is not known here can give anything.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

_EXACT = 2.0**53  # up to which float64 holds every integer


def _refuse(*_: object) -> NoReturn:
    raise TypeError("a range has no one truth value, and takes no write")


class Range:
    """Integers from `low` to `high`, which are float64 tensors. Truth values are 0 and 1."""

    def __init__(self, low: Tensor, high: Tensor, is_bool: bool = False) -> None:
        is_exact = (low.abs() < _EXACT) & (high.abs() < _EXACT)
        self.low, self.high = low.where(is_exact, -math.inf), high.where(is_exact, math.inf)
        self.is_bool = is_bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if "out" in (kwargs or {}) or name.endswith("_") != name.startswith("_") or "__i" in name:
            _refuse()
        return _ANY if kwargs else _apply(name.strip("_"), *args)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.endswith("_"):
            raise AttributeError(name)
        if name in ("new_ones", "new_zeros"):  # as in and_masks and or_masks
            return getattr(torch.zeros((), dtype=torch.int64, device="cpu"), name)  # type: ignore[no-any-return]
        return lambda *args, **kwargs: _ANY if kwargs else _apply(name, self, *args)

    __bool__ = __setitem__ = _refuse

    __hash__ = None  # type: ignore[assignment]


_ANY = Range(*torch.tensor([-math.inf, math.inf], dtype=torch.float64, device="cpu"))


def _range_of(value: Any) -> Range:
    """Narrower integers could overflow, and floats round."""
    if isinstance(value, int):
        value = torch.tensor(value, device="cpu")
    if isinstance(value, Tensor) and value.dtype in (torch.int64, torch.bool) and value.numel():
        low, high = value.double().aminmax()
        return Range(low.cpu(), high.cpu(), value.dtype == torch.bool)
    return value if isinstance(value, Range) else _ANY


def _between(*corners: Tensor) -> Range:
    return Range(*torch.stack(torch.broadcast_tensors(*corners)).aminmax(dim=0))


def _truth(always: Tensor, sometimes: Tensor) -> Range:
    return Range(always.double(), sometimes.double(), is_bool=True)


def _not(a: Range) -> Range:
    return Range(1 - a.high, 1 - a.low, is_bool=True) if a.is_bool else _ANY


def _and(a: Range, b: Range) -> Range:
    known = [x for x in (a, b) if x.is_bool]
    if not known:
        return _ANY
    always = (known[0].low * known[-1].low > 0) & (len(known) == 2)
    return Range(always.double(), known[0].high * known[-1].high, is_bool=len(known) == 2)


def _less(a: Range, b: Range) -> Range:
    return _truth(a.high < b.low, a.low < b.high)


def _at_most(a: Range, b: Range) -> Range:
    return _truth(a.high <= b.low, a.low <= b.high)


def _equal(a: Range, b: Range) -> Range:
    return _and(_at_most(a, b), _at_most(b, a))


def _floor_divided(a: Range, b: Range) -> Range:
    if not (b.low > 0).all():
        return _ANY
    return _between(*(x // y for x in (a.low, a.high) for y in (b.low, b.high)))


_ON_NUMBERS: dict[str, Callable[..., Range]] = {
    "add": lambda a, b: Range(a.low + b.low, a.high + b.high),
    "sub": lambda a, b: Range(a.low - b.high, a.high - b.low),
    "mul": lambda a, b: _between(*(x * y for x in (a.low, a.high) for y in (b.low, b.high))),
    "floordiv": _floor_divided,
    "floor_divide": _floor_divided,
    "neg": lambda a: Range(-a.high, -a.low),
    "abs": lambda a: Range(a.low.maximum(-a.high).clamp_min(0), a.high.maximum(-a.low)),
}
_ON_ANY: dict[str, Callable[..., Range]] = {
    "lt": _less,
    "gt": lambda a, b: _less(b, a),
    "le": _at_most,
    "ge": lambda a, b: _at_most(b, a),
    "eq": _equal,
    "ne": lambda a, b: _not(_equal(a, b)),
    "and": _and,
    "or": lambda a, b: _not(_and(_not(a), _not(b))),
    "not": _not,
    "invert": _not,
}


def _apply(name: str, *operands: Any) -> Range:
    if name == "getitem":  # as in windows[head]
        return _range_of(operands[0])
    name = name.removeprefix("bitwise_").removeprefix("logical_")
    ranges = list(map(_range_of, operands))
    if name in _ON_NUMBERS and not any(x.is_bool for x in ranges):
        return _ON_NUMBERS[name](*ranges)
    return _ON_ANY[name](*ranges) if name in _ON_ANY else _ANY


def _define(name: str) -> None:
    setattr(Range, f"__{name}__", lambda *operands: _apply(name, *operands))
    setattr(Range, f"__r{name}__", lambda self, other: _apply(name, other, self))
    setattr(Range, f"__i{name}__", _refuse)


for _name in (*_ON_NUMBERS, *_ON_ANY, "mod", "truediv", "pow", "xor", "lshift", "rshift"):
    _define(_name)


def reach(
    mask_mod: Callable[..., Any], sequences: Tensor, heads: Tensor, blocks: list[slice], keys: int
) -> list[slice]:
    """For each block of queries, a span that holds all the keys that the mask lets it see."""
    firsts, ends = torch.tensor(
        [(block.start, block.stop) for block in blocks], dtype=torch.float64, device="cpu"
    ).T
    indices = _range_of(sequences), _range_of(heads), Range(firsts, ends - 1)

    def count_unseen(span: Callable[[Tensor], Range]) -> Tensor:
        """By bisection, the most keys at one end that are sure to be hidden."""
        count = torch.zeros_like(firsts)
        for bit in reversed(range(keys.bit_length())):
            more = (count + 2**bit).clamp_max(keys)
            seen = _range_of(mask_mod(*indices, span(more)))
            count = more.where((seen.low == 0) & (seen.high == 0), count)
        return count.long()

    try:
        starts = count_unseen(lambda count: Range(count * 0, count - 1))
        stops = keys - count_unseen(lambda count: Range(keys - count, count * 0 + keys - 1))
    except Exception:  # It needs numbers. A real fault shows in the real call.
        return [slice(0, keys)] * len(blocks)
    return list(map(slice, starts.tolist(), stops.maximum(starts).tolist()))
