"""A copy of a model on which a trial can run, unseen by the model's users.

It shares the weights. What it does to attributes, buffers and random numbers goes no further.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._freeze import thaw
from ..._freeze.layers import StandsForForward
from ..._freeze.plans import Plans
from ..._scope.modules import forward_hooks_of, modules_in
from ..._scope.twins import Move, twins_of
from .linear_layers import after
from .methods import Method


def _is_kept(hook: Any) -> bool:
    """transformers collects hidden states with hooks."""
    return hook is after or getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def shows_its_calls(model: nn.Module) -> bool:
    """Whether a call may leave traces, in a forward hook or in what training updates."""
    return any(m.training or not all(map(_is_kept, forward_hooks_of(m))) for m in modules_in(model))


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _moved_method(value: Any, moved: Move) -> Any:
    return value.for_twin(moved) if isinstance(value, Method | StandsForForward | Plans) else value


def snapshot_of(model: nn.Module) -> Any:
    """It keeps the attributes and the hooks that the model has now."""
    return twins_of(model, lambda _: True, _moved_method)[0]


def _is_blank(name: str, x: Any) -> bool:
    is_plain = type(x) is nn.Parameter and x.is_floating_point() and not x.is_meta
    is_weight = is_plain and x.layout is torch.strided and x.numel() > 0 and "bias" not in name
    return is_weight and not x[(-1,) * x.dim()] and not x.any()


def twin_of(model: nn.Module) -> Any:
    """It has none of the user's forward hooks, and multiplies in the weights' own type.

    A weight of zeros, such as a new gate or head, gets other numbers. It would hide what a later
    step of training shows.
    """
    blank = {id(x) for name, x in model.named_parameters() if _is_blank(name, x)}

    def moved_other(value: Any, moved: Move) -> Any:
        if id(value) not in blank:
            return _moved_method(value, moved)
        numbers = torch.arange(value.numel(), device=value.device).add(1).sin().div(10)
        return nn.Parameter(numbers.view(value.shape).to(value.dtype))

    twins = twins_of(model, _is_kept, moved_other)
    for twin in twins:
        if "_gradient_checkpointing_func" in vars(twin):
            vars(twin)["_gradient_checkpointing_func"] = _call
        thaw(twin)
    return twins[0]


@functools.cache
def _is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name[:2] != "__" else None
    overloads: list[str] = getattr(packet, "overloads", list)()
    return name == "gumbel_softmax" or any(
        torch.Tag.nondeterministic_seeded in getattr(packet, own).tags for own in overloads
    )


# Where the rate of dropout stands among a function's arguments, and its name.
_RATES = {
    "scaled_dot_product_attention": (4, "dropout_p"),
    "multi_head_attention_forward": (10, "dropout_p"),
    "attention": (99, "dropout_p"),
    "lstm": (5, "dropout"),
    "gru": (5, "dropout"),
}
# A number that each kind of noise may take. With these, no layer or path is dropped.
_NOISE = {"rand": 0.999, "uniform": 1.0, "randn": 0.0, "normal": 0.0, "bernoulli": 1.0}


class WithoutChance(TorchFunctionMode):
    """On this thread, a model in training drops nothing and draws no random number."""

    would_draw = False

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RATES:
            place, rate = _RATES[name]
            self.would_draw |= bool(args[place] if place < len(args) else kwargs.get(rate))
            if place < len(args):
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **kwargs | {rate: 0.0})
        if "dropout" in name:
            self.would_draw |= kwargs.get("training") is not False
            return args[0] if args else kwargs["input"]
        if not _is_random(name):
            return func(*args, **kwargs)
        self.would_draw = True
        number = _NOISE.get(name.removesuffix("_").removesuffix("_like"))
        if number is None:
            raise NotImplementedError(f"it draws random numbers with {name}")
        if name.endswith("_"):
            return args[0].fill_(number)
        kwargs.pop("generator", None)
        if isinstance(args[0], Tensor):
            return torch.full_like(args[0], number, dtype=kwargs.get("dtype"))
        return torch.empty(*args, **kwargs).fill_(number)
