"""Everything that `enable()` changes in torch.

Every function keeps its identity: only its code is exchanged. No supported way exists, because
torch.nested has no hook for another class of jagged tensor, and the other functions either ignore
`__torch_function__` or would need it on for every op, at the cost of a Python call each.
"""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nested._internal.nested_tensor as stock
import torch.nn.functional as F
from torch.nn.utils import rnn
from torch.testing._comparison import TensorLikePair

from .. import _C
from .._attention import flex, varlen
from . import constructors, functional, masked, multihead, packed_sequence, size_calls, subscripts
from .branching import with_branch
from .late_import import AfterImport
from .size import RaggedNumber, RaggedSize
from .tensor import JaggedTensor


class Patch(NamedTuple):
    """Calls of `owner.name` for which `condition` holds go to `replacement(original, ...)`.

    With no condition, the replacement's own code runs in place of the function's, in its globals.
    """

    owner: Any
    name: str
    replacement: Callable[..., Any]
    condition: str | None = None


def _any_native(*required: str, optional: tuple[str, ...] = ()) -> str:
    """A condition on these parameters. torch's globals lack our class, so its module stands in."""
    tests = {name: f"type({name}).__module__ == {JaggedTensor.__module__!r}" for name in required}
    tests |= {name: f"{name} is not None and {_any_native(name)}" for name in optional}
    return " or ".join(tests.values())


# The ops of torch.nested's own class call its constructors too, and must get that class back.
_NOT_FOR_STOCK_OP = (
    f"__import__('sys')._getframe(1).f_globals.get('__package__') != {stock.__package__!r}"
)
# It lets the commonest calls by, such as x.sin(), x + y and x.size(1).
_MAY_HOLD_NATIVE = (
    "kwargs or not 0 < len(args) < 3 or type(args[0]) is not cls "
    "or (type(args[-1]) is not int and type(args[-1]) is not cls)"
)

PATCHES = [
    # The constructors.
    Patch(stock, "jagged_from_list", constructors.from_list, _NOT_FOR_STOCK_OP),
    Patch(stock, "jagged_from_tensor_and_lengths", constructors.from_windows, _NOT_FOR_STOCK_OP),
    Patch(stock, "nested_view_from_values_offsets", constructors.from_offsets, _NOT_FOR_STOCK_OP),
    Patch(torch.nested, "narrow", constructors.narrow, "layout is torch.jagged"),
    Patch(
        torch.nested,
        "as_nested_tensor",
        constructors.from_strided,
        "layout is torch.jagged and hasattr(ts, 'is_nested') and ts.is_nested "
        "and ts.layout is torch.strided",
    ),
    Patch(torch.nested, "nested_tensor_from_jagged", constructors.from_jagged),
    Patch(stock, "_rebuild_njt", constructors.load_stock),
    # torch.nested's own tensors, when they meet native ones.
    Patch(stock.NestedTensor, "__torch_function__", constructors.torch_function, _MAY_HOLD_NATIVE),
    # Python in torch that rejects jagged tensors before any op, or reads their holes.
    Patch(
        torch.nn.MultiheadAttention,
        "forward",
        multihead.forward,
        _any_native("query", "key", "value", optional=("key_padding_mask", "attn_mask")),
    ),
    Patch(
        F,
        "multi_head_attention_forward",
        multihead.functional,
        _any_native("query", "key", "value", optional=("key_padding_mask", "attn_mask")),
    ),
    Patch(rnn, "pack_padded_sequence", packed_sequence.pack, _any_native("input")),
    Patch(
        rnn,
        "pad_packed_sequence",
        packed_sequence.pad,
        f"hasattr(sequence.batch_sizes, {packed_sequence.MARK!r})",
    ),
    Patch(F, "embedding_bag", functional.embedding_bag, _any_native("input")),
    Patch(
        F,
        "binary_cross_entropy",
        functional.binary_cross_entropy,
        f"weight is not None and ({_any_native('input', 'weight')})",
    ),
    Patch(
        TensorLikePair,
        "_compare_values",
        functional.compare_values,
        _any_native("actual", "expected"),
    ),
    *(
        Patch(torch.masked, name, masked.call, _any_native("input", optional=("mask",)))
        for name in masked.NAMES
    ),
]


def _any_ragged(*values: str) -> str:
    """A tracer's class for the ragged size is in this package too."""
    return " or ".join(f"type({value}).__module__.startswith({__package__!r})" for value in values)


# Importing these modules loads Dynamo, which takes seconds, so their patches wait for an import.
_RAGGED_PAIR = f"len(size) == 2 and ({_any_ragged('size[0]', 'size[1]')})"
LATE_PATCHES: dict[str, list[tuple[str, Any, str]]] = {
    "torch.nn.attention.bias": [
        ("causal_lower_right", functional.causal_lower_right, _RAGGED_PAIR),
        ("causal_upper_left", functional.causal_upper_left, _RAGGED_PAIR),
    ],
    "torch.nn.attention.flex_attention": [
        ("create_block_mask", flex.create_block_mask, _any_ragged("Q_LEN", "KV_LEN")),
        ("flex_attention", flex.flex_attention, _any_native("query", "key", "value")),
    ],
    "torch.nn.attention.varlen": [
        ("varlen_attn", varlen.attend, "query.is_cpu"),
        ("varlen_attn_out", varlen.attend_into, "query.is_cpu"),
    ],
}


def _late_patches(*names: str) -> list[Patch]:
    """Those of these modules that are loaded. An older torch lacks some of the functions."""
    return [
        Patch(sys.modules[name], *patch)
        for name in names
        for patch in LATE_PATCHES[name]
        if hasattr(sys.modules.get(name), patch[0])
    ]


def _built_in(functions: str, methods: str) -> list[object]:
    return [
        *(getattr(torch._C._VariableFunctions, name) for name in functions.split()),
        *(vars(torch._C.TensorBase)[name] for name in methods.split()),
    ]


# These are changed in C; see csrc/python/size_arguments.h.
_TAKE_SEVERAL_SIZES = _built_in(
    "empty ones rand randn zeros", "new_empty new_ones new_zeros expand repeat reshape view"
)
_TAKE_A_NUMBER = [
    *_built_in(
        "adaptive_avg_pool1d as_tensor bartlett_window blackman_window clamp clip eye full "
        "full_like hamming_window hann_window kaiser_window linspace logspace narrow randint "
        "randperm scalar_tensor tensor tril_indices triu_indices avg_pool1d max_pool1d max_pool2d "
        "max_pool3d adaptive_max_pool1d istft roll select",
        "clamp clamp_ clip clip_ narrow new_full roll select",
    ),
    *(
        getattr(vars(torch._C)["_fft"], f"fft_{name}")
        for name in ("fft", "rfft", "fftfreq", "rfftfreq")
    ),
    *(
        getattr(torch._C._nn, f"{kind}_pool{n}d")
        for kind in ("avg", "adaptive_max")
        for n in (2, 3)
    ),
]

# Found on import, so that it does not matter what other libraries put in their place later.
_FUNCTIONS: dict[Patch, Any] = {patch: getattr(patch.owner, patch.name, None) for patch in PATCHES}

_lock = threading.Lock()
_originals: dict[FunctionType, CodeType] = {}
_catches_sizes = False


@functools.cache
def _patched(patch: Patch, function: FunctionType, original: CodeType) -> CodeType:
    """One object for each, however often it is enabled, so that compiled code stays valid."""
    if patch.condition is None:
        return patch.replacement.__code__
    return with_branch(function, patch.condition, patch.replacement)


def _prepare(patch: Patch) -> tuple[FunctionType, CodeType]:
    """The function, beneath any wrappers that other libraries gave it, and its new code."""
    try:
        found = _FUNCTIONS.setdefault(patch, getattr(patch.owner, patch.name, None))
        function = inspect.unwrap(getattr(found, "__func__", found))
        return function, _patched(patch, function, function.__code__)
    except (AttributeError, OSError, SyntaxError, TypeError) as error:
        raise RuntimeError(
            f"enable: cannot patch {patch.owner.__name__}.{patch.name}, so torch is unchanged: "
            f"{error}. If another library replaces that function, import torch_jagged before it"
        ) from error


def _apply(prepared: dict[FunctionType, CodeType]) -> None:
    for function, code in prepared.items():
        _originals[function] = function.__code__
        function.__code__ = code


def _apply_late(name: str) -> None:
    with _lock:
        if _originals:
            _apply(dict(map(_prepare, _late_patches(name))))


_imports = [AfterImport(name, functools.partial(_apply_late, name)) for name in LATE_PATCHES]


def _restore() -> None:
    global _catches_sizes
    _catches_sizes = False
    for hook in _imports:
        hook.stop()
    while _originals:
        function, code = _originals.popitem()
        function.__code__ = code
    _C.catch_ragged_arguments([], [], RaggedNumber, size_calls.call)
    _C.catch_ragged_slices(torch._C.TensorBase, RaggedSize, None)


def catch_sizes() -> None:
    """The part of `enable()` that lets torch's built-in functions take a ragged size."""
    global _catches_sizes
    if not _catches_sizes:
        _C.catch_ragged_arguments(
            _TAKE_SEVERAL_SIZES, _TAKE_A_NUMBER, RaggedNumber, size_calls.call
        )
        _C.catch_ragged_slices(torch._C.TensorBase, RaggedSize, subscripts.get_item)
        _catches_sizes = True


def enable() -> None:
    """Makes `torch.nested` build a `JaggedTensor` wherever `layout=torch.jagged` is asked for.

    It also lets torch's Python functions, such as multi-head attention, take jagged tensors and
    ragged sizes. Dense tensors behave as before. A second call does nothing, and a spawned process
    must make its own call. If it raises, it has changed nothing.
    """
    with _lock:
        if _originals:
            return
        prepared = dict(map(_prepare, PATCHES + _late_patches(*LATE_PATCHES)))
        try:
            _apply(prepared)
            for hook in _imports:
                hook.start()
            catch_sizes()
        except BaseException:
            _restore()
            raise


def disable() -> None:
    """Undoes `enable()`. Jagged tensors that were already made keep working in ops."""
    with _lock:
        _restore()


def _after_fork() -> None:
    """torch rebuilds a thread pool in a forked child, and fails if two threads both get there."""
    if _originals:
        torch.init_num_threads()


os.register_at_fork(after_in_child=_after_fork)
