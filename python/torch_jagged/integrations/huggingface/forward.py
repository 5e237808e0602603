"""An adapted model's `forward`: it sorts each call into jagged, padded, or none of our business."""

import contextlib
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from transformers.integrations.fsdp import is_fsdp_managed_module

from ... import _C
from ..._patches import catch_sizes
from ..._scope.modules import is_transformed, modules_in
from ..._tensor.tensor import JaggedTensor
from ..._tensor.tracing import needs_one_graph
from .call import MASK, TOKENS, JaggedCall, PaddedCall, tokens_of
from .context import Inside, current
from .growing import GrowingCache
from .methods import Method
from .tasks import AsItIs, JaggedTask, PaddedTask, SingleTask
from .ways import Backbone, Whole

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_eager: Any = torch.compiler.disable


def is_sharded(model: nn.Module) -> bool:
    """If so, every rank must run the model equally often, which rules out a check."""
    has_ranks = torch.distributed.is_available() and torch.distributed.is_initialized()
    return (
        has_ranks
        and torch.distributed.get_world_size() > 1
        and (is_deepspeed_zero3_enabled() or any(map(is_fsdp_managed_module, model.modules())))
    )


def _is_in_scope() -> bool:
    """There the model sees one sequence, and so has no padding to skip."""
    return not torch.compiler.is_compiling() and _C.is_in_scope()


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
        if current.is_inside or not self.is_on or _is_in_scope():
            return self.own(*args, **kwargs)
        if needs_one_graph():
            return self._in_one_graph(args, kwargs)
        if torch.compiler.is_compiling():
            return self._between_graphs(args, kwargs)
        return self._run(args, kwargs)

    def _by_name(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """The model's own code, bound to the arguments that are None, and the others by name.

        There are no others if a positional argument has no name.
        """
        given = dict(zip(self.parameters, args, strict=False)) if args else {}
        if len(given) < len(args) or any(name in kwargs or name == "args" for name in given):
            return self.own, {}
        given |= kwargs
        unset = {name: None for name, value in given.items() if value is None}
        rest = {name: value for name, value in given.items() if value is not None}
        return functools.partial(self.own, **unset) if unset else self.own, rest

    def _jagged_call(self, own: Any, given: dict[str, Any]) -> JaggedCall:
        for name, value in given.items():
            if isinstance(value, Cache) or (name == "use_cache" and value):
                raise NotImplementedError(
                    f"adapt: {name} cannot be used with jagged input. "
                    "Call generate, or pad the input"
                )
        for prefix in TOKENS:
            mask = given.get(prefix + MASK)
            if isinstance(tokens_of(given, prefix), JaggedTensor) and type(mask) is Tensor:
                raise NotImplementedError(
                    f"adapt: jagged tokens need a jagged {prefix}{MASK} or none, "
                    f"but got a dense one of shape {tuple(mask.shape)}"
                )
        return JaggedCall(self.model, own, self.parameters, given)

    def _task(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A string says why the call stays padded. It is empty if there is no padding to skip."""
        own, given = self._by_name(args, kwargs)
        if any(isinstance(value, JaggedTensor) for value in given.values()):
            catch_sizes()
            return JaggedTask(self._jagged_call(own, given))
        if not any(prefix + MASK in given for prefix in TOKENS):
            return ""
        if is_transformed():
            return "it runs under torch.func or torch.jit.trace"
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return "a CUDA graph is being captured"
        call = PaddedCall(self.model, own, self.parameters, given)
        if not call.streams:
            has_pairs = getattr(given.get(MASK), "ndim", 0) > 2 and not call.caches
            is_flat = has_pairs and given[MASK].shape == getattr(tokens_of(given, ""), "shape", ())
            return f"its {MASK} covers pairs of tokens" if has_pairs and not is_flat else ""
        if is_sharded(self.model):
            return "its weights are sharded over several ranks"
        if any(isinstance(m, _BATCH_NORMS) and m.training for m in modules_in(self.model)):
            return "batch norm counts the padding"
        catch_sizes()
        return call.obstacle() or PaddedTask(call)

    @_eager  # type: ignore[untyped-decorator]
    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for value in kwargs.values():
            if isinstance(value, GrowingCache):
                return value.step(self.own, self.parameters, kwargs)
        task = self._task(args, kwargs)
        if isinstance(task, str):
            self._warn(task)
            with Inside():
                return self.own(*args, **kwargs)
        if is_sharded(self.model):
            return Whole(fuses=True).run(task.call)
        if isinstance(task, JaggedTask) and task.call.batch == 1 and task.call.sample():
            task = SingleTask(task.call)
        return self.ladder.run(task)

    def _warn(self, cause: str) -> None:
        if cause:
            self.ladder.warn(type(self.model).__name__, AsItIs.shortfall, cause)

    def _in_one_graph(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A graph can neither read a mask nor run a check."""
        own, given = self._by_name(args, kwargs)
        if any(isinstance(value, JaggedTensor) for value in given.values()):
            return Whole(fuses=True).run(self._jagged_call(own, given))
        return self.own(*args, **kwargs)

    @functools.partial(_eager, recursive=False)
    def _between_graphs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The choice and the packing run eagerly, and the model's own code is compiled."""
        plan = self._plan(args, kwargs)
        if plan is None:
            return self._run(args, kwargs)
        args, kwargs, inside, finish = plan
        with inside:
            output = self.own(*args, **kwargs)
        return finish(output)

    @_eager  # type: ignore[untyped-decorator]
    def _plan(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if any(isinstance(value, GrowingCache) for value in kwargs.values()):
            return None
        task = self._task(args, kwargs)
        if isinstance(task, str):
            self._warn(task)
            return args, kwargs, Inside(), lambda output: output
        way, is_disputed = (
            (Whole(True), False) if is_sharded(self.model) else self.ladder.choose(task)
        )
        if isinstance(way, Whole) and way.fuses and not is_disputed:
            given, inside = way.arguments(task.call)
            return (), given, inside, _eager(functools.partial(way.finish, task.call, given))
        if isinstance(task, JaggedTask):
            return None
        if isinstance(way, Backbone):
            return args, kwargs, contextlib.nullcontext(), lambda output: output
        self._warn("" if way.shortfall else "its packed form cannot be compiled")
        return args, kwargs, Inside(), lambda output: output
