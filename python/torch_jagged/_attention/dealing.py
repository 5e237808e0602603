"""Copies rows from a batch into the blocks of its groups, and back.

A block is (sequences, heads, positions, features). Its shorter sequences repeat their last row. No
result depends on such a repeat, so each of the two copies is the other's derivative.
Under torch.func and in forward mode, they are made of plain ops instead.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._tensor.internals import is_transformed


class Dealer:
    """For (rows, heads, features) tensors.

    `rows` has a (sequences, positions) tensor for each group, and `is_real` is false at repeats.
    """

    def __init__(
        self, count: int, heads: int, rows: Sequence[Tensor], is_real: Sequence[Tensor]
    ) -> None:
        self.count, self.heads = count, heads
        each_head = torch.arange(heads, device=rows[0].device)[:, None]
        self.slots = [own[:, None] * heads + each_head for own in rows]
        self.repeats = [
            (~real[:, None]).expand_as(slots).flatten().nonzero()[:, 0]
            for real, slots in zip(is_real, self.slots, strict=True)
        ]
        real = sum(map(torch.numel, self.slots)) - sum(map(len, self.repeats))
        self.leaves_rows_out = real < count * heads

    def deal(self, rows: Tensor, zeroes_repeats: bool = False) -> tuple[Tensor, ...]:
        if is_transformed():
            flat = rows.flatten(0, 1)
            return tuple(
                flat[slots.flatten()]
                .index_fill(0, repeats if zeroes_repeats else repeats[:0], 0)
                .unflatten(0, slots.shape)
                for slots, repeats in zip(self.slots, self.repeats, strict=True)
            )
        blocks: tuple[Tensor, ...] = _Deal.apply(self, zeroes_repeats, rows)
        return blocks

    def collect(self, blocks: Sequence[Tensor], elsewhere: float = 0) -> Tensor:
        """The rows that belong to no group are filled with `elsewhere`."""
        if is_transformed():
            flat = torch.cat([block.flatten(0, 2) for block in blocks])
            blank = flat.new_full(((self.count + 1) * self.heads, flat.size(1)), elsewhere)
            filled = blank.index_put((torch.cat(self.targets()),), flat)
            return torch.unflatten(filled, 0, (-1, self.heads))[:-1]
        rows: Tensor = _Collect.apply(self, elsewhere, *blocks)
        return rows

    def targets(self) -> list[Tensor]:
        """The flat slots of each block, with its repeats sent to a spare row at the end."""
        return [
            slots.flatten().index_fill(0, repeats, self.count * self.heads)
            for slots, repeats in zip(self.slots, self.repeats, strict=True)
        ]


class _Deal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dealer: Dealer, zeroes_repeats: bool, rows: Tensor) -> tuple[Tensor, ...]:
        ctx.dealer, flat = dealer, rows.flatten(0, 1)
        blocks = [rows.new_empty(*slots.shape, rows.size(2)) for slots in dealer.slots]
        for block, slots, repeats in zip(blocks, dealer.slots, dealer.repeats, strict=True):
            own = torch.index_select(flat, 0, slots.flatten(), out=block.flatten(0, 2))
            if zeroes_repeats:
                own.index_fill_(0, repeats, 0)
        return tuple(blocks)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, None, Tensor]:
        return None, None, ctx.dealer.collect(grads)


class _Collect(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dealer: Dealer, elsewhere: float, *blocks: Tensor) -> Tensor:
        ctx.dealer, count = dealer, dealer.count
        rows = blocks[0].new_empty(count + 1, dealer.heads, blocks[0].size(3))
        if dealer.leaves_rows_out:
            rows.fill_(elsewhere)
        for block, targets in zip(blocks, dealer.targets(), strict=True):
            rows.flatten(0, 1).index_copy_(0, targets, block.flatten(0, 2))
        return rows.resize_(count, *rows.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.dealer.deal(grad, zeroes_repeats=True)
