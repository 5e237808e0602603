"""Runs a padded call by the fastest route on which a trial finds the results that it had before."""

import contextlib
from collections.abc import Hashable
from enum import Enum, auto
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor
from transformers import Cache

from ..._scope.call import FINAL
from ..._tensor.internals import tree_map_only
from .context import Setting
from .conventions import Given, is_head
from .late_cache import late_cache
from .linear_layers import RealRows
from .packing import Packing
from .padded import PaddedCall
from .trial import CacheDiffers, Leaves, Trial, at_marked, described, in_cache, leaves
from .twin import shows_its_calls, snapshot_of

if TYPE_CHECKING:
    from .forward import _Forward


class Route(Enum):
    WHOLE = auto()  # The model gets jagged tensors.
    BY_COLUMN = auto()  # It gets positions too, since it numbers the columns, not the real tokens.
    ENCODER = auto()  # The decoder's input stays padded.
    BACKBONE = auto()  # The head runs padded, and the models inside it pack their own calls.
    LINEAR_LAYERS = auto()  # They alone skip the padding.

    @property
    def packs(self) -> bool:
        return self not in (Route.BACKBONE, Route.LINEAR_LAYERS)


class Plan(NamedTuple):
    """For one kind of call: the routes not yet ruled out, and why an earlier one is."""

    routes: list[Route]
    cause: str
    other_layers: set[int]  # see RealRows
    is_tried: bool = False
    has_late_cache: bool = False

    def without_first(self, error: Exception) -> "Plan":
        is_news = not self.cause or self.routes[0] is Route.WHOLE
        return Plan(self.routes[1:], described(error) if is_news else self.cause, set())


def _first_plan(call: PaddedCall) -> Plan:
    if call.may_differentiate_hidden_states:
        cause = "its hidden states may be asked for their gradients"
        return Plan([Route.LINEAR_LAYERS], cause, set())
    has_head = is_head(call.model, call.parameters)
    last = Route.BACKBONE if has_head else Route.LINEAR_LAYERS
    if call.needs_columns:
        return Plan([last], "" if has_head else "it counts the columns of its input", set())
    stream = call.streams.get("")
    is_open = "position_ids" in call.parameters and "position_ids" not in call.given
    by_column = [Route.BY_COLUMN] if is_open and stream and any(stream.starts) else []
    encoder = [Route.ENCODER] if stream and "decoder_" in call.streams and not has_head else []
    return Plan([*by_column, Route.WHOLE, *encoder, last], "", set())


class Router:
    def __init__(self, forward: "_Forward", call: PaddedCall, unset: Given) -> None:
        """`unset` has the arguments that are None."""
        self.forward, self.call, self.unset = forward, call, unset
        self.outputs: list[Any] = []  # has the call's, if it has run as part of a trial

    def as_before(self, given: Given) -> Any:
        return self.forward.as_before(given, self.unset)

    def packing(self, plan: Plan) -> Packing:
        route = plan.routes[0]
        prefixes = [""] if route is Route.ENCODER else list(self.call.streams)
        return Packing(self.call, prefixes, route is Route.BY_COLUMN)

    def finish(self, packing: Packing, plan: Plan, output: Any) -> Any:
        def late(like: Cache) -> Cache:
            then = self.forward.of(snapshot_of(self.call.model))
            return late_cache(like, self.call, lambda given: then.as_before(given, self.unset))

        return packing.padded(output, late if plan.has_late_cache else None)

    def _on_route(self, plan: Plan) -> tuple[Any, list[Tensor]]:
        """The output, and the masks of the positions at which it is as before."""
        call, masks = self.call, [stream.mask for stream in self.call.streams.values()]
        if plan.routes[0].packs:
            packing = self.packing(plan)
            with Setting(is_padded=True):
                output = self.forward.jagged(packing.given, self.unset)
            return self.finish(packing, plan, output), [stream.mask for stream in packing.streams]
        if "" in call.streams and call.kept_columns is not None:
            masks.append(call.streams[""].mask[:, call.kept_columns])
        is_linear = plan.routes[0] is Route.LINEAR_LAYERS
        with RealRows(call, plan.other_layers) if is_linear else contextlib.nullcontext():
            return self.forward.own(**self.unset, **call.given), masks

    def _on_twin(self, twin: Any, rows: list[int]) -> "Router":
        return Router(self.forward.of(twin), self.call.rows(rows, twin), self.unset)

    def _trial_on(self, rows: list[int]) -> Trial:
        def padded(twin: Any) -> Any:
            sample = self._on_twin(twin, rows)
            return sample.as_before(sample.call.given)

        return Trial(self.call.model, padded)

    def run_in(self, trial: Trial, plan: Plan) -> None:
        """This router is the twin's."""
        masks: list[Tensor] = []

        def packed(_: Any) -> Any:
            output, masks[:] = self._on_route(plan)
            return output

        self.compare(trial, plan, trial.run(packed), masks)

    def compare(self, trial: Trial, plan: Plan, got: Leaves, masks: list[Tensor]) -> None:
        def compared(path: str, x: Tensor) -> Tensor:
            if in_cache(path):  # No later call reads it at a masked position.
                return at_marked(x, [*masks, *(~masked for masked in self.call.masked.values())])
            # Code that runs padded does not keep the padding from winning among scores.
            return x if x.dim() == 2 and not plan.routes[0].packs else at_marked(x, masks)

        trial.expect_same(got, compared)

    def _passes_by_itself(self, trial: Trial, rows: list[int], plan: Plan) -> bool:
        """The call can be the trial's packed run, if nobody could tell that a miss was dropped."""
        call = self.call
        has_loss = any(isinstance(x, Tensor) and x.dim() == 0 for x in trial.want.values())
        if (
            not (plan.routes[0].packs and trial.is_telling)
            or (has_loss or trial.chance.would_draw or call.caches or shows_its_calls(call.model))
            or any(map(torch.is_autocast_enabled, trial.devices))
        ):
            return False

        def sampled(x: Tensor) -> Tensor:
            return torch.unflatten(x.detach(), 0, (call.batch, -1))[rows].flatten(0, 1)

        try:
            output, masks = self._on_route(plan)
            got = tree_map_only(Tensor, sampled, dict(leaves(output)))
            self._on_twin(trial.twin, rows).compare(trial, plan, got, [*map(sampled, masks)])
        except FINAL:
            raise
        except Exception:  # The twin shows whether the model is the cause.
            return False
        self.outputs.append(output)
        return True

    def _tried(self, plan: Plan, may_run: bool = False) -> Plan:
        """The plan from its first route that passes the trial."""
        if plan.is_tried or not plan.routes:
            return plan
        rows, every, trial = self.call.sample(), list(range(self.call.batch)), None
        # An argument may have no row for each sequence, as a list of images has not.
        with contextlib.suppress(Exception):
            trial = self._trial_on(rows)
        if may_run and trial and self._passes_by_itself(trial, rows, plan):
            return plan._replace(is_tried=True)
        while plan.routes:
            try:
                if trial is None or (rows != every and not trial.is_telling):
                    rows, trial = every, self._trial_on(every)
                self._on_twin(trial.twin, rows).run_in(trial, plan)
                return plan._replace(is_tried=trial.is_telling)
            except FINAL:
                raise
            except Exception as error:
                may_wait = plan.routes[0].packs and not self.call.caches
                if isinstance(error, CacheDiffers) and may_wait:
                    return plan._replace(is_tried=True, has_late_cache=True)
                plan = plan.without_first(error)
        return plan

    def plan(self, may_run: bool = False) -> tuple[Hashable, Plan]:
        key = self.call.key()
        known = self.forward.learned.routes.get(key)
        return key, self._tried(known or _first_plan(self.call), may_run)

    def run(self) -> Any:
        key, plan = self.plan(may_run=True)
        while plan.routes:
            try:
                output = self.outputs.pop() if self.outputs else self._on_route(plan)[0]
                break
            except FINAL:
                raise
            except Exception as error:
                if self.call.caches and not plan.routes[0].packs:  # It may have filled them.
                    raise
                plan = self._tried(plan.without_first(error))
        else:
            output = self.as_before(self.call.given)
        # Only now is it certain that the failures were ours, and not the caller's.
        self.forward.learned.routes[key] = plan
        if not plan.routes:
            self.forward.warn("runs padded", plan.cause)
        elif plan.routes[0] is Route.LINEAR_LAYERS:
            self.forward.warn("skips the padding only in its linear layers", plan.cause)
        return output
