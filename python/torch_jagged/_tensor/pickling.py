"""pickle, deepcopy and torch.save. docs/storage.md gives the format."""

import copy
from typing import Any

import torch
from torch import Tensor

from .. import _C
from .internals import reduce_tensor, user_attributes

FORMAT_VERSION = 1
_FIELDS = {"values", "vectors", "dim", "minor_dim", "batch", "requires_grad"}


def rebuild(version: int, fields: dict[str, Any]) -> Tensor:
    if version != FORMAT_VERSION:
        raise RuntimeError(
            f"loading a jagged tensor: this torch_jagged reads format {FORMAT_VERSION}, "
            f"but the file has format {version!r}. Upgrade torch_jagged"
        )
    if set(fields) != _FIELDS:
        raise RuntimeError(
            f"loading a jagged tensor: expected the fields {sorted(_FIELDS)}, got {sorted(fields)}"
        )
    values = fields["values"]
    vectors = [vector.to(values.device) for vector in fields["vectors"]]
    x = _C.rebuild(values, vectors, fields["dim"], fields["minor_dim"], fields["batch"])
    return x.detach().requires_grad_(fields["requires_grad"])


def _fields(x: Tensor) -> dict[str, Any]:
    dim, minor_dim, batch = _C.structure_dims(x)
    return {
        "values": _C.stored_values(x).detach(),
        "vectors": [vector.clone() for vector in _C.structure_tensors(x)],
        "dim": dim,
        "minor_dim": minor_dim,
        "batch": batch,
        "requires_grad": x.requires_grad,
    }


def _shown_alone(x: Tensor) -> Tensor:
    """torch saves a tensor's whole storage, where a view's holes and other rows would lie."""
    values = _C.stored_values(x)
    has_holes = len(_C.structure_tensors(x)) > 1 and not _C.structure_dims(x)[1]
    if values.is_meta or not (has_holes or values.untyped_storage().nbytes() > values.nbytes):
        return x
    return x.detach().clone().requires_grad_(x.requires_grad)


def reduce(x: Tensor) -> tuple[Any, ...]:
    return reduce_tensor(rebuild, (FORMAT_VERSION, _fields(_shown_alone(x))), user_attributes(x))


def deepcopy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    if not x.is_leaf:
        raise RuntimeError("deepcopy: the tensor must be a graph leaf, but it has a grad_fn")
    result = memo[id(x)] = rebuild(FORMAT_VERSION, copy.deepcopy(_fields(x), memo))
    result.grad = copy.deepcopy(x.grad, memo)
    vars(result).update(copy.deepcopy(user_attributes(x), memo))
    return result


# The name torch_jagged._storage.rebuild is part of the file format.
rebuild.__module__ = "torch_jagged._storage"
torch.serialization.add_safe_globals([rebuild])
