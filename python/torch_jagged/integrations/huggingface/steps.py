"""The model's part in generation: from the tokens so far, the logits of each sequence's next one.

It runs in a scope, from `prepare_inputs_for_generation` to the logits, and so as for each prompt
alone. Its caller sees a batch that is padded on the left.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._scope.call import Refusals
from .backbone import as_backbone, run_in_scope
from .caches import holds_keys_and_values, new_like, opened, sealed
from .conventions import MASK
from .kv_cache import StepCache, Store
from .request import PER_TOKEN, Unserved, has_usual_inputs
from .streams import Stream

_SHARED = ("use_cache", "logits_to_keep")


class Steps:
    def __init__(
        self, model: Any, mask: Tensor, arguments: dict[str, Any], most_new: int, refusals: Refusals
    ) -> None:
        """`mask` marks the prompts' tokens. `arguments` are the model's for the padded batch."""
        self.model, self.mask, self.refusals = model, mask, refusals
        self.__qualname__ = type(model).__name__
        given = {name: value for name, value in arguments.items() if value is not None}
        self.shared = {name: given.pop(name) for name in _SHARED if name in given}
        self.per_token = {name: given.pop(name) for name in PER_TOKEN if name in given}
        self.cache, source_mask = given.pop("cache", None), given.pop(MASK, None)
        self.source = self._without_padding(given.pop("encoder_outputs", None), source_mask)
        if given:
            raise Unserved(f"its model takes {next(iter(given))}")
        if self.source and self.per_token:
            raise Unserved(f"its encoder takes {next(iter(self.per_token))}")
        if self.cache is None and self.shared.get("use_cache"):
            raise Unserved("its model makes a cache of its own")
        self.per_token = {name: x.expand(len(mask), -1) for name, x in self.per_token.items()}
        self.rows = torch.arange(len(mask), device="cpu")  # those that are still computed
        self.is_first_step = True
        is_plain = not self.source and self.cache is not None and holds_keys_and_values(self.cache)
        lengths = mask.sum(1).tolist()
        self.store = (
            Store(self.cache, lengths, most_new) if is_plain and self.cache.layers else None
        )

    @staticmethod
    def _without_padding(encoded: Any, mask: Any) -> dict[str, Any]:
        if encoded is None:
            return {}
        hidden = encoded.last_hidden_state
        hidden = Stream(mask != 0).remove(hidden) if len(hidden) > 1 else hidden
        return {"encoder_outputs": type(encoded)(last_hidden_state=hidden)}

    def drop(self, is_finished: Tensor) -> None:
        if self.store is not None:
            keep = ~is_finished.cpu()[self.rows]
            self.rows = self.rows[keep]
            self.store.keep(keep)

    def logits(self, ids: Tensor) -> Tensor:
        """Of shape (batch, vocabulary), with zeros for the rows that were dropped."""
        if not self.is_first_step:
            self._advance()
        given = self._of_real_tokens({"input_ids": ids} | self.per_token) | self.source
        if self.store is not None:
            given["sequences"] = torch.arange(len(self.rows), device="cpu")
        elif not self.is_first_step and self.cache is not None:
            given["cache"] = self.cache
        if len(self.rows) == 1:
            last, cache = self(**given)
        else:
            last, cache = run_in_scope(self, given, tuple(given), self.refusals, len(self.rows))
        self.cache, self.is_first_step = cache, False
        last = last.to(ids.device, torch.float32)
        if len(last) == len(ids):
            return last
        return last.new_zeros(len(ids), last.size(1)).index_copy_(0, self.rows.to(ids.device), last)

    def _advance(self) -> None:
        self.mask = F.pad(self.mask, (0, 1), value=True)
        for name, x in self.per_token.items():
            self.per_token[name] = torch.cat([x, x[:, -1:] + (name == "position_ids")], 1)
        if self.store is not None:
            self.store.advance()

    def _of_real_tokens(self, padded: dict[str, Tensor]) -> dict[str, Any]:
        rows = self.rows.to(self.mask.device)
        if not self.is_first_step and self.shared["use_cache"] and has_usual_inputs(self.model):
            return {name: x[rows, -1:] for name, x in padded.items()}
        stream = Stream(self.mask[rows])
        if len(rows) == 1 or self.source:
            return {name: x[rows, stream.starts[0] :] for name, x in padded.items()}
        return {name: stream.remove(x[rows]) for name, x in padded.items()}

    def __call__(
        self, input_ids: Tensor, sequences: Any = None, cache: Any = None, **given: Any
    ) -> tuple[Tensor, Any]:
        """One sequence's step. It gives the last logits, and the cache unless the store has it."""
        if self.store is not None:
            cache = StepCache(self.store, sequences)
        elif cache is not None:
            cache = opened(cache)
        elif self.cache is not None:
            cache = new_like(self.cache)
        inputs = self.model.prepare_inputs_for_generation(
            input_ids,
            next_sequence_length=None if self.is_first_step or cache is None else 1,
            is_first_iteration=self.is_first_step,
            cache=cache,
            **given | self.shared,
        )
        with as_backbone(self.model, inputs):
            output = self.model(**inputs, return_dict=True)
        if cache is not None and output.get("cache", cache) is not cache:
            raise Unserved("its model replaces the cache")
        return output.logits[:, -1], None if self.store or cache is None else sealed(cache)
