"""Makes the masks of a model in a scope, without a table of all pairs where a rule says as much.

transformers' own functions would split the batch, to learn whether a sequence needs a mask.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from ... import _C
from ..._scope.traced import is_in_scope
from ..._tensor.internals import tree_map_only
from ..._tensor.tensor import JaggedTensor
from ..._tensor.tracing import recording
from .context import current

_NO_SKIP = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}


class Band:
    """A query sees the keys up to `left` before it and `right` after it that `keys` marks.

    To code other than the fused attention, it acts as the mask that transformers would have made.
    """

    def __init__(
        self, make: Callable[[], Tensor], left: int | None, right: int | None, keys: Tensor | None
    ) -> None:
        self.make, self.left, self.right, self.keys = make, left, right, keys
        self.made: Tensor | None = None

    def as_tensor(self) -> Tensor:
        if self.made is None:
            self.made = self.make()
        return self.made

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.as_tensor(), name)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = without_bands((args, kwargs or {}))
        return func(*args, **kwargs)


def without_bands(tree: Any) -> Any:
    return tree_map_only(Band, Band.as_tensor, tree)


def _on_the_tensor(name: str) -> Callable[..., Any]:
    def method(band: Band, *others: Any) -> Any:
        return operator.methodcaller(name, *without_bands(others))(band.as_tensor())

    return method


_BINARY = ("add", "sub", "mul", "truediv", "and", "or", "xor")
_OTHERS = ("getitem", "setitem", "len", "neg", "invert", "eq", "ne", "lt", "le", "gt", "ge")
for _name in (*_BINARY, *(f"r{name}" for name in _BINARY), *_OTHERS):
    setattr(Band, f"__{_name}__", _on_the_tensor(f"__{_name}__"))


def _holds_for_all(test: Callable[[Tensor], Tensor], mask: Tensor) -> bool:
    if torch.compiler.is_compiling():
        return False
    if recorder := recording.get():  # Both tests hold for a mask of ones.
        is_jagged = type(mask) is JaggedTensor
        return bool(recorder.holds_only_ones(_C.stored_values(mask) if is_jagged else mask))
    if type(mask) is not JaggedTensor:
        return bool(test(mask).all())
    shown = _C.show(mask)
    with _C.Outside():
        return bool(test(shown).all())


def _is_full(mask: Tensor | None) -> bool:
    if mask is None or any(mask is known for known in current.full_masks):
        return True
    return _holds_for_all(lambda x: x, mask)


def _reach(options: dict[str, Any]) -> tuple[int | None, int | None] | None:
    """How far a query sees to each side, if nothing else decides that."""
    # These flags say that no other rule has been laid over the usual one.
    causal = options.get("allow_is_causal_skip", True)
    if not causal and not options.get("allow_is_bidirectional_skip"):
        return None
    window, rule = options.get("local_size"), options.get("mask_function")
    if window is None:
        usual = "causal_mask_function" if causal else "bidirectional_mask_function"
        return (None, 0 if causal else None) if rule is getattr(masking_utils, usual) else None
    if window == getattr(options.get("config"), "attention_chunk_size", None):
        return None
    return (window - 1, 0) if causal else (window, window)


def is_always(size: Any, number: int) -> bool:
    """Whether the size is that plain number. Comparing a ragged one could split the batch."""
    return type(size) is int and size == number


def _make_mask(original: Callable[..., Any], **options: Any) -> Any:
    make = functools.partial(original, **options | _NO_SKIP)
    reach = _reach(options)
    mask: Any = options.get("attention_mask")
    if reach is None:
        return make()
    left, right = reach
    queries, keys = options["q_length"], options["kv_length"]
    dropped = options.get("kv_offset", 0)
    end = keys if is_always(dropped, 0) else keys + dropped
    if mask is not None and mask.size(-1) != keys:
        return make()
    start = options.get("q_offset", 0)
    is_first = is_always(start, 0)
    if right is not None and (queries if is_first else start + queries) != end:
        return make()
    is_sdpa = original is masking_utils.sdpa_mask
    if _is_full(mask):
        if is_sdpa and left is None and (right is None or is_first or is_always(queries, 1)):
            return None  # as transformers gives it
        return Band(make, left, right, None) if current.takes_bands else make()
    # Only sdpa gives zeros for a query that sees no key. Leaving keys out must move no window.
    if not (is_sdpa and current.takes_bands and type(mask) is JaggedTensor):
        return make()
    if right is None or (right == 0 and _holds_for_all(lambda x: x[:, 1:] >= x[:, :-1], mask)):
        return Band(make, left, right, mask)
    return make()


def lookup(original: Callable[..., Any]) -> Callable[..., Any]:
    """For `AttentionMaskInterface.__getitem__`."""

    def find(interface: Any, name: str) -> Any:
        found = original(interface, name)
        is_usual = found is masking_utils.sdpa_mask or found is masking_utils.eager_mask
        if is_usual and name in ("sdpa", "eager") and current.is_in_backbone and is_in_scope():
            return functools.partial(_make_mask, found)
        return found

    return find
