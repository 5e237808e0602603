"""An adapted model's `forward`. A call is jagged, padded, a packed row, or none of our business."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from ... import _C
from ..._patches import catch_sizes
from ..._scope.call import FINAL, NeedsLoop
from ..._scope.modules import is_transformed
from ..._tensor.internals import tree_flatten
from ..._tensor.tensor import JaggedTensor
from ..._tensor.tracing import needs_one_graph
from ..._tensor.warnings import cause_of
from . import packed_rows
from .backbone import run_backbone
from .caches import map_caches
from .context import Setting, current
from .conventions import MASK, TOKENS, asks_for_loss, first_of, is_head
from .methods import Method
from .packing import Packing, Route, routes_for
from .padded import PIXEL_MASK, PaddedCall
from .trial import Differs, Trial, at_marked

_eager: Any = torch.compiler.disable
_MASKS = (*(prefix + MASK for prefix in TOKENS), PIXEL_MASK)

Given = dict[str, Any]  # the arguments that are not None, by name


def is_sharded(model: nn.Module) -> bool:
    """If so, every rank must run the model equally often, which rules out a trial."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        has_ranks
        and torch.distributed.get_world_size() > 1
        and (is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules())))
    )


def described(error: Exception) -> str:
    return str(error) if isinstance(error, Differs | NeedsLoop) else cause_of(error)


def _catch_sizes() -> None:
    catch_sizes()


# What torch.compiler.assume_constant_result sets. Dynamo then runs it while it traces.
_catch_sizes._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _has_jagged(given: Given) -> bool:
    return any(
        isinstance(x, JaggedTensor)
        for name, value in given.items()
        for x in (tree_flatten(value)[0] if name == "encoder_outputs" else [value])
    )


class _Plan(NamedTuple):
    """For one kind of padded call: the routes not yet ruled out, and why any earlier one is."""

    routes: list[Route]
    cause: str = ""
    is_tried: bool = False

    def without_first(self, error: Exception) -> "_Plan":
        is_news = not self.cause or self.routes[0] is Route.WHOLE
        return _Plan(self.routes[1:], described(error) if is_news else self.cause)


class _Forward(Method):
    name = "forward"
    _parameters: list[str] | None = None

    @property
    def parameters(self) -> list[str]:
        is_eager = not torch.compiler.is_compiling()  # A graph should not depend on the cache.
        if is_eager and self._parameters is not None:
            return self._parameters
        names = list(inspect.signature(self.previous or type(self.model).forward).parameters)
        names = names if self.previous else names[1:]
        if is_eager:
            self._parameters = names
        return names

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = torch.compiler.is_compiling()
        # In a scope the model sees one sequence, and so has no padding to skip.
        if current.is_inside or not self.is_on or (not is_compiling and _C.is_in_scope()):
            return self.own(*args, **kwargs)
        given, unset = self._by_name(args, kwargs)
        if _has_jagged(given):
            return (self._jagged if is_compiling else self._jagged_eagerly)(given, unset)
        if current.is_in_head or needs_one_graph():
            return self.own(*args, **kwargs)
        if packed_rows.may_be_packed(given) and (offsets := self._samples(given)) is not None:
            return self._packed_row(given, unset, offsets)
        if not any(name in given for name in _MASKS):
            return self.own(*args, **kwargs)
        return (self._between_graphs if is_compiling else self._padded)(given, unset)

    def _by_name(self, args: tuple[Any, ...], kwargs: Given) -> tuple[Given, Given]:
        """The arguments, and apart those that are None. Both are empty if one has no name."""
        given = dict(zip(self.parameters, args, strict=False)) if args else {}
        if len(given) < len(args) or any(name in kwargs or name == "args" for name in given):
            return {}, {}
        given |= kwargs
        unset = {name: None for name, value in given.items() if value is None}
        return {name: value for name, value in given.items() if value is not None}, unset

    # Jagged calls

    def _jagged(self, given: Given, unset: Given) -> Any:
        _catch_sizes()
        if not current.is_padded and not current.is_in_head:
            _check_jagged(given)
            if "use_cache" in self.parameters:
                given = given | {"use_cache": False}
        unset = {name: None for name in unset if name not in given}

        def own(**arguments: Any) -> Any:
            return self.own(**unset | arguments)

        in_scope = functools.partial(
            run_backbone, self.model, own, self.parameters, given, self.learned.refusals
        )
        # Where a loss is computed beside the layers, the scope would give one for each sequence.
        if not is_head(self.model, self.parameters) and not asks_for_loss(self.parameters, given):
            return in_scope()
        if (
            torch.compiler.is_compiling()
            or current.is_padded
            or asks_for_loss(self.parameters, given)
        ):
            return self._as_head(own, given)
        return self._as_head_if_it_can(own, given, in_scope)

    _jagged_eagerly = _eager(_jagged)

    def _as_head(self, own: Callable[..., Any], given: Given) -> Any:
        with Setting(is_in_head=True):
            output = own(**given)
        return output if current.is_padded else map_caches(None, output)

    def _as_head_if_it_can(
        self, own: Callable[..., Any], given: Given, in_scope: Callable[[], Any]
    ) -> Any:
        """With no loss to give, a head that refuses a jagged batch can go into the scope too."""
        key = "in scope", self.model.training
        if key not in self.learned.routes:
            try:
                return self._as_head(own, given)
            except FINAL:
                raise
            except Exception as error:
                if hasattr(error, "__notes__") or is_sharded(self.model):  # as from the scope
                    raise
        output = in_scope()
        self.learned.routes[key] = True
        return output

    # Packed rows

    @_eager  # type: ignore[untyped-decorator]
    def _samples(self, given: Given) -> Tensor | None:
        """A head gets the row as it is, which has no padding, and so gives the row's loss."""
        if (
            is_transformed()
            or is_head(self.model, self.parameters)
            or asks_for_loss(self.parameters, given)
        ):
            return None
        return packed_rows.offsets_in(self.model, self.parameters, given)

    def _packed_row(self, given: Given, unset: Given, offsets: Tensor) -> Any:
        samples = _eager(packed_rows.as_jagged)(given, offsets)
        samples.pop("use_cache", None)
        run = self._jagged if torch.compiler.is_compiling() else self._jagged_eagerly
        return _eager(packed_rows.as_row)(run(samples, unset), offsets)

    # Padded calls

    def _as_before(self, given: Given, unset: Given) -> Any:
        with Setting(is_inside=True):
            return self.own(**unset, **given)

    def _on_route(self, call: PaddedCall, unset: Given, route: Route) -> tuple[Any, list[Tensor]]:
        """The output, and the masks of the positions at which it is as before."""
        if route is Route.BACKBONE:
            masks = [stream.mask for stream in call.streams.values()]
            if "" in call.streams and call.kept_columns is not None:
                masks.append(call.streams[""].mask[:, call.kept_columns])
            return self.own(**unset, **call.given), masks
        packing = Packing(call, route)
        with Setting(is_padded=True):
            output = self._jagged(packing.given, unset)
        return packing.padded(output), [stream.mask for stream in packing.streams]

    def _padded_call(self, given: Given) -> PaddedCall | str:
        """A string says why the call stays padded. It is empty if there is no padding to skip."""
        if is_transformed():
            return "it runs under torch.func or torch.jit.trace"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured"
        call = PaddedCall(self.model, self.parameters, given)
        if not call.masked:
            mask, tokens = given.get(MASK), first_of(given, TOKENS[""])
            has_pairs = getattr(mask, "ndim", 0) > 2 and not call.caches
            is_flat = has_pairs and given[MASK].shape == getattr(tokens, "shape", ())
            return f"its {MASK} covers pairs of tokens" if has_pairs and not is_flat else ""
        if is_sharded(self.model):
            return "its weights are sharded over several ranks"
        return call.obstacle() or call

    def _tried(self, call: PaddedCall, unset: Given, plan: _Plan) -> _Plan:
        """The plan from the first route that gives what the padded call gives, on a few rows."""
        if plan.is_tried or not plan.routes:
            return plan

        def padded_on(rows: list[int]) -> Trial:
            return Trial(
                self.model,
                lambda twin: self.of(twin)._as_before(call.rows(rows, twin).given, unset),
            )

        rows, every, trial = call.sample(), list(range(call.batch)), None
        # An argument may have no row for each sequence, as a list of images has not.
        with contextlib.suppress(Exception):
            trial = padded_on(rows)
        while plan.routes:
            try:
                if trial is None or (rows != every and not trial.is_telling):
                    rows, trial = every, padded_on(every)
                self._compare(trial, call.rows(rows, trial.twin), unset, plan.routes[0])
                return plan._replace(is_tried=trial.is_telling)
            except FINAL:
                raise
            except Exception as error:
                plan = plan.without_first(error)
        return plan

    def _compare(self, trial: Trial, sample: PaddedCall, unset: Given, route: Route) -> None:
        masks: list[Tensor] = []

        def packed(twin: Any) -> Any:
            output, masks[:] = self.of(twin)._on_route(sample, unset, route)
            return output

        def compared(path: str, x: Tensor) -> Tensor:
            if ".cache." in path:  # No later call reads it at a masked position.
                return at_marked(x, [*masks, *(~masked for masked in sample.masked.values())])
            # A head that runs padded does not keep the padding from winning among scores.
            return x if route is Route.BACKBONE and x.dim() == 2 else at_marked(x, masks)

        trial.expect_same(trial.run(packed), compared)

    def _plan_for(self, call: PaddedCall, unset: Given) -> tuple[Any, _Plan]:
        key = call.key()
        plan = self.learned.routes.get(key)
        if plan is None:
            routes = routes_for(call, is_head(self.model, self.parameters))
            plan = _Plan(routes, "" if routes else "it counts the columns of its input")
        return key, self._tried(call, unset, plan)

    @_eager  # type: ignore[untyped-decorator]
    def _padded(self, given: Given, unset: Given) -> Any:
        call = self._padded_call(given)
        if isinstance(call, str):
            self._warn(call)
            return self._as_before(given, unset)
        key, plan = self._plan_for(call, unset)
        while plan.routes:
            try:
                output, _ = self._on_route(call, unset, plan.routes[0])
            except FINAL:
                raise
            except Exception as error:
                if plan.routes[0] is Route.BACKBONE:  # which has used the caller's own cache
                    raise
                plan = self._tried(call, unset, plan.without_first(error))
            else:
                self.learned.routes[key] = plan
                return output
        output = self._as_before(given, unset)
        # Only now is it certain that the failures were ours, and not the caller's.
        self.learned.routes[key] = plan
        self._warn(plan.cause)
        return output

    def _warn(self, cause: str) -> None:
        if cause:
            self.warn("runs padded", cause)

    def _between_graphs(self, given: Given, unset: Given) -> Any:
        """The trial and the packing run eagerly, and the model's own code is compiled."""
        way = self._way_to_compile(given, unset)
        if way is None:
            return self._padded(given, unset)
        if not isinstance(way, Packing):
            return self.own(**unset, **given) if way else self._as_before(given, unset)
        with Setting(is_padded=True):
            output = self._jagged(way.given, unset)
        return _eager(way.padded)(output)

    @_eager  # type: ignore[untyped-decorator]
    def _way_to_compile(self, given: Given, unset: Given) -> Packing | bool | None:
        """A bool says whether the models inside may pack. None leaves the call to eager code."""
        call = self._padded_call(given)
        if isinstance(call, str):
            self._warn(call)
            return False
        key, plan = self._plan_for(call, unset)
        if not plan.routes:
            return None if key not in self.learned.routes else False
        self.learned.routes[key] = plan
        return plan.routes[0] is Route.BACKBONE or Packing(call, plan.routes[0])


def _check_jagged(given: Given) -> None:
    for name, value in given.items():
        if isinstance(value, Cache) or (name == "use_cache" and value):
            raise NotImplementedError(
                f"adapt: {name} cannot be used with jagged input. Call generate, or pad the input"
            )
    for prefix, names in TOKENS.items():
        mask = given.get(prefix + MASK)
        if isinstance(first_of(given, names), JaggedTensor) and type(mask) is Tensor:
            raise NotImplementedError(
                f"adapt: jagged tokens need a jagged {prefix}{MASK} or none, "
                f"but got a dense one of shape {tuple(mask.shape)}"
            )
