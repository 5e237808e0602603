"""Trains a text classifier with each sample's gradient clipped, and noise added to their sum."""

import torch
import torch.nn.functional as F
from torch import Tensor, func, nn

import torch_jagged

WORDS, WIDTH, BATCH = 50, 32, 64
MOST_NORM, NOISE = 1.0, 0.5


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True)
        self.scores = nn.Linear(WIDTH, 2)

    def forward(self, words: Tensor) -> Tensor:
        scores: Tensor = self.scores(self.layer(self.embed(words)).mean(1))
        return scores


def sample(label: int) -> tuple[Tensor, int]:
    """Random words, from the lower or the upper part of the vocabulary."""
    return torch.randint(30, (int(torch.randint(10, 80, ())),)) + 20 * label, label


if __name__ == "__main__":
    torch.manual_seed(0)
    torch_jagged.enable()
    model = Classifier()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def loss_of_one(weights: dict[str, Tensor], words: Tensor, label: Tensor) -> Tensor:
        return F.cross_entropy(func.functional_call(model, weights, words[None]), label[None])

    for_each = func.vmap(func.grad_and_value(loss_of_one), (None, 0, 0))
    for step in range(31):
        words, labels = torch_jagged.collate([sample(i % 2) for i in range(BATCH)])
        weights = {name: weight.detach() for name, weight in model.named_parameters()}
        gradients, losses = for_each(weights, words, labels)  # each has a row for each sample
        norms = torch.cat([each.flatten(1) for each in gradients.values()], 1).norm(dim=1)
        scales = (MOST_NORM / norms).clamp(max=1)
        for name, weight in model.named_parameters():
            total = torch.tensordot(scales, gradients[name], 1)
            weight.grad = (total + NOISE * MOST_NORM * torch.randn_like(total)) / BATCH
        optimizer.step()
        if step % 10 == 0:
            print(f"step {step}: loss {losses.mean():.4f}")
