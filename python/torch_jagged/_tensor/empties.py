"""Gives an empty sequence, such as `[]`, the dtype and row shape of the others in its batch."""

from collections.abc import Sequence

from torch import Tensor


def match_empty(sequences: Sequence[Tensor]) -> list[Tensor]:
    """Gives sequences of shape (0,), as `[]` becomes, the dtype, device and rank of the others."""
    others = [sequence for sequence in sequences if sequence.shape != (0,)]
    if len(others) == len(sequences) or any(other.dim() == 0 for other in others):
        return list(sequences)
    like = (others or sequences)[0]
    ragged = [
        dim
        for dim, size in enumerate(like.shape)
        if any(other.shape[dim : dim + 1] != (size,) for other in others)
    ]
    shape = [0 if dim in (ragged or [0]) else size for dim, size in enumerate(like.shape)]
    return [s.to(like).view(shape) if s.shape == (0,) else s for s in sequences]
