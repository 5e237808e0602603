"""Trains a causal language model on the bytes of Python's help topics, a paragraph a sequence."""

from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import PADDING, train_both

WIDTH, HEADS, LONGEST = 128, 4, 512


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (t.unflatten(2, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, 2))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Decoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.layers = nn.Sequential(Block(), Block(), nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 256))

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(ids.size(1), device=ids.device)
        logits: Tensor = self.layers(self.tokens(ids) + self.positions(positions))
        return logits


def next_byte_loss(model: nn.Module, ids: Tensor) -> Tensor:
    logits = model(ids[:, :-1])
    return F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), ignore_index=PADDING)


def paragraphs() -> list[Tensor]:
    blocks = (" ".join(block.split()) for block in "\n\n".join(topics.values()).split("\n\n"))
    return [torch.tensor(list(block.encode()[:LONGEST])) for block in blocks if len(block) > 1]


if __name__ == "__main__":
    torch.manual_seed(0)
    train_both(Decoder(), next_byte_loss, paragraphs(), batch_size=16)
