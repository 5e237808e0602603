"""An adapted model's `forward`. A call is jagged, padded, a packed row, or none of our business."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from ... import _C
from ..._freeze.plans import plans_of
from ..._patches import catch_sizes
from ..._scope.call import FINAL
from ..._scope.modules import is_transformed
from ..._tensor.internals import tree_flatten
from ..._tensor.tensor import JaggedTensor
from ..._tensor.tracing import is_traced, needs_one_graph
from . import packed_rows
from .backbone import run_backbone
from .caches import map_caches
from .context import Setting, current
from .conventions import MASK, TOKENS, Given, asks_for_loss, first_of, is_head
from .methods import Method
from .padded import PIXEL_MASK, PaddedCall
from .routes import Route, Router

_eager: Any = torch.compiler.disable
_MASKS = (*(prefix + MASK for prefix in TOKENS), PIXEL_MASK)


def is_sharded(model: nn.Module) -> bool:
    """If so, every rank must run the model equally often, which rules out a trial."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        has_ranks
        and torch.distributed.get_world_size() > 1
        and (is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules())))
    )


# Dynamo then runs it while it traces.
@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _catch_sizes() -> None:
    catch_sizes()


def _has_jagged(given: Given) -> bool:
    return any(
        isinstance(x, JaggedTensor)
        for name, value in given.items()
        for x in (tree_flatten(value)[0] if name == "encoder_outputs" else [value])
    )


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
            return (self.jagged if is_compiling else self._jagged_eagerly)(given, unset)
        if current.is_in_head:
            return self.own(*args, **kwargs)
        if needs_one_graph():
            packed_rows.refuse_in_graph(self.model, self.parameters, given)
            return self.own(*args, **kwargs)
        if packed_rows.may_be_packed(given) and (offsets := self._samples(given)) is not None:
            return self._packed_row(given, unset, offsets)
        masks = [given[name] for name in _MASKS if name in given]
        if given and (plans := plans_of(self.model)) and all(map(_is_full, masks)):
            own = functools.partial(self.unpadded, given, unset, bool(masks))
            return plans.run(self.model, _unpadded, (given, unset), own)
        if not masks:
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

    def jagged(self, given: Given, unset: Given) -> Any:
        _catch_sizes()
        if not current.is_padded and not current.is_in_head:
            _check_jagged(given)
        if plans := plans_of(self.model):
            setting: Given = {"is_padded": current.is_padded, "is_in_head": current.is_in_head}
            setting["full_masks"] = _full(given)
            own = functools.partial(self.by_own_code, given, unset)
            return plans.run(self.model, _jagged, (given, unset, setting), own)
        return self.by_own_code(given, unset)

    def by_own_code(self, given: Given, unset: Given) -> Any:
        unset = {name: None for name in unset if name not in given}

        def own(**arguments: Any) -> Any:
            return self.own(**unset | arguments)

        in_scope = functools.partial(
            run_backbone, self.model, own, self.parameters, given, self.learned.refusals
        )
        # Where a loss is computed beside the layers, the scope would give one for each sequence.
        if not is_head(self.model, self.parameters) and not asks_for_loss(self.parameters, given):
            return in_scope()
        if is_traced() or current.is_padded or asks_for_loss(self.parameters, given):
            return self._as_head(own, given)
        return self._as_head_if_it_can(own, given, in_scope)

    _jagged_eagerly = _eager(jagged)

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
        return packed_rows.samples_in(self.model, self.parameters, given)

    def _packed_row(self, given: Given, unset: Given, offsets: Tensor) -> Any:
        # A head gets the row as it is, which has no padding, and so gives the row's loss.
        if is_head(self.model, self.parameters):
            with Setting(row_offsets=offsets):
                return self.own(**unset, **given)
        samples = _eager(packed_rows.as_jagged)(given, offsets)
        if samples.get("use_cache"):  # which a head may pass on from its config
            del samples["use_cache"]
        run = self.jagged if torch.compiler.is_compiling() else self._jagged_eagerly
        return _eager(packed_rows.as_row)(run(samples, unset), offsets)

    # Padded calls

    def as_before(self, given: Given, unset: Given) -> Any:
        with Setting(is_inside=True):
            return self.own(**unset, **given)

    def unpadded(self, given: Given, unset: Given, has_masks: bool) -> Any:
        return self.as_before(given, unset) if has_masks else self.own(**unset, **given)

    def _router(self, given: Given, unset: Given) -> Router | None:
        """None if the call has no padding to skip, or must keep it."""
        if is_transformed():
            cause: str | None = "it runs under torch.func or torch.jit.trace"
        elif torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            cause = "a CUDA graph is being captured"
        elif not (call := PaddedCall(self.model, self.parameters, given)).masked:
            cause = f"its {MASK} covers pairs of tokens" if call.has_pair_mask else None
        elif call.has_padding and not call.streams:  # There is nothing to skip.
            cause = None
        elif is_sharded(self.model):
            cause = "its weights are sharded over several ranks"
        elif not (cause := call.obstacle()):
            return Router(self, call, unset)
        if cause:
            self.warn("runs padded", cause)
        return None

    @_eager  # type: ignore[untyped-decorator]
    def _padded(self, given: Given, unset: Given) -> Any:
        router = self._router(given, unset)
        return self.as_before(given, unset) if router is None else router.run()

    def _between_graphs(self, given: Given, unset: Given) -> Any:
        """The trial and the packing run eagerly, and the model's own code is compiled."""
        arguments, setting, finish = self._for_graphs(given, unset)
        if setting is None:
            return finish()
        with setting:
            output = self.jagged(arguments, unset) if finish else self.own(**unset, **arguments)
        return finish(output) if finish else output

    @_eager  # type: ignore[untyped-decorator]
    def _for_graphs(self, given: Given, unset: Given) -> tuple[Given, Setting | None, Any]:
        """The arguments, their setting, and what pads the output. Or else only the eager call."""
        router = self._router(given, unset)
        if router is None:
            return given, Setting(is_inside=True), None
        key, plan = router.plan()
        if not plan.routes or plan.routes[0] is Route.LINEAR_LAYERS:
            if key not in self.learned.routes:
                return given, None, _eager(router.run)
            self.warn("runs padded", plan.cause)
            return given, Setting(is_inside=True), None
        self.learned.routes[key] = plan
        if plan.routes[0] is Route.BACKBONE:
            return given, Setting(), None
        packing = router.packing(plan)
        finish = _eager(functools.partial(router.finish, packing, plan))
        return packing.given, Setting(is_padded=True, full_masks=_full(packing.given)), finish


def _full(given: Given) -> tuple[Tensor, ...]:
    """The jagged masks that hold only ones, which a graph could not find out."""
    masks = (given[name] for name in _MASKS if name in given)
    return tuple(x for x in masks if isinstance(x, JaggedTensor) and x.eq(1).all())


def _jagged(model: Any, given: Given, unset: Given, setting: Given) -> Any:
    with Setting(**setting):
        return _Forward.of(model).by_own_code(given, unset)


def _is_full(mask: Any) -> bool:
    return type(mask) is Tensor and mask.dim() == 2 and _C.holds_only_ones(mask)


def _unpadded(model: Any, given: Given, unset: Given) -> Any:
    """A plan knows that these masks are full, and so needs none for its attention."""
    masks = {name: torch.ones_like(given[name]) for name in _MASKS if name in given}
    with Setting(is_in_backbone=True):
        return _Forward.of(model).unpadded(given | masks, unset, bool(masks))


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
