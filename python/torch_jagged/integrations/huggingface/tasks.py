"""A call of `forward`, as the ladder sees it: its ways, and what they must agree with."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..._scope import batched
from ..._scope.modules import forward_hook_count, modules_in
from ..._tensor.tensor import JaggedTensor
from .call import JaggedCall, PaddedCall, tokens_of
from .check import expect_same, has_nan, is_telling, leaves, tolerance
from .context import Inside
from .ladder import Way
from .streams import without_caches
from .ways import Backbone, Layers, Padded, Whole

# Settings that change which code a model runs.
_SETTINGS = (
    "_attn_implementation",
    "_experts_implementation",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
    "return_dict",
    "use_cache",
    "is_causal",
)


def state_of(model: PreTrainedModel) -> Hashable:
    """Changes when the model may behave otherwise, as after PEFT or quantisation."""
    modules = tuple(
        (type(module), module.training, forward_hook_count(module)) for module in modules_in(model)
    )
    weight = next(model.parameters(), torch.empty(0))
    return (
        hash(modules),
        weight.dtype,
        weight.device,
        torch.is_autocast_enabled("cpu" if weight.is_meta else weight.device.type),
        model.training and model.is_gradient_checkpointing,
        *(repr(getattr(model.config, name, None)) for name in _SETTINGS),
    )


class AsItIs(Way):
    shortfall = "runs padded"
    is_checked = False

    def run(self, call: Any) -> Any:
        return call.run_as_it_is()


class Batched(Way):
    shortfall = "runs through torch_jagged.batched"
    is_checked = False

    def __init__(self) -> None:
        self.functions: dict[Hashable, Callable[..., Any]] = {}

    def run(self, call: JaggedCall) -> Any:
        given = call.with_masks().given
        names = tuple(
            name
            for name, x in given.items()
            if type(x) is Tensor and x.dim() > 0 and len(x) == call.batch
        )
        if names not in self.functions:
            self.functions[names] = batched(_call, per_sequence=[f"given.{n}" for n in names])
        with Inside():
            return self.functions[names](call.own, given)


def _call(own: Callable[..., Any], given: dict[str, Any]) -> Any:
    output = without_caches(own(**given))
    if any(isinstance(x, Tensor) and x.dim() == 0 for _, x in leaves(output)):
        raise ValueError(
            "adapt: this model runs on each sequence, so it cannot give a loss for the batch. "
            "Leave the labels out, and compute the loss from its output"
        )
    return output


class _Task:
    retries: type[Exception] = Exception

    @property
    def cause(self) -> str:
        return ""

    def __init__(self, call: Any) -> None:
        self.call, self.model, self.name = call, call.model, type(call.model).__name__

    def key(self) -> Hashable:
        return self.call.key(), self.cause, state_of(self.model)

    def extremes(self) -> list[float]:
        extremes: list[float] = self.call.extremes()
        return extremes

    def _whole_ways(self, numberings: list[bool]) -> list[Way]:
        if "position_ids" in self.call.given or "position_ids" not in self.call.parameters:
            numberings = [False]
        return [Whole(fuses, numbers) for fuses in (True, False) for numbers in numberings]


class PaddedTask(_Task):
    call: PaddedCall

    @property
    def cause(self) -> str:
        """Padded copies of the hidden states would not lie on the way to the loss."""
        name = "output_hidden_states"
        wanted = self.call.given.get(name, getattr(self.model.config, name, False))
        has_gradients = (
            wanted
            and torch.is_grad_enabled()
            and any(p.requires_grad for p in self.model.parameters())
        )
        return "its hidden states may be asked for their gradients" if has_gradients else ""

    def ways(self) -> list[Way]:
        if self.cause:
            return [Layers(), AsItIs()]
        if self.call.needs_columns:
            return [Backbone(), AsItIs()]
        stream = self.call.streams.get("")
        # Some models number the columns of a padded batch, and others its real tokens.
        numberings = (
            [False] if stream is None else [True, False] if any(stream.starts) else [False, True]
        )
        return [*self._whole_ways(numberings), Layers(), AsItIs()]

    def checker(self) -> Callable[[Way], bool]:
        sample = functools.partial(self.call.rows, self.call.sample())
        want = None
        # Some argument may have no row for each sequence, as images may not.
        with contextlib.suppress(Exception):
            want = dict(leaves(sample().run_as_it_is()))
        if want is None or has_nan(want):  # as a loss is when the sample has no label
            sample = functools.partial(self.call.rows, list(range(self.call.batch)))
            want = dict(leaves(sample().run_as_it_is()))
        share = tolerance(self.model)

        def check(way: Way) -> bool:
            call = sample()
            got = dict(leaves(way.run(call)))
            expect_same(got, want, share, list(call.streams.values()), "the padded call")
            return is_telling(want)

        return check


class JaggedTask(_Task):
    call: JaggedCall

    def ways(self) -> list[Way]:
        is_jagged = isinstance(tokens_of(self.call.given, ""), JaggedTensor)
        whole = self._whole_ways([False, True] if is_jagged else [False])
        return [*whole, Padded(Layers()), Padded(None), Batched()]

    def checker(self) -> Callable[[Way], bool]:
        rows, share = self.call.sample(), tolerance(self.model)
        alone = [dict(leaves(self.call.alone(row))) for row in rows]

        def compare(way: Way, rows: list[int], wants: list[dict[str, Any]]) -> None:
            output = dict(leaves(way.run(self.call.rows(rows))))
            got, want = {}, {}
            for path in output.keys() | wants[0].keys():
                ours = output.get(path)
                theirs: list[Any] = [each.get(path) for each in wants]
                if not isinstance(ours, Tensor) or not isinstance(theirs[0], Tensor):
                    got[path], want[path] = ours, theirs[0]
                elif ours.is_nested:
                    got |= {f"{path}[{i}]": x[None] for i, x in enumerate(ours.unbind())}
                    want |= {f"{path}[{i}]": x for i, x in enumerate(theirs)}
                elif ours.dim() > 0 or len(rows) == 1:  # A loss is compared for one sequence.
                    got[path], want[path] = ours, torch.cat(theirs) if ours.dim() else theirs[0]
            expect_same(got, want, share, [], "each sequence alone")

        def check(way: Way) -> bool:
            if not rows:
                return False
            way.learn(self.call.rows(rows))
            compare(way, rows, alone)
            if len(rows) > 1 and any(
                isinstance(x, Tensor) and x.dim() == 0 for x in alone[0].values()
            ):
                compare(way, rows[-1:], alone[-1:])
            return any(map(is_telling, alone))

        return check


class SingleTask(JaggedTask):
    """One sequence has no padding, and dense ops on it have less overhead."""

    def key(self) -> Hashable:
        return super().key(), "single"

    def ways(self) -> list[Way]:
        dense = Padded(None)
        dense.shortfall = None
        return [dense, *super().ways()]
