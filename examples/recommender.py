"""Trains a self-attentive next-item recommender on synthetic click histories."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from training import PADDING, train_both

ITEMS, WIDTH, LONGEST = 500, 64, 200


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=2)
        self.scores = nn.Linear(WIDTH, ITEMS)

    def forward(self, clicks: Tensor) -> Tensor:
        future = nn.Transformer.generate_square_subsequent_mask(clicks.size(1), clicks.device)
        scores: Tensor = self.scores(self.encoder(self.items(clicks), future, is_causal=True))
        return scores


def next_click_loss(model: nn.Module, clicks: Tensor) -> Tensor:
    scores = model(clicks[:, :-1])
    return F.cross_entropy(scores.flatten(0, 1), clicks[:, 1:].flatten(), ignore_index=PADDING)


def histories(users: int = 2000) -> list[Tensor]:
    """Log-normal lengths. Each user walks through the catalogue, one to three items at a time."""
    lengths = (torch.randn(users).exp() * 14).long().clamp(2, LONGEST).tolist()
    walks = (torch.randint(ITEMS, ()) + torch.randint(1, 4, (n,)).cumsum(0) for n in lengths)
    return [walk % (ITEMS - 1) + 1 for walk in walks]


if __name__ == "__main__":
    torch.manual_seed(0)
    train_both(Recommender(), next_click_loss, histories(), batch_size=128)
