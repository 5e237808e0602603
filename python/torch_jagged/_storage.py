"""The names that saved files hold; docs/storage.md gives their format."""

import sys

from ._scope import Batched
from ._scope.modules import StandIn
from ._tensor.pickling import rebuild

__all__ = ["Batched", "StandIn", "rebuild"]

# A whole `batched` model that release 0.3.0 pickled looks for its two classes in these modules.
for _name in ("_batched", "_compat", "_compat.modules"):
    sys.modules[f"{__package__}.{_name}"] = sys.modules[__name__]
