"""Lets transformers' trainers evaluate on jagged batches. Their metrics get padded arrays."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from ..._patches.late_import import AfterImport
from ..._tensor.convert import to_padded
from ..._tensor.internals import tree_map_only
from ..._tensor.tensor import JaggedTensor
from .call import MASK, filling


def _pad_before_gathering(module: Any) -> None:
    original = module.Accelerator.pad_across_processes

    @functools.wraps(original)
    def pad(
        self: Any, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        side: Any = "left" if pad_first else "right"
        dense = tree_map_only(JaggedTensor, lambda x: to_padded(x, pad_index, side=side)[0], tensor)
        return original(self, dense, dim, pad_index, pad_first)

    module.Accelerator.pad_across_processes = pad


def _pad_before_generating(module: Any) -> None:
    original = module.Seq2SeqTrainer.prediction_step

    @functools.wraps(original)
    def step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        jagged = [name for name, x in inputs.items() if isinstance(x, JaggedTensor)]
        if jagged and self.args.predict_with_generate:
            side: Any = "right" if self.model.config.is_encoder_decoder else "left"
            inputs = dict(inputs)
            for name in jagged:
                inputs[name], mask = to_padded(inputs[name], filling(self.model, name), side=side)
                if name == "input_ids":
                    inputs.setdefault(MASK, mask.long())
        return original(self, model, inputs, *args, **kwargs)

    module.Seq2SeqTrainer.prediction_step = step


def _once_imported(name: str, change: Callable[[Any], None]) -> None:
    if name in sys.modules:
        change(sys.modules[name])
    else:
        AfterImport(name, lambda: change(sys.modules[name])).start()


def install() -> None:
    """Neither library has a hook at these places. Dense batches pass through unchanged."""
    _once_imported("accelerate.accelerator", _pad_before_gathering)
    _once_imported("transformers.trainer_seq2seq", _pad_before_generating)
