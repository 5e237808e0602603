"""Moves an activation, and its gradient, into the products of layers that are not frozen.

The graph holds both the forward and the backward pass. The forward product also gives the
activation's slopes, and the backward product of the next layer multiplies by them.
"""

from typing import Any

import torch
from torch import fx

from ..graphs import Memory, calls, emit, nodes_of, replace, result_of
from .activations import activation_of, trained_activation_of


def _fused(before: fx.Node, product: fx.Node, *options: Any) -> fx.Node:
    return emit(before, torch.ops.jagged._fused_linear.default, *product.args, *options)


def _may_move(memory: Memory, *nodes: fx.Node) -> bool:
    """A checkpoint has marked the nodes that it runs again."""
    return memory.is_steady(*nodes) and not any("recompute" in node.meta for node in nodes)


def fuse_activations(graph: fx.Graph) -> None:
    memory = Memory(graph)
    for product in nodes_of(graph, "jagged::_linear"):
        if (found := activation_of(product)) and _may_move(memory, product, *found[1]):
            replace(found[1][-1], result_of(_fused(product, product, found[0], None, False), 0))
        elif (trained := trained_activation_of(product)) and _may_move(memory, *trained.nodes):
            name, result, given, gradient, _ = trained
            forward = _fused(product, product, name, None, True)
            slopes = result_of(forward, 1)
            if calls(given, "jagged::_linear") and len(given.users) == 1:
                backward = result_of(_fused(gradient, given, "none", slopes, False), 0)
            else:
                backward = emit(gradient, torch.ops.aten.mul.Tensor, given, slopes)
            replace(gradient, backward)
            replace(result, result_of(forward, 0))
