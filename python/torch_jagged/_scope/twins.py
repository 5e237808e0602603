"""A copy of a model that shares its weights. A call of it changes nothing on the model.

Private parts of torch, and why no supported way exists:
- A module's tables of hooks and buffers, and its compiled forms: `copy.deepcopy` would also copy
  the weights, and whatever a hook leads to.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType
from typing import Any

from torch import Tensor, nn

from .modules import modules_in

_MOST_ELEMENTS = 2**20  # of a buffer that is copied. A larger one is taken for a weight.

Move = Callable[[Any], Any]


def twins_of(
    model: nn.Module, keeps_hook: Callable[[Any], bool], move_other: Callable[[Any, Move], Any]
) -> list[Any]:
    """A twin for each module, the model's first.

    `move_other` gets an attribute of an unknown class, and the function that gives the twins' form
    of any value.
    """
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
        if isinstance(value, nn.Module):
            return twins.get(id(value._modules.get("_orig_mod", value)), value)
        return move_other(value, moved)

    for module in modules:
        fields = vars(twins[id(module)])
        fields.update(moved(dict(vars(module))), _compiled_call_impl=None)
        hooks = fields["_forward_hooks"].items()
        fields["_forward_hooks"] = OrderedDict((k, h) for k, h in hooks if keeps_hook(h))
        for name, x in fields["_buffers"].items():
            if type(x) is Tensor and x.numel() <= _MOST_ELEMENTS:
                fields["_buffers"][name] = x.detach().clone()
    return list(twins.values())
