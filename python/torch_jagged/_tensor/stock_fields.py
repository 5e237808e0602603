"""Any jagged tensor in the fields of torch.nested's class, which libraries such as TensorDict copy.

That class has `_values`, `_offsets` and `_lengths`. For a tensor that it cannot hold, `_lengths` is
a table of shape (1, n), and the class's constructor makes a native tensor of such fields. The table
has the numbers of ragged dims and of further vectors, the depth, the batch's position, the ragged
dims, the vectors' sizes, and then the vectors.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _C


def needs_table(x: Tensor) -> bool:
    dims, depth, batch = _C.form_of(x)
    return len(dims) > 1 or depth > 0 or batch != 0


def table_of(x: Tensor) -> Tensor:
    dims, depth, batch = _C.form_of(x)
    offsets, *vectors = _C.structure_tensors(x)
    header = [len(dims), len(vectors), depth, batch, *dims, *map(len, vectors)]
    return torch.cat([offsets.new_tensor(header), *vectors])[None]


def from_table(
    original: object, cls: type, values: Tensor, offsets: Tensor, lengths: Tensor, **hints: Any
) -> Tensor:
    ragged, count, depth, batch = lengths[0, :4].tolist()
    numbers = lengths[0, 4 : 4 + ragged + count].tolist()
    vectors = lengths[0, 4 + ragged + count :].split(numbers[ragged:])
    copies = [vector.clone() for vector in (offsets, *vectors)]
    return _C.rebuild(values, copies, (tuple(numbers[:ragged]), depth, batch))
