"""The names that saved files hold; docs/storage.md gives their format."""

import sys
from types import SimpleNamespace

from ._freeze import layers
from ._freeze.plans import PlannedForward as FusedForward
from ._scope import Batched
from ._scope.modules import StandIn
from ._tensor.pickling import rebuild

__all__ = ["Batched", "FusedForward", "Packed", "Siblings", "StandIn", "rebuild", "repack"]

# The rest serves the whole models that release 0.3.0 pickled, `batched` or frozen.
Packed = Siblings = SimpleNamespace  # which a frozen layer drops when it is loaded


def repack(*_: object) -> None:
    """A frozen layer's hook on `load_state_dict`, which has nothing left to do."""


vars(layers)["repack"] = repack
for _name in (
    *("_batched", "_compat", "_compat.modules"),
    *("_freeze.fusion", "_freeze.packed", "_freeze.siblings"),
):
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]
