"""SpecAugment for a model in a scope. Its masks come from NumPy, which needs plain numbers."""

from typing import Any

import torch
from torch import Tensor

from ... import _C
from ..._scope.traced import on_whole_batch
from ..._tensor.convert import from_padded, to_padded
from ..._tensor.tensor import JaggedTensor
from .context import current
from .methods import Method


class SpecAugment(Method):
    """It draws as for the padded batch, where each clip gets spans for its own length."""

    name = "_mask_hidden_states"

    def __call__(
        self,
        hidden_states: Tensor,
        mask_time_indices: Tensor | None = None,
        attention_mask: Tensor | None = None,
    ) -> Any:
        draws = self.model.training and mask_time_indices is None
        if draws and current.is_trial:
            return hidden_states
        if not draws or torch.compiler.is_compiling() or not _C.is_in_scope():
            return self.own(hidden_states, mask_time_indices, attention_mask)
        masks: list[Any] = [attention_mask] if isinstance(attention_mask, JaggedTensor) else []
        return on_whole_batch(self._on_padded, hidden_states, *masks)

    def _on_padded(self, frames: Tensor, mask: Tensor | None = None) -> Any:
        if not frames.is_nested:
            return self.own(frames.clone(), None, mask)
        padded, real = to_padded(frames)
        masked = self.own(padded, None, real if mask is None else to_padded(mask)[0])
        return from_padded(masked, real).contiguous()
