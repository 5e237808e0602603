"""A batch sampler that limits the tokens in a batch, rather than the samples."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.data import Sampler

from .._tensor.validate import integers
from . import accelerate, packing

_OP = "TokenBudgetSampler"


def _place_in_group() -> tuple[int, int] | None:
    """The rank and the world size of the default process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return None


class TokenBudgetSampler(Sampler[list[int]]):
    """A `batch_sampler` for DataLoader whose batches each hold up to `max_tokens` rows.

    Every rank gets the same number of batches, in every epoch. Each sample comes once an epoch,
    unless there are too few samples to give every rank its last batch: then a few come twice.

    Args:
        lengths: The length of each sample in the dataset. None may exceed `max_tokens`.
        max_tokens: The most that the lengths in one batch may add up to.
        shuffle: Whether each epoch has a random order of its own. See `set_epoch`.
        seed: With the epoch, it decides the order. It must be the same on every rank.
        rank: Whose share of the batches to give. By default, this process's rank.
        world_size: How many ranks share the batches. By default, the size of the process group,
            if there is one when the sampler is used. In a loader
            that accelerate has prepared, its ranks count in place of `rank` and `world_size`.
    """

    def __init__(
        self,
        lengths: Tensor | Sequence[int],
        max_tokens: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        self._rank, self._world_size = rank, world_size
        if world_size is not None or _place_in_group():
            self._place()
        if max_tokens < 1:
            raise ValueError(f"{_OP}: max_tokens must be positive, got {max_tokens}")
        self._lengths: list[int] = integers(_OP, "lengths", lengths).tolist()
        for i, length in enumerate(self._lengths):
            if not 0 <= length <= max_tokens:
                raise ValueError(
                    f"{_OP}: lengths must be from 0 to max_tokens, {max_tokens}, "
                    f"but lengths[{i}] = {length}"
                )
        self._max_tokens, self._shuffle, self._seed = max_tokens, shuffle, seed
        self.set_epoch(0)

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass. Lightning and accelerate call it for you.

        Args:
            epoch: Each number gives another order. Give the same one on every rank.
        """
        self._epoch = epoch

    @property
    def sampler(self) -> Any:
        """The sampler itself. Trainers call `set_epoch` on this attribute of a batch sampler."""
        return vars(self).get("sampler", self)

    @sampler.setter
    def sampler(self, value: Any) -> None:  # A subclass may have one of its own.
        vars(self)["sampler"] = value

    def _order(self, epoch: int) -> Sequence[int]:
        if not self._shuffle:
            return range(len(self._lengths))
        generator = torch.Generator().manual_seed(self._seed + epoch)
        return torch.randperm(len(self._lengths), generator=generator, device="cpu").tolist()

    def _first_epoch(self) -> packing.Batches:
        return packing.fill(self._order(0), self._lengths, self._max_tokens)

    @functools.cached_property
    def _first_count(self) -> int:
        return len(self._first_epoch())

    def _place(self) -> tuple[int, int]:
        rank, ranks = _place_in_group() or (0, 1)
        if not vars(self).get("_awaits_group"):  # A pickle of release 0.3.0 has that for None.
            rank = rank if self._rank is None else self._rank
            ranks = ranks if self._world_size is None else self._world_size
        if not 0 <= rank < ranks:
            raise ValueError(f"{_OP}: rank must be from 0 to {ranks - 1}, got {rank}")
        return rank, ranks

    def _share(self) -> tuple[int, slice]:
        """The number of batches of all ranks together, and those that the caller gets.

        The first epoch sets the number for all, as trainers and schedulers ask for it only once.
        """
        if ranks := accelerate.sharded_among(_OP, self):
            own = slice(None)
        else:
            rank, ranks = self._place()
            own = slice(rank, None, ranks)
        return self._first_count + -self._first_count % ranks, own

    def __iter__(self) -> Iterator[list[int]]:
        # A generator reads the epoch late. When it resumes, Lightning sets it after iter().
        count, own = self._share()
        order, lengths, budget = self._order(self._epoch), self._lengths, self._max_tokens
        batches = packing.shrink(packing.fill(order, lengths, budget), count, lengths, budget)
        if batches is None:  # only the first epoch's lengths are known to fit in so few batches
            batches = packing.recast(self._first_epoch(), order, lengths)
        yield from packing.grow(batches, count)[own]

    def __len__(self) -> int:
        count, own = self._share()
        return len(range(count)[own])
