"""Nested `torch.vmap` for a function of tensors that returns one tensor.

Private parts of torch, and why no supported way exists:
- functorch's levels and batch dims: `torch.vmap` takes its arguments apart as trees at each level.
  On a small tile, that takes longer than the function does.
"""

from collections.abc import Callable, Sequence

from torch import Tensor
from torch._C._functorch import _add_batch_dim, _remove_batch_dim
from torch._functorch.predispatch import lazy_load_decompositions
from torch._functorch.vmap import vmap_increment_nesting


def map_nested(
    function: Callable[..., Tensor], levels: Sequence[Sequence[bool]], *arguments: Tensor
) -> Tensor:
    """Each level, from the outermost on, maps over the first dim of the arguments that it marks."""
    if not levels:
        return function(*arguments)
    lazy_load_decompositions()
    pairs = list(zip(arguments, levels[0], strict=True))
    size = next(x.size(0) for x, is_mapped in pairs if is_mapped)
    with vmap_increment_nesting(size, "error") as level:
        mapped = [_add_batch_dim(x, 0, level) if is_mapped else x for x, is_mapped in pairs]
        return _remove_batch_dim(map_nested(function, levels[1:], *mapped), level, size, 0)
