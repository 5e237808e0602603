"""The model's part in generation: from the tokens so far, the logits of each sequence's next one.

It runs in a scope, from `prepare_inputs_for_generation` to the logits, and so as for each prompt
alone. Its caller sees a batch that is padded on the left.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ... import _C
from ..._freeze.plans import plans_of
from ..._scope.call import Refusals
from ..._scope.traced import run_traced
from ..._tensor.convert import from_lengths
from .backbone import as_backbone, run_in_scope
from .caches import holds_keys_and_values, new_like, opened, sealed
from .conventions import MASK
from .kv_cache import Rows, StepCache, Store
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
        if self.store is not None and (plans := plans_of(self.model)):
            arguments = self.store.rows(slice(None)), self.shared, self._as_batch(given)
            last, self.store.buffers = plans.run(
                self.model,
                _recorded_step,
                arguments,
                lambda: (self._by_own_code(given), self.store and self.store.buffers),
                may_write=True,
            )
        else:
            last = self._by_own_code(given)
        self.is_first_step = False
        logits: Tensor = last.to(ids.device, torch.float32)
        if len(logits) == len(ids):
            return logits
        return logits.new_zeros(len(ids), logits.size(1)).index_copy_(
            0, self.rows.to(ids.device), logits
        )

    def _as_batch(self, given: dict[str, Any]) -> dict[str, Any]:
        """One plan serves a single prompt too."""
        if len(self.rows) > 1 or not self.is_first_step:
            return given
        return {name: from_lengths(x[0], [x.size(1)]) for name, x in given.items()}

    def _by_own_code(self, given: dict[str, Any]) -> Any:
        if self.store is not None:
            given = given | {"sequences": torch.arange(len(self.rows), device="cpu")}
        elif not self.is_first_step and self.cache is not None:
            given = given | {"cache": self.cache}
        if len(self.rows) == 1:
            last, self.cache = self(**given)
        else:
            count = len(self.rows)
            last, self.cache = run_in_scope(self, given, tuple(given), self.refusals, count)
        return last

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
            shown = _C.show(sequences)
            with _C.Outside():
                rows = self.store.rows(shown)
            cache = StepCache(rows, sequences.is_nested)
        elif cache is not None:
            cache = opened(cache)
        elif self.cache is not None:
            cache = new_like(self.cache)
        last = _step(self.model, input_ids, cache, self.is_first_step, given | self.shared)
        return last, None if self.store or cache is None else sealed(cache)


def _step(model: Any, ids: Tensor, cache: Any, is_first: bool, others: dict[str, Any]) -> Any:
    inputs = model.prepare_inputs_for_generation(
        ids,
        next_sequence_length=None if is_first or cache is None else 1,
        is_first_iteration=is_first,
        cache=cache,
        **others,
    )
    with as_backbone(model, inputs):
        output = model(**inputs, return_dict=True)
    if cache is not None and output.get("cache", cache) is not cache:
        raise Unserved("its model replaces the cache")
    return output.logits[:, -1]


def _recorded_step(model: Any, rows: Rows, shared: dict[str, Any], given: dict[str, Any]) -> Any:
    """For a plan: the last logits, and the store's buffers, which the first step makes."""
    rows = rows._replace(buffers=list(map(list, rows.buffers)))

    def step(input_ids: Tensor, **others: Any) -> Any:
        return _step(model, input_ids, StepCache(rows, True), rows.is_first_step, others | shared)

    return run_traced(step, given, given, NotImplemented), rows.buffers
