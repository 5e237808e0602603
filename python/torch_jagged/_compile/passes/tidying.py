"""Passes that take steps out of a graph, and know nothing of what the other steps compute."""

import math
import operator
from collections.abc import Hashable
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.fx.node import map_aggregate

from ..graphs import (
    Memory,
    emit,
    erase_unused,
    expression_of,
    form_of,
    full_name_of,
    has_effect,
    is_known,
    is_op,
    is_view,
    key_of,
    name_of,
    outside_modes,
    replace,
    shape_of,
    value_of,
    written_by,
)

_LARGEST_FOLDED = 2**22  # elements


def drop_unused(graph: fx.Graph) -> None:
    for node in reversed(list(graph.nodes)):
        erase_unused(node)


def _bases(node: Any) -> list[fx.Node]:
    """The tensors of which this is a view, the nearest first."""
    found = []
    while is_view(node):
        found.append(node := node.args[0])
    return found


def _offset_of(node: fx.Node) -> Any:
    return expression_of(value_of(node).storage_offset())


def drop_aliases(graph: fx.Graph) -> None:
    """A chain of views that leads back to where it began does nothing."""
    for node in list(graph.nodes):
        for base in reversed(_bases(node)):
            if form_of(base) == form_of(node) and _offset_of(base) == _offset_of(node):
                replace(node, base)
                break


def _is_packed(node: fx.Node) -> bool:
    shape = shape_of(node)
    strides = tuple(math.prod(shape[dim + 1 :]) for dim, n in enumerate(shape) if n != 1)
    return form_of(node) == (value_of(node).dtype, shape, strides, False, False)


def shorten_views(graph: fx.Graph) -> None:
    """A chain of views that keeps all elements in their order is one reshape."""
    for node in list(graph.nodes):
        for base in reversed(_bases(node)[1:] if is_view(node) and _is_packed(node) else []):
            is_whole = math.prod(shape_of(base)) == math.prod(shape_of(node))
            if is_whole and _is_packed(base) and value_of(base).dtype == value_of(node).dtype:
                replace(
                    node, emit(node, torch.ops.aten.reshape.default, base, value_of(node).shape)
                )
                break


def _out_of_place(op: Any) -> Any:
    packet = getattr(torch.ops.aten, name_of(op).removesuffix("_"), None)
    other = getattr(packet, full_name_of(op)[1] or "default", None)
    return other if op.namespace == "aten" and other is not op and not op.is_view else None


def undo_writes(graph: fx.Graph) -> None:
    """`x += y` becomes `x + y` if nothing else can see `x` change."""
    memory = Memory(graph)
    places = {node: i for i, node in enumerate(graph.nodes)}
    replaced: dict[fx.Node, fx.Node] = {}
    members: dict[Hashable, list[fx.Node]] = {}
    for node in graph.nodes:
        members.setdefault(memory.group(node), []).append(node)
    for node, place in places.items():
        if not written_by(node) or written_by(node) != list(node.args[:1]):
            continue
        group, op = memory.group(node), _out_of_place(node.target)
        earlier = {replaced.get(x, x) for x in members[group] if places[x] < place} - {node.args[0]}
        is_seen = any(user > node for other in earlier for user in other.users)
        if op is None or torch.Tag.pointwise not in op.tags or is_seen or group in memory.given:
            continue
        fresh = emit(node, op, *node.args, **node.kwargs)
        if form_of(fresh) == form_of(node):
            for user in [user for user in node.args[0].users if user > node]:
                user.replace_input_with(node.args[0], fresh)
            node.replace_all_uses_with(replaced.setdefault(node, fresh))
        graph.erase_node(node if node in replaced else fresh)


def _is_repeatable(node: Any) -> bool:
    if node.target is operator.getitem:
        return "binds" not in node.meta
    return is_op(node) and is_known(node) and "binds" not in node.meta


def merge_equal(graph: fx.Graph) -> None:
    """Each layer may compute the same positions, offsets or masks."""
    memory, seen = Memory(graph), dict[Hashable, fx.Node]()
    for node in list(graph.nodes):
        results = [node, *(user for user in node.users if user.target is operator.getitem)]
        if not _is_repeatable(node) or not memory.is_steady(*results):
            continue
        first = seen.setdefault((node.target, key_of((node.args, *node.kwargs.items()))), node)
        if first is not node and memory.returned.isdisjoint(map(memory.group, results)):
            node.replace_all_uses_with(first)
            graph.erase_node(node)


def _is_fixed(node: fx.Node) -> bool:
    """Whether no size of it or of its arguments is a symbol."""
    numbers: list[Any] = []
    map_aggregate((node.args, node.kwargs, value_of(node)), numbers.append)
    counts = [x.numel() for x in numbers if isinstance(x, Tensor)]
    if any(isinstance(n, SymInt) and expression_of(n).free_symbols for n in (*numbers, *counts)):
        return False
    return is_view(node) or all(count <= _LARGEST_FOLDED for count in counts)


def fold_constants(graph: fx.Graph) -> list[Tensor]:
    """Computes what depends on constants alone. It returns those that it has read."""
    memory, read = Memory(graph), []
    fixed = set(graph.find_nodes(op="get_attr"))

    def real(node: Any) -> Any:
        if node.op == "get_attr":
            read.extend([] if node.meta.get("is_folded") else [node.meta["real"]])
            return node.meta["real"]
        args, kwargs = map_aggregate((node.args, node.kwargs), operand)
        return node.target(*args, **kwargs)

    def operand(x: Any) -> Any:
        return real(x) if isinstance(x, fx.Node) else int(x) if isinstance(x, SymInt) else x

    for node in list(graph.nodes):
        is_pure = _is_repeatable(node) and not has_effect(node) and memory.is_steady(node)
        if not is_pure or not fixed.issuperset(node.all_input_nodes) or not _is_fixed(node):
            continue
        fixed.add(node)
        is_fresh = isinstance(value_of(node), Tensor) and memory.group(node) not in memory.given
        if is_fresh and not is_view(node) and memory.group(node) not in memory.returned:
            with outside_modes():
                value = real(node)
            with graph.inserting_before(next(iter(graph.nodes))):
                constant = graph.create_node("get_attr", "constant")
            constant.meta.update(val=value_of(node), real=value, is_folded=True)
            fixed.add(constant)
            replace(node, constant)
    return read
