"""Lets transformers' trainers evaluate on jagged batches. Their metrics get padded arrays."""

from collections.abc import Callable
from typing import Any

from ..._tensor.convert import to_padded
from ..._tensor.internals import tree_map_only
from ..._tensor.tensor import JaggedTensor
from .conventions import MASK, filling


def padded_to_gather(original: Callable[..., Any]) -> Callable[..., Any]:
    def pad(
        self: Any, tensor: Any, dim: int = 0, pad_index: int = 0, pad_first: bool = False
    ) -> Any:
        side: Any = "left" if pad_first else "right"
        dense = tree_map_only(JaggedTensor, lambda x: to_padded(x, pad_index, side=side)[0], tensor)
        return original(self, dense, dim, pad_index, pad_first)

    return pad


def padded_to_generate(original: Callable[..., Any]) -> Callable[..., Any]:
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

    return step
