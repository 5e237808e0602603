"""Searches over pairs of rows, which never hold all the pairs."""

import torch
from torch import SymInt, Tensor

_ops = torch.ops.jagged


def _check_tensors(op: str, **given: object) -> None:
    for name, x in given.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{op}: {name} must be a tensor, got {type(x).__name__}")
        if x.dim() != 3:
            raise ValueError(
                f"{op}: {name} must have shape (batch, j, features), got {tuple(x.shape)}"
            )


def nearest(
    query: Tensor, points: Tensor, k: int, *, radius: float | None = None
) -> tuple[Tensor, Tensor]:
    """For each query, the `k` nearest points of its own cloud, by Euclidean distance.

    The results are exact, and ties go to the lower index. A row that holds NaN or an infinity
    has no neighbours, and is no query's neighbour.

    Args:
        query: A jagged or dense tensor of shape (batch, j, features).
        points: The clouds to search, of shape (batch, j', features).
        k: How many neighbours to find.
        radius: The largest distance at which a point counts.

    Returns:
        The distances, which are differentiable, and the indices from each cloud's start. Both have
        shape (batch, j, k), nearest first. A missing neighbour has inf and -1.
    """
    _check_tensors("nearest", query=query, points=points)
    distances, indices = _ops._nearest.default(query, points, k, radius)
    return distances, indices


def farthest(points: Tensor, count: int | SymInt) -> Tensor:
    """Farthest point sampling: each cloud's first point, then always the farthest from all picks.

    No point is picked twice, and ties go to the lower index. A row that holds NaN or an infinity
    counts as being at distance 0.

    Args:
        points: A jagged or dense tensor of shape (batch, j, features).
        count: How many to pick: a number, or a ragged size such as `points.size(1) // 4`. It must
            not exceed any cloud's size.

    Returns:
        The indices from each cloud's start, of shape (batch, count).
    """
    _check_tensors("farthest", points=points)
    if isinstance(count, int) and count < 0:
        raise ValueError(f"farthest: count must not be negative, got {count}")
    picks = points.new_empty((points.size(0), count), dtype=torch.bool)
    indices: Tensor = _ops._farthest.default(points, picks)
    return indices


def maxsim(queries: Tensor, documents: Tensor) -> Tensor:
    """The scores of late interaction, between every query and every document.

    A score is the sum, over the query's rows, of each one's largest dot product with a row of the
    document. So an empty query scores 0, and any other scores -inf with an empty document.

    Args:
        queries: A jagged or dense tensor of shape (Q, j, features).
        documents: One of shape (D, j', features).

    Returns:
        A dense tensor of shape (Q, D).
    """
    _check_tensors("maxsim", queries=queries, documents=documents)
    scores: Tensor = _ops._maxsim.default(queries, documents)
    return scores
