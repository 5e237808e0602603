"""pickle, deepcopy and torch.save. docs/storage.md gives the format."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .internals import reduce_tensor, user_attributes

FORMAT_VERSION = 2  # the latest
_FIELDS = {1: ("dim", "minor_dim", "batch"), 2: ("dims", "depth", "batch")}


def describe(x: Tensor) -> tuple[int, dict[str, Any]]:
    """The oldest format that can hold the tensor, and that format's fields for its form."""
    dims, depth, batch = _C.form_of(x)
    if depth or len(dims) > 2:
        return 2, {"dims": list(dims), "depth": depth, "batch": batch}
    return 1, dict(zip(_FIELDS[1], (*(*dims, 0)[:2], batch), strict=True))


def form_in(version: int, fields: Mapping[str, Any]) -> "_C.Form":
    """The reverse of `describe`. It raises KeyError or TypeError."""
    first, second, batch = (fields[name] for name in _FIELDS[version])
    dims, depth = (
        (tuple(first), second) if version > 1 else ((first, second)[: 2 - (not second)], 0)
    )
    if not all(type(n) is int and abs(n) < 2**31 for n in (*dims, second, batch)):
        raise TypeError("dims must be small integers")
    return dims, depth, batch


def check_version(op: str, version: object) -> None:
    if type(version) is not int or version not in _FIELDS:
        raise RuntimeError(
            f"{op}: this torch_jagged reads formats 1 to {FORMAT_VERSION}, "
            f"but the file has format {version!r}. Upgrade torch_jagged"
        )


def rebuild(version: int, fields: dict[str, Any]) -> Tensor:
    op = "loading a jagged tensor"
    check_version(op, version)
    if set(fields) != (expected := {"values", "vectors", "requires_grad", *_FIELDS[version]}):
        raise RuntimeError(f"{op}: expected the fields {sorted(expected)}, got {sorted(fields)}")
    values = fields["values"]
    vectors = [vector.to(values.device) for vector in fields["vectors"]]
    x = _C.rebuild(values, vectors, form_in(version, fields))
    return x.detach().requires_grad_(fields["requires_grad"])


def _arguments(x: Tensor) -> tuple[int, dict[str, Any]]:
    version, form = describe(x)
    return version, {
        "values": _C.stored_values(x).detach(),
        "vectors": [vector.clone() for vector in _C.structure_tensors(x)],
        **form,
        "requires_grad": x.requires_grad,
    }


def _shown_alone(x: Any) -> Tensor:
    """torch saves a tensor's whole storage, where a view's holes and other rows would lie."""
    values = _C.stored_values(x)
    has_more = x._shown_lengths is not None or values.untyped_storage().nbytes() > values.nbytes
    shown: Tensor = x
    if has_more and not values.is_meta:
        shown = x.detach().clone().requires_grad_(x.requires_grad)
    return shown


def reduce(x: Tensor) -> tuple[Any, ...]:
    return reduce_tensor(rebuild, _arguments(_shown_alone(x)), user_attributes(x))


def deepcopy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    if not x.is_leaf:
        raise RuntimeError("deepcopy: the tensor must be a graph leaf, but it has a grad_fn")
    result = memo[id(x)] = rebuild(*copy.deepcopy(_arguments(x), memo))
    result.grad = copy.deepcopy(x.grad, memo)
    vars(result).update(copy.deepcopy(user_attributes(x), memo))
    return result


# The name torch_jagged._storage.rebuild is part of the file format.
rebuild.__module__ = "torch_jagged._storage"
torch.serialization.add_safe_globals([rebuild])
