"""nearest, farthest and maxsim, beside SciPy's trees and loops over the sequences."""

import importlib
import math
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from harness import OURS, Row, plain
from torch import Tensor

import torch_jagged


def clouds(count: int, least: int, most: int, width: int, device: torch.device) -> list[Tensor]:
    sizes = torch.randint(least, most + 1, (count,)).tolist()
    return [torch.rand(n, width, device=device) for n in sizes]


def by_trees(parts: list[Tensor], k: int, radius: float) -> Tensor:
    """The trees are built in the timing, as ours are. SciPy releases the GIL."""
    tree = importlib.import_module("scipy.spatial").KDTree

    def search(part: Tensor) -> Tensor:
        points = part.numpy()
        return torch.from_numpy(tree(points).query(points, k, distance_upper_bound=radius)[0])

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return torch.cat([*pool.map(search, parts)])


def by_pairs(parts: list[Tensor], k: int) -> Tensor:
    return torch.cat([torch.cdist(part, part).topk(k, largest=False).values for part in parts])


def nearest_row(name: str, parts: list[Tensor], k: int, radius: float = math.inf) -> Row:
    x = torch_jagged.collate(parts)
    if x.is_cpu and x.size(2) <= 8:
        contenders = {"SciPy": plain(partial(by_trees, parts, k, radius))}
    else:
        contenders = {"loop": plain(partial(by_pairs, parts, k))}
    contenders[OURS] = plain(lambda: torch_jagged.nearest(x, x, k, radius=radius)[0].values())
    for contender in contenders.values():
        contender.real_elements = lambda distances: distances.clamp(max=radius)
    return Row(name, contenders, tolerance=1e-2)


def farthest_row(parts: list[Tensor], count: int) -> Row:
    def sample(points: Tensor) -> Tensor:
        picks = [points.new_zeros((), dtype=torch.long)]
        squares = points.new_full([len(points)], math.inf)
        while len(picks) < count:
            squares = squares.minimum((points - points[picks[-1]]).square().sum(1))
            picks.append(squares.argmax())
        return torch.stack(picks)

    x = torch_jagged.collate(parts)
    contenders = {
        "loop": plain(lambda: torch.stack([*map(sample, parts)])),
        OURS: plain(partial(torch_jagged.farthest, x, count)),
    }
    return Row(f"farthest {count}, 3-d clouds", contenders, tolerance=0)


def maxsim_row(queries: list[Tensor], documents: list[Tensor]) -> Row:
    q, d, rows = torch_jagged.collate(queries), torch_jagged.collate(documents), torch.cat(queries)
    owners = torch_jagged.to_batch_index(q)[1]

    def loop() -> Tensor:
        best = torch.stack([(document @ rows.T).amax(0) for document in documents], 1)
        return best.new_zeros(len(queries), len(documents)).index_add_(0, owners, best)

    contenders = {"loop": plain(loop), OURS: plain(partial(torch_jagged.maxsim, q, d))}
    return Row("maxsim, 32 queries and 1,000 documents", contenders)


def rows(device: torch.device) -> Iterator[Row]:
    scans = clouds(32, 500, 8000, 3, device)
    yield nearest_row("nearest 16, 3-d clouds", scans, 16)
    if device.type == "cpu":
        yield nearest_row("nearest 32 in a radius, 3-d clouds", scans, 32, 0.08)
    yield nearest_row("nearest 16, 64-d clouds", clouds(64, 100, 1500, 64, device), 16)
    yield farthest_row(scans, 128)
    yield maxsim_row(clouds(32, 8, 32, 128, device), clouds(1000, 20, 300, 128, device))
