"""The Python class of a native jagged tensor. Its ops are in C++.

Private parts of torch, and why no supported way exists:
- `NestedTensor` and its attributes: torch's tracers know a jagged tensor by that class alone.
- `_disabled_torch_*_impl`: only these switch off the Python hooks that the class inherits.
- `torch._nested_get_*`: the ops that read a jagged tensor's parts in a graph have no public names.
- `_tensor_str.printoptions`: the public `set_printoptions` cannot be undone, as it has no getter.
- `_is_view`: it alone decides whether a tracer follows an input to its base.
- `_stable_hash_for_caching`: the compiler's cache asks a tensor subclass by this name.
"""

import atexit
import itertools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import SymInt, Tensor
from torch.nested._internal.nested_tensor import NestedTensor

from .. import _C
from . import pickling, stock_fields, traced_size, tracing
from .size import RaggedNumber, RaggedSize
from .size_calls import assign_number
from .warnings import warn

_SHOWN_SEQUENCES = 4
_SHOWN_LENGTHS = 16
_base_shape = Tensor.shape.__get__  # type: ignore[attr-defined]


def _shown(size: Any) -> Any:
    if type(size) is int:
        return size
    if tracing.is_lowered() and size.node.is_nested_int():
        return traced_size.TracedSize(size)
    if size.node.is_symbolic():
        return traced_size.for_caller(size) if size.node.is_nested_int() else size
    hint = tracing.as_hint(size)
    return RaggedSize.if_ragged(size) if hint is size else hint


def _alike(a: Tensor, b: Tensor) -> bool:
    """Whether the shapes are equal, but perhaps for the lengths."""
    sizes = (
        [None if isinstance(n, SymInt) and n.node.is_nested_int() else n for n in Tensor.size(t)]
        for t in (a, b)
    )
    return next(sizes) == next(sizes)


def _listed(batch: Tensor, most: int) -> str:
    """The first sequences. Each deeper level shows fewer."""
    rows = [
        _listed(_C.with_batch_first(part), max(most - 1, 1)) if part.is_nested else repr(part)
        for part in batch[:most]
    ]
    rows += ["..."] * (len(batch) > most)
    return "[" + "".join("\n  " + row.replace("\n", "\n  ") + "," for row in rows) + "\n]"


class JaggedTensor(NestedTensor):
    """A batch of sequences of different lengths, stored without padding.

    An op on it gives what the op gives on each sequence alone. Its shape is like (batch, j, ...),
    where the ragged size `j` stands for each sequence's own length. `values()` holds the rows of
    all sequences end to end, and `offsets()` says where each sequence starts. The values of a list
    of lists are a jagged tensor too.

    Use the class for `isinstance`. To make a tensor, call `collate`, `from_lengths` or another
    `from_*` function, or a constructor of `torch.nested` after `enable()`.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __torch_dispatch__ = torch._C._disabled_torch_dispatch_impl  # type: ignore[assignment]

    def __new__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError("JaggedTensor: make one with torch.nested, after torch_jagged.enable()")

    def __init__(self, *args: object, **kwargs: object) -> None:
        """Python calls this on a tensor that is complete, such as `torch.Tensor(x)`."""

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(map(_shown, _base_shape(self)))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else _shown(Tensor.size(self, dim))

    def stride(self, dim: int | None = None) -> Any:
        strides = tuple(map(tracing.as_hint, Tensor.stride(self)))
        return strides if dim is None else strides[dim]

    @property
    def is_nested(self) -> bool:  # type: ignore[override]
        # One that has outlived a scope may read as a dense tensor.
        return self.layout is torch.jagged

    def offsets(self) -> Tensor:
        """Where each sequence starts in `values()`, then where the last ends. A copy."""
        return torch._nested_get_offsets(self)

    def lengths(self) -> Tensor | None:
        """Each sequence's length if the tensor has holes, and otherwise None. A copy."""
        return torch._nested_get_lengths(self)

    def __setitem__(self, index: Any, value: Any) -> None:
        if not self.is_nested:
            changed = self.clone()
            changed[index] = value
            self.copy_(changed)
            return None
        if isinstance(value, RaggedNumber):
            return assign_number(self, index, value)
        if not isinstance(value, Tensor):
            value = torch.tensor(value, dtype=self.dtype, device=self.device)
        is_mask = isinstance(index, JaggedTensor) and index.dtype == torch.bool
        if is_mask and value.dim() == 0 and not value.is_nested and _alike(self, index):
            self.masked_fill_(index, value.to(self.dtype))  # needs no order among the elements
        else:
            _C.assign(self, index, value)

    def numel(self) -> Any:
        return _shown(Tensor.numel(self))

    nelement = numel

    def tolist(self) -> Any:
        if self.is_nested and _C.form_of(self)[1] and self._ragged_idx == 1:
            rows = self.values().tolist()
            return [rows[start:end] for start, end in itertools.pairwise(self.offsets().tolist())]
        return [part.tolist() for part in self.unbind()] if self.dim() else self.item()

    def numpy(self, *, force: bool = False) -> Any:
        if not self.is_nested:
            return _C.current(self).numpy(force=force)
        if _C.is_in_scope():
            _C.refuse("it passes a tensor to NumPy")
        raise TypeError(
            f"numpy: an array needs one size in each dim, got shape {tuple(self.shape)}. Use "
            "torch_jagged.to_numpy(x) for the values and offsets, or torch_jagged.to_padded(x)"
        )

    def __format__(self, spec: str) -> str:
        is_number = not self.dim() and (spec or _C.is_in_scope())
        return format(self.item() if is_number else str(self), spec)

    def new_tensor(self, *args: Any, **kwargs: Any) -> Tensor:
        return self._values.new_tensor(*args, **kwargs)

    def apply_(self, function: Callable[[Any], Any]) -> Tensor:
        changed = self.clone()
        changed.values().apply_(function)
        self.copy_(changed)
        return self

    def data_ptr(self) -> int:
        if _C.is_in_scope():
            _C.refuse("it takes the address of a tensor")
        return self._values.data_ptr()

    def share_memory_(self) -> "JaggedTensor":
        self._values.share_memory_()
        return self

    def is_shared(self) -> bool:
        return bool(self._values.is_shared())

    def __reduce_ex__(self, protocol: Any) -> Any:
        shown = _C.current(self)
        return pickling.reduce(shown) if shown.is_nested else shown.__reduce_ex__(protocol)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # torch.nested's files repeat the tensor's parts among its attributes.
        vars(self).update({k: v for k, v in state.items() if not hasattr(JaggedTensor, k)})

    def as_subclass(self, cls: type) -> "JaggedTensor":  # type: ignore[override]
        if not isinstance(self, cls):
            raise TypeError(f"as_subclass: a jagged tensor cannot become a {cls.__name__}")
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        shown = _C.current(self)
        return pickling.deepcopy(shown, memo) if shown.is_nested else shown.__deepcopy__(memo)

    def __repr__(self) -> str:  # type: ignore[override]
        if _C.is_left_over(self):
            return repr(_C.current(self))
        with _C.Unwatched():
            return self._describe()

    def _describe(self) -> str:
        facts = [f"shape={tuple(self.shape)}", f"dtype={self.dtype}"]
        if not self.is_cpu:
            facts.append(f"device='{self.device}'")
        if self.grad_fn is not None:
            facts.append(f"grad_fn=<{self.grad_fn.name()}>")
        elif self.requires_grad:
            facts.append("requires_grad=True")
        offsets = _C.structure_tensors(self)[0]
        if type(offsets) is not Tensor or self.is_meta:
            return f"JaggedTensor({', '.join(facts)})"
        dims, depth, position = _C.form_of(self)
        lengths = self._shown_lengths
        lengths = offsets.diff() if lengths is None or depth else lengths
        more = ", ..." if len(lengths) > _SHOWN_LENGTHS else ""
        facts.insert(1, f"lengths=[{', '.join(map(str, lengths[:_SHOWN_LENGTHS].tolist()))}{more}]")
        batch = _C.rebuild(self._values, _C.structure_tensors(self), (dims, depth, 0))
        if dims[0] not in _C.stored_dims(position, self.dim()):  # one row for each sequence
            batch = self._values
        with torch._tensor_str.printoptions(threshold=24, edgeitems=2):
            return f"JaggedTensor({_listed(batch, _SHOWN_SEQUENCES)}, {', '.join(facts)})"

    @property
    def _has_rows_first(self) -> bool:
        """Whether it is (batch, j, ...). Unlike a call into C++, a property can be traced."""
        return _C.form_of(self) == ((1,), 0, 0)

    @property
    def _has_lists_first(self) -> bool:
        dims, depth, _ = _C.form_of(self)
        return depth > 0 and dims[0] == 1

    @property
    def _has_batch_first(self) -> bool:
        return _C.form_of(self)[2] == 0

    # What torch expects of its own jagged class.

    def _is_view(self) -> bool:
        # A tracer would rebuild a view from its base, with the first batch's sizes fixed.
        return not tracing.is_tracing() and Tensor._is_view(self)

    @property
    def _values(self) -> Tensor:  # type: ignore[override]
        return _C.stored_values(self)

    @property
    def _offsets(self) -> Tensor:  # type: ignore[override]
        return stock_fields.fields_of(self).offsets

    @property
    def _shown_lengths(self) -> Tensor | None:
        """None unless it has holes."""
        spare = _C.structure_tensors(self)[len(_C.form_of(self)[0]) :]
        return spare[0] if spare else None

    @property
    def _lengths(self) -> Tensor | None:  # type: ignore[override]
        return stock_fields.fields_of(self).lengths

    @property
    def _slice_offsets(self) -> Tensor:
        return _C.structure_tensors(self)[-1]

    @property
    def _ragged_idx(self) -> int:
        return stock_fields.ragged_index(self)

    @_ragged_idx.setter
    def _ragged_idx(self, dim: int) -> None:
        if dim != self._ragged_idx:
            raise RuntimeError(
                f"_ragged_idx: expected {self._ragged_idx}, the dim that is ragged, but got {dim}. "
                "Name the ragged dim when you build the tensor, with jagged_dim"
            )

    @property
    def _metadata_cache(self) -> dict[str, Any]:  # type: ignore[override]
        return {}

    def _get_max_seqlen(self) -> int:
        return torch._nested_get_max_seqlen(self).size(0)

    def _get_min_seqlen(self) -> int:
        return torch._nested_get_min_seqlen(self).size(0)

    _size = shape
    _strides = property(Tensor.stride)

    __tensor_flatten__ = tracing.flatten
    __tensor_unflatten__ = staticmethod(tracing.unflatten)  # type: ignore[assignment]
    __coerce_tangent_metadata__ = tracing.as_tangent
    __coerce_same_metadata_as_tangent__ = tracing.as_expected_tangent
    set_ = tracing.set_storage
    _stable_hash_for_caching = tracing.stable_hash


def _offsets_of_dim(place: int) -> property:
    return property(lambda x: _C.structure_tensors(x)[place])


for _place, _name in enumerate(tracing.OFFSETS):
    setattr(JaggedTensor, _name, _offsets_of_dim(_place))
_C.attach(JaggedTensor, tracing, warn)
atexit.register(_C.detach)
