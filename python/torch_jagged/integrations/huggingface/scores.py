"""`compute_transition_scores` for jagged sequences, which may have ended at different steps."""

from typing import Any

import torch
from torch import Tensor

from ..._tensor.convert import from_padded
from .methods import Method


class TransitionScores(Method):
    name = "compute_transition_scores"

    def __call__(
        self,
        sequences: Tensor,
        scores: tuple[Tensor, ...],
        beam_indices: Tensor | None = None,
        normalize_logits: bool = False,
    ) -> Any:
        if not sequences.is_nested:
            return self.own(sequences, scores, beam_indices, normalize_logits)
        if beam_indices is None:  # The scores after a sequence's end are zeros.
            is_new = torch.stack([step.any(1) for step in scores], 1).flip(1).cumsum(1).flip(1) > 0
        else:
            is_new = beam_indices >= 0
        counts = is_new.sum(1).tolist()
        new = [row[len(row) - n :] for row, n in zip(sequences.unbind(), counts, strict=True)]
        tokens = torch.nn.utils.rnn.pad_sequence(new, batch_first=True)
        width = tokens.size(1)
        padded = self.own(tokens, scores[:width], beam_indices, normalize_logits)
        return from_padded(padded, is_new[:, :width]).contiguous()
