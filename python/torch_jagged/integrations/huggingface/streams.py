"""A stream is a padded batch of sequences, such as an encoder's or a decoder's, and its padding."""

import functools

import torch
from torch import Tensor

from ... import _C
from ..._tensor.internals import is_ragged
from ..._tensor.validate import assemble, offsets_of, parts_of


def ragged_dim(x: Tensor) -> int:
    dims = [dim for dim, size in enumerate(x.shape) if is_ragged(size)]
    if len(dims) != 1 or dims[0] == 0:
        raise NotImplementedError(f"an output of shape {tuple(x.shape)} cannot be padded")
    return dims[0]


class Stream:
    def __init__(self, mask: Tensor) -> None:
        """`mask` has shape (batch, width), and marks the positions that are computed."""
        self.mask = mask
        self.lengths: list[int] = mask.sum(1).tolist()
        self.width = mask.size(1)

    @classmethod
    def of_lengths(cls, lengths: list[int], device: torch.device) -> "Stream":
        columns = torch.arange(max(lengths), device=device)
        return cls(columns < torch.tensor(lengths, device=device)[:, None])

    @functools.cached_property
    def starts(self) -> list[int]:
        starts: list[int] = self.mask.byte().argmax(1).tolist()
        return starts

    @property
    def rests(self) -> list[int]:
        """The padding on the right of each row."""
        return [self.width - a - n for a, n in zip(self.starts, self.lengths, strict=True)]

    @functools.cached_property
    def slots(self) -> Tensor:
        return self.mask.flatten().nonzero()[:, 0]

    @functools.cached_property
    def _offsets(self) -> Tensor:
        return offsets_of(torch.tensor(self.lengths, device="cpu"))

    @property
    def has_padding(self) -> bool:
        return any(length < self.width for length in self.lengths)

    def fits(self, name: str, x: Tensor) -> bool:
        """Whether this argument has a row for each position."""
        is_shared = len(x) == 1 and name.endswith("_ids")
        return x.dim() > 1 and x.size(1) == self.width and (is_shared or len(x) == len(self.mask))

    def remove(self, padded: Tensor) -> Tensor:
        rows = padded.expand(*self.mask.shape, *padded.shape[2:]).flatten(0, 1)
        return assemble("adapt", rows.index_select(0, self.slots.to(rows.device)), self._offsets)

    def spread(self, rows: Tensor, fill: float | Tensor = 0) -> Tensor:
        """The computed rows among those of the flattened batch."""
        every = rows.new_empty((self.mask.numel(), *rows.shape[1:]))
        every[:] = fill
        return every.index_copy_(0, self.slots.to(rows.device), rows)

    def restore(self, x: Tensor, fill: float | Tensor = 0) -> Tensor:
        """The inverse of `remove`, for a ragged dim at any place."""
        dim = ragged_dim(x)
        rows = self.spread(parts_of("adapt", x.transpose(1, dim)).values, fill)
        padded: Tensor = rows.unflatten(0, self.mask.shape).transpose(1, dim)
        return padded.contiguous()

    def tails(self, count: int) -> "Stream":
        """The last `count` computed positions of each row."""
        return Stream(self.mask & (self.mask.flip(1).cumsum(1).flip(1) <= count))

    def shortened(self, lengths: list[int]) -> "Stream | None":
        """The stream of outputs that a model has made with these lengths, as by strides.

        Only a row that has no padding can tell how wide the padded outputs would be.
        """
        if any(self.starts) or self.width not in self.lengths:
            return None
        return Stream.of_lengths(lengths, self.mask.device)


class Images(Stream):
    """Each lies in the top left corner of its canvas. Its positions are its pixels."""

    def __init__(self, mask: Tensor) -> None:
        self.canvas = mask.shape[1:]
        edges = [mask.any(other).flip(1).cumsum(1).ne(0).sum(1) for other in (2, 1)]
        self.sizes: list[list[int]] = torch.stack(edges, 1).tolist()
        super().__init__(self._corners(1, mask.device))

    def _corners(self, stride: int, device: torch.device) -> Tensor:
        sizes = torch.tensor(self.sizes, device=device)
        rows, columns = (
            torch.arange(0, side, stride, device=device) < sizes[:, i, None]
            for i, side in enumerate(self.canvas)
        )
        return (rows[:, :, None] & columns[:, None]).flatten(1)

    def fits(self, name: str, x: Tensor) -> bool:
        return name.startswith("pixel_") and x.shape[-2:] == self.canvas

    def remove(self, padded: Tensor) -> Tensor:
        images = [x[..., :h, :w] for x, (h, w) in zip(padded, self.sizes, strict=True)]
        return _C.join("adapt", images, [padded.dim() - 3, padded.dim() - 2])

    def shortened(self, lengths: list[int]) -> Stream | None:
        """A feature map whose cells were flattened."""
        for stride in (2**n for n in range(8)):
            if [-(-h // stride) * -(-w // stride) for h, w in self.sizes] == lengths:
                return Stream(self._corners(stride, self.mask.device))
        return None
