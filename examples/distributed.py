"""Trains on several processes, each with jagged batches of its own size.

torchrun --nproc-per-node 2 examples/distributed.py [ddp|fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

import torch_jagged

SYMBOLS, WIDTH = 32, 32


def counting_sequences(count: int) -> list[Tensor]:
    """Each counts on from a random symbol, for a random number of steps."""
    lengths = torch.randn(count).exp().mul(12).long().clamp(2, 200).tolist()
    return [(torch.arange(length) + torch.randint(SYMBOLS, ())) % SYMBOLS for length in lengths]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wrapper", nargs="?", choices=("ddp", "fsdp"), default="ddp")
    wrapper = parser.parse_args().wrapper
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
    if on_gpus:
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if on_gpus else "gloo")
    torch_jagged.enable()

    torch.manual_seed(0)  # every rank makes the same data and weights
    data = counting_sequences(256)
    sampler = torch_jagged.TokenBudgetSampler([len(tokens) for tokens in data], max_tokens=300)
    loader: DataLoader[Tensor] = DataLoader(
        data,  # type: ignore[arg-type]
        batch_sampler=sampler,
        collate_fn=torch_jagged.collate,
    )
    model: nn.Module = nn.Sequential(
        nn.Embedding(SYMBOLS, WIDTH),
        nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, dropout=0.0, batch_first=True),
        nn.Linear(WIDTH, SYMBOLS),
    ).to(device)
    if wrapper == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

    for epoch in range(4):
        sampler.set_epoch(epoch)
        for batch in loader:
            tokens = batch.to(device)
            logits, targets = model(tokens).values(), (tokens.values() + 1) % SYMBOLS
            loss = F.cross_entropy(logits, targets, reduction="sum")
            totals = torch.stack([loss.detach(), loss.new_tensor(len(targets))])
            dist.all_reduce(totals)
            # Gradients are averaged over the ranks. This makes that the mean over all their rows.
            (loss * dist.get_world_size() / totals[1]).backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"epoch {epoch}: loss {totals[0] / totals[1]:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
