"""What `torch.compile` needs beyond the tensor's own class."""

from typing import Any

from .._patches import higher_order
from .._tensor import tracing


def _prepare(output: Any) -> None:
    from . import lowering  # it imports Dynamo, which takes seconds

    higher_order.let_jagged_in()
    lowering.lower_when_complete(output)


tracing.prepare_graph = _prepare
