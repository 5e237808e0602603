"""Passes that move work into the product of a frozen layer."""

import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor, fx

from ..graphs import (
    Memory,
    arguments_of,
    calls,
    emit,
    form_of,
    nodes_of,
    replace,
    result_of,
    value_of,
)
from .activations import activation_of

_PRODUCT = "jagged::_packed_linear"


def _emit_product(before: fx.Node, arguments: dict[str, Any]) -> fx.Node:
    return emit(before, torch.ops.jagged._packed_linear.default, *arguments.values())


def _product_of(result: Any) -> dict[str, Any] | None:
    """The arguments of the product that has only this result, and has not yet added a residual."""
    product: Any = result.args[0] if getattr(result, "target", None) is operator.getitem else None
    if not calls(product, _PRODUCT) or len(value_of(product)) != 1 or len(product.users) != 1:
        return None
    given = arguments_of(product)
    is_open = given["residual"] is None and not given["is_gated"] and given["norm_eps"] is None
    return given if is_open else None


def fuse_activations(graph: fx.Graph) -> None:
    memory = Memory(graph)
    for product in nodes_of(graph, _PRODUCT):
        result = next(iter(product.users), None)
        given = _product_of(result)
        if result and given and given["activation"] == "none" and (found := activation_of(result)):
            name, nodes = found
            if memory.is_steady(product, *nodes):
                fused = _emit_product(product, given | {"activation": name})
                replace(nodes[-1], result_of(fused, 0))


def fuse_gates(graph: fx.Graph) -> None:
    """activation(first(x)) * second(x)"""
    memory = Memory(graph)
    for node in nodes_of(graph, "mul"):
        factors: Any = node.args
        if len(set(node.all_input_nodes)) != 2 or not all(map(_product_of, factors)):
            continue
        first, second = sorted(
            (arguments_of(x.args[0]) for x in factors), key=lambda x: x["activation"] == "none"
        )
        if (
            all(first[name] == second[name] for name in ("x", "dtype"))
            and second["activation"] == "none"
            and form_of(factors[0]) == form_of(factors[1])
            and all(len(x.users) == 1 for x in factors)
            and memory.is_steady(node, *(x.args[0] for x in factors))
        ):
            both = {name: [*first[name], *second[name]] for name in ("weights", "biases")}
            replace(node, result_of(_emit_product(node, first | both | {"is_gated": True}), 0))


def fuse_residuals(graph: fx.Graph) -> None:
    memory = Memory(graph)
    for node in nodes_of(graph, "add"):
        if len(node.all_input_nodes) != 2 or arguments_of(node).get("alpha") != 1:
            continue
        terms: Any = node.args[:2]
        if not all(isinstance(value_of(x), Tensor) and form_of(x) == form_of(node) for x in terms):
            continue
        for result, residual in (terms, terms[::-1]):
            given = _product_of(result)
            if given and len(result.users) == 1 and memory.is_steady(node, result.args[0]):
                replace(node, result_of(_emit_product(node, given | {"residual": residual}), 0))
                break


def _move_before(node: fx.Node, place: fx.Node) -> bool:
    """Moves a weight, or a view of one, up the graph."""
    if node < place:
        return True
    is_movable = node.op == "get_attr" or calls(node, "t", "permute", "slice", "split", "chunk")
    if not is_movable and node.target is not operator.getitem:
        return False
    if not all(_move_before(source, place) for source in node.all_input_nodes):
        return False
    place.prepend(node)
    return True


def join_siblings(graph: fx.Graph) -> None:
    """Layers that share an input, such as query, key and value, convert and read it once."""
    memory, families = Memory(graph), dict[Hashable, list[fx.Node]]()
    for product in nodes_of(graph, _PRODUCT):
        given = _product_of(next(iter(product.users), None))
        if given and memory.is_steady(product):
            family = families.setdefault((given["x"], given["dtype"], given["activation"]), [])
            if not family or all(_move_before(x, family[0]) for x in product.all_input_nodes):
                family.append(product)
    for family in families.values():
        if len(family) > 1:
            each = [arguments_of(product) for product in family]
            lists = {name: [given[name][0] for given in each] for name in ("weights", "biases")}
            joined = _emit_product(family[0], each[0] | lists)
            for i, product in enumerate(family):
                replace(result_of(product, 0), result_of(joined, i))


def fuse_norms_before(graph: fx.Graph) -> None:
    """Each row is normalised as it is packed or quantised, while it is in the cache."""
    memory = Memory(graph)
    for norm in nodes_of(graph, "jagged::_row_norm"):
        product = min(norm.users)
        if not calls(product, _PRODUCT) or not memory.is_steady(norm, product):
            continue
        given, own = arguments_of(product), arguments_of(norm)
        if given["x"] is not norm or given["residual"] is norm or given["norm_eps"] is not None:
            continue
        settings = {f"norm_{name}": own[name] for name in ("weight", "bias", "eps")}
        settings |= {"x": own["x"], "is_centred": own["is_centred"]}
        is_kept = len(norm.users) > 1
        fused = _emit_product(product, given | settings | {"keeps_norm": is_kept})
        for result in list(product.users):
            replace(result, result_of(fused, result.args[1]))  # type: ignore[arg-type]
        if is_kept:
            replace(norm, result_of(fused, len(value_of(fused)) - 1))
