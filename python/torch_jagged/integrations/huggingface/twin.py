"""A copy of a model on which a trial can run, unseen by the model's users.

It shares the weights. What it does to attributes, buffers and random numbers goes no further.

Private parts of torch, and why no supported way exists:
- A module's tables of hooks and buffers, and its compiled forms: `copy.deepcopy` would also copy
  the weights, and whatever a hook leads to.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..._freeze import thaw
from ..._scope.modules import modules_in
from .linear_layers import after
from .methods import Method

_MOST_ELEMENTS = 2**20  # of a buffer that is copied. A larger one is taken for a weight.


def _is_kept(hook: Any) -> bool:
    """transformers collects hidden states with hooks."""
    return hook is after or getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def _call(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def twin_of(model: nn.Module) -> Any:
    """It has none of the user's forward hooks, and multiplies in the weights' own type."""
    modules = modules_in(model)
    twins = {id(module): object.__new__(type(module)) for module in modules}

    def moved(value: Any) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict):
            return kind((key, moved(item)) for key, item in value.items()) if value else kind()
        if kind in (list, set):
            return kind(map(moved, value))
        if kind is MethodType:
            return MethodType(value.__func__, moved(value.__self__))
        if kind is functools.partial:
            return kind(moved(value.func), *map(moved, value.args), **value.keywords)
        if isinstance(value, Method) and id(value.model) in twins:
            method = value.for_model(twins[id(value.model)])
            method.previous = moved(value.previous)
            return method
        if isinstance(value, nn.Module):
            return twins.get(id(vars(value).get("_modules", {}).get("_orig_mod", value)), value)
        return value

    for module in modules:
        twin = twins[id(module)]
        fields = vars(twin)
        fields.update(moved(dict(vars(module))), _compiled_call_impl=None)
        hooks = fields["_forward_hooks"].items()
        fields["_forward_hooks"] = OrderedDict((k, h) for k, h in hooks if _is_kept(h))
        for name, x in fields["_buffers"].items():
            if type(x) is Tensor and x.numel() <= _MOST_ELEMENTS:
                fields["_buffers"][name] = x.detach().clone()
        if "_gradient_checkpointing_func" in fields:
            fields["_gradient_checkpointing_func"] = _call
        thaw(twin)
    return twins[id(model)]


@functools.cache
def _is_random(name: str) -> bool:
    packet = getattr(torch.ops.aten, name, None) if name[:2] != "__" else None
    overloads = getattr(packet, "overloads", list)()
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

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _RATES:
            place, rate = _RATES[name]
            if place < len(args):
                return func(*args[:place], 0.0, *args[place + 1 :], **kwargs)
            return func(*args, **kwargs | {rate: 0.0})
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if not _is_random(name):
            return func(*args, **kwargs)
        number = _NOISE.get(name.removesuffix("_").removesuffix("_like"))
        if number is None:
            raise NotImplementedError(f"it draws random numbers with {name}")
        if name.endswith("_"):
            return args[0].fill_(number)
        kwargs.pop("generator", None)
        if isinstance(args[0], Tensor):
            return torch.full_like(args[0], number, dtype=kwargs.get("dtype"))
        return torch.empty(*args, **kwargs).fill_(number)
