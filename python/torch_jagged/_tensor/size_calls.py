"""Calls into torch that have a ragged number among their arguments.

A call on dense tensors reaches no rule, and torch would read a ragged size in it as a placeholder
number. `call` sends it to ops that know better.

Private parts of torch, and why no supported way exists:
- `DisableTorchFunctionSubclass`: nothing public calls a function past `__torch_function__`.
- An op's `_schema`: the classes that tell an op from a Python function are private too.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, cast

import torch
from torch import Tensor

from .. import _C
from .each_sequence import on_each_sequence, with_plain_numbers
from .size import (
    ADVICE,
    Operation,
    RaggedFloat,
    RaggedNumber,
    RaggedSize,
    for_each_sequence,
    refuse,
)
from .subscripts import at_ragged_position, has_ragged_position, picked, sliced, sliced_as_view
from .tracing import is_tracing

_ops = torch.ops.jagged
Arguments = Sequence[Any]
Options = dict[str, Any]

_FACTORIES = {"empty", "full", "ones", "rand", "randint", "randn", "zeros"}
_RESHAPES = {
    "expand": "_expand",
    "broadcast_to": "_expand",
    "view": "_reshape",
    "reshape": "_reshape",
}
# The rules of these take a ragged size as it is.
_TAKES_SIZES = {
    *_RESHAPES,
    *("narrow", "repeat", "select", "split", "tile", "topk", "unflatten", "tril", "triu"),
    *("new_empty", "new_ones", "new_zeros", "getitem", "setitem"),
}
# On a jagged tensor these go straight to their rules, with no time spent on the cases below.
_COMMONEST = {*_RESHAPES, "layer_norm", "rms_norm"}
_ARITHMETIC = {
    *("add", "sub", "subtract", "mul", "multiply", "div", "divide", "truediv", "true_divide"),
    *("floordiv", "floor_divide", "mod", "remainder", "fmod", "pow", "minimum", "maximum"),
    *("eq", "ne", "lt", "le", "gt", "ge", "clamp_min", "clamp_max"),
}
_ARITHMETIC |= {prefix + name for name in _ARITHMETIC for prefix in "ri"}
_ON_NUMBERS: dict[str, Operation] = {
    "sym_int": math.trunc,
    "sym_float": lambda number: number * 1.0,
    "sym_sqrt": lambda number: number**0.5,
    "sym_max": lambda a, b: _either_way("__sym_max__", a, b),
    "sym_min": lambda a, b: _either_way("__sym_min__", a, b),
}
# These read their sizes as plain numbers, and make a new tensor.
_LOOPS = (
    "avg_pool",
    "max_pool",
    "adaptive_max_pool",
    "adaptive_avg_pool1d",
    "istft",
    "lerp",
    "roll",
)
_RESIZES = ("upsample_", "adaptive_", "fft_")


def call(func: Operation, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return _call(func, args, dict(kwargs))
    except (TypeError, IndexError, RuntimeError):
        if not _C.is_in_scope() or is_tracing():
            raise
    return with_plain_numbers(func, args, kwargs)


def _torch_function(
    cls: type, func: Operation, types: object, args: Arguments = (), kwargs: Options | None = None
) -> Any:
    return call(func, *args, **kwargs or {})


RaggedNumber.__torch_function__ = classmethod(_torch_function)  # type: ignore[attr-defined]


def _call(func: Operation, args: Arguments, kwargs: Options) -> Any:
    name = func.__name__.strip("_")
    if name in _COMMONEST and args and getattr(args[0], "is_nested", False):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    values = (*args, *kwargs.values())
    is_bare = any(isinstance(value, RaggedNumber) for value in values)
    if name.startswith(_LOOPS) and not _is_in_place(func) and not hasattr(func, "_schema"):
        return on_each_sequence(func, args, kwargs)
    with torch._C.DisableTorchFunctionSubclass():
        if name.partition(".")[0] == "arange":
            return _arange(*args, **kwargs)
        if hasattr(func, "_schema") and not (name in _ARITHMETIC or name in _FACTORIES):
            return func(*args, **kwargs)
        if name in _ON_NUMBERS:
            return _ON_NUMBERS[name](*args)
        if is_bare and name in _WITH_NUMBER:
            return _WITH_NUMBER[name](func, *args, **kwargs)
        if name in _FACTORIES:
            return _make(name, args, kwargs)
        if name in _ARITHMETIC and any(map(_holds_tensor, values)):
            return _compute(func, args, kwargs)
        lists_sizes = name in ("tensor", "as_tensor") and _C.is_in_scope()
        if (is_bare or lists_sizes) and not any(map(_holds_tensor, values)):
            return refuse(name) if name in _TAKES_SIZES else on_each_sequence(func, args, kwargs)
        if name in ("getitem", "setitem") and has_ragged_position(args[1]):
            return at_ragged_position(*args) if name == "getitem" else _refuse_write(args[0])
        if args and isinstance(args[0], Tensor) and not args[0].is_nested:
            result = _on_dense(name, func, args, kwargs)
            if result is not NotImplemented:
                return result
        if is_bare and name not in _TAKES_SIZES and not name.startswith(_RESIZES):
            refuse(name)
        return func(*args, **kwargs)


def _either_way(method: str, a: Any, b: Any) -> Any:
    return getattr(a, method)(b) if isinstance(a, RaggedNumber) else getattr(b, method)(a)


def _holds_tensor(value: Any) -> bool:
    items = value if isinstance(value, list | tuple) else (value,)
    return any(isinstance(item, Tensor) for item in items)


def _refuse_write(dense: Tensor) -> NoReturn:
    raise TypeError(
        "a ragged size is a different position for each sequence, so it cannot index a write to a "
        f"dense tensor, here of shape {tuple(dense.shape)}. {ADVICE}"
    )


def _sizes(args: Arguments, kwargs: Options) -> list[Any]:
    if not args:
        return list(kwargs.pop("size", None) or kwargs.pop("shape"))
    return list(args[0] if isinstance(args[0], Sequence) else args)


# Sizes, for a dense tensor or a new one.


def _on_dense(name: str, func: Operation, args: Arguments, kwargs: Options) -> Any:
    dense, rest = args[0], args[1:]
    if name in _RESHAPES:
        op, sizes = getattr(_ops, _RESHAPES[name]), _sizes(rest, kwargs)
        return _C.follow(op(dense, sizes), dense, lambda whole: op(whole, sizes))
    if name.startswith("new_") and name[4:] in _FACTORIES:
        return _make(name[4:], rest, {"dtype": dense.dtype, "device": dense.device} | kwargs)
    if name == "slice":  # as torch.export spells table[:j]
        return sliced_as_view(dense, {rest[0] % dense.dim(): slice(*rest[1:])})
    if name == "as_strided":
        return _ops._as_strided(*args)
    builders: dict[str, Operation] = {"repeat": _repeat, "tile": _tile, "unflatten": _unflatten}
    if name in builders:
        return builders[name](*args, **kwargs)
    if name == "pad":
        amounts = rest[0] if rest else kwargs["pad"]
        dim = -1 - next(i for i, n in enumerate(amounts) if isinstance(n, RaggedSize)) // 2
    elif name == "narrow":
        dim = rest[0] if rest else kwargs["dim"]
    elif name.startswith("fft_"):
        dim = rest[1] if len(rest) > 1 else kwargs.get("dim", -1)
    elif name.startswith(_RESIZES):
        dim = -1
    else:
        return NotImplemented
    # With its whole dim as a sequence's length, the dense tensor reaches the op's rule.
    given = [
        item
        for value in (*rest, *kwargs.values())
        for item in (value if isinstance(value, list | tuple) else [value])
    ]
    size = next((item for item in given if isinstance(item, RaggedSize)), None)
    if size is None or not isinstance(dim, int):
        refuse(name)
    whole = slice(torch.sym_max(size, dense.size(dim)))
    take = sliced_as_view if name == "narrow" else sliced
    return func(take(dense, {dim % dense.dim(): whole}), *rest, **kwargs)


def _make(name: str, args: Arguments, kwargs: Options) -> Tensor:
    args = list(args)
    if name in ("full", "randint") and "size" not in kwargs:
        sizes, rest = list(args.pop(0 if name == "full" else -1)), args
    else:
        rest = args if "size" in kwargs else []
        sizes = _sizes(() if "size" in kwargs else args, kwargs)
    if kwargs.get("dtype") is None:
        fill = (rest or [kwargs["fill_value"]])[0] if name == "full" else 0.0
        kwargs["dtype"] = torch.int64 if name == "randint" else torch.as_tensor(fill).dtype
    requires_grad = kwargs.pop("requires_grad", False)
    result: Tensor = getattr(torch, name + "_like")(_ops._shaped(sizes), *rest, **kwargs)
    return result.requires_grad_() if requires_grad else result


def _arange(
    *bounds: Any,
    dtype: torch.dtype | None = None,
    device: Any = None,
    layout: torch.layout | None = None,
    pin_memory: bool | None = None,
    requires_grad: bool = False,
    **named: Any,
) -> Tensor:
    given = dict(zip(("start", "end", "step"), bounds, strict=False)) | named
    if "end" not in given:
        given["end"] = given.pop("start")
    start, end, step = given.pop("start", 0), given.pop("end"), given.pop("step", 1)
    if given or any(isinstance(bound, Tensor) for bound in (start, end, step)):
        refuse("arange")
    if any(isinstance(bound, RaggedFloat) for bound in (start, end, step)):
        options = {"dtype": dtype, "device": device, "requires_grad": requires_grad}
        return cast("Tensor", on_each_sequence(torch.arange, (start, end, step), options))
    place = None if device is None else torch.device(device)
    result: Tensor = _ops._arange.default(start, end, step, dtype, place)
    return result.requires_grad_() if requires_grad else result


def _repeat(dense: Tensor, *repeats: Any) -> Tensor:
    counts = _sizes(repeats, {})
    tiles = dense.repeat([1 if isinstance(n, RaggedSize) else n for n in counts])
    ragged = {d: n for d, n in enumerate(counts) if isinstance(n, RaggedSize)}
    if all(tiles.size(d) == 1 for d in ragged):
        result: Tensor = _ops._expand(tiles, [ragged.get(d, -1) for d in range(len(counts))])
        return result.clone()
    return picked(
        tiles,
        {d: _arange(n * tiles.size(d)) % max(tiles.size(d), 1) for d, n in ragged.items()},
    )


def _tile(dense: Tensor, *dims: Any) -> Tensor:
    counts = _sizes(dims, {})
    return _repeat(dense, [1] * (dense.dim() - len(counts)) + counts)


def _unflatten(dense: Tensor, dim: int, sizes: Sequence[Any]) -> Tensor:
    dim %= dense.dim()
    result: Tensor = _ops._reshape(dense, [*dense.shape[:dim], *sizes, *dense.shape[dim + 1 :]])
    return result


# A ragged number as an element.


def _kind(value: Any) -> Any:
    """A Python number that promotes dtypes as this value does."""
    return 1 if isinstance(value, RaggedSize) else 1.0 if isinstance(value, RaggedFloat) else value


def operand(tensor: Tensor, value: Any, dtype: torch.dtype) -> Any:
    """A ragged number as a tensor that broadcasts against `tensor`. Others stay as they are."""
    if isinstance(value, RaggedFloat):
        owners = _ops._size_like.default(tensor, RaggedSize.of(range(len(value.values))))
        return value.values.to(tensor.device, dtype, non_blocking=True)[owners]
    return (
        _ops._size_like.default(tensor, value).to(dtype) if isinstance(value, RaggedSize) else value
    )


def _compute(func: Operation, args: Arguments, kwargs: Options) -> Any:
    """The number takes part as one of Python's would, so the tensor decides the dtype."""
    values = (*args, *kwargs.values())
    tensor = next(value for value in values if isinstance(value, Tensor))
    kind = 1.0 if any(isinstance(value, RaggedFloat) for value in values) else 1
    dtype = torch.result_type(tensor, kind)
    exact = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    if isinstance(kwargs.get("alpha"), RaggedNumber):
        return func(args[0], args[1] * kwargs.pop("alpha"), **kwargs)
    result = func(
        *(operand(tensor, value, exact) for value in args),
        **{key: operand(tensor, value, exact) for key, value in kwargs.items()},
    )
    result = result.to(dtype) if result.dtype == exact else result
    if "mul" in func.__name__ and _may_be_starts(tensor, result, values):
        _C.mark_as_scaled(result)
    return result


def _may_be_starts(tensor: Tensor, product: Tensor, values: Arguments) -> bool:
    """Whether the product could be `arange(batch) * j`, with lengths that may differ."""
    size = next(value for value in values if isinstance(value, RaggedNumber))
    return not (tensor.is_nested or product.is_nested or product.is_floating_point()) and (
        type(size) is not RaggedSize or len(set(size.each())) > 1
    )


def _is_in_place(func: Operation) -> bool:
    return func.__name__.endswith("_")


def _clamp(func: Operation, input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    result = input if min is None else _compute(torch.clamp_min, (input, min), {})
    result = result if max is None else _compute(torch.clamp_max, (result, max), {})
    return input.copy_(result) if _is_in_place(func) else result


def _where(func: Operation, condition: Tensor, input: Any, other: Any) -> Tensor:
    dtype = torch.result_type(_kind(input), _kind(other))
    like = torch.broadcast_tensors(
        *(t for t in (condition, input, other) if isinstance(t, Tensor))
    )[0]
    return torch.where(condition, operand(like, input, dtype), operand(like, other, dtype)).to(
        dtype
    )


def _masked_fill(func: Operation, input: Tensor, mask: Tensor, value: Any) -> Tensor:
    like = torch.broadcast_tensors(input, mask)[0]
    result = torch.where(mask, operand(like, value, input.dtype), input)
    return input.copy_(result) if _is_in_place(func) else result


def _fill(func: Operation, input: Tensor, value: Any) -> Tensor:
    return (input if _is_in_place(func) else input.clone()).copy_(
        operand(input, value, input.dtype)
    )


def _filled(
    make: Callable[..., Tensor], value: Any, *, requires_grad: bool = False, **options: Any
) -> Tensor:
    zeros = make(**options)
    result: Tensor = zeros + operand(zeros, value, zeros.dtype)
    return result.requires_grad_() if requires_grad else result


def _zeros(size: Sequence[Any], **options: Any) -> Tensor:
    if any(isinstance(n, RaggedSize) for n in size):
        return _make("zeros", [size], options)
    return torch.zeros(size, **options)


def _full(func: Operation, size: Sequence[Any], fill_value: Any, **options: Any) -> Tensor:
    options["dtype"] = options.get("dtype") or torch.as_tensor(_kind(fill_value)).dtype
    return _filled(functools.partial(_zeros, size), fill_value, **options)


def _new_full(
    func: Operation, input: Tensor, size: Sequence[Any], fill_value: Any, **options: Any
) -> Tensor:
    return _full(func, size, fill_value, **{"dtype": input.dtype, "device": input.device} | options)


def _full_like(func: Operation, input: Tensor, fill_value: Any, **options: Any) -> Tensor:
    return _filled(functools.partial(torch.zeros_like, input), fill_value, **options)


def _randint(func: Operation, *args: Any, **options: Any) -> Tensor:
    *bounds, size = [
        *args,
        *(options.pop(key) for key in ("low", "high", "size") if key in options),
    ]
    low, high = [0, *bounds][-2:]
    if any(a >= b for a, b in for_each_sequence((low, high))):
        raise RuntimeError(
            f"randint: low must be less than high in every sequence, but got {low} and {high}"
        )
    like = _zeros(size, dtype=torch.float64, device=options.get("device"))
    first, count = (operand(like, n, torch.float64) for n in (low, high - low))
    shares = (like + first + count).uniform_(generator=options.get("generator"))
    result: Tensor = (shares * count).floor() + first
    return result.to(options.get("dtype") or torch.int64)


def _randperm(func: Operation, n: Any, **options: Any) -> Tensor:
    """Through a random op with a ragged size, which a scope can draw again."""
    like = _zeros([n], dtype=torch.float64, device=options.get("device"))
    order = like.uniform_(generator=options.get("generator")).argsort()
    return order.to(options.get("dtype") or torch.int64)


def assign_number(input: Tensor, index: Any, value: Any) -> None:
    """`input[index] = value`"""
    if has_ragged_position(index) and not input.is_nested:
        _refuse_write(input)
    each = operand(input, value, input.dtype)
    if isinstance(index, Tensor) and index.dtype == torch.bool:
        input.copy_(torch.where(index[(..., *[None] * (input.dim() - index.dim()))], each, input))
    else:
        input[index] = each.expand_as(input)[index]


def _select(func: Operation, input: Tensor, dim: int, index: RaggedNumber) -> Any:
    if isinstance(input.size(dim), RaggedSize):
        return func(input, dim, index)
    return at_ragged_position(input, (*[slice(None)] * (dim % input.dim()), index))


def _set_item(func: Operation, input: Tensor, index: Any, value: Any) -> None:
    assign_number(input, index, value)


def _attend(func: Operation, query: Tensor, *args: Any, scale: Any = None, **options: Any) -> Any:
    if not isinstance(scale, RaggedNumber):
        refuse(func.__name__)
    return func(_compute(torch.mul, (query, scale), {}), *args, scale=1.0, **options)


_WITH_NUMBER: dict[str, Operation] = {
    "clamp": _clamp,
    "clip": _clamp,
    "fill": _fill,
    "full": _full,
    "full_like": _full_like,
    "masked_fill": _masked_fill,
    "new_full": _new_full,
    "randint": _randint,
    "randperm": _randperm,
    "scaled_dot_product_attention": _attend,
    "select": _select,
    "setitem": _set_item,
    "where": _where,
}
