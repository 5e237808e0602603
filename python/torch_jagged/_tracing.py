"""How torch.compile and torch.export take a jagged tensor apart and put it together.

Put together around fake values, it runs the same C++ rules, so a graph holds only dense ops and
primitives.
"""

from typing import Any

import torch
from torch import SymInt, Tensor
from torch._guards import TracingContext
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
from torch.nested._internal.nested_int import NestedIntNode

from . import _C

Dims = tuple[int, int, int]


def flatten(x: Any) -> tuple[list[str], Dims]:
    dims = _C.structure_dims(x)
    names = ["_values", "_offsets"]
    if dims[1]:
        names.append("_minor_offsets")
    elif x._lengths is not None:
        names.append("_lengths")
    # The number of rows changes with every batch, so no graph should be specialised to it.
    x._values._dynamo_propagated_dynamic_indices = {dims[0] - 1}
    return names, dims


def unflatten(parts: dict[str, Tensor], dims: Dims, sizes: Any, strides: Any) -> Tensor:
    values, *tensors = parts.values()
    if sizes is not None and isinstance(tensors[0], FakeTensor):
        dim, minor_dim, batch = dims
        seen_at = {0: lambda d: d, 1: lambda d: 0 if d == 1 else d, 2: lambda d: d - 1}[batch]
        if minor_dim:
            sources = {dim: parts["_offsets"], minor_dim: parts["_minor_offsets"]}
        else:
            sources = {dim: tensors[-1]}
        for d, source in sources.items():
            if isinstance(sizes[seen_at(d)], SymInt):
                source.nested_int_memo = sizes[seen_at(d)]  # type: ignore[attr-defined]
    return _C.rebuild(values, tensors, *dims)


def stable_hash(x: Any) -> str:
    from torch._inductor.codecache import extract_tensor_metadata_for_cache_key

    names, dims = flatten(x)
    parts = [extract_tensor_metadata_for_cache_key(getattr(x, name)) for name in names]
    return repr((dims, x.requires_grad, parts))


def as_hint(size: int | SymInt) -> int | SymInt:
    """A real tensor's ragged size, while a tracer reads it, in the form that tracers know.

    It must not equal a number, or a graph would be specialised to a batch of equal lengths.
    """
    if isinstance(size, int) or TracingContext.try_get() is None or size.node.is_symbolic():
        return size
    return SymInt(NestedIntNode(size.node.nested_int(), size.node.nested_int_coeff()))


def traced_size(source: Tensor) -> SymInt | None:
    fake = mb_unwrap_functional_tensor(source)
    if not isinstance(fake, FakeTensor) or fake.fake_mode.shape_env is None:
        return None
    if fake.nested_int_memo is None:
        with fake.fake_mode:
            fake.nested_int_memo = fake.fake_mode.create_symbolic_nested_int()
    size: SymInt = fake.nested_int_memo
    return size


def traced_stride(size: SymInt, stride: int | SymInt) -> int | SymInt:
    with torch.fx.experimental.proxy_tensor.disable_proxy_modes_tracing():
        return size * stride
