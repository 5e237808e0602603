"""Pretrained models on real text: encoders beside the inference engines, and generation."""

import copy
import functools
import importlib
import importlib.util
import random
from collections.abc import Callable, Iterator
from typing import Any

import engines
import torch
import torch.nn.functional as F
from harness import OURS, Contender, Row, Thunk, sized
from models import Rows, by_length
from torch import Tensor

import torch_jagged

# Each encoder's name on the model hub, and how many paragraphs it gets.
ENCODERS = {
    "MiniLM": ("sentence-transformers/all-MiniLM-L6-v2", 256),
    "ms-marco reranker": ("cross-encoder/ms-marco-MiniLM-L6-v2", 128),
    "bert-base": ("google-bert/bert-base-uncased", 64),
}
DECODER = "distilbert/distilgpt2"
NEW_TOKENS = 16
Run = Callable[[Rows], Tensor]


@functools.cache
def _minilm() -> Any:
    """The model and its tokenizer, with random weights if the hub is out of reach."""
    return importlib.import_module("embed").load_model()


@functools.lru_cache(1)
def _model(name: str, device: torch.device) -> Any:
    if name == ENCODERS["MiniLM"][0]:
        return _minilm()[0].to(device)
    transformers = importlib.import_module("transformers")
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForCausalLM if name == DECODER else transformers.BertModel
    return kind.from_pretrained(name).to(device)


@functools.cache
def texts_for(name: str, count: int, device: torch.device) -> Rows:
    """Paragraphs of Python's help, or with a count of 1, a short query."""
    import embed  # needs transformers

    paragraphs = embed.split_paragraphs(embed.read_text(None), 0)
    texts = (
        [embed.QUERY]
        if count == 1
        else random.Random(torch.initial_seed()).sample(paragraphs, count)
    )
    if name.startswith("cross-encoder") and count > 1:
        texts = [f"{embed.QUERY} [SEP] {text}" for text in texts]
    if name == ENCODERS["MiniLM"][0]:
        rows = _minilm()[1](texts)
    else:
        tokenizer = importlib.import_module("transformers").AutoTokenizer.from_pretrained(name)
        rows = tokenizer(texts, truncation=True, max_length=embed.MAX_TOKENS).input_ids
    return [torch.tensor(row, device=device) for row in rows]


def _padded(rows: Rows, side: str = "right") -> tuple[Tensor, Tensor]:
    ids = torch.nn.utils.rnn.pad_sequence(list(rows), True, -1, side)
    return ids.clamp(min=0), ids >= 0


def _in_batches(
    load: Callable[[], Run], texts: Callable[[], Rows], size: int, sorts: bool
) -> Contender:
    def prepare() -> Thunk:
        run, rows = load(), texts()

        @torch.no_grad()
        def every() -> Tensor:
            parts = by_length(rows, size) if sorts else torch.arange(len(rows)).split(size)
            results = [run([rows[i] for i in part.tolist()]) for part in parts]
            return torch.cat(results)[torch.cat(parts).argsort()]

        return every

    return Contender(prepare)


def embedding_row(title: str, name: str, count: int, mode: str, device: torch.device) -> Row:
    """The mean of each text's hidden states, at unit length. Only the peers get sorted texts."""
    texts, int8 = functools.partial(texts_for, name, count, device), mode == "int8"

    def pooled(engine: str | None) -> Run:
        model = _model(name, device)

        def usual(ids: Tensor, mask: Tensor) -> Tensor:
            return engines.summed(model(ids, mask)[0], mask)

        encoder = engines.encoder(engine, name, int8) if engine else usual
        return lambda rows: F.normalize(encoder(*_padded(rows)))

    @functools.cache
    def ours() -> Run:
        model = torch_jagged.huggingface.adapt(copy.deepcopy(_model(name, device)))
        if mode != "eager":
            torch_jagged.freeze(model, dtype=getattr(torch, mode))
        return lambda rows: F.normalize(model(torch_jagged.collate(rows))[0].sum(1))

    peers = {"sorted padded": functools.partial(pooled, None)}
    if device.type == "cpu" and mode != "eager":
        peers |= {engine: functools.partial(pooled, engine) for engine in engines.installed(int8)}
    contenders = {
        sized(peer, size): _in_batches(load, texts, size, True)
        for peer, load in peers.items()
        # In an int8 row, PyTorch is there only as the reference.
        for size in (
            (1,) if count == 1 else (4,) if int8 and peer == "sorted padded" else (4, 8, 32)
        )
    }
    if mode == "eager":
        contenders["padded"] = _in_batches(peers["sorted padded"], texts, 32, False)
    for size in (1,) if count == 1 else (16, 64):
        contenders[sized(OURS, size)] = _in_batches(ours, texts, size, False)
    return Row(f"{title} {mode}", contenders, 0.1 if int8 else 1e-4)


def bfloat16_row(trains: bool, device: torch.device) -> Row:
    """One padded batch, as a training loop has it, on the model's own SDPA and after `adapt`."""
    name, count = ENCODERS["MiniLM"]

    def prepare(adapts: bool) -> Thunk:
        model = copy.deepcopy(_model(name, device)).bfloat16()
        model = torch_jagged.huggingface.adapt(model) if adapts else model
        ids, mask = _padded(texts_for(name, 8 if device.type == "cpu" else count, device))

        @torch.set_grad_enabled(trains)
        def step() -> Tensor:
            pooled = F.normalize((model(ids, mask)[0] * mask[..., None]).float().sum(1))
            if trains:
                model.zero_grad()
                F.cross_entropy(pooled @ pooled.T, torch.arange(len(ids), device=device)).backward()
            return pooled

        return step

    contenders = {
        title: Contender(functools.partial(prepare, title == OURS)) for title in ("padded", OURS)
    }
    return Row(f"MiniLM bfloat16 {'training step' if trains else 'forward'}", contenders, 2e-2)


def generation_row(device: torch.device) -> Row:
    """Greedy tokens after each of 32 prompts."""
    texts = functools.partial(texts_for, DECODER, 32, device)
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "pad_token_id": 0}

    def usual(rows: Rows) -> Any:
        ids, mask = _padded(rows, "left")
        result = _model(DECODER, device).generate(ids, attention_mask=mask.long(), **options)
        return result[:, -NEW_TOKENS:]

    def ours() -> Run:
        model = torch_jagged.huggingface.adapt(copy.deepcopy(_model(DECODER, device)))
        return lambda rows: torch.stack(
            [row[-NEW_TOKENS:] for row in model.generate(torch_jagged.collate(rows), **options)]
        )

    contenders = {
        "padded": _in_batches(lambda: usual, texts, 32, False),
        **{sized("sorted padded", n): _in_batches(lambda: usual, texts, n, True) for n in (8, 16)},
        OURS: _in_batches(ours, texts, 32, False),
    }
    return Row("distilgpt2 generate", contenders, 0)


def rows(device: torch.device) -> Iterator[Row]:
    if not importlib.util.find_spec("transformers"):
        return
    yield embedding_row("MiniLM", *ENCODERS["MiniLM"], "eager", device)
    yield from (bfloat16_row(trains, device) for trains in (False, True))
    for mode in ("float32", "int8") if device.type == "cpu" else ():
        yield embedding_row("one query to MiniLM", ENCODERS["MiniLM"][0], 1, mode, device)
        for title, (name, count) in ENCODERS.items():
            yield embedding_row(title, name, count, mode, device)
    yield generation_row(device)
