"""Gives the gradient of an embedding's table back to the kernel that eager code gets.

On the CPU, Inductor would add each element to the table atomically, which is much slower.
"""

import torch
from torch import fx

from ..graphs import arguments_of, calls, emit, nodes_of, replace, shape_of, value_of


def _are_zero_rows(node: fx.Node) -> bool:
    table = value_of(node)
    return bool(
        calls(node, "full")
        and node.args[1] == 0
        and table.dim() == 2
        and table.is_cpu
        and table.is_floating_point()
    )


def keep_table_gradients(graph: fx.Graph) -> None:
    for node in nodes_of(graph, "_unsafe_masked_index_put_accumulate"):
        table, mask, indices, grad = node.args
        match indices:
            case [fx.Node() as index] if (
                isinstance(table, fx.Node)
                and _are_zero_rows(table)
                and shape_of(mask) == (*shape_of(index), 1)
                and shape_of(grad) == (*shape_of(index), shape_of(table)[1])
            ):
                flags = emit(node, torch.ops.aten.squeeze.dim, mask, -1)
                rows = arguments_of(table)["size"][0]
                op = torch.ops.jagged._table_gradient.default
                replace(node, emit(node, op, grad, index, flags, rows))
