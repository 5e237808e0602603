"""To and from TorchRec's JaggedTensor and KeyedJaggedTensor. Both ways are differentiable."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from .._tensor.validate import (
    assemble,
    host_lengths,
    integers,
    offsets_of,
    optional_module,
    parts_of,
)


def _classes(op: str) -> Any:
    return optional_module(op, "torchrec.sparse.jagged_tensor", "torchrec")


def _from_one(op: str, feature: Any, field: str) -> Tensor:
    rows = feature.values() if field == "values" else feature.weights_or_none()
    if rows is None:
        raise ValueError(f"{op}: expected a feature with weights, got one without")
    offsets = feature.offsets_or_none()
    if offsets is None or len(offsets) == 0:
        return assemble(op, rows, offsets_of(integers(op, "lengths", feature.lengths())))
    # TorchRec lets rows lie unused before the first offset and after the last.
    offsets = integers(op, "offsets", offsets).cpu()
    start = offsets[0].clamp(min=0)
    return assemble(op, rows[int(start) : int(offsets[-1])], offsets - start)


def from_torchrec(features: Any, field: Literal["values", "weights"] = "values") -> Any:
    """A jagged view of a TorchRec JaggedTensor, or a dict of views for keyed features.

    Args:
        features: A JaggedTensor, a KeyedJaggedTensor, or a dict of JaggedTensors such as
            EmbeddingCollection returns. A KeyedJaggedTensor with inverse indices stores repeated
            sequences once, and is copied out to the full batch.
        field: Whether to take the features' "values" or their "weights".
    """
    op = "from_torchrec"
    classes = _classes(op)
    if field not in ("values", "weights"):
        raise ValueError(f"{op}: field must be 'values' or 'weights', got {field!r}")
    if isinstance(features, classes.JaggedTensor):
        return _from_one(op, features, field)
    if isinstance(features, Mapping):
        return {key: from_torchrec(feature, field) for key, feature in features.items()}
    if not isinstance(features, classes.KeyedJaggedTensor):
        kind = type(features)
        raise TypeError(
            f"{op}: expected TorchRec's JaggedTensor or KeyedJaggedTensor, "
            f"got {kind.__module__}.{kind.__name__}"
        )
    keys = features.keys()
    if len(set(keys)) != len(keys):
        raise ValueError(f"{op}: expected distinct keys, got {keys}")
    batch = {key: _from_one(op, features[key], field) for key in keys}
    if inverse := features.inverse_indices_or_none():
        indices = dict(zip(*inverse, strict=True))
        return {key: x[indices[key].long()] for key, x in batch.items()}
    return batch


def _lie_end_to_end(parts: Sequence[Tensor]) -> bool:
    storage, position = parts[0].untyped_storage(), parts[0].storage_offset()
    for part in parts:
        follows = part.untyped_storage() is storage and part.storage_offset() == position
        if not (follows and part.is_contiguous()):
            return False
        position += part.numel()
    return True


def _end_to_end(op: str, parts: Mapping[str, Tensor]) -> Tensor:
    """The rows of all keys in one tensor. It is a view if they already lie so in memory."""
    rows = list(parts.values())
    forms = {key: (p.dtype, str(p.device), tuple(p.shape[1:])) for key, p in parts.items()}
    if len(set(forms.values())) > 1:
        raise ValueError(f"{op}: all keys need one dtype, device and row shape, got {forms}")
    if len(rows) == 1:
        return rows[0]
    # A view of the first part would send no gradient to the others.
    if any(part.requires_grad for part in rows) or not _lie_end_to_end(rows):
        return torch.cat(rows)
    flat = rows[0].as_strided((sum(part.numel() for part in rows),), (1,))
    return flat.view(sum(map(len, rows)), *rows[0].shape[1:])


def _weights_of(op: str, x: Tensor, weights: Any) -> Tensor:
    rows = parts_of(op, weights).values
    if not torch.equal(lengths := host_lengths(x), found := host_lengths(weights)):
        raise ValueError(f"{op}: weights must have the values' lengths, {lengths}, got {found}")
    return rows


def to_torchrec(
    x: Tensor | Mapping[str, Tensor], weights: Tensor | Mapping[str, Tensor] | None = None
) -> Any:
    """TorchRec's JaggedTensor for a jagged tensor, or its KeyedJaggedTensor for a dict of them.

    The values are shared, unless they have holes. Those of several keys are shared only if they
    lie end to end in memory, as they do after `from_torchrec`, and need no gradient.

    Args:
        x: A jagged tensor of shape (batch, j, ...), or a dict of them with one dtype.
        weights: A weight for each row: a jagged tensor with the lengths of `x`, or a dict of them
            with the keys of `x`.
    """
    op = "to_torchrec"
    classes = _classes(op)
    if not isinstance(x, Mapping):
        values, offsets = parts_of(op, x)
        rows = None if weights is None else _weights_of(op, x, weights)
        return classes.JaggedTensor(values, rows, offsets.diff(), offsets)
    if not x:
        raise ValueError(f"{op}: expected at least one key, got none")
    parts = {key: parts_of(op, feature) for key, feature in x.items()}
    values = _end_to_end(op, {key: part.values for key, part in parts.items()})
    rows = None
    if weights is not None:
        if not isinstance(weights, Mapping) or weights.keys() != x.keys():
            found = list(weights) if isinstance(weights, Mapping) else type(weights).__name__
            raise ValueError(f"{op}: expected weights for the keys {list(x)}, got {found}")
        rows = _end_to_end(op, {key: _weights_of(op, x[key], weights[key]) for key in x})
    lengths = [part.offsets.diff() for part in parts.values()]
    sizes = [len(each) for each in lengths]
    return classes.KeyedJaggedTensor(
        list(x),
        values,
        rows,
        torch.cat(lengths),
        stride_per_key_per_rank=[[size] for size in sizes] if len(set(sizes)) > 1 else None,
        length_per_key=[len(part.values) for part in parts.values()],
    )
