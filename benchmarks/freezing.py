"""What `freeze` gains on models of other kinds, each against itself as it was."""

import copy
import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import recommender
import torch
from harness import NOT_FROZEN, OURS, Contender, Row, Thunk
from inference import DECODER, texts_for
from torch import Tensor

import torch_jagged

MPNET = "sentence-transformers/all-mpnet-base-v2"
Case = tuple[Any, Callable[[Any], Tensor]]  # a model, and how to run it


def _mpnet() -> Case:
    model = importlib.import_module("transformers").MPNetModel.from_pretrained(MPNET)
    ids = torch_jagged.collate(texts_for(MPNET, 16, torch.device("cpu")))
    return torch_jagged.huggingface.adapt(model), lambda each: each(ids)[0].mean(1)


def _vit() -> Case:
    transformers = importlib.import_module("transformers")
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    images = torch.randn(4, 3, 224, 224)
    return transformers.ViTModel(transformers.ViTConfig(**sizes)), lambda each: each(images)[0]


def _decoder() -> Case:
    model = importlib.import_module("transformers").AutoModelForCausalLM.from_pretrained(DECODER)
    ids = torch_jagged.collate(texts_for(DECODER, 1, torch.device("cpu")))
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0}
    return torch_jagged.huggingface.adapt(model), lambda each: each.generate(ids, **options)[0]


def _recommender() -> Case:
    clicks = torch_jagged.collate(recommender.histories(256))
    return recommender.Recommender(), lambda each: each(clicks).values()


def _row(title: str, make: Callable[[], Case]) -> Row:
    case = functools.cache(make)

    def prepare(is_frozen: bool) -> Thunk:
        model, run = case()
        model = torch_jagged.freeze(copy.deepcopy(model)) if is_frozen else model.eval()
        thunk: Thunk = torch.no_grad()(functools.partial(run, model))
        return thunk

    contenders = {NOT_FROZEN: False, OURS: True}
    return Row(
        f"{title}, frozen",
        {name: Contender(functools.partial(prepare, flag)) for name, flag in contenders.items()},
    )


def rows(device: torch.device) -> Iterator[Row]:
    if device.type != "cpu":
        return
    yield _row("recommender", _recommender)
    if importlib.util.find_spec("transformers"):
        yield from (_row("MPNet", _mpnet), _row("ViT", _vit), _row("one prompt", _decoder))
