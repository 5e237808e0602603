"""pickle, deepcopy and torch.save. docs/storage.md gives the format."""

import copy
from typing import Any

import torch
from torch import Tensor

from . import _C

FORMAT_VERSION = 1
_FIELDS = {"values", "vectors", "dim", "minor_dim", "batch", "requires_grad"}


# Files refer to this function by name, so it can never move.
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


def load_stock(fields: dict[str, Any]) -> Tensor:
    """A tensor that torch.nested saved, validated and made native. Runs in its globals."""
    values = fields["values"].detach()
    x: Tensor = torch.ops.jagged._from_values(
        values, fields["offsets"], fields.get("lengths"), fields.get("_ragged_idx", 1), None, None
    )
    return x.detach().requires_grad_(fields.get("requires_grad", False))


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


def _attributes(x: Tensor) -> dict[str, Any]:
    return {name: value for name, value in vars(x).items() if not name.startswith("_dynamo")}


def reduce(x: Tensor) -> tuple[Any, ...]:
    arguments = (FORMAT_VERSION, _fields(x))
    if attributes := _attributes(x):
        return torch._tensor._rebuild_from_type_v2, (rebuild, Tensor, arguments, attributes)
    return rebuild, arguments


def deepcopy(x: Tensor, memo: dict[int, Any]) -> Tensor:
    if not x.is_leaf:
        raise RuntimeError("deepcopy: the tensor must be a graph leaf, but it has a grad_fn")
    result = memo[id(x)] = rebuild(FORMAT_VERSION, copy.deepcopy(_fields(x), memo))
    result.grad = copy.deepcopy(x.grad, memo)
    vars(result).update(copy.deepcopy(_attributes(x), memo))
    return result


torch.serialization.add_safe_globals([rebuild])
