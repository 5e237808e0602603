"""Rewrites of a graph of dense ops. Each keeps what it computes, but for rounding."""

from torch import Tensor, fx

from ..graphs import nodes_of
from . import products, rows, tables, tidying, training


def fuse_products(graph: fx.Graph) -> None:
    """For any graph with our linear layers."""
    tidying.drop_aliases(graph)
    training.fuse_activations(graph)
    products.fuse_activations(graph)
    products.fuse_gates(graph)
    products.fuse_residuals(graph)
    products.join_siblings(graph)


def prepare_for_inductor(graph: fx.Graph) -> None:
    """For a graph of the forward and the backward pass."""
    if any(nodes_of(graph, "jagged::_linear", "jagged::_packed_linear")):
        fuse_products(graph)
    tables.keep_table_gradients(graph)


def optimise(graph: fx.Graph) -> list[Tensor]:
    """For a recorded graph. It returns the constants whose elements the graph now assumes."""
    tidying.drop_unused(graph)
    tidying.drop_aliases(graph)
    tidying.undo_writes(graph)
    tidying.drop_aliases(graph)
    tidying.shorten_views(graph)
    tidying.merge_equal(graph)
    assumed = tidying.fold_constants(graph)
    rows.fuse_norms(graph)
    rows.fuse_rotations(graph)
    rows.use_own_attention(graph)
    fuse_products(graph)
    products.fuse_norms_before(graph)
    tidying.shorten_views(graph)
    tidying.merge_equal(graph)
    return assumed
