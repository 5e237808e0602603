"""Lists of lists, beside their flattened form and Awkward, and attention over triples."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from harness import OURS, Contender, Row, plain
from ops import log_normal
from torch import Tensor

import torch_jagged

EVENTS, CUT = 100_000, 0.5
HEADS, FEATURES = 4, 32


def elements(x: Tensor) -> Tensor:
    while x.is_nested:
        x = x.contiguous().values()
    return x


def attend(x: Tensor) -> Tensor:
    heads = x.unflatten(-1, (2, -1)).transpose(-2, -3)
    return F.scaled_dot_product_attention(heads, heads, heads).transpose(-2, -3)


def against_flattened(device: torch.device) -> Iterator[Row]:
    sentences = log_normal(1024, 6, 0.8, 40).to(device)
    words = log_normal(int(sentences.sum()), 14, 0.8, 100).to(device)
    flat = torch_jagged.from_lengths(torch.randn(int(words.sum()), 64, device=device), words)
    documents = torch_jagged.from_lengths(flat, sentences)
    weight = torch.randn(64, 64, device=device) / 8
    ops: dict[str, Callable[[Tensor], Tensor]] = {
        "gelu": F.gelu,
        "linear": lambda x: F.linear(x, weight),
        "softmax": lambda x: x.softmax(-2),
        "sum": lambda x: x.sum(-2),
        "cumsum": lambda x: x.cumsum(-2),
        "sort": lambda x: x.sort(-2).values,
        "attention": attend,
    }
    for name, op in ops.items():
        contenders = {
            "flattened": Contender(partial(partial, op, flat), elements),
            OURS: Contender(partial(partial, op, documents), elements),
        }
        yield Row(f"{name}, list of lists", contenders)


def against_awkward() -> Iterator[Row]:
    """Events hold jets, and jets hold the momenta of their tracks."""
    ak = importlib.import_module("awkward")
    jets = torch.poisson(torch.full((EVENTS,), 4.0)).long()
    tracks = torch.poisson(torch.full((int(jets.sum()),), 8.0)).long()
    momenta = torch.empty(int(tracks.sum())).exponential_()
    ours = torch_jagged.from_lengths(torch_jagged.from_lengths(momenta, tracks), jets)
    theirs = ak.unflatten(ak.unflatten(momenta.numpy(), tracks.numpy()), jets.numpy())

    def keep_jets(x: Tensor) -> Tensor:
        kept = x.sum(2) > 8
        return torch_jagged.from_lengths(x[kept], kept.sum(1))

    def numbers(array: Any) -> Tensor:
        return torch.from_numpy(ak.to_numpy(ak.ravel(array)))

    # Awkward's selections are lazy until they are packed.
    tasks: dict[str, tuple[Callable[[Tensor], Tensor], Callable[[Any], Any]]] = {
        "cut on tracks": (lambda x: x.masked_select(x > CUT), lambda a: ak.to_packed(a[a > CUT])),
        "cut on jets": (keep_jets, lambda a: ak.to_packed(a[ak.sum(a, axis=2) > 8])),
        "sum of each jet": (lambda x: x.sum(2), lambda a: ak.sum(a, axis=2)),
        "sum of each event": (
            lambda x: x.sum((1, 2)),
            lambda a: ak.sum(ak.flatten(a, axis=2), axis=1),
        ),
        "sort tracks": (lambda x: x.sort(2).values, lambda a: ak.sort(a, axis=2)),
        "sort jets": (
            lambda x: x.take_along_dim(torch_jagged.amax(x, 2, True, fill=0).argsort(1), 1),
            lambda a: ak.to_packed(a[ak.argsort(ak.max(a, axis=2, mask_identity=False), axis=1)]),
        ),
    }
    for name, (our_task, their_task) in tasks.items():
        contenders = {
            "Awkward": Contender(partial(partial, their_task, theirs), numbers),
            OURS: Contender(partial(partial, our_task, ours), elements),
        }
        yield Row(f"{name}, 100,000 events", contenders)


def triangle_attention(device: torch.device) -> Row:
    """Each row of a pair tensor attends to itself, with a bias that the rows share."""
    width = HEADS * FEATURES
    lengths = log_normal(4, 128, 0.3, 256).tolist()
    pairs = [torch.randn(n, n, width, device=device) for n in lengths]
    layers = [torch.nn.Linear(width, n, device=device) for n in (width, width, width, HEADS)]

    def loss(z: Tensor) -> Tensor:
        *parts, bias = (layer(z) for layer in layers)
        q, k, v = (part.unflatten(-1, (HEADS, FEATURES)).transpose(2, 3) for part in parts)
        mask = bias.permute(0, 3, 1, 2)[:, None]
        if not z.is_nested:  # Dense attention is fused only with four dims.
            q, k, v, mask = q[0], k[0], v[0], mask[0]
        return F.scaled_dot_product_attention(q, k, v, mask).square().sum()

    def step(batches: list[Tensor]) -> Tensor:
        total = torch.stack([*map(loss, batches)]).sum()
        return torch.cat(torch.autograd.grad(total, [layer.weight for layer in layers]))

    contenders = {
        "loop": plain(partial(step, [z[None] for z in pairs])),
        OURS: plain(partial(step, [torch_jagged.collate(pairs)])),
    }
    return Row("triangle attention + backward, pairs", contenders, weighed="loop")


def rows(device: torch.device) -> Iterator[Row]:
    yield from against_flattened(device)
    if device.type == "cpu":
        yield from against_awkward()
    yield triangle_attention(device)
