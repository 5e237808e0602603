"""TokenBudgetSampler and collate under Lightning, accelerate and TensorDict.

Two gloo processes on loopback run every trainer, once, and report the samples that they saw.
"""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import torch_jagged as tj

EPOCHS = 4
LENGTHS = [1 + i * i % 11 for i in range(41)]
SAMPLES = [{"tokens": [i] * length} for i, length in enumerate(LENGTHS)]


def loader(**options):
    sampler = tj.TokenBudgetSampler(LENGTHS, 16, **options)
    return DataLoader(SAMPLES, batch_sampler=sampler, collate_fn=tj.collate)


def ids(batch):
    return batch["tokens"][:, 0].tolist()


def with_lightning(data, checkpoint, **options):
    """It stops half way, and resumes from a checkpoint."""
    import lightning

    seen = [[] for _ in range(EPOCHS)]

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.embedding = torch.nn.Embedding(len(SAMPLES), 2)

        def training_step(self, batch):
            seen[self.current_epoch].append(ids(batch))
            return self.embedding(batch["tokens"]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    for epochs, start in ((EPOCHS // 2, None), (EPOCHS, checkpoint)):
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet, **options)
        trainer.fit(Model(), data, ckpt_path=start)
        trainer.save_checkpoint(checkpoint)
    return seen


def passes(data):
    seen = [[ids(batch) for batch in data] for _ in range(EPOCHS)]
    assert {len(epoch) for epoch in seen} == {len(data)}
    return seen


def work(folder):
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    early, rank = loader(), int(os.environ["RANK"])  # made before there is a process group
    seen = {"lightning alone": with_lightning(loader(), folder / f"alone{rank}", devices=1)}
    seen["lightning"] = with_lightning(early, folder / "two", devices=2, **DDP)
    accelerator = Accelerator(cpu=True)
    for name, options in ACCELERATE.items():
        options = {"rank": rank} | options if options.get("world_size") == 2 else options
        seen[name] = passes(accelerator.prepare(loader(**options)))
    alone = prepare_data_loader(loader(rank=0, world_size=1), num_processes=1)
    seen["accelerate alone"] = passes(alone)
    seen["unprepared"], late = [], loader()
    for epoch in range(EPOCHS):
        late.batch_sampler.set_epoch(epoch)
        seen["unprepared"].append([ids(batch) for batch in late])
    early.batch_sampler.set_epoch(0)
    assert [ids(batch) for batch in early] == seen["unprepared"][0]
    with pytest.raises(ValueError, match="dispatch_batches"):
        len(prepare_data_loader(loader(), put_on_device=True, dispatch_batches=True))
    (folder / str(rank)).write_text(json.dumps(seen))
    accelerator.wait_for_everyone()
    accelerator.end_training()


DDP = {"strategy": "ddp", "use_distributed_sampler": False}
ACCELERATE = {
    "accelerate": {},
    "accelerate, another seed": {"seed": 5},
    "accelerate, told its rank": {"world_size": 2},
    "accelerate, told of one rank": {"rank": 0, "world_size": 1},
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    launch = "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0"
    command = [sys.executable, "-m", "torch.distributed.run", *launch.split()]
    done = subprocess.run(
        [*command, "--local-addr=127.0.0.1", __file__, folder],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return [json.loads((folder / rank).read_text()) for rank in "01"]


def check_epochs(*ranks):
    orders = set()
    for shares in zip(*ranks, strict=True):
        assert {len(share) for share in shares} == {len(ranks[0][0])}
        order = [i for share in shares for batch in share for i in batch]
        assert sorted(order) == list(range(len(SAMPLES)))
        orders.add(tuple(order))
    assert len(orders) == EPOCHS


def test_each_sample_comes_once_an_epoch_in_a_new_order(ranks):
    """One test, so that parallel test workers do not each start the processes."""
    for name in ("lightning", "unprepared", *ACCELERATE):
        check_epochs(*(seen[name] for seen in ranks))
    for seen in ranks:
        assert seen["lightning"] == seen["accelerate"] == seen["unprepared"]
        check_epochs(seen["accelerate alone"])
        check_epochs(seen["lightning alone"])


def test_tensordict():
    from tensordict import TensorDict

    samples = [TensorDict(x=torch.arange(n + 0.0), label=n) for n in (3, 1, 2)]
    batch = TensorDict(dict(tj.collate(samples)), [3])
    assert [sample["x"].shape for sample in samples] == [(3,), (1,), (2,)]
    assert ((batch + 1) * batch)["x"].tolist() == [[0, 2, 6], [0], [0, 2]]
    assert batch[1:]["x"].tolist() == batch[batch["label"] < 3]["x"].tolist() == [[0], [0, 1]]
    assert batch[2]["x"].tolist() == [0, 1]
    assert torch.cat([batch, batch[:1]])["x"].sum(1).tolist() == [3, 0, 1, 3]
    assert batch.clone().to("cpu", torch.float64)["x"].dtype == torch.float64


def test_tensordict_consolidates_any_raggedness():
    from tensordict import TensorDict

    x = tj.collate([torch.randn(n, 2) for n in (3, 4)])
    holes = torch.nested.narrow(torch.randn(2, 5), 1, 1, torch.tensor([2, 3]), layout=torch.jagged)
    pairs, lists = x @ x.mT, tj.from_lengths(x, [0, 2])
    for held in (x, x.mT, x[:, 1:], holes, pairs, pairs[:, 1:, :-1], lists, x.transpose(0, 2)):
        batch = TensorDict(x=held, batch_size=[2]).consolidate()
        for copy in (batch, pickle.loads(pickle.dumps(batch)), batch.to("cpu")):
            torch.testing.assert_close(copy["x"], held)
            torch.testing.assert_close(copy["x"].sum(), held.sum())


def test_tensordict_splits_a_batch_or_raises():
    from tensordict import TensorDict

    x = tj.collate([torch.randn(n, 2) for n in (3, 4, 1)])
    for held in (x, x.mT, x[:, 1:], tj.from_lengths(x, [1, 0, 2])):
        pieces = TensorDict(x=held, batch_size=[3]).split(2)
        assert [piece["x"].tolist() for piece in pieces] == [p.tolist() for p in held.split(2)]
    with pytest.raises(RuntimeError, match="the ragged dim must be"):
        TensorDict(x=x @ x.mT, batch_size=[3]).split(2)


if __name__ == "__main__":
    work(Path(sys.argv[1]))
