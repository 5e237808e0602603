"""What the two training examples share: one model trained on padded and on jagged batches."""

import argparse
import copy
import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

import torch_jagged

PADDING = 0
Loss = Callable[[nn.Module, Tensor], Tensor]


def padded(rows: Sequence[Tensor]) -> Tensor:
    return nn.utils.rnn.pad_sequence(list(rows), batch_first=True, padding_value=PADDING)


def jagged(rows: Sequence[Tensor]) -> Tensor:
    return torch.nested.nested_tensor(list(rows), layout=torch.jagged)


def train_both(model: nn.Module, loss_of: Loss, data: Sequence[Tensor], batch_size: int) -> None:
    """Prints each run's loss as it goes, then their speeds. The model code is the same for both."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=40)
    steps = parser.parse_args().steps
    torch_jagged.enable()
    models = {collate: copy.deepcopy(model) for collate in (padded, jagged)}
    optimizers = {key: torch.optim.AdamW(each.parameters(), 3e-3) for key, each in models.items()}
    seconds = dict.fromkeys(models, 0.0)

    print("step  padded loss  jagged loss")
    for step in range(1, steps + 1):
        rows = [data[i] for i in torch.randint(len(data), (batch_size,))]
        losses = []
        for collate, each in models.items():
            start = time.perf_counter()
            optimizers[collate].zero_grad()
            losses.append(loss_of(each, collate(rows)))
            losses[-1].backward()
            optimizers[collate].step()
            seconds[collate] += time.perf_counter() - start
        if step % 5 == 0 or step in (1, steps):
            print(f"{step:4}  {losses[0].item():11.4f}  {losses[1].item():11.4f}", flush=True)
    ratio = seconds[padded] / seconds[jagged]
    print(f"padded {seconds[padded]:.1f} s, jagged {seconds[jagged]:.1f} s: {ratio:.1f}x")
