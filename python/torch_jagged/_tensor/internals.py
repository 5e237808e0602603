"""Private parts of torch that the higher layers need. Each says why no supported way exists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import SymInt, Tensor
from torch.autograd import forward_ad

# Only torch's own pytree knows the containers that libraries register, such as ModelOutput.
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

__all__ = [
    "assert_in_graph",
    "concatenate_flat",
    "is_mapped",
    "is_ragged",
    "is_transformed",
    "reduce_tensor",
    "tree_flatten",
    "tree_map_only",
    "tree_unflatten",
    "user_attributes",
]


def assert_in_graph(holds: Tensor, message: str) -> None:
    # No public assertion on a tensor's value stays in a graph.
    torch._assert_async(holds, message)


def is_mapped(x: Tensor) -> bool:
    """Whether it stands for many tensors under vmap, which has no public test."""
    return bool(torch._C._functorch.is_batchedtensor(x))


def is_transformed() -> bool:
    """Whether torch.func or forward mode is at work, for which there is no public test."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def concatenate_flat(tensors: list[Tensor]) -> Tensor:
    """All elements in one vector, which is a view if there is only one tensor."""
    # torch.cat would need a reshape of each tensor from Python, which costs more than the copy.
    return torch._C._nn.flatten_dense_tensors(tensors)


def is_ragged(size: object) -> bool:
    # SymInt has no public test for a nested int.
    return isinstance(size, SymInt) and bool(size.node.is_nested_int())


def user_attributes(x: Tensor) -> dict[str, Any]:
    # Dynamo keeps its marks among a tensor's attributes, and only their names tell them apart.
    return {name: value for name, value in vars(x).items() if not name.startswith("_dynamo")}


def reduce_tensor(
    rebuild: Callable[..., Tensor], arguments: tuple[Any, ...], attributes: dict[str, Any]
) -> tuple[Any, ...]:
    """What `__reduce_ex__` returns for the tensor `rebuild(*arguments)` with these attributes."""
    if not attributes:
        return rebuild, arguments
    # torch.load(weights_only=True) restores a tensor's attributes through this function alone.
    return torch._tensor._rebuild_from_type_v2, (rebuild, Tensor, arguments, attributes)
