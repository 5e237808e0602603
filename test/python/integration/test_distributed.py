"""Two gloo processes on loopback. Both run every check_ function of this file, once."""

import copy
import json
import os
import subprocess
import sys
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from oracle import jagged, sequences
from torch import nn

import torch_jagged
from torch_jagged.distributed import all_gather, all_to_all

LENGTHS = [(3, 0, 9), (2, 5, 1, 4, 4)]


def batches(*features, lengths=LENGTHS, dtype=torch.float64):
    """Those of both ranks."""
    torch.manual_seed(0)
    return [sequences(*features, lengths=each, dtype=dtype) for each in lengths]


def check_all_gather(rank):
    both = batches(3)
    own = [part.requires_grad_() for part in both[rank]]
    gathered = all_gather(jagged(own, "holes"))
    torch.testing.assert_close(list(gathered.unbind()), both[0] + both[1])
    (gathered.square().sum() * (rank + 1)).backward()
    torch.testing.assert_close([part.grad for part in own], [6 * part for part in own])


def check_all_to_all(rank):
    both, counts = batches(2, 3), [[1, 2], [0, 5]]
    own = [part.requires_grad_() for part in both[rank]]
    received, came = all_to_all(jagged(own, "strided"), counts[rank])
    assert came == [[1, 0], [2, 5]][rank]
    torch.testing.assert_close(list(received.unbind()), [both[0][:1], both[0][1:] + both[1]][rank])
    back, again = all_to_all(received * (rank + 2), came)
    factors = [[2, 3, 3], [3] * 5][rank]
    assert again == counts[rank]
    back.sum().backward()
    for part, result, factor in zip(own, back.unbind(), factors, strict=True):
        torch.testing.assert_close(
            (result, part.grad), (part * factor, torch.full_like(part, factor))
        )


def check_dtypes_and_an_empty_batch(rank):
    for dtype in (torch.bool, torch.int16, torch.bfloat16, torch.complex64):
        parts = batches(dtype=dtype)[0]
        gathered = all_gather(jagged(parts)[: 3 * rank])
        torch.testing.assert_close(list(gathered.unbind()), parts)


def check_bad_input_raises_on_every_rank(rank):
    x = jagged(batches(2)[rank])
    with pytest.raises(
        (ValueError, RuntimeError), match=["rank 1 was given bad", "divide the 5"][rank]
    ):
        all_to_all(x, [1, 2])
    for other in (x.float(), x[..., :1], x.clone().requires_grad_()):
        with pytest.raises(RuntimeError, match=f"all ranks must send .* rank {1 - rank} does not"):
            all_gather(other if rank else x)
    assert len(all_gather(x)) == 8


def check_the_sampler_finds_its_rank(rank):
    sampler = torch_jagged.TokenBudgetSampler([2] * 5, 4, shuffle=False)
    assert list(sampler) == [[[0], [2, 3]], [[1], [4]]][rank]


def trains_as_one_process(rank, wrap, gradient=lambda grad: grad):
    both = batches(8)
    layers = [nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True) for _ in range(2)]
    alone = nn.Sequential(nn.Linear(8, 8), *layers, nn.Linear(8, 3)).double()
    shared = wrap(copy.deepcopy(alone))
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (alone, shared)]
    rows = sum(map(sum, LENGTHS))
    for step in range(2):
        for optimizer in optimizers:
            optimizer.zero_grad()
        (sum(alone(part[None]).sin().sum() for part in both[0] + both[1]) / rows).backward()
        (shared(jagged(both[rank ^ step])).sin().sum() * 2 / rows).backward()
        got = [gradient(parameter.grad) for parameter in shared.parameters()]
        torch.testing.assert_close(got, [parameter.grad for parameter in alone.parameters()])
        for optimizer in optimizers:
            optimizer.step()


def check_ddp(rank):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        trains_as_one_process(
            rank, lambda m, o=options: nn.parallel.DistributedDataParallel(m, **o)
        )


class Branching(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x + 0 if x.size(1) > 3 else x)


def check_ddp_around_a_scope_that_splits(rank):
    ddp = nn.parallel.DistributedDataParallel
    trains_as_one_process(rank, lambda model: ddp(torch_jagged.batched(Branching(model))))


def check_a_scope_never_repeats_a_collective(rank):
    def function(x):
        dist.all_reduce(torch.ones(1))
        return x * 2 if x.size(1) > 3 else x

    with pytest.raises(RuntimeError, match="has called a collective and must now start again"):
        torch_jagged.batched(function)(jagged(batches(2)[rank]))


def check_fsdp(rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        mesh = init_device_mesh("cpu", (2,))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
        return model

    trains_as_one_process(rank, shard, lambda grad: grad.full_tensor())
    trains_as_one_process(
        rank, lambda model: torch_jagged.batched(shard(model)), lambda grad: grad.full_tensor()
    )


CHECKS = [name for name in globals() if name.startswith("check_")]


def work(rank, folder):
    torch_jagged.enable()
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=2, timeout=timedelta(minutes=1)
    )
    outcomes = dict.fromkeys(CHECKS)
    for name in CHECKS:
        try:
            globals()[name](rank)
        except BaseException:
            outcomes[name] = traceback.format_exc()
    (folder / str(rank)).write_text(json.dumps(outcomes))
    dist.barrier()
    dist.destroy_process_group()


LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    paths = [str(Path(__file__).parents[1] / "support"), os.environ.get("PYTHONPATH")]
    env = LOOPBACK | {"PYTHONPATH": os.pathsep.join(filter(None, paths))}
    ranks = [subprocess.Popen([sys.executable, __file__, rank, folder], env=env) for rank in "01"]
    assert [process.wait() for process in ranks] == [0, 0]
    return [json.loads((folder / rank).read_text()) for rank in "01"]


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_ranks(name, outcomes):
    for outcome in outcomes:
        assert outcome[name] is None, outcome[name]


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_torchrun_example(wrapper):
    example = Path(__file__).parents[3] / "examples/distributed.py"
    launch = [
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, example, wrapper]
    done = subprocess.run(command, capture_output=True, text=True, env=LOOPBACK)
    assert done.returncode == 0, done.stderr
    losses = [
        float(line.split()[-1]) for line in done.stdout.splitlines() if line.startswith("epoch")
    ]
    assert losses[-1] < losses[0] / 2


if __name__ == "__main__":
    work(int(sys.argv[1]), Path(sys.argv[2]))
