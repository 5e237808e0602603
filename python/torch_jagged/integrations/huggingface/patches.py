"""The changes to other libraries that adapted models need, in one table.

They are in place while some model is adapted, and pass all other calls on unchanged. None of these
places has a hook that serves one thread's call alone.
"""

import functools
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ... import _C
from ..._patches import release_sizes
from ..._patches.late_import import AfterImport
from . import attention, experts, masks, trainer

_MISSING: Any = object()


def _or_in_scope(is_compiling: Callable[[], bool]) -> Callable[[], bool]:
    return lambda: is_compiling() or (not torch.compiler.is_compiling() and _C.is_in_scope())


# For each module: a class in it or None, the attribute, and what makes its replacement.
_TABLE: dict[str, tuple[str | None, str, Callable[..., Any]]] = {
    "transformers.masking_utils": ("AttentionMaskInterface", "__getitem__", masks.lookup),
    "transformers.modeling_utils": ("AttentionInterface", "get_interface", attention.lookup),
    "transformers.integrations.moe": ("ExpertsInterface", "get_interface", experts.lookup),
    # By this test, a method that is cached by shape skips its cache. A ragged size has no hash.
    "transformers.pytorch_utils": (None, "is_torchdynamo_compiling", _or_in_scope),
    "accelerate.accelerator": ("Accelerator", "pad_across_processes", trainer.padded_to_gather),
    "transformers.trainer_seq2seq": (
        "Seq2SeqTrainer",
        "prediction_step",
        trainer.padded_to_generate,
    ),
}
_applied: dict[str, tuple[Any, Any, Any]] = {}  # the owner, what it had itself, and the replacement
_users: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _apply(module: str) -> None:
    path, name, make = _TABLE[module]
    owner = operator.attrgetter(path)(sys.modules[module]) if path else sys.modules[module]
    original = getattr(owner, name)
    entry = owner, vars(owner).get(name, _MISSING), functools.wraps(original)(make(original))
    if _applied.setdefault(module, entry) is entry:
        setattr(owner, name, entry[2])


_imports = {module: AfterImport(module, functools.partial(_apply, module)) for module in _TABLE}


def apply_for(user: Any) -> None:
    _users.add(user)
    for module in _TABLE.keys() - _applied.keys():
        if module in sys.modules:
            _apply(module)
        else:
            _imports[module].start()


def release(user: Any) -> None:
    _users.discard(user)


def remove_if_unused() -> None:
    if _users:
        return
    for hook in _imports.values():
        hook.stop()
    for module, (owner, own, ours) in list(_applied.items()):
        name = _TABLE[module][1]
        if vars(owner).get(name) is ours:  # Otherwise someone has built on it.
            delattr(owner, name) if own is _MISSING else setattr(owner, name, own)
            del _applied[module]
    release_sizes()
