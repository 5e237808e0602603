"""Runs a plan's passes on the graphs that Inductor compiles.

Private parts of torch, and why no supported way exists:
- `torch._inductor`: its settings for custom passes are documented, but have no public name.
"""

import contextlib
from pathlib import Path
from typing import Any

from torch import fx


def with_passes() -> contextlib.AbstractContextManager[Any]:
    from torch._inductor import config  # These three are slow to import.
    from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

    from . import passes

    class OwnPasses(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            passes.prepare_for_inductor(graph)

        def uuid(self) -> Any:
            return get_hash_for_files(tuple(map(str, Path(passes.__file__).parent.glob("*.py"))))

    if config.joint_custom_pre_pass is not None:  # the user's
        return contextlib.nullcontext()
    settings: Any = config
    patch: contextlib.AbstractContextManager[Any] = settings.patch(
        joint_custom_pre_pass=OwnPasses()
    )
    return patch
