"""BERT encoders on other inference engines. Each is optional."""

import functools
import importlib
import importlib.util
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

# From padded ids and their mask to the sum of each text's last hidden states.
Encoder = Callable[[Tensor, Tensor], Tensor]

# The model hub has graphs for these, which their publisher has tuned and quantised.
PUBLISHED = {"sentence-transformers/all-MiniLM-L6-v2": "Xenova/all-MiniLM-L6-v2"}
INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_folder = tempfile.TemporaryDirectory()


def _path(model: str, name: str) -> Path:
    return Path(_folder.name, f"{model.replace('/', '-')}-{name}")


class _Positional(torch.nn.Module):
    def __init__(self, model: str) -> None:
        super().__init__()
        bert = importlib.import_module("transformers").BertModel
        self.bert = bert.from_pretrained(model, attn_implementation="eager")

    def forward(self, *inputs: Tensor) -> Any:
        return self.bert(**dict(zip(INPUTS, inputs, strict=True)))[0]


@functools.cache
def _onnx_file(model: str, int8: bool) -> str:
    if model in PUBLISHED:
        name = "onnx/model_quantized.onnx" if int8 else "onnx/model.onnx"
        return str(
            importlib.import_module("huggingface_hub").hf_hub_download(PUBLISHED[model], name)
        )
    path = str(_path(model, f"{int8}.onnx"))
    if int8:
        quantization = importlib.import_module("onnxruntime.quantization")
        quantization.quantize_dynamic(_onnx_file(model, False), path, per_channel=True)
        return path
    ids = torch.tensor([[1, 1, 1], [1, 1, 0]])
    torch.onnx.export(
        _Positional(model).eval(),
        (ids, ids.clone(), torch.zeros_like(ids)),
        path,
        input_names=list(INPUTS),
        dynamic_axes={name: {0: "batch", 1: "width"} for name in INPUTS},
        opset_version=17,
        dynamo=False,
    )
    return path


def summed(hidden: Any, mask: Tensor) -> Tensor:
    return (torch.as_tensor(hidden) * mask[..., None]).sum(1)


def _feed(ids: Tensor, mask: Tensor) -> dict[str, Any]:
    return dict(zip(INPUTS, (x.numpy() for x in (ids, mask.long(), ids * 0)), strict=True))


def _onnx_runtime(runtime: Any, model: str, int8: bool) -> Encoder:
    options = runtime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads would otherwise go on spinning while the next contender runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(_onnx_file(model, int8), options)
    return lambda ids, mask: summed(session.run(None, _feed(ids, mask))[0], mask)


def _openvino(openvino: Any, model: str, int8: bool) -> Encoder:
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    compiled = openvino.Core().compile_model(_onnx_file(model, int8), "CPU", settings)
    return lambda ids, mask: summed(compiled(_feed(ids, mask))[0], mask)


@functools.cache
def _ctranslate2_encoder(folder: str, kind: str, threads: int) -> Any:
    ctranslate2 = importlib.import_module("ctranslate2")
    return ctranslate2.Encoder(folder, compute_type=kind, intra_threads=threads)


def _ctranslate2_sums(settings: tuple[str, str, int], rows: list[list[int]]) -> Any:
    hidden = np.asarray(_ctranslate2_encoder(*settings).forward_batch(rows).last_hidden_state)
    return np.stack([states[: len(row)].sum(0) for states, row in zip(hidden, rows, strict=True)])


def _ctranslate2(ctranslate2: Any, model: str, int8: bool) -> Encoder:
    """It gets a process of its own. With its OpenMP threads beside torch's there would be more
    than cores, and libgomp would put all of them to sleep after each op."""
    if not (folder := _path(model, "ctranslate2")).exists():
        # Its converter takes only the bare encoder, with a tokenizer beside it.
        transformers, bare = importlib.import_module("transformers"), _path(model, "bare")
        transformers.BertModel.from_pretrained(model).save_pretrained(bare)
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(bare)
        ctranslate2.converters.TransformersConverter(str(bare)).convert(str(folder))
    settings = (str(folder), "int8" if int8 else "float32", torch.get_num_threads())
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def run(ids: Tensor, mask: Tensor) -> Tensor:
        rows = [row[real].tolist() for row, real in zip(ids, mask, strict=True)]
        return torch.from_numpy(process.submit(_ctranslate2_sums, settings, rows).result())

    return run


# Each engine's package, and how to load a model into it.
ENGINES = {
    "ONNX Runtime": ("onnxruntime", _onnx_runtime),
    "OpenVINO": ("openvino", _openvino),
    "CTranslate2": ("ctranslate2", _ctranslate2),
}


def installed(int8: bool) -> list[str]:
    """OpenVINO's own int8 needs calibration data, so it runs in float32 only."""
    names = [name for name, (package, _) in ENGINES.items() if importlib.util.find_spec(package)]
    return [name for name in names if not int8 or name != "OpenVINO"]


@functools.lru_cache(len(ENGINES))
def encoder(engine: str, model: str, int8: bool) -> Encoder:
    package, load = ENGINES[engine]
    return load(importlib.import_module(package), model, int8)
