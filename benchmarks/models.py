"""Whole models, taken from the examples."""

from collections.abc import Callable, Iterator, Sequence

import embed
import language_model
import recommender
import torch
from harness import OURS, Contender, Row
from torch import Tensor, nn
from training import Loss, jagged, padded

Rows = Sequence[Tensor]


def by_length(rows: Rows, groups: int) -> tuple[Tensor, ...]:
    return torch.tensor([len(row) for row in rows]).argsort().chunk(groups)


def plain(thunk: Callable[[], Tensor]) -> Contender:
    return Contender(lambda: thunk)


def embedding_row() -> Row:
    model, tokenize = embed.load_model()
    model.to(torch.get_default_device())
    rows = list(map(torch.tensor, tokenize(embed.split_paragraphs(embed.read_text(None), 64))))
    groups = by_length(rows, 4)

    @torch.no_grad()
    def run(function: Callable[..., Tensor], parts: Sequence[Tensor]) -> Tensor:
        results = [function(model, [rows[i] for i in part]) for part in parts]
        return torch.cat(results)[torch.cat(list(parts)).argsort()]

    every = torch.arange(len(rows))
    contenders = {
        "loop": plain(lambda: run(embed.embed_padded, every.split(1))),
        "padded": plain(lambda: run(embed.embed_padded, [every])),
        "sorted padded": plain(lambda: run(embed.embed_padded, groups)),
        **dict.fromkeys((OURS, "stock"), plain(lambda: run(embed.embed_jagged, [every]))),
    }
    return Row("MiniLM forward", contenders)


def training_row(name: str, model: nn.Module, loss_of: Loss, rows: Rows) -> Row:
    """Forward and backward. A batch that is split adds up the gradients of its parts."""
    parameters = list(model.parameters())
    targets = sum(len(row) - 1 for row in rows)

    def step(collate: Callable[[Rows], Tensor], parts: Sequence[Tensor]) -> Tensor:
        model.zero_grad()
        for part in parts:
            batch = [rows[i] for i in part]
            share = sum(len(row) - 1 for row in batch) / targets
            (loss_of(model, collate(batch)) * share).backward()
        assert parameters[-1].grad is not None
        return parameters[-1].grad

    every, groups = torch.arange(len(rows)), by_length(rows, 4)
    contenders = {
        "loop": plain(lambda: step(padded, every.split(1))),
        "padded": plain(lambda: step(padded, [every])),
        "sorted padded": plain(lambda: step(padded, groups)),
        **dict.fromkeys((OURS, "stock"), plain(lambda: step(jagged, [every]))),
    }
    return Row(f"{name} training step", contenders, 1e-4)


def rows() -> Iterator[Row]:
    yield embedding_row()
    text = language_model.paragraphs()
    yield training_row(
        "decoder",
        language_model.Decoder(),
        language_model.next_byte_loss,
        text[:: len(text) // 32][:32],
    )
    yield training_row(
        "recommender",
        recommender.Recommender(),
        recommender.next_click_loss,
        recommender.histories(256),
    )
