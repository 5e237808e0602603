"""What `batched`, `adapt` and `freeze` need to know of modules and of autograd.

Private parts of torch, and why no supported way exists:
- A module's `_parameters`, `_buffers` and `_modules`: the public calls neither list unset entries
  nor let two modules share the tables. `_apply` and `_load_from_state_dict` are how a parent moves
  and loads a child.
- `Tensor._version`: nothing public tells whether a tensor was written to.
- `_top_saved_tensors_default_hooks`, `_StopRecomputationError`: nothing else shows a checkpoint.
- `_forward_hooks`, `_forward_pre_hooks`: only a handle can remove a hook, and it does not follow
  the module through copies and pickles.
- `_replicate_for_data_parallel`: DataParallel offers no hook for its replicas.
- `_current_graph_task_id`, `_is_fwd_grad_enabled`, `_are_functorch_transforms_active`, the stacks
  of modes, the level of forward mode: none has a public test.
"""

from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import _StopRecomputationError as StopRecomputation

__all__ = [
    "AROUND_EVERY_FORWARD",
    "AROUND_FORWARD",
    "OTHER_HOOKS",
    "REPLICATE",
    "StandIn",
    "StopRecomputation",
    "hook_last",
    "is_intercepted",
    "is_transformed",
    "may_be_replayed",
    "may_run_again",
    "modules_in",
    "unhook",
    "version_of",
]


REPLICATE = "_replicate_for_data_parallel"
# What makes a call of a module more than its `forward`: its own attributes, and global tables.
AROUND_FORWARD = ("_forward_hooks", "_forward_pre_hooks", "_compiled_call_impl")
AROUND_EVERY_FORWARD = (
    nn.modules.module._global_forward_hooks,
    nn.modules.module._global_forward_pre_hooks,
)
# Its tables of hooks that no forward pass without gradients reads.
OTHER_HOOKS = frozenset(name for name in vars(nn.Module()) if "hooks" in name) - {*AROUND_FORWARD}


def modules_in(root: nn.Module) -> list[nn.Module]:
    """As `root.modules()`, in another order and several times as fast."""
    found, seen = [root], {id(root), id(None)}
    for module in found:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(cast("nn.Module", child))
    return found


def forward_hooks_of(module: nn.Module) -> Iterable[Any]:
    return module._forward_hooks.values()


def version_of(tensor: Tensor) -> int:
    return tensor._version


def may_be_replayed() -> bool:
    """Whether saved tensors go to hooks. A checkpoint's need the same tensors in a second run."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def may_run_again() -> bool:
    """Whether this could be either run of a checkpoint, of the reentrant kind too."""
    in_function = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
    return in_function or is_in_backward() or may_be_replayed()


def hook_last(module: Any, before: Callable[..., Any], after: Callable[..., Any]) -> None:
    """Adds the two hooks once. The user's hooks then get an output of their input's kind."""
    if before not in module._forward_pre_hooks.values():
        module.register_forward_hook(after)
        module.register_forward_pre_hook(before)
    hooks = module._forward_hooks
    hooks.move_to_end(next(key for key, hook in list(hooks.items()) if hook is after))


def unhook(module: nn.Module, *unwanted: Callable[..., Any]) -> None:
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in hooks.items() if hook in unwanted]:
            del hooks[key]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def is_transformed() -> bool:
    """Whether this runs under torch.func or torch.jit.trace."""
    return torch._C._are_functorch_transforms_active() or torch._C._is_tracing()


def is_intercepted() -> bool:
    """Whether a mode, autocast or a transform would see or change this thread's ops."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or torch._C._len_torch_function_stack() > 0
        or torch.is_autocast_enabled("cpu")
        or torch.autograd.forward_ad._current_level >= 0
        or is_transformed()
    )


class StandIn(nn.Module):
    """Has another module's parameters, buffers and attributes, under the same names."""

    def __init__(self, module: nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        shared = ("_parameters", "_buffers", "_modules", "_non_persistent_buffers_set", "training")
        vars(self).update({name: getattr(module, name) for name in shared})
        vars(self).update(_original=module, _call=call)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_original" not in vars(self):
            raise AttributeError(name)
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if (
            name != "training"
            and "_original" in vars(self)
            and not hasattr(type(self), name)
            and name not in vars(self)
        ):
            return setattr(self._original, name, value)
        super().__setattr__(name, value)

    def __getitem__(self, key: Any) -> Any:
        return self._original[key]

    def __repr__(self) -> str:
        return f"batched({self._original!r})"

    def train(self, mode: bool = True) -> "StandIn":
        self._original.train(mode)
        self.training = mode
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._original.state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> "StandIn":
        self._original._apply(*args, **kwargs)
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._original._load_from_state_dict(*args, **kwargs)
