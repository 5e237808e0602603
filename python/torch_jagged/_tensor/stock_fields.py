"""Any jagged tensor in the fields of torch.nested's class, which libraries such as TensorDict copy.

That class has `_values`, `_offsets` and `_lengths`. For a tensor that it cannot hold, `_lengths` is
a table of shape (1, n). The table has the numbers of ragged dims and of further vectors, the depth,
the batch's position, the ragged dims, the vectors' sizes, and then the vectors.

Private parts of torch, and why no supported way exists:
- `get_tensor_symint`: libraries expect that class's registry to know a jagged tensor's lengths.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import get_tensor_symint
from torch.utils.weak import WeakIdKeyDictionary

from .. import _C


class Fields(NamedTuple):
    offsets: Tensor
    lengths: Tensor | None


# A library that has built a tensor on its own buffer expects to find the fields there again.
_given = WeakIdKeyDictionary()


def fields_of(x: Tensor) -> Fields:
    if x in _given:
        fields: Fields = _given[x]
    else:
        dims, depth, batch = _C.form_of(x)
        offsets, *vectors = _C.structure_tensors(x)
        if len(dims) > 1 or batch != 0:
            header = [len(dims), len(vectors), depth, batch, *dims, *map(len, vectors)]
            fields = Fields(offsets, torch.cat([offsets.new_tensor(header), *vectors])[None])
        else:
            fields = Fields(offsets, vectors[0] if vectors else None)
    if fields.lengths is not None:
        get_tensor_symint(fields.lengths)
    return fields


def ragged_index(x: Tensor) -> int:
    """The dim that `offsets()` divides `values()` into. Where there is none, it is 0, so that code
    which would rebuild the tensor from those two raises."""
    dims, depth, batch = _C.form_of(x)
    return dims[0] if batch == 0 and (depth > 0 or len(dims) == 1) else 0


def _from_table(values: Tensor, offsets: Tensor, table: Tensor) -> Tensor:
    ragged, count, depth, batch = table[:4].tolist()
    numbers = table[4 : 4 + ragged + count].tolist()
    vectors = table[4 + ragged + count :].split(numbers[ragged:])
    copies = [vector.clone() for vector in (offsets, *vectors)]
    return _C.rebuild(values, copies, (tuple(numbers[:ragged]), depth, batch))


def from_fields(
    original: object,
    cls: type,
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    **rest: Any,
) -> Tensor:
    """The constructor of torch.nested's class, which gives a tensor with no history."""
    if lengths is not None and lengths.dim() == 2:
        x = _from_table(values.detach(), offsets, lengths[0])
    else:
        dim = rest.get("_ragged_idx", 1)
        x = torch.ops.jagged._from_values(values.detach(), offsets, lengths, dim, None, None)
    x = x.detach().requires_grad_(rest.get("requires_grad", False))
    _given[x] = Fields(offsets, lengths)
    return x
